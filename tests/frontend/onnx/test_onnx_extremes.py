"""Values at which a textbook formula goes wrong: NaN, overflow, cancellation and wide integers."""

import math

import numpy as np
import pytest

import tensorkiln as kiln
from tests.support.onnx_models import assert_same, check, compiled, model, noise

NAN, BIG = np.nan, 2**60 + 1
POOL = "<kernel_shape=[2], pads=[0,1]>(x)"


@pytest.mark.parametrize(
    ("kind", "body", "x", "y"),
    [
        ("float", "Clip(x, zero, one)", [NAN, 2], [NAN, 1]),
        ("float", "Max(zero, x, one)", [NAN, 2], [NAN, 2]),
        ("float", "Min(x, zero)", [NAN, 2], [NAN, 0]),
        ("float", "HardSigmoid(x)", [NAN, 9], [NAN, 1]),
        ("float", f"MaxPool{POOL}", [1, NAN, 3, 2], [NAN, NAN, 3, 2]),
        ("float", "GlobalMaxPool(x)", [1, NAN, 3], [NAN]),
        ("float", "Gelu(x)", [NAN, np.inf, -1e30, 1e30], [NAN, np.inf, 0, 1e30]),
        ("float", "Mean(x, x)", [3e38], [3e38]),
        ("float", "ReduceL2(x)", [3e30, 4e30], [5e30]),
        ("float", "LpNormalization(x)", [3e-30, 4e-30], [0.6, 0.8]),
        ("float", f"LpPool{POOL}", [3e30, 4e30], [5e30, 4e30]),
        ("float", "Pow(x, odd)", [-1], [-1]),
        ("float", "LogSoftmax(x)", [1, 1, -np.inf], [-math.log(2), -math.log(2), -np.inf]),
        ("float", "LogSoftmax(x)", [1, NAN], [NAN, NAN]),
        ("int32", "ReduceMean(x)", [2**31 - 1, 2**31 - 3], [2**31 - 2]),
        ("int32", "ReduceL2(x)", [300000, 400000], [500000]),
        ("int32", "ReduceSum(x)", [2**31 - 1, 1], [-(2**31)]),
        ("int8", "Abs(x)", [-128], [-128]),
        ("int8", f"MaxPool{POOL}", [-128, -5], [-5, -5]),
        ("int64", "Shrink<bias=2.0>(x)", [BIG, -BIG, 0], [BIG - 2, 2 - BIG, 0]),
        ("int64", "Gemm<alpha=3.0>(x, unit)", [BIG], [3 * BIG]),
    ],
)
def test_the_right_value(kind, body, x, y):
    constants = {"zero": 0.0, "one": 1.0, "odd": 2**24 + 1, "unit": [[1]]}
    proto = model(f"({kind}[1,1,{len(x)}] x) => (y) {{ y = {body} }}", 29, **constants)
    dtype = "float32" if kind == "float" else kind
    check(proto, {"x": np.array([[x]], dtype)}, expect=lambda x: np.array([[y]], dtype))


def test_gelu_keeps_the_digits_of_its_tail():
    x = np.linspace(-7, 16, 4001, dtype=np.float32)
    exact = np.array([v * math.erfc(-v / math.sqrt(2)) / 2 for v in x.tolist()])
    y = compiled(model("(float[n] x) => (y) { y = Gelu(x) }"))(x)
    np.testing.assert_allclose(y, exact, rtol=5e-4)
    np.testing.assert_allclose(y, exact, rtol=2e-7, atol=2.5e-7)


def test_log_softmax_keeps_the_digits_of_a_near_certainty():
    y = compiled(model("(float[2] x) => (y) { y = LogSoftmax(x) }"))(np.float32([0, -30]))
    np.testing.assert_allclose(y, [-math.exp(-30), -30], rtol=1e-6)


def test_float16_softmax_of_a_row_whose_sum_is_beyond_float16():
    y = compiled(model("(float16[n] x) => (y) { y = Softmax(x) }"))(np.zeros(2**17, np.float16))
    assert (y == 2.0**-17).all()


def test_bit_casts_keep_the_bits_of_16_bit_floats():
    text = """(uint16[n] x) => (h, y) {
        h = BitCast<to=10>(x) b = BitCast<to=16>(h) y = BitCast<to=5>(b)
    }"""
    x = np.arange(2**16, dtype=np.uint16)
    assert all(y.tobytes() == x.tobytes() for y in compiled(model(text, 26))(x))
    with pytest.raises(kiln.ModelError, match="width differs"):
        compiled(model("(float[2] x) => (y) { y = BitCast<to=7>(x) }", 26))


def test_an_overhanging_average_counts_padding_only_and_is_refused_if_dilated():
    def pool(dilation, size=6):
        options = f"kernel_shape=[3], strides=[2], pads=[1,1], dilations=[{dilation}]"
        body = f"y = AveragePool<{options}, ceil_mode=1, count_include_pad=1>(x)"
        return compiled(model(f"(float[1,1,{size}] x) => (y) {{ {body} }}"))

    assert_same([pool(1)(np.float32([[[1, 2, 3, 4, 5, 6]]]))], [np.float32([[[1, 3, 5, 3]]])])
    with pytest.raises(kiln.UnsupportedError, match="no agreed divisor"):
        pool(2)
    run = pool(2, "n")
    assert_same([run(np.float32([[[1, 2, 3]]]))], [np.float32([[[2 / 3]]])])
    with pytest.raises(kiln.InputError, match="no agreed divisor"):
        run(noise(1, 1, 6))


def test_a_group_index_is_checked():
    text = "(float[m,3] x, int32[m,1] i) => (y) { y = GroupedMatMul(x, w, i) }"
    run, x = compiled(model(text, 29, w=noise(2, 3, 5))), noise(1, 3)
    assert_same([run(x, np.int32([[1]]))], [(x @ noise(2, 3, 5)[1])[None]])
    for group in (-1, 2):
        with pytest.raises(kiln.InputError, match=f"group {group} is out of range"):
            run(x, np.int32([[group]]))


def test_attention_with_three_types():
    text = """(float16[1,2,3,8] q, float16[1,2,5,8] k, double[1,2,5,8] v, int8[3,5] m)
              => (y, keys, values) { y, keys, values = Attention(q, k, v, m) }"""
    q, k, v = (
        np.float16(noise(1, 2, 3, 8)),
        np.float16(noise(1, 2, 5, 8)),
        np.float64(noise(1, 2, 5, 8)),
    )
    mask = np.int8(noise(3, 5) * 3)
    powers = np.exp(np.float64(q) @ k.swapaxes(2, 3) / 8**0.5 + mask)
    y = np.float16(powers / powers.sum(3, keepdims=True) @ v)
    assert_same(compiled(model(text, 23))(q, k, v, mask), [y, k, v], 1e-3)
