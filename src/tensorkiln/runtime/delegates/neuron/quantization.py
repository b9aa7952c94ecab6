"""What Neuron demands of quantised weights, biases and results."""

import dataclasses

import numpy as np

from tensorkiln.runtime.delegates.interface import Layer
from tensorkiln.runtime.delegates.neuron.network import NeuronTensor, Type
from tensorkiln.runtime.delegates.neuron.tensors import (
    SIGNED,
    TYPES,
    Refusal,
    as_float32,
    require,
    with_type,
)

# A calibrated scale often falls just short of a fixed one.
SCALE_SLACK = 1.05


def require_coarser(fixed: NeuronTensor, layer: Layer) -> None:
    """A result that Neuron rounds to `fixed` must stay within a step once it is requantised."""
    require(
        all(scale * SCALE_SLACK >= fixed.scale for scale in layer.output.scales),
        f"Neuron would round the result to steps of {fixed.scale:.3g}, and the model's are finer",
    )


def require_above_product(a: NeuronTensor, b: NeuronTensor, output: NeuronTensor) -> None:
    product = a.scale * b.scale
    require(
        not product or output.scale > max(product, as_float32(product)),
        "Neuron needs the output's scale to exceed the product of the inputs' scales",
    )


def filter_of(
    layer: Layer, x: NeuronTensor, order: tuple[int, ...], channel_axis: int
) -> NeuronTensor:
    """A layer's weights, as four axes in `order`. Output channels end up along `channel_axis`."""
    weights = layer.inputs[1]
    if weights.array is None:
        raise Refusal("Neuron needs constant weights")
    missing = 4 - len(weights.shape)
    value = np.expand_dims(weights.array, tuple(range(2, 2 + missing))).transpose(order)
    scales = tuple(map(as_float32, weights.scales))
    if len(scales) <= 1:
        scale = scales[0] if scales else 0.0
        tensor = NeuronTensor(TYPES[weights.dtype], value.shape, scale, weights.zero_point, value)
        return with_type(tensor, x.type)
    require(
        TYPES[weights.dtype] == SIGNED and weights.axis == order[channel_axis],
        "Neuron's per-channel weights are int8, with a scale for each output channel",
    )
    tensor = NeuronTensor(Type.TENSOR_QUANT8_SYMM_PER_CHANNEL, value.shape, value=value)
    return dataclasses.replace(tensor, channel_scales=scales, channel_axis=channel_axis)


def bias_of(layer: Layer, x: NeuronTensor, weights: NeuronTensor, channels: int) -> NeuronTensor:
    """Neuron always needs one. If quantised, it is in the units of the sums."""
    given = layer.inputs[2].array if len(layer.inputs) > 2 else np.zeros(channels)
    if given is None:
        raise Refusal("Neuron needs a constant bias")
    if x.type == Type.TENSOR_FLOAT32:
        return NeuronTensor(x.type, (channels,), value=given.astype(np.float32))
    units = x.scale * np.array(weights.channel_scales or [weights.scale])
    require(
        all(0 < as_float32(unit) < np.inf for unit in (units.min(), units.max())),
        "the product of the scales does not fit float32",
    )
    steps = np.rint(given / units)
    require(np.all(np.abs(steps) < 2**31), "the bias does not fit int32 in the units of the sums")
    require(
        np.all(np.abs(steps * units - given) <= layer.output.scales[0] / 2),
        "the units of the sums are too coarse for the bias",
    )
    scale = as_float32(x.scale * weights.scale)
    return NeuronTensor(Type.TENSOR_INT32, (channels,), scale, value=steps.astype(np.int32))
