import subprocess
import sys

import kiln_ext
import numpy as np
import onnx
import pytest
from kiln_ext import IntVec, NDSubClass

import tensorkiln as kiln
from tensorkiln import te

MODEL = """
<ir_version: 10, opset_import: ["" : 21, "kiln_ext" : 1]>
main (float[n, 8] x, float[8, 8] w) => (float[n, 8] y) {
    [product] p = MatMul(x, w)
    [swish] s = kiln_ext.Swish<beta = 1.5>(p)
    [sort] t = kiln_ext.SortRows<descending = 1>(s)
    [step] y = kiln_ext.SmoothStep(t)
}
"""


def test_a_closure():
    add_ten = kiln_ext.bind_add(10)
    assert (add_ten(11), add_ten(0.5), kiln_ext.bind_add(-1)(1)) == (21, 10.5, 0)
    with pytest.raises(kiln.ExtensionError, match=r"argument 1 must be int\|float, not str"):
        add_ten("one")
    with pytest.raises(OverflowError, match="64 bits"):
        add_ten(2**63 - 1)


def test_a_sum_that_is_built_in_c():
    a, b = te.var("a"), te.var("b")
    assert kiln.ir.structural_equal(kiln_ext.sym_add(a, b), a + b)
    assert not kiln.ir.structural_equal(kiln_ext.sym_add(a, a), a + b)


def test_an_object():
    vector = kiln_ext.ivec_create(1, 2, 3)
    assert isinstance(vector, IntVec)
    assert (vector[0], vector[-1], kiln_ext.ivec_get(vector, 1), len(vector)) == (1, 3, 2, 3)
    assert list(vector) == [1, 2, 3] and list(IntVec()) == []
    for index in (3, -4):
        with pytest.raises(IndexError, match=f"index {index} is outside an IntVec of size 3"):
            vector[index]
    with pytest.raises(kiln.ExtensionError, match=r"must be kiln_ext.IntVec, not kiln_ext.NDSub"):
        kiln_ext.ivec_get(NDSubClass.create(1), 0)


def test_c_calls_back():
    vector = IntVec(1, 2, 3)
    assert list(kiln_ext.ivec_map(vector, lambda x: -x)) == [-1, -2, -3]
    assert list(kiln_ext.ivec_map(vector, "kiln_ext.square")) == [1, 4, 9]
    assert list(kiln_ext.ivec_map(vector, kiln_ext.bind_add(10))) == [11, 12, 13]
    with pytest.raises(ZeroDivisionError):
        kiln_ext.ivec_map(vector, lambda x: 1 // (x - 2))


def test_a_tensor_with_a_field():
    assert (NDSubClass.create(3) + NDSubClass.create(5)).additional_info == 8
    total = NDSubClass.create(3, [1, 2]) + NDSubClass.create(5, [10, 20])
    assert isinstance(total, NDSubClass) and total.additional_info == 8
    assert np.from_dlpack(total).tolist() == [11, 22]
    x = te.placeholder((2,))
    assert kiln.build([x], te.compute((2,), lambda i: x[i] * 2))(total).tolist() == [22, 44]
    with pytest.raises(ValueError, match="one shape"):
        total + NDSubClass.create(1)


def test_operators(tmp_path):
    random = np.random.default_rng(0)
    feed = {"x": random.standard_normal((5, 8), "f"), "w": random.standard_normal((8, 8), "f") / 3}
    product = feed["x"] @ feed["w"]
    t = np.sort(product / (1 + np.exp(-1.5 * product)))[:, ::-1].clip(0, 1)
    expected = t * t * (3 - 2 * t)

    model = kiln.compile(onnx.parser.parse_model(MODEL))
    np.testing.assert_allclose(model.run(feed)["y"], expected, atol=1e-5)
    assert any({"product", "swish"} <= set(call.nodes) for call in model.profile(feed))

    # A new process finds the package through its entry point.
    model.save(tmp_path / "model.kiln")
    np.savez(tmp_path / "feed.npz", **feed)
    command = [sys.executable, "-m", "tensorkiln", "run", "model.kiln", "feed.npz", "-o", "y.npy"]
    subprocess.run(command, cwd=tmp_path, check=True)
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), expected, atol=1e-5)
