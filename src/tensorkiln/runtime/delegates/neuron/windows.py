"""Convolutions, pools and resizing, which Neuron does on images with their channels last."""

import dataclasses
from collections.abc import Sequence

from tensorkiln.runtime.delegates.interface import Layer
from tensorkiln.runtime.delegates.neuron.builder import (
    NetworkBuilder,
    Order,
    Ordered,
    identity_order,
    permuted,
    result,
)
from tensorkiln.runtime.delegates.neuron.network import Code, NeuronTensor
from tensorkiln.runtime.delegates.neuron.quantization import (
    bias_of,
    filter_of,
    require_above_product,
    require_coarser,
)
from tensorkiln.runtime.delegates.neuron.tensors import fuse_code, like, require


@dataclasses.dataclass(frozen=True)
class WindowAxis:
    """A window's size, stride, dilation and padding along one axis."""

    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def overhangs(self) -> bool:
        return max(self.before, self.after) >= self.span


def _window(layer: Layer, kernel: Sequence[int]) -> list[WindowAxis]:
    """The window along the height and the width. A 1-D window is the width of a single row."""
    require(len(kernel) in (1, 2), "Neuron's windows have one or two axes")
    given = (layer.attributes[name] for name in ("strides", "dilations", "before", "after"))
    window = [
        WindowAxis(size, stride, dilation if size > 1 else 1, before, after)
        for size, stride, dilation, before, after in zip(kernel, *given)
    ]
    return [WindowAxis(), *window][-2:]


def _trimmed(
    window: Sequence[WindowAxis], x: NeuronTensor, output: NeuronTensor
) -> list[WindowAxis]:
    """Without the padding that no window reaches."""
    require(all(min(s.before, s.after) >= 0 for s in window), "Neuron has no negative padding")
    return [
        dataclasses.replace(s, after=max(0, (count - 1) * s.stride + s.span - s.before - size))
        for s, size, count in zip(window, x.shape[1:], output.shape[1:])
    ]


def _padded_first(
    builder: NetworkBuilder, x: NeuronTensor, window: Sequence[WindowAxis]
) -> tuple[NeuronTensor, list[WindowAxis]]:
    x = builder.padded(x, [(0, 0), *((s.before, s.after) for s in window), (0, 0)])
    return x, [dataclasses.replace(s, before=0, after=0) for s in window]


def _pads_and_strides(window: Sequence[WindowAxis]) -> list[int]:
    down, across = window
    return [across.before, across.after, down.before, down.after, across.stride, down.stride]


def _channels_last(layer: Layer) -> Order:
    rank = len(layer.output.shape)
    require(rank >= 3, "Neuron's images have one or two spatial axes")
    return (0, *range(2, rank), 1)


def _images(
    builder: NetworkBuilder, layer: Layer, order: Order
) -> tuple[NeuronTensor, NeuronTensor]:
    """A layer's input, and a tensor for its result, both with four axes."""

    def image(shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape if len(shape) == 4 else (shape[0], 1, *shape[1:])

    x = builder.read(layer.inputs[0], order)
    output = result(layer.output, order, x.type)
    return builder.reshaped(x, image(x.shape)), like(output, image(output.shape))


def conv(builder: NetworkBuilder, layer: Layer) -> Ordered:
    order = _channels_last(layer)
    x, output = _images(builder, layer, order)
    window = _trimmed(_window(layer, layer.inputs[1].shape[2:]), x, output)
    if any(axis.overhangs for axis in window):
        x, window = _padded_first(builder, x, window)
    groups, channels = layer.attributes["groups"], output.shape[3]
    dilations = [axis.dilation for axis in reversed(window)]
    tail = [False, *dilations] if max(dilations) > 1 else []
    if groups == 1:
        code, weights = Code.CONV_2D, filter_of(layer, x, (0, 2, 3, 1), 0)
        options = [fuse_code(layer), *tail]
    elif groups == x.shape[3]:
        code, weights = Code.DEPTHWISE_CONV_2D, filter_of(layer, x, (1, 2, 3, 0), 3)
        options = [channels // groups, fuse_code(layer), *tail]
    else:
        require(not tail, "Neuron's grouped convolutions have no dilation")
        code, weights = Code.GROUPED_CONV_2D, filter_of(layer, x, (0, 2, 3, 1), 0)
        options = [groups, fuse_code(layer), False]
    if code != Code.GROUPED_CONV_2D:
        require_above_product(x, weights, output)
    bias = bias_of(layer, x, weights, channels)
    options = [*_pads_and_strides(window), *options]
    return builder.emit(code, [x, weights, bias, *options], output), order


def conv_transpose(builder: NetworkBuilder, layer: Layer) -> Ordered:
    order = _channels_last(layer)
    window = _window(layer, layer.inputs[1].shape[2:])
    require(layer.attributes["groups"] == 1, "Neuron's transposed convolutions have no groups")
    require(
        all(axis.dilation == 1 for axis in window),
        "Neuron's transposed convolutions have no dilation",
    )
    x, output = _images(builder, layer, order)
    # Neuron can only crop the result, so zeros around the input supply any output padding.
    extra = [(max(0, -(s.before // s.stride)), max(0, -(s.after // s.stride))) for s in window]
    x = builder.padded(x, [(0, 0), *extra, (0, 0)])
    window = [
        dataclasses.replace(s, before=s.before + first * s.stride, after=s.after + last * s.stride)
        for s, (first, last) in zip(window, extra)
    ]
    weights = filter_of(layer, x, (1, 2, 3, 0), 0)
    bias = bias_of(layer, x, weights, output.shape[3])
    options = [*_pads_and_strides(window), fuse_code(layer), False]
    return builder.emit(Code.TRANSPOSE_CONV_2D, [x, weights, bias, *options], output), order


def pool(builder: NetworkBuilder, layer: Layer) -> Ordered:
    order = _channels_last(layer)
    x, output = _images(builder, layer, order)
    window = _trimmed(_window(layer, layer.attributes["kernel"]), x, output)
    require(all(axis.dilation == 1 for axis in window), "Neuron's pools have no dilation")
    averages = layer.kind == "average_pool"
    if averages and layer.attributes["count_padding"]:
        x, window = _padded_first(builder, x, window)
    require(
        not any(axis.overhangs for axis in window),
        "Neuron's pools need less padding than their kernel",
    )
    # A maximum is exact, unless it is clamped to a bound that lies between two steps.
    if averages or layer.attributes["activation"] not in ("none", "relu"):
        require_coarser(x, layer)
    code = Code.AVERAGE_POOL_2D if averages else Code.MAX_POOL_2D
    kernel = [axis.kernel for axis in reversed(window)]
    options = [*_pads_and_strides(window), *kernel, fuse_code(layer)]
    return builder.emit(code, [x, *options], like(x, output.shape)), order


def resize_linear(builder: NetworkBuilder, layer: Layer) -> Ordered:
    before, after = layer.inputs[0].shape, layer.output.shape

    def keeps_ends(order: Order) -> bool:
        ends = order[0], order[-1]
        return permuted(before, ends) == permuted(after, ends)

    orders = list(filter(keeps_ends, [_channels_last(layer), identity_order(len(after))]))
    require(orders, "Neuron resizes only an image's height and width")
    x, output = _images(builder, layer, orders[0])
    require_coarser(x, layer)
    _, height, width, _ = output.shape
    options = [width, height]
    if (coordinates := layer.attributes["coordinates"]) != "asymmetric":
        options += [False, coordinates == "align_corners", coordinates == "half_pixel"]
    return builder.emit(Code.RESIZE_BILINEAR, [x, *options], like(x, output.shape)), orders[0]
