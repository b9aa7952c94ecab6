"""Convolutions, pools and resizing, on images of symbolic size."""

import random

import numpy as np
import pytest

import tensorkiln as kiln
from tests.support.onnx_models import (
    assert_same,
    check,
    compiled,
    compiled_once,
    feeds,
    model,
    noise,
)


def on_images(body, rank=2, channels=4, opset=21, **constants):
    dims = ",".join(f"d{axis}" for axis in range(rank))
    return model(f"(float[n,{channels},{dims}] x) => (y) {{ {body} }}", opset, **constants)


def draw(rng, count, low, high):
    return [rng.randint(low, high) for _ in range(count)]


def images(rng, rank):
    return feeds(*((batch, 4, *draw(rng, rank, 5, 11)) for batch in (2, 1)))


@pytest.mark.parametrize("seed", range(12))
def test_random_convolutions(seed):
    rng, rank, groups = random.Random(seed), seed % 3 + 1, (1, 2, 4, 1)[seed % 4]
    padding = f"pads={draw(rng, 2 * rank, 0, 2)}"
    options = f"strides={draw(rng, rank, 1, 3)}, dilations={draw(rng, rank, 1, 2)}, group={groups}"
    w = noise(groups * rng.randint(1, 5), 4 // groups, *draw(rng, rank, 1, 3))
    proto = on_images(f"y = Conv<{options}, {padding}>(x, w, b)", rank, w=w, b=noise(len(w)))
    check(proto, *images(rng, rank))


@pytest.mark.parametrize(("mode", "lower"), [("SAME_UPPER", 0), ("SAME_LOWER", 1)])
def test_same_padding_follows_the_size(mode, lower):
    w = noise(3, 4, 4)

    def expect(x):
        total = (-(-x.shape[2] // 3) - 1) * 3 + 4 - x.shape[2]
        before = (total + lower) // 2
        padded = np.pad(x, [(0, 0), (0, 0), (before, total - before)])
        windows = np.lib.stride_tricks.sliding_window_view(padded, 4, axis=2)[:, :, ::3]
        return np.einsum("ncik,mck->nmi", windows, w)

    proto = on_images(f'y = Conv<strides=[3], auto_pad="{mode}">(x, w)', 1, w=w)
    check(proto, *feeds((1, 4, 9), (2, 4, 10), (1, 4, 2), (0, 4, 5)), expect=expect)


@pytest.mark.parametrize("seed", range(9))
def test_random_transposed_convolutions(seed):
    rng, rank, groups = random.Random(seed), seed % 2 + 1, (1, 2, 4)[seed % 3]
    strides, dilations = draw(rng, rank, 1, 3), draw(rng, rank, 1, 2)
    pads, extra = draw(rng, 2 * rank, 0, 2), [rng.randrange(stride) for stride in strides]
    w = noise(4, 3, *draw(rng, rank, 1, 4))
    b = noise(3 * groups)

    def expect(x):
        geometry = list(zip(x.shape[2:], w.shape[2:], strides, dilations, extra))
        whole = [(n - 1) * s + (k - 1) * d + 1 + e for n, k, s, d, e in geometry]
        y = np.zeros((len(x), len(b), *whole), np.float32) + b.reshape(-1, *[1] * rank)
        for c, m, *tap in np.ndindex(w.shape):
            at = [
                slice(t * d, t * d + (n - 1) * s + 1, s)
                for t, (n, _, s, d, _) in zip(tap, geometry)
            ]
            y[:, c // (4 // groups) * 3 + m, *at] += x[:, c] * w[c, m, *tap]
        return y[..., *(slice(a, n - z) for a, z, n in zip(pads, pads[rank:], whole))]

    options = f"{strides=}, {dilations=}, {pads=}, output_padding={extra}, group={groups}"
    proto = on_images(f"y = ConvTranspose<{options}>(x, w, b)", rank, w=w, b=b)
    check(proto, *images(rng, rank), expect=expect)


@pytest.mark.parametrize("seed", range(12))
def test_random_pools(seed):
    rng = random.Random(seed)
    kernel, stride, dilation = rng.randint(2, 3), rng.randint(1, 3), rng.randint(1, 2)
    (before, after), ceil_mode = draw(rng, 2, 0, 1), seed % 2
    kind = ("max", "mean", "mean with padding")[seed % 3]
    dilation = 1 if kind == "mean with padding" and ceil_mode else dilation  # else it is refused

    def expect(x):
        size, columns = x.shape[2], []
        for start in range(-before, size, stride):
            taps = range(start, start + kernel * dilation, dilation)
            if taps[-1] >= size + after + ceil_mode * (stride - 1):
                break
            inside = x[:, :, [i for i in taps if 0 <= i < size]]
            count = inside.shape[2] if kind == "mean" else sum(i < size + after for i in taps)
            columns.append(inside.max(2) if kind == "max" else inside.sum(2) / count)
        return np.stack(columns, 2)

    op = "MaxPool<" if kind == "max" else f"AveragePool<count_include_pad={int(kind != 'mean')},"
    options = f"kernel_shape=[{kernel}], strides=[{stride}], dilations=[{dilation}]"
    proto = on_images(f"y = {op} {options}, pads={[before, after]}, {ceil_mode=}>(x)", 1)
    check(proto, *feeds(*((2, 4, size) for size in range(5, 10))), expect=expect)


@pytest.mark.parametrize(
    ("op", "opset", "expected"),
    [
        ("MaxPool<", 17, 3),
        ("LpPool<", 18, 14**0.5),
        ("AveragePool<", 17, 2),
        ("AveragePool<count_include_pad=1,", 17, 6 / 20),
        ("AveragePool<count_include_pad=1,", 19, 6 / 5),
        ("AveragePool<count_include_pad=1, ceil_mode=1,", 17, 6 / 5),
    ],
)
def test_a_window_may_exceed_its_input(op, opset, expected):
    """The values are ONNX Runtime's."""
    proto = on_images(f"y = {op} kernel_shape=[20], strides=[16], pads=[1,1]>(x)", 1, 1, opset)
    x, run = np.float32([[[1, 2, 3]]]), compiled_once(proto)
    check(proto, {"x": x}, expect=lambda x: np.float32([[[expected]]]))
    assert run(x[..., :2]).shape == (1, 1, 0)


def test_a_small_window_may_exceed_its_input():
    run = compiled(on_images("y = MaxPool<kernel_shape=[4], strides=[2]>(x)", 1))
    x = noise(2, 4, 3)
    assert_same([run(x), run(x[..., :1])], [x.max(2, keepdims=True), x[..., :0]])
    with pytest.raises(kiln.InputError, match="size 1 is too small for a window of 3"):
        compiled(on_images("y = MaxPool<kernel_shape=[3]>(x)", 1))(x[..., :1])


def test_only_the_part_of_a_window_inside_the_image_is_visited():
    huge = [2**20] * 2  # all its taps would take hours
    options = f"kernel_shape={huge}, strides={huge}, pads=[9, 0, 0, 0], ceil_mode=1"
    proto = on_images(f"y, i = MaxPool<{options}>(x) z = AveragePool<{options}>(x)")
    proto.graph.output.add(name="i")
    proto.graph.output.add(name="z")
    x = noise(2, 4, 7, 5)
    maxima, indices, means = compiled_once(proto)(x)
    largest, mean = (how(x, (2, 3), keepdims=True) for how in (np.max, np.mean))
    assert_same([maxima, x.ravel()[indices], means], [largest, largest, mean])


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
def test_a_large_window_is_pooled_one_axis_at_a_time(op):
    proto = on_images(f"y = {op}<kernel_shape=[7,9], strides=[1,2], pads=[3,4,3,2]>(x)")
    check(proto, *feeds((1, 4, 9, 21), (2, 4, 1, 3)))
    feed = {"x": noise(1, 4, 20, 41)}
    assert sum(step.flops for step in compiled(proto).profile(feed)) < 4 * 20 * 20 * 7 * 9 / 2


def test_max_pool_indices_point_at_the_maxima():
    proto = on_images("m, i = MaxPool<kernel_shape=[3,2], pads=[1,1,1,0]>(x) y = Identity(i)")
    proto.graph.output.add(name="m")
    x = noise(2, 4, 5, 6)
    x[0, 0] = -np.inf
    indices, maxima = compiled(proto)(x)
    np.testing.assert_array_equal(x.ravel()[indices], maxima)


def test_an_image_smaller_than_the_kernel():
    run = compiled(on_images("y = Conv(x, w)", w=noise(2, 4, 3, 3)))
    with pytest.raises(kiln.InputError, match="axis 3 of size 2 is too small for a window of 3"):
        run(noise(1, 4, 5, 2))


def test_channels_must_match_the_weights():
    run = compiled(on_images("y = Conv(x, w)", channels="c", w=noise(2, 4, 1, 1)))
    with pytest.raises(kiln.InputError, match="has 3 channels, but the weights are for 4"):
        run(noise(1, 3, 5, 5))


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize(
    "coordinates",
    ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"],
)
def test_resize(mode, coordinates):
    options = f'mode="{mode}", coordinate_transformation_mode="{coordinates}"'
    proto = on_images(f'y = Resize<{options}>(x, "", scales)', scales=[1, 1, 2.5, 0.5])
    check(proto, *feeds((1, 4, 5, 10), (2, 4, 2, 2)))


@pytest.mark.parametrize("options", ['mode="linear", antialias=1', 'nearest_mode="floor"'])
def test_resize_to_the_size_of_another_input(options):
    text = f"""(float[1,2,h,w] x, float[p,q] z) => (y) {{
        sizes = Shape(z)
        y = Resize<{options}, axes=[2,3]>(x, "", "", sizes)
    }}"""
    pairs = [((8, 3), (4, 12)), ((4, 16), (16, 2))]
    check(model(text), *({"x": noise(1, 2, *old), "z": noise(*new)} for old, new in pairs))
