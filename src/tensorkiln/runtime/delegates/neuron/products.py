"""Matrix products."""

import math

import numpy as np

from tensorkiln.runtime.delegates.interface import Layer
from tensorkiln.runtime.delegates.neuron.builder import NetworkBuilder, Ordered
from tensorkiln.runtime.delegates.neuron.network import Code, NeuronTensor
from tensorkiln.runtime.delegates.neuron.quantization import (
    bias_of,
    filter_of,
    require_above_product,
)
from tensorkiln.runtime.delegates.neuron.tensors import (
    SIGNED,
    fuse_code,
    like,
    tensor_of,
    with_type,
    zeros,
)


def linear(builder: NetworkBuilder, layer: Layer) -> Ordered:
    x = builder.read(layer.inputs[0])
    units, depth = layer.inputs[1].shape
    weights = filter_of(layer, x, (0, 2, 3, 1), 0)
    bias = bias_of(layer, x, weights, units)
    rows: tuple[int, ...] = (math.prod(x.shape[:-1]),)
    if weights.channel_scales:
        # Only convolutions are known to take per-channel weights.
        code, rows = Code.CONV_2D, (1, 1, *rows)
        pads_and_strides = [0, 0, 0, 0, 1, 1]
    else:
        code, pads_and_strides = Code.FULLY_CONNECTED, []
        weights = builder.reshaped(weights, (units, depth))
    output = like(with_type(tensor_of(layer.output), x.type), (*rows, units))
    require_above_product(x, weights, output)
    x = builder.reshaped(x, (*rows, depth))
    return builder.emit(code, [x, weights, bias, *pads_and_strides, fuse_code(layer)], output), None


def matmul(builder: NetworkBuilder, layer: Layer) -> Ordered:
    a, b = map(builder.read, layer.inputs)
    output = tensor_of(layer.output)
    if layer.output.scales:
        # Neuron has no product of uint8 matrices.
        a, b = builder.retyped(a, SIGNED), builder.retyped(b, SIGNED)
        output = with_type(output, SIGNED)
    left = a.shape if len(a.shape) > 1 else (1, *a.shape)
    right = b.shape if len(b.shape) > 1 else (*b.shape, 1)
    if left[:-2] != right[:-2] and math.prod(right[:-2]) == 1:
        left, right = (math.prod(left[:-1]), left[-1]), right[-2:]
    batch = np.broadcast_shapes(left[:-2], right[:-2])
    inputs = [_stacked(builder, a, left, batch), _stacked(builder, b, right, batch)]
    output = like(output, (*batch, left[-2], right[-1]))
    return builder.emit(Code.BATCH_MATMUL, [*inputs, False, False], output), None


def _stacked(
    builder: NetworkBuilder, x: NeuronTensor, shape: tuple[int, ...], batch: tuple[int, ...]
) -> NeuronTensor:
    """One matrix for each place in the batch: Neuron's product does not broadcast, but ADD does."""
    full = (*batch, *shape[-2:])
    if math.prod(full) == math.prod(shape):
        return builder.reshaped(x, full)
    terms = [builder.reshaped(x, shape), zeros(x, (*batch, 1, 1))]
    return builder.emit(Code.ADD, [*terms, 0], like(x, full))
