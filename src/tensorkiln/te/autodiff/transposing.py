"""What one read adds to the gradient of the tensor that it reads."""

import math

from tensorkiln.errors import literal, quoted
from tensorkiln.ir import index, scalar
from tensorkiln.ir.expr import SPATIAL, Axis, Const, Expr, Load, axes_of, is_box
from tensorkiln.ir.opaque import Accumulation, Operation, results_of
from tensorkiln.ir.rewrite import positions
from tensorkiln.ir.tensor import Placeholder, Tensor
from tensorkiln.te.autodiff.backward import Use, named_tensor
from tensorkiln.te.autodiff.paths import guarded
from tensorkiln.te.autodiff.solving import Solver

_MOST_PHASES = 9


def contribution(use: Use, source: Tensor, name: str) -> Tensor:
    axes = list(axes_of(source.shape))
    solver = Solver(use, positions(axes), may_split=True)
    if not solver.is_exact and is_box(use.axes):
        return named_tensor(axes, _scattered(use, source, axes, name), name)
    if not solver.splits:
        return named_tensor(axes, solver.total(), name)
    periods = {axis: solver.splits[axis].period for axis in axes if axis in solver.splits}
    if math.prod(periods.values()) <= _MOST_PHASES:
        return named_tensor(axes, _phase_by_phase(use, axes, periods, {}, name), name)
    # The phases of a stride have axes of their own, and a view interleaves them.
    own: list[Axis] = []
    at: list[Expr] = []
    for axis in axes:
        if axis in solver.splits:
            own += solver.splits[axis].axes
            at += solver.splits[axis].at
        else:
            own.append(axis)
            at.append(axis)
    value = Load(named_tensor(own, solver.total(), name), tuple(at))
    return named_tensor(axes, guarded([x.reached for x in solver.splits.values()], value), name)


def _phase_by_phase(
    use: Use, axes: list[Axis], periods: dict[Axis, int], phases: dict[Axis, int], name: str
) -> Expr:
    """A sum of its own for each phase of the strides, over just the taps that reach that phase."""
    if (axis := next((x for x in periods if x not in phases), None)) is not None:
        *others, value = (
            _phase_by_phase(use, axes, periods, phases | {axis: n}, name)
            for n in range(periods[axis])
        )
        for phase, other in reversed(list(enumerate(others))):
            value = scalar.where(
                index.less_equal(index.mod(axis, periods[axis]), phase), other, value
            )
        return value
    own = [Axis(x.name, index.ceildiv(x.extent, periods.get(x, 1)), SPATIAL) for x in axes]
    position = [
        index.add(index.mul(whole, periods.get(x, 1)), phases.get(x, 0))
        for x, whole in zip(axes, positions(own))
    ]
    total = Solver(use, position, may_split=False).total()
    if isinstance(total, Const):
        return total
    at = tuple(index.floordiv(x, periods.get(x, 1)) for x in axes)
    return Load(named_tensor(own, total, name), at)


def _scattered(use: Use, source: Tensor, axes: list[Axis], name: str) -> Expr:
    """For indices that cannot be solved, as in a gather: each point adds to its own element."""
    indices, path = use.load.indices, use.flow.path
    whole = {
        n: i
        for n, i in enumerate(indices)
        if isinstance(i, Axis) and i.extent is source.shape[n]
        if not any(i in other.axes for other in (*indices[:n], *indices[n + 1 :], *path))
    }
    picked = [n for n in range(len(indices)) if n not in whole]
    sizes = [source.shape[n] for n in picked]
    row = scalar.cast(index.add(index.flatten([indices[n] for n in picked], sizes), 1), "int64")
    for n in picked:
        inside = scalar.in_range(indices[n], source.shape[n])
        message = f"{literal(quoted(source.name))} is read at index {{0}} on axis {n} of size {{1}}"
        row = scalar.check(inside, row, message, (indices[n], source.shape[n]))
    outer = [axis for axis in use.axes if axis not in whole.values()]
    rows = named_tensor(outer, guarded(path, row), f"{name}_rows")
    values = named_tensor(
        [*outer, *whole.values()], guarded(path, use.flow.value), f"{name}_values"
    )
    like = Placeholder(name, values.dtype, (index.mul(*sizes), *(source.shape[n] for n in whole)))
    [sums] = results_of(Operation(Accumulation(), (rows, values), (like,), (name,)))
    return Load(sums, (index.flatten([axes[n] for n in picked], sizes), *(axes[n] for n in whole)))
