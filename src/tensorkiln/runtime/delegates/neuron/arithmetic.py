"""Element-wise layers and reductions, which work in whatever order their inputs have."""

import dataclasses
import math

import numpy as np

from tensorkiln.runtime.delegates.interface import Layer
from tensorkiln.runtime.delegates.neuron.builder import NetworkBuilder, Order, Rule, result
from tensorkiln.runtime.delegates.neuron.network import Code, NeuronTensor, Type
from tensorkiln.runtime.delegates.neuron.quantisation import require_above_product, require_coarser
from tensorkiln.runtime.delegates.neuron.tensors import (
    FUSE_CODES,
    UNSIGNED,
    Refusal,
    as_float32,
    encoded,
    fuse_code,
    integer,
    integers,
    like,
    real,
    require,
    same_encoding,
    tensor_of,
    with_type,
    zeros,
)

BINARY = {"add": Code.ADD, "subtract": Code.SUB, "multiply": Code.MUL, "divide": Code.DIV}
CONVERSIONS = {"quantize": Code.QUANTIZE, "dequantize": Code.DEQUANTIZE}
BOUNDS = {
    "none": (-math.inf, math.inf),
    "relu": (0.0, math.inf),
    "relu6": (0.0, 6.0),
    "relu1": (-1.0, 1.0),
}
RECTIFIERS = {"relu": Code.RELU, "relu6": Code.RELU6}
# Operations with a fixed output range: the code, the scale and zero point in uint8.
FIXED_RANGE = {
    "sigmoid": (Code.LOGISTIC, 1 / 256, 0),
    "softmax": (Code.SOFTMAX, 1 / 256, 0),
    "tanh": (Code.TANH, 1 / 128, 128),
}


def _input(builder: NetworkBuilder, layer: Layer) -> tuple[NeuronTensor, Order]:
    order = builder.order_for(layer.inputs, len(layer.inputs[0].shape))
    return builder.read(layer.inputs[0], order), order


def _aligned(
    builder: NetworkBuilder, layer: Layer
) -> tuple[list[NeuronTensor], NeuronTensor, Order]:
    """The inputs and a tensor for the result, all of one type and in one order."""
    order = builder.order_for(layer.inputs, len(layer.output.shape))
    inputs = [builder.read(x, order) for x in layer.inputs]
    type_ = next((x for x in inputs if x.value is None), inputs[0]).type
    return [builder.retyped(x, type_) for x in inputs], result(layer.output, order, type_), order


def binary(builder: NetworkBuilder, layer: Layer) -> None:
    (a, b), output, order = _aligned(builder, layer)
    code = BINARY[layer.kind]
    if code == Code.DIV:
        require(a.type == Type.TENSOR_FLOAT32, "Neuron divides only floats")
    if code == Code.MUL:
        require_above_product(a, b, output)
    if a.type == Type.TENSOR_INT32:
        require(layer.attributes["activation"] == "none", "Neuron has no activations on int32")
    builder.define(layer.output, builder.emit(code, [a, b, fuse_code(layer)], output), order)


def _direct(code: Code) -> Rule:
    def rule(builder: NetworkBuilder, layer: Layer) -> None:
        inputs, output, order = _aligned(builder, layer)
        builder.define(layer.output, builder.emit(code, inputs, output), order)

    return rule


def clip(builder: NetworkBuilder, layer: Layer) -> None:
    (x,), output, order = _aligned(builder, layer)
    activation = _activation((layer.attributes["low"], layer.attributes["high"]), output)
    if activation in RECTIFIERS and same_encoding(x, output):
        builder.emit(RECTIFIERS[activation], [x], output)
    else:
        # Unlike RELU, a sum may have any scale, so the result is rounded only once.
        builder.emit(Code.ADD, [x, zeros(x), integer(FUSE_CODES[activation])], output)
    builder.define(layer.output, output, order)


def _activation(bounds: tuple[float, float], output: NeuronTensor) -> str:
    """The one with these bounds, or with others that a quantised output cannot tell from them."""
    names = [name for name in BOUNDS if BOUNDS[name] == bounds]
    if output.scale:
        steps = [encoded(bound, output) for bound in bounds]
        names += [name for name in BOUNDS if [encoded(b, output) for b in BOUNDS[name]] == steps]
    if not names:
        raise Refusal("Neuron clips only to 0..inf, 0..6 and -1..1")
    return names[0]


def hard_sigmoid(builder: NetworkBuilder, layer: Layer) -> None:
    """As relu6(6 * alpha * x + 6 * beta) / 6."""
    require(not layer.output.scales, "Neuron has no quantised hard sigmoid")
    x, order = _input(builder, layer)
    for code, number, activation in [
        (Code.MUL, 6 * layer.attributes["alpha"], "none"),
        (Code.ADD, 6 * layer.attributes["beta"], "relu6"),
        (Code.MUL, 1 / 6, "none"),
    ]:
        require(
            math.isfinite(as_float32(number)), "six times its alpha or beta does not fit float32"
        )
        constant = dataclasses.replace(like(x, (1,)), value=np.array([number], np.float32))
        x = builder.emit(code, [x, constant, integer(FUSE_CODES[activation])], like(x))
    builder.define(layer.output, x, order)


def fixed_range(builder: NetworkBuilder, layer: Layer) -> None:
    code, scale, zero_point = FIXED_RANGE[layer.kind]
    x, order = _input(builder, layer)
    output = like(x)
    if layer.output.scales:
        output = with_type(NeuronTensor(UNSIGNED, x.shape, scale, zero_point), x.type)
        require_coarser(output, layer)
        # The fixed range ends a whole step short of 1.
        wanted = tensor_of(layer.output)
        require(
            encoded(1, wanted) - encoded(1 - scale, wanted) <= 1,
            f"Neuron's result ends at {1 - scale:.4f}, more than a step short of the model's",
        )
    inputs = [x]
    if code == Code.SOFTMAX:
        inputs += [real(1), integer(order.index(layer.attributes["axis"]))]
    builder.define(layer.output, builder.emit(code, inputs, output), order)


def mean(builder: NetworkBuilder, layer: Layer) -> None:
    x, order = _input(builder, layer)
    axes, keepdims = layer.attributes["axes"], layer.attributes["keepdims"]
    require(axes, "Neuron's mean needs an axis")
    require_coarser(x, layer)
    inputs = [x, integers(sorted(map(order.index, axes))), integer(int(keepdims))]
    if not keepdims:
        kept = [axis for axis in order if axis not in axes]
        order = tuple(map(sorted(kept).index, kept))
    output = like(x, result(layer.output, order).shape)
    builder.define(layer.output, builder.emit(Code.MEAN, inputs, output), order)


def convert(builder: NetworkBuilder, layer: Layer) -> None:
    x, order = _input(builder, layer)
    output = builder.emit(CONVERSIONS[layer.kind], [x], result(layer.output, order))
    builder.define(layer.output, output, order)


def requantize(builder: NetworkBuilder, layer: Layer) -> None:
    builder.define(layer.output, *_input(builder, layer))


RULES: dict[str, Rule] = {
    **dict.fromkeys(BINARY, binary),
    **dict.fromkeys(FIXED_RANGE, fixed_range),
    **dict.fromkeys(CONVERSIONS, convert),
    "clip": clip,
    "hard_sigmoid": hard_sigmoid,
    "hard_swish": _direct(Code.HARD_SWISH),
    "prelu": _direct(Code.PRELU),
    "mean": mean,
    "requantize": requantize,
}
