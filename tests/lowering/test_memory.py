"""Scratch memory stays small, and work is shared out, at any size of an image."""

import itertools

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import tensorkiln as kiln
from tests.support.networks import arena_bytes, at_sizes, kinds, parse, program_of, tasks, weights

MIB = 2**20
FRAMES = [(1, 1080, 1920), (1, 16, 100_000), (1, 100_000, 16), (300, 64, 64)]


def convolutions(*channels):
    """3 x 3 ones, which take Winograd's way."""
    pairs = list(enumerate(itertools.pairwise(channels)))
    steps = [f"t{n} = Conv<pads=[1,1,1,1]>(x{n}, w{n})  x{n + 1} = Relu(t{n})" for n, _ in pairs]
    text = f"(float[n,{channels[0]},h,w] x0) => (float[] x{len(pairs)}) {{ {' '.join(steps)} }}"
    return parse(text, **weights(**{f"w{n}": (b, a, 3, 3) for n, (a, b) in pairs}))


def inverted_residual():
    text = """(float[n,3,h,w] x0) => (float[] y) {
        first = Conv(x0, w_first)
        wide = Conv(first, w_wide)
        lit = Relu(wide)
        spread = Conv<group=96, pads=[1,1,1,1], strides=[2,2]>(lit, w_spread)
        narrow = Conv(spread, w_narrow)
        y = GlobalMaxPool(narrow)
    }"""
    sizes = {"w_wide": (96, 16, 1, 1), "w_spread": (96, 1, 3, 3), "w_narrow": (24, 96, 1, 1)}
    return parse(text, **weights(w_first=(16, 3, 1, 1), **sizes))


@pytest.mark.parametrize(
    ("model", "kind", "floats_of_a_pixel"),
    [(convolutions(3, 64, 64, 3), "strips", 2 * 64 + 4), (inverted_residual(), "blocks", 16 + 24)],
    ids=["winograd", "chain"],
)
def test_scratch_does_not_grow_with_the_image(model, kind, floats_of_a_pixel):
    program = program_of(model, None)
    joined = [function for function in program.functions if function.name.startswith(kind)]
    assert joined
    for threads in (1, 16):
        for n, h, w in FRAMES:
            room = 8 * MIB + 3 * MIB * threads
            for function in joined:
                assert at_sizes(function.scratch, threads, n=n, h=h, w=w) < room
                assert min(tasks(function, threads, n=n, h=h, w=w)) >= threads
            images = 4 * floats_of_a_pixel * n * h * w
            assert arena_bytes(program, threads, n=n, h=h, w=w) < 1.2 * images + room


@pytest.mark.parametrize(("channels", "is_private"), [(32, True), (256, False)])
def test_threads_take_strips_of_their_own_if_the_weights_are_small(channels, is_private):
    program = program_of(convolutions(3, channels, channels, 3), None)
    [function] = [x for x in program.functions if x.name.startswith("strips")]
    assert (len(tasks(function, 2, n=1, h=256, w=256)) == 1) == is_private


def test_many_threads_take_no_more_than_another_image():
    program, image = program_of(convolutions(3, 64, 64, 3), None), 4 * 64 * 400 * 400
    assert arena_bytes(program, 256, n=1, h=400, w=400) < 3.2 * image


def test_winograd_of_a_large_fixed_image_is_never_whole():
    program = program_of(convolutions(128, 128), {"x0": (1, 128, 1024, 1024)})
    assert arena_bytes(program, 2) < 1.1 * 4 * 128 * 1024 * 1024


@pytest.mark.parametrize(
    "last",
    [
        "n = InstanceNormalization(c, gain, gain)  m = Sigmoid(n)  z = Mul(n, m)",
        "g = GlobalAveragePool(c)  e = Conv(g, w_mix)  s = Sigmoid(e)  z = Mul(c, s)",
    ],
    ids=["norm", "squeeze-excite"],
)
def test_two_images_are_enough_for_a_layer(last):
    text = f"""(float[b,3,h,w] x) => (float[] y) {{
        a = Conv(x, w_first)
        c = Conv<pads=[1,1,1,1]>(a, w_wide)
        {last}
        mixed = Conv(z, w_mix)
        y = GlobalMaxPool(mixed)
    }}"""
    sizes = {"w_first": (64, 3, 1, 1), "w_wide": (64, 64, 3, 3), "w_mix": (64, 64, 1, 1)}
    program = program_of(parse(text, **weights(gain=64, **sizes)), None)
    assert arena_bytes(program, 16, b=1, h=1080, w=1920) < 2.1 * 4 * 64 * 1080 * 1920


def test_idle_threads_have_no_rows_of_their_own():
    text = "(float[n,w] x) => (float[n,w] y) { e = Exp(x)  t = Tanh(e)  y = Softmax(t) }"
    program = program_of(parse(text), None)
    assert 0 < arena_bytes(program, 64, n=2, w=10**7) == arena_bytes(program, 2, n=2, w=10**7)
    x = weights(x=(3, 1000))["x"]
    shares = np.exp(np.tanh(np.exp(x)))
    for threads in (2, 5):
        result = kiln.compile(parse(text), threads=threads)(x)
        np.testing.assert_allclose(result, shares / shares.sum(1, keepdims=True), rtol=1e-5)


@pytest.mark.parametrize(
    ("model", "kind"),
    [(convolutions(3, 64, 48, 20), "strips"), (inverted_residual(), "blocks")],
    ids=["winograd", "chain"],
)
def test_parts_of_an_image_make_the_whole(model, kind, tmp_path):
    kiln.compile(model).save(tmp_path / "m.kiln")
    alone, together = (kiln.load(tmp_path / "m.kiln", threads) for threads in (1, 7))
    for n, h, w in [(1, 1, 1), (0, 5, 5), (1, 6, 1003), (1, 301, 11), (37, 9, 14), (2, 47, 75)]:
        feed = weights(x0=(n, 3, h, w))
        result = alone(feed["x0"])
        np.testing.assert_array_equal(together(feed["x0"]), result)
        if n:
            [expected] = ReferenceEvaluator(model).run(None, feed)
            np.testing.assert_allclose(result, expected, atol=2e-5 * np.abs(expected).max())
    assert kind in kinds(alone, feed)
