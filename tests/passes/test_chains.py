"""Kernels that run a block of rows at a time: chains of products and convolutions."""

import dataclasses

import numpy as np
import pytest

import tensorkiln as kiln
from tensorkiln.ir.program import Invoke
from tensorkiln.runtime.os import host
from tensorkiln.target.costs import Costs
from tensorkiln.target.machines import resolve
from tests.support.compiling import compilation_of
from tests.support.networks import assert_agrees, kinds, parse, program_of, seeds, tasks, weights


@pytest.mark.parametrize("taken", ["Gather<axis=1>(mixed, first)", "Slice(mixed, last, end, one)"])
def test_one_token_of_attention_at_any_length(taken):
    """A block of one row is no contraction, though its stage was one."""
    text = f"""(float[b,n,64] x) => (float[] y) {{
        q = MatMul(x, w)
        k = Transpose<perm=[0,2,1]>(x)
        scores = MatMul(q, k)
        shares = Softmax(scores)
        mixed = MatMul(shares, x)
        y = {taken}
    }}"""
    model = parse(text, **weights(w=(64, 64)), first=0, last=[-1], end=[2**62], one=[1])
    compiled = kiln.compile(model)
    for b, n in [(2, 9), (1, 1), (3, 70)]:
        assert_agrees(compiled, model, weights(x=(b, n, 64)))


def random_network(rng):
    """Convolutions, pools and residual sums, with random strides, padding and channels."""
    channels, lines, learned = 3, ["x0 = Identity(x)"], {}
    for n in range(1, rng.integers(3, 7)):
        kind, old = rng.choice(["point", "depth", "dense", "pool", "residual"]), f"x{n - 1}"
        side = int(rng.choice([2, 3, 5]))
        pads = [side // 2, side // 2, side - 1 - side // 2, side - 1]
        window = f"kernel_shape=[{side},{side}], pads={pads}, strides=[{rng.integers(1, 3)},1]"
        filters = int(rng.choice([8, 19, 40]))
        if kind == "point":
            learned[f"w{n}"], channels = (filters, channels, 1, 1), filters
            lines += [f"y{n} = Conv({old}, w{n})"]
        elif kind == "depth":
            learned[f"w{n}"] = (channels, 1, side, side)
            lines += [f"y{n} = Conv<group={channels}, {window}>({old}, w{n})"]
        elif kind == "dense":
            learned[f"w{n}"], channels = (filters, channels, side, side), filters
            lines += [f"y{n} = Conv<{window}>({old}, w{n})"]
        elif kind == "pool":
            lines += [f"y{n} = AveragePool<count_include_pad=1, {window}>({old})"]
        else:
            learned |= {f"u{n}": (48, channels, 1, 1), f"v{n}": (48, 1, 3, 3)}
            learned[f"w{n}"] = (channels, 48, 1, 1)
            lines += [
                f"a{n} = Conv({old}, u{n})",
                f"b{n} = Conv<group=48, pads=[1,1,1,1]>(a{n}, v{n})",
                f"c{n} = Conv(b{n}, w{n})",
                f"y{n} = Add(c{n}, {old})",
            ]
        lines += [f"x{n} = LeakyRelu(y{n})"]
    learned["w"] = (5, channels, 1, 1)
    body = "\n".join([*lines, f"y = Conv(x{n}, w)"])
    return parse(f"(float[n,3,h,w] x) => (float[] y) {{ {body} }}", **weights(**learned))


@dataclasses.dataclass(frozen=True)
class SlowMemory(Costs):
    """On such a machine, chains pay at any size, and their blocks are short."""

    block_bytes, short_task = 96 * 1024, 10**9

    def spill(self, size, working_set=None):
        return 1000 * size if working_set is None else 0


@pytest.mark.parametrize("seed", seeds(4))
def test_random_chains_of_convolutions(seed, tmp_path):
    rng = np.random.default_rng(seed)
    model, shape = random_network(rng), (rng.integers(1, 3), 3, *rng.integers(5, 30, 2))
    shapes = [{"x": shape}, {"x": shape}, {"x": ("n", *shape[1:])}, None][seed % 4]
    target = resolve(rng.choice(host.levels()))
    target = dataclasses.replace(target, costs=SlowMemory(target.vector_bytes, 2**20))
    compiled = kiln.Model(compilation_of(model, shapes, target).run().artifact, 1)
    feed = {"x": rng.standard_normal(shape, "f")}
    result = assert_agrees(compiled, model, feed)
    compiled.save(tmp_path / "m.kiln")
    for threads in (2, 5):
        np.testing.assert_array_equal(kiln.load(tmp_path / "m.kiln", threads)(feed["x"]), result)
    assert "blocks" in kinds(compiled, feed) or seed >= 8


def test_a_large_expansion_never_leaves_the_cache():
    text = """(float[1,16,90,90] x) => (float[1,24,45,45] y) {
        first = Conv(x, w_first)
        wide = Conv(first, w_wide)
        lit = Relu(wide)
        spread = Conv<group=96, pads=[1,1,1,1], strides=[2,2]>(lit, w_spread)
        y = Conv(spread, w_narrow)
    }"""
    sizes = {"w_wide": (96, 16, 1, 1), "w_spread": (96, 1, 3, 3), "w_narrow": (24, 96, 1, 1)}
    model, feed = (
        parse(text, **weights(w_first=(16, 16, 1, 1), **sizes)),
        weights(x=(1, 16, 90, 90)),
    )
    compiled = kiln.compile(model)
    assert_agrees(compiled, model, feed)
    assert any({"wide", "spread"} <= set(step.nodes) for step in compiled.profile(feed))


def test_large_products_make_tasks_for_the_threads_that_there_are():
    text = "(float[128,768] x) => (float[128,768] y) { y = MatMul(x, w) }"
    steps = program_of(parse(text, **weights(w=(768, 768))), None).instructions
    [kernel] = [step.function for step in steps if isinstance(step, Invoke)]
    assert tasks(kernel, 64)[0] >= 64 > tasks(kernel, 2)[0] >= 8
