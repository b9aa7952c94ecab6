"""The com.microsoft operators on bytes, against numpy."""

import numpy as np
import pytest

import tensorkiln as kiln
from tests.support.microsoft_models import (
    attend,
    by_heads,
    causal,
    feed_of,
    for_all_sizes,
    ints,
    run,
)
from tests.support.onnx_models import assert_same, noise

signs = pytest.mark.parametrize("dtype", ["uint8", "int8"])


def octets(dtype, *shape, seed=0):
    return np.random.default_rng([seed, *shape]).integers(0, 256, shape).astype(dtype)


def point(dtype, above_lowest):
    return np.array(np.iinfo(dtype).min + above_lowest, dtype)


def tensor(dtype, *shape, scale=0.0213, zero=117):
    """Bytes, a scale and a zero point."""
    return [octets(dtype, *shape, seed=zero), np.array(scale, "float32"), point(dtype, zero)]


def by_column(dtype, *shape):
    columns = (*shape[:-2], shape[-1])
    scales = (noise(*columns) + 2) / 1000
    return [octets(dtype, *shape), scales, octets("uint8", *columns).astype(dtype) // 16]


def real(q, scale, zero):
    return (q.astype("float64") - (0 if zero is None else zero)) * scale


def quantized(y, scale, zero):
    limits = np.iinfo(zero.dtype)
    return np.clip(np.rint(y / scale) + zero, limits.min, limits.max).astype(zero.dtype)


def rounded(x):
    """What is left of floats after dynamic quantisation."""
    low, high = x.min(initial=0), x.max(initial=0)
    scale = (high - low) / 255 or 1
    zero = np.rint(-low / scale).astype("uint8")
    return real(quantized(x, scale, zero), scale, zero)


def result(dtype, scale=0.0171, zero=101):
    return [np.array(scale, "float32"), point(dtype, zero)]


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x, axes):
    return np.exp(x) / np.exp(x).sum(axes, keepdims=True)


def windows(x, size, axes):
    return np.lib.stride_tricks.sliding_window_view(x, (size, size), axes)


def padded(x):
    return np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])


UNARY = [
    ("QLinearSigmoid", {}, sigmoid),
    ("QLinearLeakyRelu", {"alpha": 0.31}, lambda x: np.maximum(x, 0.31 * x)),
    ("QLinearSoftmax", {"opset": 13, "axis": 2}, lambda x: softmax(x, 2)),
    ("QLinearSoftmax", {"opset": 12, "axis": 2}, lambda x: softmax(x, (2, 3))),
    ("QLinearReduceMean", {"axes": [1, -1], "keepdims": 0}, lambda x: x.mean((1, 3))),
    ("QLinearGlobalAveragePool", {}, lambda x: x.mean((2, 3), keepdims=True)),
    ("QLinearGlobalAveragePool", {"channels_last": 1}, lambda x: x.mean((1, 2), keepdims=True)),
    (
        "QLinearAveragePool",
        {"kernel_shape": [2, 2], "strides": [2, 1]},
        lambda x: windows(x, 2, (2, 3)).mean((4, 5))[:, :, ::2],
    ),
    (
        "QLinearAveragePool",
        {"kernel_shape": [3, 3], "pads": [1] * 4, "count_include_pad": 1, "channels_last": 1},
        lambda x: windows(padded(x), 3, (1, 2)).mean((4, 5)),
    ),
    (
        "QLinearAveragePool",
        {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1, "count_include_pad": 1},
        lambda x: windows(np.insert(x, 4, 0, axis=2), 3, (2, 3)).mean((4, 5))[:, :, ::2, ::2],
    ),
]


@signs
@pytest.mark.parametrize(("op_type", "attributes", "function"), UNARY)
def test_unary(op_type, attributes, function, dtype):
    x = tensor(dtype, 2, 3, 4, 5)
    y = result(dtype, 1 / 256, 0) if op_type == "QLinearSoftmax" else result(dtype)
    assert_same(run(op_type, x + y, **attributes), [quantized(function(real(*x)), *y)])


@signs
@pytest.mark.parametrize(("op_type", "function"), [("Add", np.add), ("Mul", np.multiply)])
def test_binary_operators_broadcast_and_saturate(op_type, function, dtype):
    a, b, y = tensor(dtype, 4, 1, 9), tensor(dtype, 3, 1, scale=0.01337, zero=90), result(dtype)
    b[2] = None if op_type == "Mul" else b[2]
    expected = quantized(function(real(*a), real(*b)), *y)
    assert expected.max() == np.iinfo(dtype).max
    assert_same(run(f"QLinear{op_type}", a + b + y), [expected])


@signs
def test_where_and_concat(dtype):
    a, b, y = tensor(dtype, 3, 7), tensor(dtype, 1, 7, scale=0.01337, zero=90), result(dtype)
    chosen = noise(3, 1) > 0
    expected = quantized(np.where(chosen, real(*a), real(*b)), *y)
    assert_same(run("QLinearWhere", [chosen, *a, *b, *y]), [expected])
    expected = quantized(np.concatenate([real(*a), real(*b)]), *y)
    assert_same(run("QLinearConcat", y + a + b, axis=-2), [expected])


@signs
def test_images_with_channels_last(dtype):
    x, y = tensor(dtype, 1, 5, 6, 3), result(dtype, 0.171)
    w, scales, bias = octets("int8", 4, 3, 3, 3) // 2, (noise(4) + 2) / 200, ints([9, -700, 0, 50])
    sums = np.einsum("nhwcij,mcij->nhwm", windows(padded(real(*x)), 3, (1, 2)), w)
    inputs = [*x, w, scales, np.zeros(4, "int8"), *y, bias]
    expected = quantized((sums + bias * x[1]) * scales, *y)
    assert_same(run("QLinearConv", inputs, pads=[1] * 4, channels_last=1), [expected])
    expected = windows(x[0], 2, (1, 2)).max((4, 5))
    assert_same(run("NhwcMaxPool", x[:1], kernel_shape=[2, 2]), [expected])


@pytest.mark.parametrize("dtype", ["int8", "uint16"])
def test_quantize_and_dequantize(dtype):
    x, scales, zeros = noise(3, 4), np.float32([0.01, 0.002, 1e-5]), np.array([3, 0, 99], dtype)
    q = quantized(x.T, scales, zeros).T
    assert_same(run("QuantizeLinear", [x, scales, zeros], axis=0), [q])
    expected = real(q.T, scales, zeros).T.astype("float32")
    assert_same(run("DequantizeLinear", [q, scales, zeros], axis=0), [expected])


@pytest.mark.parametrize(
    ("left", "right", "turned", "is_float"),
    [("uint8", "int8", 1, False), ("uint8", "uint8", 0, True), ("int8", "int8", 0, False)],
)
def test_gemm(left, right, turned, is_float):
    a, b, c = tensor(left, 3, 10), by_column(right, 10, 4), ints([900, -7000, 0, 50])
    b[0] //= 2
    y = [] if is_float else result(left)
    exact = 0.7 * (real(*a) @ real(*b) + c * a[1] * b[1])
    if turned:
        a[0], b[0] = a[0].T, b[0].T
    results = run("QGemm", [*a, *b, c, *y], alpha=0.7, transA=turned, transB=turned)
    assert_same(results, [exact.astype("float32") if is_float else quantized(exact, *y)])


@signs
def test_products_with_float_results(dtype):
    a, b, bias = tensor("uint8", 2, 3, 10), by_column(dtype, 10, 4), noise(4)
    expected = np.float32(real(*a) @ real(*b) + bias)
    inputs = [a[0], b[0], a[1], b[1], a[2], b[2], bias]
    assert_same(run("MatMulIntegerToFloat", inputs), [expected])
    product = for_all_sizes("DynamicQuantizeMatMul", [noise(3, 10), *b, bias], 1, {0: ("n", 10)})
    for x in (noise(3, 10), noise(2, 10) + 2, noise(1, 10) * 0, noise(0, 10)):
        expected = np.float32(rounded(x) @ real(*b) + bias)
        assert_same(list(product.run(feed_of([x, *b, bias])).values()), [expected])


@signs
def test_attention(dtype):
    x, w, bias = tensor("uint8", 2, 3, 8), by_column(dtype, 8, 24), noise(24)
    past, mask = noise(2, 2, 2, 2, 4), ints([[1, 1, 1, 1, 1], [1, 0, 1, 1, 1]])
    q, *new = (by_heads(part, 2) for part in np.split(real(*x) @ real(*w) + bias, 3, axis=2))
    present = np.concatenate([past, new], axis=3)
    expected = attend(q, *present, causal(3, 5) + np.where(mask, 0, -1e4)[:, None, None])
    inputs = [x[0], w[0], bias, x[1], w[1], mask, x[2], w[2], past]
    results = run("QAttention", inputs, 2, num_heads=2, unidirectional=1)
    assert_same(results, [np.float32(expected), np.float32(present)])


@signs
def test_embeddings(dtype):
    shapes = [(9, 8), (5, 8), (2, 8), (8,), (8,)]
    parts = [
        tensor(dtype, *shape, scale=0.01 + n / 99, zero=99 + n) for n, shape in enumerate(shapes)
    ]
    words, positions, segments, gamma, beta = (real(*part) for part in parts)
    ids, kinds, mask = ints([[8, 0, 3]]), ints([[0, 1, 1]]), ints([[1, 1, 0]])
    total = words[ids] + positions[:3] + segments[kinds]
    normal = (total - total.mean(2, keepdims=True)) / total.std(2, keepdims=True)
    tables, scales, zeros = zip(*parts)
    results = run("QEmbedLayerNormalization", [ids, kinds, *tables, mask, *scales, *zeros], 2)
    assert_same(results, [np.float32(normal * gamma + beta), ints([2])])


def lstm(x, w, r, bias, h, c, peepholes):
    rows, (pi, po, pf) = [], np.split(peepholes, 3)
    for given in rounded(x) @ w + sum(np.split(bias, 2)):
        i, o, f, g = np.split(given + rounded(h) @ r, 4, axis=1)
        c = sigmoid(f + pf * c) * c + sigmoid(i + pi * c) * np.tanh(g)
        h = sigmoid(o + po * c) * np.tanh(c)
        rows.append(h)
    return np.float32(rows), np.float32(h), np.float32(c)


@pytest.mark.parametrize(("dtype", "per_column"), [("int8", True), ("uint8", False)])
def test_lstm(dtype, per_column):
    w, r = by_column(dtype, 2, 5, 12), by_column(dtype, 2, 3, 12)
    for parts in (w, r):
        parts[1:] = [parts[1], parts[2] * 0] if per_column else [x[:, 0] for x in parts[1:]]
    x, bias, peepholes = noise(4, 2, 5), noise(2, 24), noise(2, 9)
    h, c = noise(2, 2, 2, 3)
    ways = []
    for n, order in enumerate((1, -1)):
        matrices = (real(*(part[n] for part in parts)) for parts in (w, r))
        rows, *last = lstm(x[::order], *matrices, bias[n], h[n], c[n], peepholes[n])
        ways.append([rows[::order], *last])
    inputs = [x, w[0], r[0], bias, None, h, c, peepholes, *w[1:], *r[1:]]
    layer = for_all_sizes(
        "DynamicQuantizeLSTM", inputs, 3, {0: ("t", 2, 5)}, direction="bidirectional", hidden_size=3
    )
    expected = [np.stack(parts, axis) for parts, axis in zip(zip(*ways), (1, 0, 0))]
    assert_same(list(layer.run(feed_of(inputs)).values()), expected)


A, Y = tensor("uint8", 3, 3), result("uint8")
ATTENTION = [A[0][None], A[0], noise(3), A[1], A[1]]


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "words"),
    [
        ("QLinearAdd", A + tensor("int8", 3) + Y, {}, "b must be uint8"),
        ("QLinearSigmoid", A + result("int8"), {}, "y_zero_point must be uint8"),
        ("QLinearSigmoid", [A[0], noise(3), A[2], *Y], {}, "x_scale must hold one value"),
        ("QLinearSigmoid", A + Y, {"alpha": 1.0}, 'no attribute "alpha"'),
        ("QLinearSoftmax", A + Y, {}, '"opset" is required'),
        ("QLinearLeakyRelu", [noise(3), *A[1:], *Y], {}, "cannot have type float32"),
        ("QLinearConcat", Y + A[:2], {"axis": 0}, "tensor, scale and zero point"),
        ("QLinearConcat", [*Y, A[0], None, A[2]], {"axis": 0}, "input 3 .* is required"),
        ("QLinearGlobalAveragePool", A + Y, {"channels_last": 2}, "channels_last"),
        ("QGemm", [*A, *A, None, Y[0]], {}, "go together"),
        ("QGemm", [*A, A[0], noise(2), A[2]], {}, "the scales"),
        ("QAttention", ATTENTION, {"num_heads": 1, "do_rotary": 1}, "do_rotary"),
        ("QuantizeLinear", [noise(3), A[1], ints(0)], {}, "y_zero_point must be"),
    ],
)
def test_bad_nodes_are_refused(op_type, inputs, attributes, words):
    with pytest.raises((kiln.ModelError, kiln.UnsupportedError), match=f'"it".*{words}'):
        run(op_type, inputs, **attributes)
