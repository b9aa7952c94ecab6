"""Element-wise layers and reductions, which work in whatever order their inputs have."""

import dataclasses
import math

import numpy as np

from tensorkiln.runtime.delegates.interface import ACTIVATIONS, Layer
from tensorkiln.runtime.delegates.neuron.builder import NetworkBuilder, Order, Ordered, result
from tensorkiln.runtime.delegates.neuron.network import Code, NeuronTensor, Type
from tensorkiln.runtime.delegates.neuron.quantization import require_above_product, require_coarser
from tensorkiln.runtime.delegates.neuron.tensors import (
    FUSE_CODES,
    UNSIGNED,
    Refusal,
    as_float32,
    encoded,
    fuse_code,
    integers,
    like,
    require,
    same_encoding,
    tensor_of,
    with_type,
    zeros,
)

ELEMENTWISE = {
    "add": Code.ADD,
    "subtract": Code.SUB,
    "multiply": Code.MUL,
    "divide": Code.DIV,
    "hard_swish": Code.HARD_SWISH,
    "prelu": Code.PRELU,
}
CONVERSIONS = {"quantize": Code.QUANTIZE, "dequantize": Code.DEQUANTIZE}
CLAMPS = {(-math.inf, math.inf): "none", **ACTIVATIONS}
RECTIFIERS = {"relu": Code.RELU, "relu6": Code.RELU6}
# Operations with a fixed output range: the code, the scale and zero point in uint8.
FIXED_RANGE = {
    "sigmoid": (Code.LOGISTIC, 1 / 256, 0),
    "softmax": (Code.SOFTMAX, 1 / 256, 0),
    "tanh": (Code.TANH, 1 / 128, 128),
}


def _aligned(
    builder: NetworkBuilder, layer: Layer
) -> tuple[list[NeuronTensor], NeuronTensor, Order]:
    """The inputs and a tensor for the result, all of one type and in one order."""
    order = builder.order_for(layer.inputs, len(layer.output.shape))
    inputs = [builder.read(x, order) for x in layer.inputs]
    type_ = next((x for x in inputs if x.value is None), inputs[0]).type
    return [builder.retyped(x, type_) for x in inputs], result(layer.output, order, type_), order


def elementwise(builder: NetworkBuilder, layer: Layer) -> Ordered:
    inputs, output, order = _aligned(builder, layer)
    code = ELEMENTWISE[layer.kind]
    if code == Code.DIV:
        require(output.type == Type.TENSOR_FLOAT32, "Neuron divides only floats")
    if code == Code.MUL:
        require_above_product(inputs[0], inputs[1], output)
    if output.type == Type.TENSOR_INT32:
        require(layer.attributes["activation"] == "none", "Neuron has no activations on int32")
    activation = [fuse_code(layer)] if "activation" in layer.attributes else []
    return builder.emit(code, [*inputs, *activation], output), order


def clip(builder: NetworkBuilder, layer: Layer) -> Ordered:
    (x,), output, order = _aligned(builder, layer)
    activation = _activation((layer.attributes["low"], layer.attributes["high"]), output)
    if activation in RECTIFIERS and same_encoding(x, output):
        return builder.emit(RECTIFIERS[activation], [x], output), order
    # Unlike RELU, a sum may have any scale, so the result is rounded only once.
    return builder.emit(Code.ADD, [x, zeros(x), FUSE_CODES[activation]], output), order


def _activation(bounds: tuple[float, float], output: NeuronTensor) -> str:
    """The one with these bounds, or with others that a quantised output cannot tell from them."""
    if bounds in CLAMPS:
        return CLAMPS[bounds]
    if output.scale:
        steps = [encoded(bound, output) for bound in bounds]
        for own, name in CLAMPS.items():
            if [encoded(bound, output) for bound in own] == steps:
                return name
    raise Refusal("Neuron clips only to 0..inf, 0..6 and -1..1")


def hard_sigmoid(builder: NetworkBuilder, layer: Layer) -> Ordered:
    """As relu6(6 * alpha * x + 6 * beta) / 6."""
    require(not layer.output.scales, "Neuron has no quantised hard sigmoid")
    x, order = builder.read_in_any_order(layer.inputs[0])
    for code, number, activation in [
        (Code.MUL, 6 * layer.attributes["alpha"], "none"),
        (Code.ADD, 6 * layer.attributes["beta"], "relu6"),
        (Code.MUL, 1 / 6, "none"),
    ]:
        require(
            math.isfinite(as_float32(number)), "six times its alpha or beta does not fit float32"
        )
        constant = dataclasses.replace(like(x, (1,)), value=np.array([number], np.float32))
        x = builder.emit(code, [x, constant, FUSE_CODES[activation]], like(x))
    return x, order


def fixed_range(builder: NetworkBuilder, layer: Layer) -> Ordered:
    code, scale, zero_point = FIXED_RANGE[layer.kind]
    x, order = builder.read_in_any_order(layer.inputs[0])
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
    beta_and_axis = [1.0, order.index(layer.attributes["axis"])] if code == Code.SOFTMAX else []
    return builder.emit(code, [x, *beta_and_axis], output), order


def mean(builder: NetworkBuilder, layer: Layer) -> Ordered:
    x, order = builder.read_in_any_order(layer.inputs[0])
    axes, keepdims = layer.attributes["axes"], layer.attributes["keepdims"]
    require(axes, "Neuron's mean needs an axis")
    require_coarser(x, layer)
    positions = integers(sorted(map(order.index, axes)))
    if not keepdims:
        kept = [axis for axis in order if axis not in axes]
        order = tuple(map(sorted(kept).index, kept))
    output = like(x, result(layer.output, order).shape)
    return builder.emit(Code.MEAN, [x, positions, int(keepdims)], output), order


def convert(builder: NetworkBuilder, layer: Layer) -> Ordered:
    x, order = builder.read_in_any_order(layer.inputs[0])
    return builder.emit(CONVERSIONS[layer.kind], [x], result(layer.output, order)), order


def requantize(builder: NetworkBuilder, layer: Layer) -> Ordered:
    """Every layer's result is converted to its operand's quantisation anyway."""
    return builder.read_in_any_order(layer.inputs[0])
