"""Attention on a GPU gives the plain formula's results, with a short inner loop."""

import numpy as np
import onnx
import pytest

import tensorkiln as kiln
from tensorkiln import te
from tensorkiln.codegen.gpu.program import launches_of
from tensorkiln.ir.loops import MultiplyTiles, find
from tensorkiln.lowering.gpu.attention.running import ThreadSoftmax
from tensorkiln.schedule.auto.context import SchedulerContext
from tensorkiln.te.functions import select
from tests.support.attention import (
    SCORES,
    error,
    expected,
    feed_for,
    model,
    operands,
    plain_formula,
    spoilt,
    written_by_hand,
)
from tests.support.compiling import compilation_of
from tests.support.cuda import sass
from tests.support.networks import parse, weights

pytestmark = pytest.mark.gpu

TOLERANCES = {"float": 2e-6, "double": 1e-13, "float16": 8e-4, "bfloat16": 6e-3}
NUMPY_TYPES = {"float": "f", "double": "d"}


def check(target, heads, sizes, dtype, causal=0, **lengths):
    compiled = kiln.compile(model(*heads, dtype=dtype, causal=causal, **lengths), target=target)
    for own in sizes:
        feed = feed_for(*heads, *own, NUMPY_TYPES.get(dtype, dtype))
        result = compiled.run(feed)["y"].astype("d")
        assert error(result, expected(feed, causal)) < TOLERANCES[dtype], own


def pinned(heads, shared, depth, batch, n, m):
    return {"q": (batch, heads, n, depth)} | dict.fromkeys("kv", (batch, shared, m, depth))


def launches(*arguments):
    compilation = compilation_of(*arguments, target="cuda-sm_80").run("assemble")
    functions = compilation.programs[compilation.target].functions
    return [launch for function in functions for launch in launches_of(function)]


@pytest.mark.parametrize(
    ("gpu", "dtype"),
    [("opencl", "float"), ("cuda", "float"), ("cuda", "float16")],
    indirect=["gpu"],
)
def test_prompts_and_tokens_of_any_length(gpu_variant, dtype):
    sizes = [(1, 1, 1), (2, 21, 70), (1, 2, 385), (2, 1, 1100), (1, 70, 130)]
    check(gpu_variant, (4, 2, 24, 40), sizes, dtype)


@pytest.mark.parametrize(
    ("gpu", "dtype"), [("opencl", "float"), ("cuda", "float16")], indirect=["gpu"]
)
def test_a_batch_of_tokens_whose_heads_share_no_keys(gpu_variant, dtype):
    check(gpu_variant, (2, 2, 16, 16), [(3, 1, 70), (2, 1, 400)], dtype, queries=1)


@pytest.mark.parametrize(
    ("dtype", "depth", "width"), [("float16", 13, 7), ("bfloat16", 128, 80), ("double", 256, 3)]
)
@pytest.mark.parametrize("gpu", ["cuda"], indirect=True)
def test_heads_of_any_size(gpu_variant, dtype, depth, width):
    check(gpu_variant, (2, 1, depth, width), [(1, 37, 77)], dtype, causal=1, queries=37, keys=77)


@pytest.mark.parametrize(
    ("gpu", "name"), [("opencl", "capped"), ("cuda", "least"), ("cuda", "finite")], indirect=["gpu"]
)
def test_hidden_keys_reach_the_result_as_in_the_plain_formula(gpu_variant, name):
    score = SCORES[name]
    compiled = kiln.build(*written_by_hand(lambda *at: score(te, *at)), target=gpu_variant)
    sizes = [(0, 5), (4, 0), (1, 1), (1, 400), (200, 260)]
    for arrays in [*(operands(*x) for x in sizes), *spoilt(9, 260)]:
        # Under a mask of -1e4, a score has three decimals left.
        wanted = plain_formula(score, *arrays)
        np.testing.assert_allclose(compiled(*arrays), wanted, rtol=2e-3, atol=2e-3, strict=True)


@pytest.mark.parametrize("gpu", ["cuda"], indirect=True)
def test_tensor_cores_treat_hidden_rows_and_keys_as_the_cpu_does(gpu_variant):
    network = onnx.parser.parse_model("""<ir_version: 11, opset_import: ["" : 23]> attention
        (float16[1,1,40,16] q, float16[1,1,260,16] k, float16[1,1,260,16] v, bool[40,260] mask)
        => (float16[1,1,40,16] y) { y = Attention<is_causal=1>(q, k, v, mask) }""")
    on_gpu, on_cpu = (kiln.compile(network, target=x) for x in (gpu_variant, None))
    for name, value in [("q", 1), ("k", np.nan), ("v", np.inf), ("q", 6e4)]:
        feed = feed_for(1, 1, 16, 16, 1, 40, 260, "e")
        feed["mask"] = np.random.default_rng(0).random((40, 260)) < 0.8
        feed["mask"][[0, 17]] = False
        feed[name][0, 0, -3, 5] = value
        np.testing.assert_allclose(on_gpu.run(feed)["y"], on_cpu.run(feed)["y"], atol=3e-3)


@pytest.mark.parametrize("gpu", ["cuda"], indirect=True)
def test_an_exported_window_is_one_launch_that_reads_no_mask(gpu_variant):
    distance = np.arange(70)[:, None] - np.arange(70)
    network = parse(
        """(float[2,70,24] q, float[2,70,24] k, float[2,70,40] v) => (float[2,70,40] y) {
        turned = Transpose<perm=[0,2,1]>(k)
        scaled = Mul(turned, scale)
        scores = MatMul(q, scaled)
        masked = Add(scores, mask)
        shares = Softmax(masked)
        y = MatMul(shares, v)
    }""",
        scale=np.float32(0.3),
        mask=np.where((distance >= 0) & (distance < 9), 0, -1e4).astype("f"),
    )
    feed = weights(q=(2, 70, 24), k=(2, 70, 24), v=(2, 70, 40))
    results = [kiln.compile(network, target=x).run(feed)["y"] for x in (gpu_variant, None)]
    np.testing.assert_allclose(*results, atol=1e-5)
    [launch] = launches(network)
    assert "mask" not in repr(launch)


@pytest.mark.parametrize("gpu", ["cuda"], indirect=True)
def test_blocks_outside_a_window_are_skipped(gpu_variant, monkeypatch):
    attend = ThreadSoftmax.attend

    def attend_and_count(self, first):
        attend(self, first)
        self._loops.assign([x[0] for x in self.sums], [x[0] + 1 for x in self.sums])

    def score(product, bias, i, j):
        return product + te.where((j <= i) & (i < j + 64), 0.0, -1e4)

    monkeypatch.setattr(ThreadSoftmax, "attend", attend_and_count)
    q, k, v, bias = operands(512, 512, group=1)
    compiled = kiln.build(*written_by_hand(score, group=1), target=gpu_variant)
    # With equal scores and no values, a result is the count of blocks over that of visible keys.
    counts = compiled(0 * q, k, 0 * v, bias)[:, 64:, 0] * 64
    assert counts.min() > 0.99 and counts.max() < 2.01


@pytest.mark.parametrize("gpu", ["cuda"], indirect=True)
@pytest.mark.parametrize(("length", "is_tall"), [(197, False), (260, True)])
def test_other_tiles(gpu_variant, length, is_tall, monkeypatch):
    monkeypatch.setattr(SchedulerContext, "either", lambda *_: is_tall)
    check(
        gpu_variant,
        (2, 1, 32, 32),
        [(1, length, length)],
        "float16",
        1,
        queries=length,
        keys=length,
    )


@pytest.mark.parametrize("gpu", ["cuda"], indirect=True)
def test_dropout_and_the_statistics_of_training(gpu_variant):
    n, m = 9, 400
    q, k, v = arrays = list(weights(q=(n, 16), k=(m, 16), v=(m, 8)).values())
    arrays.append(is_kept := np.random.default_rng(0).random((n, m)) < 0.5)
    Q, K, V, kept = inputs = [te.placeholder(x.shape, x.dtype.name) for x in arrays]
    d, j = te.reduce_axis(16), te.reduce_axis(m)
    scores = te.compute((n, m), lambda i, x: te.sum(Q[i, d] * K[x, d], d))
    top = te.compute((n,), lambda i: te.max(scores[i, j], j))
    powers = te.compute((n, m), lambda i, x: te.exp(scores[i, x] - top[i]))
    total = te.compute((n,), lambda i: te.sum(powers[i, j], j))
    logs = te.compute((n,), lambda i: top[i] + te.log(total[i]))
    y = te.compute(
        (n, 8),
        lambda i, c: te.sum(powers[i, j] / total[i] * select(kept[i, j], 2.0, 0.0) * V[j, c], j),
    )
    assert "exp_of_gap" in str(kiln.lower(inputs, [y, logs], target=gpu_variant))
    results = kiln.build(inputs, [y, logs], target=gpu_variant)(*arrays)
    plain = np.exp(q.astype("d") @ k.T)
    assert error(results[0], plain / plain.sum(1, keepdims=True) * 2 * is_kept @ v) < 2e-6
    assert error(results[1], np.log(plain.sum(1))) < 2e-6


def test_one_token_fills_the_device():
    parts, merging = launches(model(32, 8, 64, 64, dtype="float16"), pinned(32, 8, 64, 1, 1, 4096))
    assert parts.blocks[0].low >= 256 and find(parts.body, MultiplyTiles)
    assert merging.blocks[0].low == 32


def attention_kernel(heads, depth, length, causal):
    network = model(heads, heads, depth, depth, dtype="float16", causal=causal)
    shapes = pinned(heads, heads, depth, 1, length, length)
    return sass.kernels_of(lambda: kiln.compile(network, shapes, target="cuda-sm_90a"))[-1]


# The instructions of a hand-written kernel with the same tile, for whole, ragged and causal blocks.
@pytest.mark.parametrize(
    ("length", "causal", "reference"), [(128, 0, 524), (250, 0, 591), (1024, 1, 629)]
)
def test_the_main_loop_is_as_short_as_by_hand(length, causal, reference):
    kernel = attention_kernel(32, 64, length, causal)
    loop = kernel.main_loop("HMMA")
    assert loop.opcodes("HMMA") == {"HMMA.16816.F32": 64}
    assert (loop.count("LDSM"), loop.count("LDGSTS")) == (32, 8)
    assert len(loop) <= 1.25 * reference and not kernel.spilt_bytes


@pytest.mark.parametrize("depth", [64, 128, 256])
def test_large_tiles_do_not_spill(depth):
    kernel = attention_kernel(32, depth, 4096, causal=1)
    assert kernel.main_loop("HMMA").count("HMMA") == 128 and not kernel.spilt_bytes
