"""Reductions. They may stand anywhere in an expression."""

from collections.abc import Sequence

from tensorkiln.errors import ModelError
from tensorkiln.ir import combiners, dtypes, index, scalar
from tensorkiln.ir import expr as ir
from tensorkiln.ir.rewrite import bound_axes, rebind
from tensorkiln.te.expr import Expr, Operand, as_number, to_node
from tensorkiln.te.tensor import ReduceAxis

Axes = ReduceAxis | Sequence[ReduceAxis]


def _listed(axis: Axes, name: str) -> list[ReduceAxis]:
    axes = list(axis) if isinstance(axis, list | tuple) else [axis]
    found = [item for item in axes if isinstance(item, ReduceAxis)]
    if len(found) < len(axes):
        raise ModelError(f"the `axis` of te.{name} must come from te.reduce_axis")
    if len({item.axis for item in found}) < len(found):
        raise ModelError(f"the `axis` of te.{name} lists an axis twice")
    return found


def _stored(value: ir.Expr) -> ir.Expr:
    return scalar.cast(value, dtypes.computed(dtypes.stored(value.dtype)))


def _reduce(combiner: ir.Combiner, values: list[ir.Expr], axes: list[ReduceAxis]) -> Expr:
    over = tuple(item.axis for item in axes if item.axis.extent is not index.ONE)
    if not over:
        return Expr(values[-1])
    # An inner reduction over the same axis gets its own, so that no name is ever shadowed.
    if shadowed := bound_axes(values[0]).intersection(over):
        values = rebind(values, ir.by_age(shadowed))
    return Expr(ir.Reduce(combiner, tuple(values), over, len(values) - 1))


def _plain(name: str, value: ir.Expr, axis: Axes) -> Expr:
    if value.dtype in dtypes.HALVES:
        return _plain(name, scalar.cast(value, "float32"), axis).astype(value.dtype)
    value, axes = _stored(value), _listed(axis, name)
    combiner = combiners.plain(name, value.dtype)
    if not _are_independent(axes):
        for inner in sorted(axes, key=lambda item: -item.axis.serial):
            value = _reduce(combiner, [value], [inner]).node
        return Expr(value)
    return _reduce(combiner, [value], axes)


def _are_independent(axes: list[ReduceAxis]) -> bool:
    own = {item.axis for item in axes}
    return all(item.axis.extent.axes.isdisjoint(own) for item in axes)


def _locate(name: str, operand: Operand, axis: Axes) -> Expr:
    axes = _listed(axis, name)
    value = _stored(as_number(to_node(operand)))
    if any(item.axis.extent is index.ZERO for item in axes):
        raise ModelError(f"te.{name} needs at least one element, but an axis is empty")
    if not _are_independent(axes):
        raise ModelError(f"the axes of te.{name} may not have extents that depend on each other")
    place = index.flatten([item.node for item in axes], [item.axis.extent for item in axes])
    found = _reduce(combiners.locating(name, value.dtype), [value, _stored(place)], axes)
    filled = scalar.all_of(index.less(0, item.axis.extent) for item in axes)
    # Beside the reduction, not around it, so that its loops can still be scheduled.
    checked = scalar.check(filled, scalar.const(0, "int64"), f"{name} needs at least one element")
    return found + Expr(checked) if checked.reads else found


def sum(value: Operand, axis: Axes) -> Expr:
    """The sum, in the type of the values. Conditions are counted."""
    return _plain("sum", as_number(to_node(value)), axis)


def prod(value: Operand, axis: Axes) -> Expr:
    return _plain("prod", as_number(to_node(value)), axis)


def max(value: Operand, axis: Axes) -> Expr:
    """The largest value, NaN if there is one, or the type's lowest if there are none."""
    return _plain("max", to_node(value), axis)


def min(value: Operand, axis: Axes) -> Expr:
    """The smallest value, NaN if there is one, or the type's highest if there are none."""
    return _plain("min", to_node(value), axis)


def argmax(value: Operand, axis: Axes) -> Expr:
    """Where the first largest value is; over several axes, as a row-major position."""
    return _locate("argmax", value, axis)


def argmin(value: Operand, axis: Axes) -> Expr:
    """Where the first smallest value is; over several axes, as a row-major position."""
    return _locate("argmin", value, axis)
