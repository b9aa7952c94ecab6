"""TopK, Unique, NonMaxSuppression and Det, against numpy and plain Python."""

import numpy as np
import pytest

import tensorkiln as kiln
from tests.support.onnx_models import assert_same, compiled, compiled_once, model, noise


def with_ties(dtype, *shape):
    """Few values, with the extremes of the type among them."""
    if np.dtype(dtype).kind == "f":
        values = [-np.inf, -1.5, -0.0, 0.0, 1e-7, 2, np.inf, np.nan, -np.nan]
    else:
        values = [np.iinfo(dtype).min, 1, 2, 100, np.iinfo(dtype).max]
    return np.random.default_rng(shape).choice(np.array(values, dtype), shape)


@pytest.mark.parametrize(
    ("name", "dtype", "axis", "largest"),
    [
        ("float", "float32", -1, 1),
        ("float16", "float16", 1, 0),
        ("double", "float64", 0, 0),
        ("int64", "int64", 1, 1),
        ("uint64", "uint64", 2, 1),
    ],
)
def test_top_k_takes_k_from_data(name, dtype, axis, largest):
    text = f"""({name}[a, b, c] x, int64[1] k) => ({name}[] y, int64[] i)
        {{ y, i = TopK<axis = {axis}, largest = {largest}>(x, k) }}"""
    run, x = kiln.compile(model(text), threads=2), with_ties(dtype, 20, 21, 40)
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    order = np.argsort(-ranks if largest else ranks, axis, kind="stable")
    for k in (0, 1, 6, x.shape[axis]):
        positions = order.take(range(k), axis)
        assert_same(run(x, np.array([k])), [np.take_along_axis(x, positions, axis), positions], 0)
    for k in (-1, x.shape[axis] + 1, 2**40):
        with pytest.raises(kiln.InputError, match=f"TopK.*k .*{k}"):
            run(x, np.array([k]))


@pytest.mark.parametrize("length", [20, "n"])
def test_top_k_of_long_rows_in_any_order(length):
    text = f"(float[4, {length}] x, int64[1] k) => (y, int64[] i) {{ y, i = TopK(x, k) }}"
    run = compiled_once(model(text))
    for size in (20,) if length == 20 else (1, 17, 3001):
        rising = np.arange(size, dtype="f")
        x = np.stack([rising, -rising, noise(size), np.round(noise(size) * 2)])
        order = np.argsort(-x, kind="stable")
        for k in {1, size // 40 + 1, size // 3, size}:
            assert_same(run(x, np.array([k]))[1:], [order[:, :k]], 0)


@pytest.mark.parametrize(
    ("name", "axis", "in_order"),
    [("float", None, 1), ("float", None, 0), ("int8", 1, 1), ("bool", -3, 0)],
)
def test_unique(name, axis, in_order):
    attributes = f"sorted = {in_order}" + ("" if axis is None else f", axis = {axis}")
    text = f"""({name}[a, b, c] x) => ({name}[] y, int64[] i, int64[] v, int64[] n)
        {{ y, i, v, n = Unique<{attributes}>(x) }}"""
    run = compiled_once(model(text))
    for shape in [(2, 90, 1), (30, 2, 2), (1, 1, 1), (0, 0, 2)]:
        x = with_ties("float32" if name == "float" else "int8", *shape)
        x = x > 1 if name == "bool" else x
        y, firsts, groups, sizes = np.unique(x, True, True, True, axis)
        order = np.arange(len(firsts)) if in_order else np.argsort(firsts)
        groups = np.argsort(order)[groups.ravel()]
        assert_same(run(x), [y.take(order, axis), firsts[order], groups, sizes[order]], 0)


def suppressed(boxes, scores, most, limit, floor):
    lows, highs = np.sort(boxes.reshape(*boxes.shape[:2], 2, 2), axis=2).transpose(2, 0, 1, 3)
    areas, lines = (highs - lows).prod(-1), []
    for sample, kind in np.ndindex(scores.shape[:2]):
        low, high, area, kept = lows[sample], highs[sample], areas[sample], []
        for i in np.argsort(-scores[sample, kind], kind="stable"):
            sides = np.minimum(high[kept], high[i]) - np.maximum(low[kept], low[i])
            shared = sides.clip(0).prod(-1)
            is_clear = (shared <= limit * (area[kept] + area[i] - shared)).all()
            if is_clear and scores[sample, kind, i] > floor and len(kept) < most:
                kept.append(i)
        lines += [(sample, kind, i) for i in kept]
    return np.array(lines, np.int64).reshape(-1, 3)


@pytest.mark.parametrize("centred", [0, 1])
def test_suppression_takes_every_input_from_data(centred):
    text = f"""(float[b, n, 4] x, float[b, c, n] s, int64[1] m, float[1] t, float f) => (int64[] y)
        {{ y = NonMaxSuppression<center_point_box = {centred}>(x, s, m, t, f) }}"""
    compiled_model = kiln.compile(model(text), threads=2)

    def run(boxes, scores, most, limit, floor):
        a, b = boxes[..., :2], boxes[..., 2:]
        given = np.concatenate([(a + b) / 2, abs(a - b)], -1) if centred else boxes
        return compiled_model(
            given, scores, np.array([most]), np.float32([limit]), np.float32(floor)
        )

    boxes, scores = np.round(noise(2, 60, 4) * 8), np.round(noise(2, 3, 60) * 8)
    for options in [(2**63 - 1, 0.25, -9), (4, 0.5, 2), (9, 0, 0), (-1, 0.5, 0), (9, 1, 8)]:
        assert_same([run(boxes, scores, *options)], [suppressed(boxes, scores, *options)])
    assert run(boxes[:, :0], scores[..., :0], 5, 0.5, 0).shape == (0, 3)
    with pytest.raises(kiln.InputError, match="iou_threshold must be from 0 to 1"):
        run(boxes, scores, 5, 1.5, 0)


def test_suppression_keeps_nothing_without_a_limit():
    text = "(float[1, 3, 4] x, float[1, 1, 3] s) => (int64[] y) { y = NonMaxSuppression(x, s) }"
    assert compiled(model(text))(noise(1, 3, 4), noise(1, 1, 3)).shape == (0, 3)


def test_determinants_of_any_size():
    run = compiled_once(model("(float[b, n, n] x) => (float[] y) { y = Det(x) }"))
    for x in (noise(3, 40, 40), noise(5, 3, 3), noise(2, 1, 1), noise(2, 0, 0), noise(0, 2, 2)):
        assert_same([run(x)], [np.linalg.det(x.astype(np.float64)).astype(np.float32)])
    special = np.float32([[[0, 2], [3, 1]], [[0, 1], [0, 2]], [[0, 1], [np.nan, 1]]])
    assert_same([run(special)], [np.float32([-6, 0, np.nan])])
    with pytest.raises(kiln.ModelError, match="last two sizes must be equal"):
        compiled(model("(float[2, 3] x) => (float[] y) { y = Det(x) }"))
