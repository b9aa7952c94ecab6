"""What operators meant in old opsets, and sizes that come from data."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import tensorkiln as kiln
from tests.support.onnx_models import assert_same, check, compiled, feeds, model, noise


@pytest.mark.parametrize(
    ("opset", "body", "expect"),
    [
        (7, "Clip<min=-0.25>(x)", lambda x: np.maximum(x, -0.25)),
        (9, "Slice<starts=[-2], ends=[99], axes=[1]>(x)", lambda x: x[:, -2:]),
        (9, "Slice<starts=[1], ends=[-1]>(x)", lambda x: x[1:-1]),
        (
            10,
            "Pad<pads=[0,1,2,-1], value=3.0>(x)",
            lambda x: np.pad(x[:, :-1], [(0, 2), (1, 0)], constant_values=3),
        ),
        (7, 'Pad<pads=[1,0,1,0], mode="edge">(x)', lambda x: np.pad(x, [(1, 1), (0, 0)], "edge")),
        (7, "Upsample<scales=[2.0,3.0]>(x)", lambda x: x.repeat(2, 0).repeat(3, 1)),
        (9, "Upsample(x, grow)", lambda x: x[[0, 0, 1, 2]]),
        (10, "Resize(x, shrink)", lambda x: x[:, [0, 2, 3, 5, 6, 8, 9]]),
        (
            10,
            'Resize<mode="linear">(x, grow)',
            lambda x: np.float32([x[0], (x[0] + 3 * x[1]) / 4, (x[1] + x[2]) / 2, x[2]]),
        ),
    ],
)
def test_old_opsets(opset, body, expect):
    text = f"(float[n,m] x) => (y) {{ y = {body} }}"
    proto = model(text, opset, grow=[4 / 3, 1], shrink=[1, 0.7])
    check(proto, *feeds((3, 10)), expect=expect)


@pytest.mark.parametrize(("opset", "last"), [(9, [0, 0, 0]), (11, [0, 0, 1])])
def test_one_hot_counts_from_the_end_only_from_opset_11(opset, last):
    proto = model("(int64[2] x) => (y) { y = OneHot(x, d, v) }", opset, d=3, v=[0, 1])
    check(proto, {"x": np.array([1, -1])}, expect=lambda x: np.array([[0, 1, 0], last]))


def test_batch_norm_with_statistics_for_each_position():
    s, b, m, v = noise(4, 3, 5) + 2
    text = "(float[n,3,5] x) => (y) { y = BatchNormalization<spatial=0>(x, s, b, m, v) }"
    proto = model(text, 7, s=s, b=b, m=m, v=v)
    check(proto, *feeds((2, 3, 5)), expect=lambda x: (x - m) / np.sqrt(v + 1e-5) * s + b)


@pytest.mark.parametrize(
    ("opset", "outputs", "mode"),
    [(9, "y, a, z, mean, var", ""), (15, "y, a, z", ", training_mode=1")],
)
def test_batch_norm_in_training(opset, outputs, mode):
    (s, b, m, v), x = noise(4, 3, 1) + 2, noise(4, 3, 7)
    body = f"{outputs} = BatchNormalization<momentum=0.75{mode}>(x, s, b, m, v)"
    parameters = dict(zip("sbmv", (p.ravel() for p in (s, b, m, v))))
    proto = model(f"(float[n,3,k] x) => (y, a, z) {{ {body} }}", opset, **parameters)
    mean, var = x.mean((0, 2))[:, None], x.var((0, 2))[:, None]
    running = [(0.75 * old + 0.25 * new).ravel() for old, new in ((m, mean), (v, var))]
    assert_same(compiled(proto)(x), [(x - mean) / np.sqrt(var + 1e-5) * s + b, *running])


def reloaded(proto, folder):
    compiled(proto).save(folder / "model.kiln")
    return kiln.load(folder / "model.kiln", threads=1)


@pytest.mark.parametrize(
    ("body", "values"),
    [
        ('y = Resize<mode="linear">(x, "", "", p)', [[2, 9], [8, 3]]),
        ('y = Resize<mode="cubic">(x, "", p)', np.float32([[1, 2.5], [0.5, 0.75]])),
        ('y = Resize<mode="linear", antialias=1>(x, "", p)', np.float32([[1, 0.25], [0.5, 1]])),
        (
            'y = Resize<mode="linear", coordinate_transformation_mode="tf_crop_and_resize">'
            '(x, p, "", twos)',
            np.float32([[0, 0.25, 1, 0.5], [0.5, 0.5, 1.5, 0.75]]),
        ),
        ('y = Pad<mode="reflect">(x, p)', [[0, 1, 2, 3], [1, 0, 0, 0]]),
        ("y = Tile(x, p)", [[1, 2], [3, 0]]),
        ("z, y = Split<axis=1>(x, p)", [[3, 5], [8, 0]]),
        ("y = Trilu(x, p)", [1, -2]),
        ("i = Cast<to=7>(x) y = OneHot(i, p, pair)", [1, 3]),
        ("y = CenterCropPad(x, p)", [[2, 11], [7, 3]]),
        ("y = HannWindow(p)", [4, 9]),
    ],
)
def test_sizes_from_data_need_one_compilation_and_can_be_saved(body, values, tmp_path):
    values = np.asarray(values)
    kind = "float" if values.dtype.kind == "f" else "int64"
    given = f"{kind}{list(values.shape[1:]) or ''} p"
    proto = model(f"(float[n,m] x, {given}) => (y) {{ {body} }}", twos=[2, 2], pair=[0.0, 1.0])
    run, reference = reloaded(proto, tmp_path), ReferenceEvaluator(proto)
    for value in values:
        feed = {"x": noise(4, 8), "p": np.asarray(value)}
        assert_same([run.run(feed)["y"]], reference.run(None, feed))


def test_scales_from_data_are_checked_and_keep_rows_apart():
    run = compiled(
        model('(float[2,2] x, float[2] s) => (y) { y = Resize<mode="linear">(x, "", s) }')
    )
    x = np.float32([[1, 1], [np.nan, np.inf]])
    np.testing.assert_array_equal(run(x, np.float32([1, 2]))[0], [1, 1, 1, 1])
    for bad in (0, -1, np.nan, 1e30):
        with pytest.raises(kiln.InputError, match="scale"):
            run(x, np.float32([1, bad]))


def test_a_range_between_any_two_integers(tmp_path):
    run = reloaded(model("(int64 a, int64 b, int64 c) => (y) { y = Range(a, b, c) }"), tmp_path)
    top = 2**63 - 1
    for ends in [(top - 5, top, 2), (9, -3, -4), (top, -top, 1), (0, 5, top), (0, -5, -top - 1)]:
        assert run(*map(np.int64, ends)).tolist() == list(range(*ends))
    for ends in [(-top, top, 1), (0, 2**60, 1), (0, 1, 0)]:
        with pytest.raises(kiln.InputError):
            run(*map(np.int64, ends))


def test_gather_nd_specialises_on_the_length_of_an_index():
    run = compiled(model("(float[2,3] x, int64[1,k] i) => (y) { y = GatherND(x, i) }"))
    x = noise(2, 3)
    assert_same([run(x, np.array([[1]])), run(x, np.array([[1, 2]]))], [x[1:], x[1:, 2]])
