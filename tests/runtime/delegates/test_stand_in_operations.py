"""The stand-in's arithmetic against NumPy, in every type that each operation takes."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.neuron.raw_client import (
    DTYPES,
    F32,
    I8,
    I32,
    PER_CHANNEL,
    SYMMETRIC,
    U8,
    Client,
    Op,
    Tensor,
)

ALL_TYPES = pytest.mark.parametrize("kind", [F32, U8, I8], ids=["float", "uint8", "int8"])
FUSED = [(-np.inf, np.inf), (0, np.inf), (-1, 1), (0, 6)]
IMAGE = (2, 7, 9, 6)
PADS = [1, 0, 2, 1]  # left, right, top, bottom
STRIDES = [2, 3]  # width, height


def lowest(kind):
    return 0 if kind == U8 else -128


def blank(kind, scale=0.07, above_lowest=120):
    """A result's type; its shape comes from the expected value."""
    if kind in (F32, I32):
        return Tensor((), kind)
    return Tensor((), kind, float(np.float32(scale)), lowest(kind) + above_lowest)


def sample(shape, kind, scale=0.07, above_lowest=120):
    random = np.random.default_rng([*shape, above_lowest])
    if kind == F32:
        value = random.uniform(-128 * scale, 128 * scale, shape)
    else:
        value = random.integers(0, 256, shape) + lowest(kind)
    tensor = blank(kind, scale, above_lowest)
    return replace(tensor, shape=shape, value=value.astype(DTYPES[kind]))


def real(tensor):
    value = tensor.value.astype(np.float64)
    if tensor.channels:
        axis, scales = tensor.channels
        return np.moveaxis(np.moveaxis(value, axis, -1) * scales, -1, axis)
    return (value - tensor.zero) * (tensor.scale or 1)


@pytest.fixture
def check(stand_in):
    """Runs one operation, feeding it its first input, and compares with the real values."""

    def run_and_compare(code, inputs, output, expected):
        fed = replace(inputs[0], value=None)
        output = replace(output, shape=expected.shape, value=None)
        with Client(stand_in.path) as client:
            client.single(code, [fed, *inputs[1:]], output)
            client.compile()
            result = client.run([inputs[0].value], np.empty(expected.shape, DTYPES[output.type]))
        assert stand_in.violations() == []
        if output.type in (F32, I32):
            np.testing.assert_allclose(result, expected, rtol=1e-6, atol=1e-9)
        else:
            low = lowest(output.type)
            levels = np.clip(expected / output.scale + output.zero, low, low + 255)
            assert np.abs(result - levels).max() <= 0.5 + 1e-9
            assert len(np.unique(result)) > 1 or result.size == 1

    return run_and_compare


@ALL_TYPES
@pytest.mark.parametrize(
    ("code", "function", "fuse"),
    [(Op.ADD, np.add, 0), (Op.ADD, np.add, 3), (Op.SUB, np.subtract, 1), (Op.MUL, np.multiply, 2)],
)
def test_arithmetic_broadcasts_and_fuses(check, kind, code, function, fuse):
    a, b = sample((2, 1, 4, 5), kind), sample((3, 1, 5), kind, 0.02, 100)
    expected = np.clip(function(real(a), real(b)), *FUSED[fuse])
    check(code, [a, b, fuse], blank(kind, 0.09, 131), expected)


@pytest.mark.parametrize(
    ("kind", "code", "function"),
    [
        (F32, Op.DIV, np.divide),
        (I32, Op.DIV, np.floor_divide),
        (I32, Op.ADD, np.add),
        (I32, Op.SUB, np.subtract),
        (I32, Op.MUL, np.multiply),
    ],
)
def test_division_and_integers(check, kind, code, function):
    a, b = sample((5, 3), kind), Tensor((3,), kind, value=np.array([7, -3, 2]))
    check(code, [a, b, 0], blank(kind), function(real(a), real(b)))


@ALL_TYPES
@pytest.mark.parametrize(
    ("code", "output", "function"),
    [
        (Op.RELU, (), lambda x: np.maximum(x, 0)),
        (Op.RELU6, (), lambda x: np.clip(x, 0, 6)),
        (Op.LOGISTIC, (1 / 256, 0), lambda x: 1 / (1 + np.exp(-x))),
        (Op.TANH, (1 / 128, 128), np.tanh),
        (Op.HARD_SWISH, (0.03, 20), lambda x: x * np.clip(x + 3, 0, 6) / 6),
    ],
)
def test_activations(check, kind, code, output, function):
    x = sample((4, 30), kind)
    check(code, [x], blank(kind, *output), function(real(x)))


@ALL_TYPES
def test_prelu(check, kind):
    x, alpha = sample((2, 1, 3, 4, 5), kind), sample((4, 1), kind, 0.004, 90)
    expected = np.where(real(x) < 0, real(x) * real(alpha), real(x))
    check(Op.PRELU, [x, alpha], blank(kind, 0.05), expected)


def windows(x, kernel, dilation=(1, 1), fill=0.0):
    """[batch, height, width, channel, kernel height, kernel width]"""
    padded = np.pad(x, [(0, 0), PADS[2:], PADS[:2], (0, 0)], constant_values=fill)
    extent = [(size - 1) * step + 1 for size, step in zip(kernel, dilation)]
    view = np.lib.stride_tricks.sliding_window_view(padded, extent, (1, 2))
    return view[:, :: STRIDES[1], :: STRIDES[0], :, :: dilation[0], :: dilation[1]]


def weights_and_bias(x, shape, axis, per_channel):
    """Both tensors, then the bias's real values."""
    count = shape[axis]
    if x.type == F32:
        bias = sample((count,), F32)
        return sample(shape, F32, 0.003), bias, real(bias)
    steps = np.arange(count) * 1500 - 4000
    if per_channel:
        scales = np.linspace(0.001, 0.004, count, dtype=np.float32).astype(np.float64)
        weights = Tensor(shape, PER_CHANNEL, value=sample(shape, I8).value, channels=(axis, scales))
        return weights, Tensor((count,), I32, value=steps), steps * x.scale * scales
    weights = sample(shape, x.type, 0.003, 135)
    bias = Tensor((count,), I32, x.scale * weights.scale, value=steps)
    return weights, bias, real(bias)


@pytest.mark.parametrize(
    ("kind", "per_channel"), [(F32, False), (U8, False), (I8, False), (U8, True), (I8, True)]
)
class TestConvolutions:
    @pytest.mark.parametrize("tail", [[], [False], [False, 3, 2]])
    def test_plain(self, check, kind, per_channel, tail):
        x = sample(IMAGE, kind)
        w, b, bias = weights_and_bias(x, (5, 3, 2, 6), 0, per_channel)
        patches = windows(real(x), (3, 2), tail[:0:-1] or (1, 1))
        expected = np.maximum(np.einsum("nyxcij,oijc->nyxo", patches, real(w)) + bias, 0)
        check(Op.CONV, [x, w, b, *PADS, *STRIDES, 1, *tail], blank(kind, 0.1), expected)

    @pytest.mark.parametrize(("multiplier", "tail"), [(1, []), (2, [False, 3, 2])])
    def test_depthwise(self, check, kind, per_channel, multiplier, tail):
        x = sample(IMAGE, kind)
        w, b, bias = weights_and_bias(x, (1, 3, 2, 6 * multiplier), 3, per_channel)
        patches = windows(real(x).repeat(multiplier, 3), (3, 2), tail[:0:-1] or (1, 1))
        expected = np.einsum("nyxcij,ijc->nyxc", patches, real(w)[0]) + bias
        inputs = [x, w, b, *PADS, *STRIDES, multiplier, 0, *tail]
        check(Op.DEPTHWISE, inputs, blank(kind, 0.1), expected)

    def test_grouped(self, check, kind, per_channel):
        x = sample(IMAGE, kind)
        w, b, bias = weights_and_bias(x, (4, 3, 2, 3), 0, per_channel)
        halves = zip(np.split(windows(real(x), (3, 2)), 2, 3), np.split(real(w), 2))
        expected = np.concatenate([np.einsum("nyxcij,oijc->nyxo", *h) for h in halves], 3) + bias
        inputs = [x, w, b, *PADS, *STRIDES, 2, 3, False]
        check(Op.GROUPED, inputs, blank(kind, 0.1), np.clip(expected, 0, 6))

    def test_transposed(self, check, kind, per_channel):
        x = sample((2, 3, 4, 6), kind)
        w, b, bias = weights_and_bias(x, (5, 4, 3, 6), 0, per_channel)
        full = np.zeros((2, 10, 9, 5))
        for i, j in np.ndindex(4, 3):
            full[:, i : i + 7 : 3, j : j + 7 : 2] += real(x) @ real(w)[:, i, j].T
        inputs = [x, w, b, *PADS, *STRIDES, 0, False]
        check(Op.TRANSPOSE_CONV, inputs, blank(kind, 0.1), full[:, 2:-1, 1:] + bias)


@ALL_TYPES
def test_fully_connected_flattens_its_input(check, kind):
    x = sample((3, 2, 7), kind)
    w, b, bias = weights_and_bias(x, (5, 14), 0, False)
    expected = np.maximum(real(x).reshape(3, 14) @ real(w).T + bias, 0)
    check(Op.FULLY_CONNECTED, [x, w, b, 1], blank(kind, 0.1), expected)


@ALL_TYPES
@pytest.mark.parametrize(
    ("code", "reduce"), [(Op.AVERAGE_POOL, np.nanmean), (Op.MAX_POOL, np.nanmax)]
)
def test_pools_leave_out_the_padding(check, kind, code, reduce):
    x = sample(IMAGE, kind)
    expected = np.clip(reduce(windows(real(x), (3, 2), fill=np.nan), (4, 5)), 0, 6)
    check(code, [x, *PADS, *STRIDES, 2, 3, 3], x, expected)


@pytest.mark.parametrize("kind", [F32, I32, I8])
@pytest.mark.parametrize("flip_a", [False, True])
@pytest.mark.parametrize("flip_b", [False, True])
def test_batch_matmul(check, kind, flip_a, flip_b):
    a = sample((2, 5, 3) if flip_a else (2, 3, 5), kind)
    b = sample((2, 4, 5) if flip_b else (2, 5, 4), kind, 0.01, 140)
    expected = (real(a).mT if flip_a else real(a)) @ (real(b).mT if flip_b else real(b))
    check(Op.BATCH_MATMUL, [a, b, flip_a, flip_b], blank(kind, 0.2), expected)


@ALL_TYPES
@pytest.mark.parametrize("axis", [[], [1], [-3]])
def test_softmax(check, kind, axis):
    x = sample((3, 4, 5), kind)
    powers = np.exp(0.5 * real(x))
    expected = powers / powers.sum(*axis or [-1], keepdims=True)
    check(Op.SOFTMAX, [x, 0.5, *axis], blank(kind, 1 / 256, 0), expected)


@ALL_TYPES
@pytest.mark.parametrize(
    ("code", "parameters", "function"),
    [
        (Op.RESHAPE, [[4, -1]], lambda x: x.reshape(4, -1)),
        (Op.TRANSPOSE, [[2, 0, 1]], lambda x: x.transpose(2, 0, 1)),
        (Op.PAD, [[[0, 1], [2, 0], [1, 3]]], lambda x: np.pad(x, [[0, 1], [2, 0], [1, 3]])),
        (Op.MEAN, [[0, -1], 0], lambda x: x.mean((0, 2))),
        (Op.MEAN, [[1], 1], lambda x: x.mean(1, keepdims=True)),
        (Op.MEAN, [[0, 1, 2], 0], lambda x: x.mean().reshape(1)),
    ],
)
def test_rearranging_and_averaging(check, kind, code, parameters, function):
    x = sample((2, 3, 4), kind)
    check(code, [x, *parameters], x, function(real(x)))


@ALL_TYPES
def test_padding_with_a_value(check, kind):
    x, pads = sample((3, 4), kind), [[1, 0], [2, 1]]
    value, fill = (2.5, 2.5) if kind == F32 else (x.zero + 9, 9 * x.scale)
    check(Op.PAD_V2, [x, pads, value], x, np.pad(real(x), pads, constant_values=fill))


@ALL_TYPES
def test_concatenation(check, kind):
    parts = [sample((2, size, 3), kind) for size in (2, 1, 4)]
    check(Op.CONCATENATION, [*parts, 1], parts[0], np.concatenate([real(p) for p in parts], 1))


@ALL_TYPES
@pytest.mark.parametrize(
    ("flags", "place"),
    [
        ([], lambda at, old, new: at * old / new),
        ([False, True], lambda at, old, new: at * (old - 1) / (new - 1)),
        ([False, False, True], lambda at, old, new: (at + 0.5) * old / new - 0.5),
    ],
)
def test_resize_takes_the_width_first(check, kind, flags, place):
    x = sample(IMAGE, kind)

    def blend(old, new):
        places = place(np.arange(new), old, new)
        return np.array([np.interp(places, np.arange(old), unit) for unit in np.eye(old)])

    expected = np.einsum("nijc,iy,jx->nyxc", real(x), blend(7, 12), blend(9, 5))
    check(Op.RESIZE, [x, 5, 12, *flags], x, expected)


@pytest.mark.parametrize(
    ("code", "x", "output"),
    [
        (Op.QUANTIZE, sample((1, 2, 3, 4, 5), F32), blank(U8, 0.05)),
        (Op.QUANTIZE, sample((40,), F32), blank(I8, 0.05)),
        (Op.DEQUANTIZE, sample((40,), U8), blank(F32)),
        (Op.DEQUANTIZE, sample((40,), I8), blank(F32)),
        (Op.DEQUANTIZE, replace(sample((40,), I8), type=SYMMETRIC, zero=0), blank(F32)),
        (Op.DEQUANTIZE, weights_and_bias(blank(U8), (2, 3, 4), 1, True)[0], blank(F32)),
        (Op.REQUANTIZE, sample((40,), U8), blank(U8, 0.05, 99)),
    ],
)
def test_conversions_keep_the_real_value(check, code, x, output):
    check(code, [x], output, real(x))


@pytest.mark.parametrize("relaxed", [False, True])
def test_relaxing_rounds_weights_and_results_through_float16(stand_in, relaxed):
    weights = (np.geomspace(1e-9, 1e5, 500) * np.resize([1, -1], 500)).astype(np.float32)
    x = np.full(500, 1.25, np.float32)
    with Client(stand_in.path) as client:
        client.call("Model_relaxComputationFloat32toFloat16", client.model, relaxed)
        client.single(Op.MUL, [Tensor((500,)), Tensor((500,), value=weights), 0], Tensor((500,)))
        client.compile()
        result = client.run([x], np.empty_like(x))
    precision = np.float16 if relaxed else np.float32
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(result, (x * weights.astype(precision)).astype(precision))
    assert stand_in.relaxed() == relaxed


def test_operations_run_in_the_order_of_their_dependencies(stand_in):
    with Client(stand_in.path) as client:
        x, middle, y = (client.declare(F32, (2,)) for _ in range(3))
        client.operation(Op.TANH, [middle], [y])
        client.operation(Op.RELU, [x], [middle])
        client.identify([x], [y])
        client.finish()
        client.compile()
        result = client.run([np.float32([-1, 2])], np.empty(2, np.float32))
    np.testing.assert_allclose(result, np.tanh([0, 2]))
    assert stand_in.operations() == [Op.TANH, Op.RELU]
