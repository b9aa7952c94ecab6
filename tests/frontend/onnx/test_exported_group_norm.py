"""PyTorch's GroupNorm is an instance norm between two reshapes, which must cost no divisions."""

import numpy as np
import pytest

import tensorkiln as kiln
from tests.support.networks import parse, weights
from tests.support.onnx_models import imported
from tests.support.realistic.net_oracle import Expected


def group_norm(groups, dtype="float32"):
    """After a convolution without padding, so that the sizes are sums."""
    name = {"float32": "float", "float16": "float16"}[dtype]
    text = f"""({name}[n, 4, h, w] x) => ({name}[n, 12, a, b] y) {{
        image = Conv<kernel_shape=[3, 3], strides=[1, 1], dilations=[1, 1], pads=[0, 0, 0, 0],
            group=1>(x, filters)
        grouped = Reshape(image, by_group)
        normal = InstanceNormalization<epsilon=0.001>(grouped, gain, shift)
        shape = Shape(image)
        y = Reshape(normal, shape)
    }}"""
    learned = weights(filters=(12, 4, 3, 3), gain=groups, shift=groups)
    return parse(text, by_group=[0, groups, -1], **{n: x.astype(dtype) for n, x in learned.items()})


# Eight groups cut through channels.
@pytest.mark.parametrize(
    ("groups", "dtype"), [(1, "float32"), (4, "float32"), (4, "float16"), (8, "float32")]
)
def test_results(groups, dtype):
    model = group_norm(groups, dtype)
    compiled = kiln.compile(model, threads=2)
    for shape in [(2, 4, 9, 12), (1, 4, 3, 4), (1, 4, 130, 200)]:
        feed = {"x": weights(x=shape)["x"].astype(dtype)}
        assert Expected(model.graph, feed).mismatch(compiled.run(feed)) is None


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_reshapes_go(dtype):
    names = [call.op.__name__ for call in imported(group_norm(4, dtype)).calls()]
    assert "group_norm" in names and "reshape" not in names


def test_a_large_mean_and_an_outlier_cost_no_digits():
    text = "(float[n, 2, h, w] x) => (y) { y = InstanceNormalization(x, gain, shift) }"
    x = weights(x=(1, 2, 150, 70))["x"]
    x /= x.std()
    x[0, 0] += 1000
    x[0, 1, 0, 0] = 1e4
    y = kiln.compile(parse(text, gain=np.ones(2, "f"), shift=np.zeros(2, "f")))(x)
    wide = x.astype("d")
    exact = (wide - wide.mean((2, 3), keepdims=True)) / wide.std((2, 3), keepdims=True)
    np.testing.assert_allclose(y, exact, rtol=2e-5, atol=3e-4)


def test_a_round_trip_still_checks_its_sizes():
    text = "(float[n] x) => (y) { pairs = Reshape(x, two) s = Shape(x) y = Reshape(pairs, s) }"
    compiled = kiln.compile(parse(text, two=[-1, 2]))
    assert compiled(np.arange(4, dtype="f")).tolist() == [0, 1, 2, 3]
    with pytest.raises(kiln.InputError, match='"pairs"'):
        compiled(np.arange(3, dtype="f"))
