"""Layers that only move values. Being exact, they may be requantised to any scale."""

from tensorkiln.runtime.delegates.interface import Layer
from tensorkiln.runtime.delegates.neuron.builder import (
    NetworkBuilder,
    Ordered,
    identity_order,
    long_axes,
    permuted,
    result,
)
from tensorkiln.runtime.delegates.neuron.network import Code
from tensorkiln.runtime.delegates.neuron.tensors import encoded, require


def reshape(builder: NetworkBuilder, layer: Layer) -> Ordered:
    (x,), shape = layer.inputs, layer.output.shape
    old = long_axes(x.shape, identity_order(len(x.shape)))
    new = long_axes(shape, identity_order(len(shape)))
    if permuted(x.shape, old) != permuted(shape, new):
        return builder.read(x), None
    # Only axes of size 1 come and go, so the others can stay in the order that they have.
    tensor, order = builder.read_in_any_order(x)
    moved = (new[old.index(axis)] for axis in long_axes(x.shape, order))
    return tensor, tuple(next(moved) if size > 1 else axis for axis, size in enumerate(shape))


def transpose(builder: NetworkBuilder, layer: Layer) -> Ordered:
    """The same tensor, read in another order. Data moves only when a later layer needs it to."""
    x, order = builder.read_in_any_order(layer.inputs[0])
    return x, tuple(map(layer.attributes["order"].index, order))


def concat(builder: NetworkBuilder, layer: Layer) -> Ordered:
    order = builder.order_for(layer.inputs, len(layer.output.shape))
    output = result(layer.output, order)
    parts = [builder.converted(builder.read(x, order), output) for x in layer.inputs]
    axis = order.index(layer.attributes["axis"])
    joined = builder.emit(Code.CONCATENATION, [*parts, axis], output) if parts[1:] else parts[0]
    return joined, order


def pad(builder: NetworkBuilder, layer: Layer) -> Ordered:
    before, after, value = (layer.attributes[name] for name in ("before", "after", "value"))
    require(min((0, *before, *after)) == 0, "Neuron has no negative padding")
    x, order = builder.read_in_any_order(layer.inputs[0])
    # The value may lie outside the input's range, so requantising comes first.
    x = builder.converted(x, result(layer.output, order))
    filling = [encoded(value, x) if x.scale else float(value)] if value else []
    pads = [(before[axis], after[axis]) for axis in order]
    return builder.padded(x, pads, *filling), order
