"""How many threads a parallel loop takes, and how a product is split among them."""

import pytest

from tensorkiln.ir.loops import PARALLEL, For, find
from tensorkiln.lowering.program.teams import team_size
from tensorkiln.target.machines import resolve
from tests.support.compiling import compilation_of
from tests.support.networks import at_sizes, parse, program_of, tasks, weights


def team_of(operator, shape):
    [kernel] = program_of(
        parse(f"(float[{shape}] x) => (y) {{ y = {operator}(x) }}"), None
    ).functions
    [loop] = [x for x in find(kernel.body, For) if x.kind == PARALLEL]
    return team_size(loop, resolve(None).costs)


def test_a_team_grows_with_the_work_of_a_run():
    team = team_of("Softmax", "n, m")
    sizes = [(0, 0), (8, 64), (8, 4096), (4096, 8192), (2**40, 2**40)]
    empty, small, middling, large, huge = (at_sizes(team, 256, n=n, m=m) for n, m in sizes)
    assert 1 == empty == small < middling < large == huge == 256
    assert at_sizes(team, 3, n=4096, m=4096) == 3


def test_costly_operations_pay_for_more_threads():
    cheap, costly = (at_sizes(team_of(x, "n, 256"), 256, n=400) for x in ("Neg", "Erf"))
    assert cheap < costly


def test_a_loop_of_fixed_size_that_is_parallel_has_a_second_thread():
    team = team_of("Erf", "64, 256")
    assert at_sizes(team, 1) == 1 and 2 <= at_sizes(team, 64) < 64


@pytest.fixture(scope="module")
def row_blocks():
    """How many blocks the rows of a product are cut into. Each goes through all of 12 panels."""
    model = parse("(float[n, 768] x) => (y) { y = MatMul(x, w) }", **weights(w=(768, 768)))
    [kernel] = (
        compilation_of(model, None, target="x86-64-v4")
        .run("assemble")
        .programs.popitem()[1]
        .functions
    )
    return lambda rows, threads: tasks(kernel, threads, n=rows)[0] / 12


def test_threads_share_a_few_rows_and_read_the_weights_once(row_blocks):
    assert row_blocks(11, 2) == row_blocks(11, 16) == row_blocks(128, 2) == 1


def test_the_tasks_of_a_product_divide_evenly(row_blocks):
    assert all(12 * row_blocks(128, threads) % threads == 0 for threads in (4, 8, 12, 16, 24))


def test_threads_keep_rows_of_their_own_where_there_are_many(row_blocks):
    assert row_blocks(240, 2) == 2 and row_blocks(1920, 16) == 16
