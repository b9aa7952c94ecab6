import pickle
import subprocess
import sys

import numpy as np
import onnx
import pytest

import tensorkiln as kiln
from tests.support.batch_data import noise, onnx_model


@pytest.fixture(scope="module")
def model():
    return kiln.compile(onnx_model())


def objects(*rows):
    column = np.empty(len(rows), object)
    column[:] = rows
    return column


def test_it_needs_neither_ray_nor_arrow():
    code = (
        "import sys; sys.modules.update(ray=None, pyarrow=None); from tensorkiln import Predictor"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_model_or_a_path(model, tmp_path):
    onnx.save(onnx_model(), tmp_path / "m.onnx")
    model.save(tmp_path / "m.kiln")
    x = noise(70, 6)
    for source in (pickle.loads(pickle.dumps(model)), tmp_path / "m.onnx", f"{tmp_path}/m.kiln"):
        found = kiln.Predictor(source, threads=1)({"x": x, "id": np.arange(70), "other": x})
        assert list(found) == ["id", "y"]
        np.testing.assert_array_equal(found["y"], model(x), strict=True)


def test_columns_are_renamed_stacked_and_cast_exactly(model):
    x = np.arange(12).reshape(2, 6)
    predictor = kiln.Predictor(model, columns={"x": "pixels"}, ids="key")
    found = predictor({"pixels": objects(*x), "key": objects("a", None)})
    assert list(found["key"]) == ["a", None]
    np.testing.assert_array_equal(found["y"], model(x.astype(np.float32)))


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"z": noise(2, 6)}, 'column "x" is missing; the columns are "z"'),
        ({"x": noise(2, 5)}, r'column "x" has rows of shape \[5\]'),
        ({"x": noise(2, 2, 3)}, r"rows of shape \[2, 3\]"),
        ({"x": objects(noise(6), noise(5))}, 'rows of column "x" differ'),
        ({"x": objects(noise(6), None)}, 'column "x" holds nulls'),
        ({"x": np.full((2, 6), 0.1)}, "float64, and its value 0.1 would change"),
        ({"x": np.full((2, 6), 2**24 + 1)}, "16777217 would change"),
        ({"x": np.full((2, 6), "1")}, "does not fit"),
        ({"x": noise(2, 6), "id": np.arange(3)}, "differ in their number of rows"),
    ],
)
def test_bad_columns(model, batch, message):
    with pytest.raises(kiln.InputError, match=message):
        kiln.Predictor(model)(batch)


def test_rounding_is_for_floats_that_stay_finite(model):
    predictor = kiln.Predictor(model, round_floats=True)
    x = np.array([[0.1] * 6, [np.nan] * 6])
    np.testing.assert_array_equal(predictor({"x": x})["y"], model(x.astype(np.float32)))
    with pytest.raises(kiln.InputError, match="would change"):
        predictor({"x": np.full((1, 6), 1e300)})


def test_integers_must_fit():
    model = kiln.compile(onnx_model("(int32[n, 1] x) => (y) { y = Neg(x) }"))
    predictor = kiln.Predictor(model, round_floats=True)
    assert predictor({"x": np.array([1.0, -2.0])})["y"].tolist() == [[-1], [2]]
    for value in (1.5, np.nan, 2**31, np.uint32(2**31)):
        with pytest.raises(kiln.InputError, match="would change"):
            predictor({"x": np.array([value])})


@pytest.mark.parametrize(("size", "body"), [(4, "Neg"), (1, "Neg"), (1, "Squeeze")])
def test_a_fixed_batch_size(size, body):
    model, x = (
        kiln.compile(onnx_model(f"(float[{size}, 6] x) => (y) {{ y = {body}(x) }}")),
        noise(7, 6),
    )
    np.testing.assert_array_equal(kiln.Predictor(model)({"x": x})["y"], -x if body == "Neg" else x)
    with pytest.raises(kiln.InputError, match=f"fixed at {size}"):
        kiln.Predictor(model, batch_size=5)


def test_tensors_that_have_no_rows():
    text = "(float[n, k] x) => (y, t, s) { y = Neg(x) t = Transpose(x) s = ReduceSum(x) }"
    model = kiln.compile(onnx_model(text))
    assert list(kiln.Predictor(model, outputs=["y"])({"x": noise(3, 3)})) == ["y"]
    for name in "ts":
        with pytest.raises(kiln.InputError, match=f'output "{name}".* no row for each'):
            kiln.Predictor(model, outputs=[name])
    scaled = kiln.compile(onnx_model("(float[n] x, float a) => (y) { y = Mul(x, a) }"))
    with pytest.raises(kiln.InputError, match=r'input "a".* pin it'):
        kiln.Predictor(scaled)
