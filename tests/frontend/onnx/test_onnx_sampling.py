"""Operators that read images at positions from data, and that fold patches back."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import tensorkiln as kiln
from tests.support.onnx_models import assert_same, check, compiled, model, noise

WILD = np.float32([np.nan, np.inf, -np.inf, 3e38, -1e19, 1e10])


def sampler(rank, options, kind="float"):
    image, points = (",".join(f"{name}{axis}" for axis in range(rank)) for name in "dp")
    inputs = f"{kind}[n,c,{image}] x, float[n,{points},{rank}] g"
    return model(f"({inputs}) => (y) {{ y = GridSample<{options}>(x, g) }}")


@pytest.mark.parametrize(
    ("rank", "mode", "padding", "align_corners"),
    [
        (1, "cubic", "reflection", 0),
        (2, "linear", "reflection", 1),
        (2, "cubic", "zeros", 1),
        (3, "linear", "border", 0),
        (4, "nearest", "zeros", 0),
    ],
)
def test_grid_sample(rank, mode, padding, align_corners):
    proto = sampler(rank, f'mode="{mode}", padding_mode="{padding}", {align_corners=}')
    check(proto, {"x": noise(2, 2, *(4, 3, 2, 5)[:rank]), "g": noise(2, *[2] * rank, rank) * 2.5})


def test_channels_share_their_places_in_any_number():
    grid = noise(1, 2, 19, 2) * 1.2
    feeds = ({"x": noise(1, channels, 4, 5), "g": grid} for channels in (3, 1, 6))
    check(sampler(2, 'mode="linear"'), *feeds, folds=False)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ('mode="cubic"', [np.nan, 0, 0, 0, 0, 0]),
        ('padding_mode="border"', [np.nan, 3, 1, 3, 1, 3]),
        ('mode="nearest", padding_mode="reflection"', [np.nan] * 3),
    ],
)
def test_wild_positions_read_nothing_outside(options, expected):
    y = compiled(sampler(1, options))(np.float32([[[1, 2, 3]]]), WILD.reshape(1, -1, 1))
    assert_same([y[0, 0, : len(expected)]], [np.float32(expected)])


def test_nearest_samples_keep_every_bit_of_an_integer():
    x, grid = np.array([[[2**60 + 1, 5]]]), np.float32([[[-0.5], [0.5], [9], [np.nan]]])
    assert compiled(sampler(1, 'mode="nearest"', "int64"))(x, grid).tolist() == [
        [[2**60 + 1, 5, 0, 0]]
    ]


@pytest.mark.parametrize("shape", [(2, 1, 3, 5), (2, 1, 1, 4, 2)])
@pytest.mark.parametrize("align_corners", [0, 1])
def test_affine_grid(shape, align_corners, tmp_path):
    inputs = f"float[n,a,b] theta, int64[{len(shape)}] size"
    proto = model(f"({inputs}) => (y) {{ y = AffineGrid<{align_corners=}>(theta, size) }}")
    feed = {"theta": noise(2, len(shape) - 2, len(shape) - 1), "size": np.array(shape)}
    ends = [1 if align_corners else 1 - 1 / n for n in shape[2:]]
    own = np.meshgrid(*map(np.linspace, np.negative(ends), ends, shape[2:]), indexing="ij")
    points = np.stack([*own[::-1], np.ones(shape[2:])], -1)
    run = compiled(proto)
    run.save(tmp_path / "grid.kiln")
    assert_same(
        [run.run(feed)["y"]], [np.float32(np.einsum("...k,njk->n...j", points, feed["theta"]))]
    )


def aligner(options, opset=16):
    inputs = "float[n,c,h,w] x, float[r,4] boxes, int64[r] images"
    body = f"y = RoiAlign<{options}, output_height=2, output_width=3>(x, boxes, images)"
    return model(f"({inputs}) => (y) {{ {body} }}", opset)


@pytest.mark.parametrize("options", ['mode="max"', "sampling_ratio=2, spatial_scale=0.5"])
def test_roi_align(options):
    starts = noise(6, 2) * 5 + 3
    boxes = np.hstack([starts, starts + 9 * abs(noise(6, 2, seed=1))])
    feed = {"x": noise(2, 2, 7, 9), "boxes": boxes, "images": np.arange(6) % 2}
    check(aligner(options), feed, folds=False)


def test_roi_align_10_does_not_shift_and_checks_its_data():
    x, box, first = noise(1, 1, 7, 9), np.float32([[1, 1, 5, 6]]), np.array([0])
    run = compiled(aligner('mode="avg"', 10))
    newer = ReferenceEvaluator(aligner('coordinate_transformation_mode="output_half_pixel"'))
    assert_same([run(x, box, first)], newer.run(None, {"x": x, "boxes": box, "images": first}))
    assert run(x, box[:0], first[:0]).shape == (0, 1, 2, 3)
    with pytest.raises(kiln.InputError, match="batch index of box 0"):
        run(x, box, first - 1)
    for end in (np.nan, 1e30):
        with pytest.raises(kiln.InputError, match="box 0 is NaN, or has over"):
            run(x, np.float32([[0, 0, end, 1]]), first)


def test_max_roi_pool():
    text = "(float[n,c,h,w] x, float[r,5] b) => (y) { y = MaxRoiPool<pooled_shape=[1,2]>(x, b) }"
    run, x = compiled(model(text)), noise(2, 1, 4, 6) - 2
    y = run(x, np.float32([[1, 0.5, 0, 3.4, 1.5], [0, 4, -9, 9, 1e30], [0, *WILD[:4]]]))
    expected = [[x[1, 0, :3, 1:3].max(), x[1, 0, :3, 2:4].max()], [x[0, 0, :, 4:].max(), 0], [0, 0]]
    assert_same([y[:, 0, 0]], [np.float32(expected)])
    with pytest.raises(kiln.InputError, match="batch index"):
        run(x, np.float32([[np.nan, 0, 0, 1, 1]]))


def test_deformable_convolution():
    options = "group=2, offset_group=2, strides=[2,1], pads=[1,0,1,0], dilations=[1,2]"
    inputs = "float[n,4,h,w] x, float[n,16,p,q] o, float[n,8,p,q] m"
    text = f"({inputs}) => (y) {{ y = DeformConv<{options}>(x, k, o, b, m) }}"
    proto = model(text, k=noise(2, 2, 2, 2), b=noise(2))
    feed = {"x": noise(1, 4, 4, 5), "o": noise(1, 16, 3, 3) * 2, "m": noise(1, 8, 3, 3)}
    run = compiled(proto)
    assert_same([run.run(feed)["y"]], ReferenceEvaluator(proto).run(None, feed))
    far = run.run(feed | {"o": np.resize(WILD[1:], (1, 16, 3, 3))})["y"]
    assert (far == noise(2)[:, None, None]).all()


def test_col2im_with_sizes_from_data():
    inputs = "float[n,c,l] x, int64[2] image, int64[2] block"
    body = "y = Col2Im<strides=[2,1], pads=[1,0,0,1], dilations=[1,2]>(x, image, block)"
    proto = model(f"({inputs}) => (y) {{ {body} }}")
    feed = {"x": noise(2, 12, 8), "image": np.array([5, 5]), "block": np.array([3, 2])}
    check(proto, feed)
    with pytest.raises(kiln.InputError, match="room for 8 blocks, but the input holds 7"):
        compiled(proto).run(feed | {"x": noise(2, 12, 7)})
