"""Layers that only move values. Being exact, they may be requantised to any scale."""

from tensorkiln.runtime.delegates.interface import Layer
from tensorkiln.runtime.delegates.neuron.builder import (
    NetworkBuilder,
    Rule,
    identity_order,
    long_axes,
    permuted,
    result,
)
from tensorkiln.runtime.delegates.neuron.network import Code
from tensorkiln.runtime.delegates.neuron.tensors import encoded, integer, real, require


def reshape(builder: NetworkBuilder, layer: Layer) -> None:
    (x,), shape = layer.inputs, layer.output.shape
    old = long_axes(x.shape, identity_order(len(x.shape)))
    new = long_axes(shape, identity_order(len(shape)))
    if permuted(x.shape, old) != permuted(shape, new):
        builder.define(layer.output, builder.read(x))
        return
    # Only axes of size 1 come and go, so the others can stay in the order that they have.
    order = builder.order_for([x], len(x.shape))
    moved = (new[old.index(axis)] for axis in long_axes(x.shape, order))
    new_order = tuple(next(moved) if size > 1 else axis for axis, size in enumerate(shape))
    builder.define(layer.output, builder.read(x, order), new_order)


def transpose(builder: NetworkBuilder, layer: Layer) -> None:
    """The same tensor, read in another order. Data moves only when a later layer needs it to."""
    (x,) = layer.inputs
    order = builder.order_for([x], len(x.shape))
    new_order = tuple(map(layer.attributes["order"].index, order))
    builder.define(layer.output, builder.read(x, order), new_order)


def concat(builder: NetworkBuilder, layer: Layer) -> None:
    order = builder.order_for(layer.inputs, len(layer.output.shape))
    output = result(layer.output, order)
    parts = [builder.converted(builder.read(x, order), output) for x in layer.inputs]
    axis = integer(order.index(layer.attributes["axis"]))
    joined = builder.emit(Code.CONCATENATION, [*parts, axis], output) if parts[1:] else parts[0]
    builder.define(layer.output, joined, order)


def pad(builder: NetworkBuilder, layer: Layer) -> None:
    before, after, value = (layer.attributes[name] for name in ("before", "after", "value"))
    require(min((0, *before, *after)) == 0, "Neuron has no negative padding")
    order = builder.order_for(layer.inputs, len(layer.output.shape))
    # The value may lie outside the input's range, so requantising comes first.
    x = builder.converted(builder.read(layer.inputs[0], order), result(layer.output, order))
    filling = [integer(encoded(value, x)) if x.scale else real(value)] if value else []
    pads = [(before[axis], after[axis]) for axis in order]
    builder.define(layer.output, builder.padded(x, pads, *filling), order)


RULES: dict[str, Rule] = {"reshape": reshape, "transpose": transpose, "concat": concat, "pad": pad}
