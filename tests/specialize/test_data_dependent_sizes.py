"""Sizes that data decides, and models that specialise on the values of their inputs."""

import itertools
import pickle

import numpy as np
import pytest

import tensorkiln as kiln
from tests.support.onnx_models import assert_same, compiled, model, noise

LEAST, MOST = -(2**63), 2**63 - 1


@pytest.fixture
def saved(tmp_path):
    """One compilation, which cannot make another."""

    def save(text, **constants):
        compiled(model(text, **constants)).save(tmp_path / "m.kiln")
        return kiln.load(tmp_path / "m.kiln", threads=2)

    return save


@pytest.mark.parametrize("step", [1, 2, -1])
def test_slices_by_data(saved, step):
    text = (
        "(float[n] x, int64[1] a, int64[1] b) => (float[?] y) { y = Slice(x, a, b, axes, steps) }"
    )
    built, x = saved(text, axes=[0], steps=[step]), noise(6)
    for a, b in itertools.product((LEAST, -7, -2, 0, 3, 6, MOST), repeat=2):
        start = max(a, -6)  # unlike Python, ONNX clamps it to the first element going backwards
        assert_same([built(x, [a], [b])], [x[start:b:step]])


def test_reshape(saved):
    built = saved(
        """(float[n,6] x, int64[3] shape) => (float[?,?,?] y, float[?,?,1] z) {
        y = Reshape(x, shape)
        z = ReduceMax(y, last)
    }""",
        last=[-1],
    )
    x = noise(4, 6)
    for shape, meant in [([2, 3, 4],) * 2, ([0, -1, 2], [4, 3, 2]), ([-1, 0, 1], [4, 6, 1])]:
        assert_same(built(x, shape), [x.reshape(meant), x.reshape(meant).max(2, keepdims=True)])
    for shape in ([5, 5, 1], [-1, -1, 2], [-2, -3, 4], [1, 24, 0], [5, -1, 1], [2**32, 2**32, 24]):
        with pytest.raises(kiln.InputError, match='"Reshape:y"'):
            built(x, shape)


def test_a_size_that_the_model_computes(saved):
    built = saved(
        """(int64[b] lengths, float[b,8] x) => (float[b,?,70] y) {
        longest = ReduceMax<keepdims=0>(lengths)
        steps = Range(zero, longest, one)
        column = Unsqueeze(lengths, second)
        inside = Less(steps, column)
        mask = Cast<to=1>(inside)
        length = Unsqueeze(longest, first)
        batch = Shape<end=1>(x)
        shape = Concat<axis=0>(batch, length, second)
        masks = Reshape(mask, shape)
        rows = Unsqueeze(x, second)
        masked = Mul(rows, masks)
        y = MatMul(masked, w)
    }""",
        **{"zero": 0, "one": 1, "first": [0], "second": [1], "w": noise(8, 70)},
    )
    for lengths in ([3, 1], [900, 20, 4], [1], [5]):
        x, mask = noise(len(lengths), 8), np.arange(max(lengths)) < np.array(lengths)[:, None]
        assert_same([built(lengths, x)], [x[:, None] * mask[..., None] @ noise(8, 70)])


def test_expand_tile_and_pad(saved):
    built = saved("""(float[n,1] x, int64[2] shape, int64[2] repeats, int64[4] pads)
                     => (float[?,?] y) {
        wide = Expand(x, shape)
        tiled = Tile(wide, repeats)
        y = Pad(tiled, pads)
    }""")
    x = noise(3, 1)
    wanted = np.pad(np.tile(x, (2, 12)), [(1, 0), (0, 2)])[:, 1:]
    assert_same([built(x, [1, 4], [2, 3], [1, -1, 0, 2])], [wanted])
    assert built(x, [3, 0], [1, 5], [0] * 4).shape == (3, 0)
    for arguments, node in [
        (([2, 4], [1, 1], [0] * 4), "Expand"),
        (([3, -1], [1, 1], [0] * 4), "Expand"),
        (([3, 2**33], [1, 2**31], [0] * 4), "Tile"),
        (([3, 1], [1, 1], [MOST, 0, MOST, 0]), "Pad"),
        (([3, 1], [1, 1], [-9, 0, 0, 0]), "Pad"),
    ]:
        with pytest.raises(kiln.InputError, match=f'"{node}:'):
            built(x, *arguments)


def test_a_size_too_large_to_allocate_is_an_error(saved):
    built = saved("""(int64[2] shape) => (float[?,?] y) {
        zeros = ConstantOfShape(shape)
        y = Softmax(zeros)
    }""")
    for shape in ([2**20, 2**21], [2**30, 2**30], [MOST, 2], [-1, 2]):
        with pytest.raises(kiln.InputError):
            built(shape)
    assert built([1, 2]).tolist() == [[0.5, 0.5]]


def test_ranges_of_floats(saved):
    built = saved("(float a, float b, float c) => (float[?] y) { y = Range(a, b, c) }")
    assert built(1.0, 2.0, 0.25).tolist() == [1, 1.25, 1.5, 1.75] and not built(3, 2, 1).size
    for arguments in ((0, 1, 0), (0, np.inf, 1), (0, np.nan, 1)):
        with pytest.raises(kiln.InputError, match='"Range:y"'):
            built(*map(float, arguments))


def test_a_size_from_data_may_be_a_one_that_broadcasts(saved):
    text = """(int64 a, int64 b) => (int64[?] y) {
        left = Range(zero, a, one)
        right = Range(one, b, one)
        y = Add(left, right)
    }"""
    built = compiled(model(text, zero=0, one=1))
    assert [built(*ends).tolist() for ends in ((2, 3), (3, 2), (1, 4))] == [
        [1, 3],
        [1, 2, 3],
        [1, 2, 3],
    ]
    with pytest.raises(kiln.InputError, match="cannot broadcast sizes 2 and 3"):
        built(2, 4)
    assert saved(text, zero=0, one=1)(3, 2).tolist() == [1, 2, 3]


def test_an_input_that_decides_an_axis_specialises_once_for_each_value(monkeypatch, tmp_path):
    proto = model("""(float[n,3] x, int64[?] axes, int64[1] shift) => (float[?] y) {
        moved = Add(axes, shift)
        y = ReduceSum<keepdims=0>(x, moved)
    }""")
    built, x = compiled(proto), noise(2, 3)
    assert [tensor.name for tensor in built.inputs] == ["x", "axes", "shift"]
    assert_same([built(x, [0], [1]), built(x, [0, 1], [0])], [x.sum(1), x.sum()])
    with pytest.raises(kiln.InputError, match="axis 2 is out of range"):
        built(x, [1], [1])
    assert_same([pickle.loads(pickle.dumps(built))(x, [0], [0])], [x.sum(0)])
    with pytest.raises(kiln.UnsupportedError, match=r'"ReduceSum:y".*"axes", "shift" with `const'):
        built.save(tmp_path / "m.kiln")
    compiled(proto, constants={"axes": [0], "shift": [0]}).save(tmp_path / "m.kiln")
    monkeypatch.setattr("tensorkiln.specialize.recipe.Recipe.artifact", None)
    assert_same([built(noise(9, 3), [0], [1])], [noise(9, 3).sum(1)])


def test_an_axis_that_large_data_decides_is_refused():
    proto = model("""(float[2,3] x, float[1000] z) => (float[?] y) {
        axes = ArgMax(z)
        y = ReduceSum(x, axes)
    }""")
    with pytest.raises(kiln.UnsupportedError, match="input axes depends on run-time data"):
        compiled(proto)
