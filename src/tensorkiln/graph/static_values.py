"""Finds which inputs decide a value that the compiler must know, such as an axis or a rank."""

import math
from collections.abc import Iterable, Iterator

from tensorkiln.errors import UnsupportedError
from tensorkiln.graph.builder import Builder
from tensorkiln.graph.graph import Definition, Value
from tensorkiln.graph.pinning import NeedsSpecialization, Pins
from tensorkiln.ir import expr as ir
from tensorkiln.ir.node import post_order
from tensorkiln.ir.rewrite import definition_of, root_variables

# An input with more elements is data, which would need a compilation for each call.
LARGEST_PINNED_INPUT = 64


def not_static(builder: Builder, what: str, *needed: Value | ir.Expr) -> UnsupportedError:
    """The error to raise because something that depends on `needed` is not known."""
    builders = list(_outward(builder))
    definitions: dict[ir.Expr, Definition] = {
        item.variable: item for owner in builders for item in owner.definitions
    }
    captured = {own: outer for owner in builders for own, outer in owner.captured.items()}

    def causes(item: Value | ir.Expr) -> Iterable[Value | ir.Expr]:
        if isinstance(item, ir.Expr):
            if (definition := definitions.get(item)) is None:
                return [x for x in root_variables(item) if x is not item]
            return [definition.source or definition.value]
        if item in captured or item.array is not None:
            return [captured[item]] if item in captured else []
        if (elements := builder.elements(item)) is not None:
            return [element.node for element in elements]
        return [*filter(None, item.call.inputs if item.call else ()), *item.tensor.node.shape]

    found = post_order(needed, causes)
    inputs = [x for x in found if isinstance(x, Value) and x.call is None and x.array is None]
    inputs = [x for x in inputs if x not in captured]
    sizes = [x for x in found if isinstance(x, ir.Var) and x not in definitions]
    sizes = [x for x in sizes if definition_of(x) is None]
    is_data = any(x not in builders[-1].inputs or _least(x) > LARGEST_PINNED_INPUT for x in inputs)
    if (
        is_data
        or not (inputs or sizes)
        or any(ir.is_data_dependent(x) or x is ir.SEED for x in sizes)
    ):
        return UnsupportedError(
            f"{what} depends on run-time data, but must be known when compiling; make it a"
            " constant, or pin the model's inputs that it comes from with constants="
        )
    labels = {x.name for x in sizes}
    axes = tuple(
        (value.tensor.name, axis)
        for value in builders[-1].inputs
        for axis, size in enumerate(value.tensor.node.shape)
        if isinstance(size, ir.Var) and size.name in labels and value not in inputs
    )
    return NeedsSpecialization(what, Pins(tuple(x.tensor.name for x in inputs), axes))


def _least(value: Value) -> int:
    return math.prod(max(size.low, 1) for size in value.tensor.node.shape)


def _outward(builder: Builder | None) -> Iterator[Builder]:
    while builder:
        yield builder
        builder = builder.outer
