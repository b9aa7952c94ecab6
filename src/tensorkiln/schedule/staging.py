"""The work of `cache_read`, `cache_write` and `rfactor`, which add a tensor to a schedule."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorkiln.errors import ScheduleError, quoted
from tensorkiln.ir import scalar
from tensorkiln.ir.expr import REDUCED, SPATIAL, Axis, Expr, Load, Reduce, axes_of, by_age
from tensorkiln.ir.node import post_order
from tensorkiln.ir.patterns import non_unit
from tensorkiln.ir.relations import ancestors, derive_values, descendants, range_tests
from tensorkiln.ir.rewrite import (
    certain_children,
    positions,
    redirect,
    substitute,
    substitute_all,
    tensor_over,
)
from tensorkiln.ir.tensor import Compute, Tensor, loads
from tensorkiln.schedule.stage import Stage


def _like(axes: Sequence[Axis], kind: str = SPATIAL) -> tuple[Axis, ...]:
    return tuple(Axis(axis.name, axis.extent, kind) for axis in axes)


def _tensor(name: str, axes: Sequence[Axis], body: Expr) -> Compute:
    return Compute(name, body.dtype, tuple(axis.extent for axis in axes), tuple(axes), body, ())


def plain_copy(source: Tensor) -> Compute:
    own = axes_of(source.shape)
    return _tensor(f"{source.name}_copy", own, Load(source, tuple(positions(own))))


def read_through_copy(source: Tensor, consumers: Sequence[Stage]) -> Compute:
    for stage in consumers:
        if source not in stage.inputs:
            raise ScheduleError(f"{stage.name} does not read {quoted(source.name)}")
    copy = plain_copy(source)
    for stage in consumers:
        stage.change_expressions(lambda expr: redirect(expr, {source: copy}))
    return copy


def unguarded_loads(stage: Stage) -> list[Load]:
    """The reads that happen at every step of a stage's loops."""
    exprs = (*(stage.reduction.values if stage.reduction else ()), stage.body)
    return [node for node in post_order(exprs, certain_children) if isinstance(node, Load)]


def _over_loops(stage: Stage, given: dict[Axis, Expr]) -> tuple[dict[Axis, Expr], list[Expr]]:
    """The axes that some loops decide, and the conditions under which they are in range."""
    inside: list[Expr] = []

    def test(axis: Axis, value: Expr, conditions: list[Expr]) -> Expr:
        inside.extend(conditions)
        return value

    return derive_values(stage.relations, stage.extents, given, test), inside


def read_packed(source: Tensor, stage: Stage, axes: Sequence[Any], read: int) -> Compute:
    subject = f"cannot pack {quoted(source.name)} for {stage.name}"
    reads = [load for load in loads(stage.definition) if load.source is source]
    loops = [stage.loop(axis) for axis in axes]
    if not 0 <= read < len(reads):
        raise ScheduleError(f"{subject}: there is no read number {read} of it")
    if reads[read] not in unguarded_loads(stage):
        raise ScheduleError(
            f"{subject}: the read is guarded. Make its te.where a tensor of its own."
        )
    if len(set(loops)) < len(loops):
        raise ScheduleError(f"{subject}: `axes` names a loop twice")
    own, others = _like(loops), [loop for loop in stage.loops if loop not in loops]
    given = dict(zip((*loops, *others), positions((*own, *others))))
    # The loops over a product's other operand are the costly ones, and play no part.
    wanted = descendants(stage.relations, {*ancestors(stage.relations, loops), *reads[read].axes})
    values, inside = _over_loops(stage, {x: value for x, value in given.items() if x in wanted})
    element = substitute(reads[read], values)
    if missing := by_age(element.axes.difference(own)):
        raise ScheduleError(
            f"{subject}: `axes` lacks loop {missing[0].name}, on which the read depends"
        )
    is_inside = scalar.all_of(test for test in inside if not test.axes.isdisjoint(own))
    if any(test.axes.difference(own) for test in scalar.conjuncts(is_inside)):
        # A limit that other loops share says too little, so the indices themselves are tested.
        at = zip(substitute_all(reads[read].indices, values), source.shape)
        is_inside = scalar.all_of(test for i, size in at for test in range_tests(i, size))
    copy = _tensor(
        f"{source.name}_copy", own, scalar.where(is_inside, element, scalar.const(0, source.dtype))
    )
    stage.change_expressions(lambda expr: substitute(expr, {reads[read]: Load(copy, tuple(loops))}))
    return copy


def write_through_copy(stage: Stage) -> Compute:
    local = tensor_over(stage.tensor.axes, stage.plain_definition, f"{stage.tensor.name}_local", ())
    stage.redefine(Load(local, tuple(positions(stage.tensor.axes))), None, "cache_write")
    return local


def factor_reduction(stage: Stage, loop: Axis) -> list[Compute]:
    """A tensor of partial results for each accumulator, the wanted one last."""
    reduction = stage.reduction
    if reduction is None or loop.kind != REDUCED or stage.has_mixed_loops:
        raise ScheduleError(
            f"rfactor needs a loop of {stage.name} that is only reduced, not {loop.name}"
        )
    spatial, [kept] = _like(stage.tensor.axes), _like([loop])
    rest = [other for other in stage.reduced_loops if other is not loop]
    over = _like(rest, REDUCED)
    given = dict(zip((loop, *rest), positions((kept, *over))))
    given |= {
        axis: substitute(value, dict(zip(stage.tensor.axes, positions(spatial))))
        for axis, value in stage.coordinates().items()
        if axis.kind != REDUCED
    }
    values, inside = _over_loops(stage, given)
    values |= {axis: value for axis, value in given.items() if axis.kind != REDUCED}
    is_inside = scalar.all_of(test for test in inside if not test.axes.isdisjoint((kept, *over)))
    combiner = reduction.combiner
    operands = tuple(
        scalar.where(is_inside, value, identity)
        for value, identity in zip(substitute_all(reduction.values, values), combiner.identities)
    )
    over = tuple(non_unit(over))
    parts = [
        _tensor(
            f"{stage.tensor.name}_part",
            (kept, *spatial),
            Reduce(combiner, operands, over, pick) if over else operands[pick],
        )
        for pick in range(len(operands))
    ]
    [across] = _like([loop], REDUCED)
    reads = tuple(Load(part, (across, *positions(stage.tensor.axes))) for part in parts)
    stage.redefine(stage.body, Reduce(combiner, reads, (across,), reduction.pick), "rfactor")
    return parts
