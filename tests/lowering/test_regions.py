"""Kernels that run with no barrier between them."""

import concurrent.futures
import ctypes
import platform
import types
from pathlib import Path

import numpy as np
import pytest

import tensorkiln as kiln
from tensorkiln.ir import program as ir
from tensorkiln.runtime import container, executable
from tensorkiln.runtime.pool import Pool
from tests.support.compiling import compilation_of
from tests.support.networks import parse, weights

SAMPLES = Path(__file__).parents[1] / "runtime/samples"
WORD, POINTER = ctypes.c_int64, ctypes.c_void_p
Task = ctypes.CFUNCTYPE(None, POINTER, WORD, WORD, WORD)
Launch = ctypes.CFUNCTYPE(None, POINTER, Task, POINTER, WORD, WORD)

PROJECTIONS = parse(
    "(float[n, 96] x) => (q, k, v) { q = MatMul(x, a) k = MatMul(x, b) v = MatMul(x, c) }",
    **weights(a=(96, 200), b=(96, 64), c=(96, 64)),
)
LAYERS = parse(
    """(float[n, 64] x) => (y) {
        first = MatMul(x, a)
        sum = Add(first, x)
        normal = LayerNormalization(sum, g)
        wide = MatMul(normal, b)
        lit = LayerNormalization(wide, h)
        narrow = MatMul(lit, c)
        y = LayerNormalization(narrow, g)
    }""",
    **weights(a=(64, 64), g=(64,), b=(64, 256), h=(256,), c=(256, 64)),
)


def regions_of(model):
    [program] = compilation_of(model, target="x86-64-v4").run("drop_barriers").programs.values()
    return [x for x in ir.every_instruction(program.instructions) if isinstance(x, ir.Region)]


def after_a_product(nodes, inputs="", **constants):
    text = f"(float[512, 64] x {inputs}) => (y, product) {{ product = MatMul(x, w) {nodes} }}"
    return parse(text, **weights(w=(64, 64)), **constants)


@pytest.fixture(scope="module", params=[PROJECTIONS, LAYERS], ids=["projections", "layers"])
def path(request, tmp_path_factory):
    saved = tmp_path_factory.mktemp("regions") / "m.kiln"
    kiln.compile(request.param).save(saved)
    return saved


def answer(model, rows):
    return [x.tobytes() for x in model.run(weights(x=(rows, model.inputs[0].shape[1]))).values()]


def test_independent_products_are_one_region():
    [region] = regions_of(PROJECTIONS)
    assert region.grains == (0, 0, 0)


def test_a_product_and_its_norm_are_one_region():
    [region] = regions_of(after_a_product("y = Softmax(product)"))
    assert all(region.grains) and len(region.calls) == 2


@pytest.mark.parametrize(
    "model",
    [
        after_a_product("y = Softmax<axis=0>(product)"),
        after_a_product("turned = Transpose(product) y = MatMul(turned, x)"),
        after_a_product("picked = Gather(x, rows) y = Erf(picked)", ", int64[512] rows"),
        after_a_product(
            "moved = Pad(product, pads) y = Softmax(moved)", pads=np.array([1, 0, -1, 0])
        ),
    ],
    ids=["other axis", "all rows", "can fail", "the row before"],
)
def test_a_barrier_stays(model):
    assert not regions_of(model)


def test_a_barrier_guards_memory_that_is_used_again_with_other_rows():
    """Every kernel here goes by rows, but the arena gives wide tensors the slots of narrow ones."""
    regions = regions_of(LAYERS)
    assert len(regions) > 1
    for calls in (region.calls for region in regions):
        pairs = (pair for call in calls for pair in zip(call.buffers, call.function.buffers))
        arena = {(x.place, buffer.size) for x, buffer in pairs if x.space == ir.ARENA}
        assert len(arena) == len(dict(arena))


@pytest.mark.parametrize("threads", [2, 5, 16])
def test_slices_may_run_in_any_order(path, threads, monkeypatch):
    alone, launches = kiln.load(path, threads=1), []
    expected = {rows: answer(alone, rows) for rows in (0, 1, 7, 130, 1531)}

    @Launch
    def backwards(pool, task, closure, count, team):
        launches.append(team)
        for step in reversed(range(count)):
            task(closure, step, step + 1, step % team)

    pool = types.SimpleNamespace(launch=ctypes.cast(backwards, POINTER).value, address=None)
    monkeypatch.setattr(executable, "shared_pool", lambda code: pool)
    model = kiln.load(path, threads=threads)
    for rows, wanted in expected.items():
        launches.clear()
        assert answer(model, rows) == wanted
    together = len(launches)
    steps = model.profile(weights(x=(rows, model.inputs[0].shape[1])))
    assert all(step.seconds > 0 for step in steps)
    assert together < len(launches) - together == len(steps) and max(launches) == threads


def test_callers_compete_for_more_threads_than_there_are_cores(path):
    alone, shared = kiln.load(path, threads=1), kiln.load(path, threads=7)
    expected = {rows: answer(alone, rows) for rows in (3, 400, 701)}
    with concurrent.futures.ThreadPoolExecutor(3) as callers:
        assert all(callers.map(lambda n: answer(shared, n) == expected[n], [*expected] * 50))


def test_the_pool_of_the_first_format_runs_regions(path, monkeypatch):
    expected = answer(kiln.load(path, threads=1), 701)
    old = container.load(SAMPLES / f"format-1-{platform.machine()}.kiln", verify=False)
    monkeypatch.setattr(executable, "shared_pool", lambda code: Pool(old.pool_code))
    assert answer(kiln.load(path, threads=3), 701) == expected
