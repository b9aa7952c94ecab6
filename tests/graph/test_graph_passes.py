"""Batch normalisation folds into weights when, and only when, that changes no result."""

import numpy as np
import pytest

from tensorkiln.graph.passes import fold_batch_norms
from tests.support.onnx_models import assert_same, compiled, imported, model, noise

STATISTICS = dict(zip(["scale", "shift", "mean", "var"], noise(4, 6) + 2))
NORM = "BatchNormalization<epsilon=0.25>(p, scale, shift, mean, var)"


def operators(proto, feed):
    """What is left after the pass, once the compiled result is found to equal the unfolded one."""
    expected = [value.array for value in imported(proto, constants=feed).outputs.values()]
    assert_same(list(compiled(proto).run(feed).values()), expected)
    return [call.op.__name__ for call in fold_batch_norms(imported(proto)).calls()]


@pytest.mark.parametrize(
    ("product", "weights", "name"),
    [
        ("Conv<pads=[1,1]>(x, w)", (6, 4, 3), "conv"),
        ("Conv<group=2>(x, w, b)", (6, 2, 3), "conv"),
        ("ConvTranspose<strides=[2], group=2>(x, w, b)", (4, 3, 3), "conv_transpose"),
        ("Gemm<alpha=2.0, beta=0.5>(x, w, b)", (4, 6), "gemm"),
        ("Gemm<transB=1, beta=0.0>(x, w, b)", (6, 4), "gemm"),
    ],
)
def test_folds(product, weights, name):
    shape = (2, 4, 7)[: len(weights)]
    text = f"(float{list(shape)} x) => (y) {{ p = {product} n = {NORM} y = Relu(n) }}"
    proto = model(text, w=noise(*weights), b=noise(6), **STATISTICS)
    assert operators(proto, {"x": noise(*shape)}) == [name, "relu"]


def test_two_in_a_row_fold_and_keep_their_names():
    first = NORM.replace("(p", "(g")
    text = f"(float[2,4] x) => (y) {{ [a] g = Gemm(x, w) [b] p = {first} [c] y = {NORM} }}"
    proto = model(text, w=noise(4, 6), **STATISTICS)
    assert operators(proto, {"x": noise(2, 4)}) == ["gemm"]
    assert fold_batch_norms(imported(proto)).calls()[0].origins == ("a", "b", "c")


@pytest.mark.parametrize("outputs", ["y, p", "y, other"])
def test_a_product_with_another_reader_stays(outputs):
    text = f"(float[2,4] x) => ({outputs}) {{ p = Gemm(x, w) y = {NORM} other = Relu(p) }}"
    proto = model(text, w=noise(4, 6), **STATISTICS)
    assert "batch_norm" in operators(proto, {"x": noise(2, 4)})


def test_weights_that_come_at_run_time_stay():
    proto = model(
        f"(float[2,4] x, float[4,6] w) => (y) {{ p = Gemm(x, w) y = {NORM} }}", **STATISTICS
    )
    assert operators(proto, {"x": noise(2, 4), "w": noise(4, 6)}) == ["gemm", "batch_norm"]


def test_an_infinite_gain_stays():
    statistics = STATISTICS | {"var": np.full(6, -0.25, np.float32)}
    text = f"(float[2,4] x) => (y) {{ p = Gemm(x, w) y = {NORM} }}"
    proto = model(text, w=noise(4, 6), **statistics)
    assert operators(proto, {"x": noise(2, 4)}) == ["gemm", "batch_norm"]
