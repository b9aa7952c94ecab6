"""How many threads a parallel loop takes."""

from tensorkiln.ir.loops import PARALLEL, For, find
from tensorkiln.lowering.program.teams import team_size
from tensorkiln.target.machines import resolve
from tests.support.networks import at_sizes, parse, program_of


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
