"""Proves with isl that a stage's loops keep every dependence, or says which one they break."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from tensorkiln.errors import ScheduleError
from tensorkiln.ir import index, relations
from tensorkiln.ir.expr import REDUCED, Const
from tensorkiln.ir.loops import CONCURRENT, THREAD_AXES, UNROLLED, VECTOR
from tensorkiln.ir.polyhedra import Formula, Space
from tensorkiln.ir.tensor import is_recurrent
from tensorkiln.lowering.kernel.domain import Domain, Loop
from tensorkiln.schedule.auto.ordering import find_order
from tensorkiln.schedule.dependences import Dependence, Folding, element_name, folding_of, reads_of
from tensorkiln.schedule.stage import Stage
from tensorkiln.schedule.trace import IndexMap


class _Timing:
    """The order in time of two points: one of the `first` stage, and one of the `second`."""

    def __init__(
        self, space: Space, first: Domain, second: Domain, with_reduced: bool = False
    ) -> None:
        self.space, self.domains = space, (first, second)
        self.sides = [
            _loop_values(space, d, side, with_reduced) for d, side in zip(self.domains, "wr")
        ]
        if first is second:
            for relation in first.relations:
                self._compare_digits(relation)

    def _compare_digits(self, relation: relations.Relation) -> None:
        """`whole = outer * size + inner` is not affine in a symbolic size, so state its effects."""
        digits = _digits(relation)
        if digits is None or isinstance(self.domains[0].extents[digits[2]], Const):
            return
        self.space.is_exact = False
        size = self.sides[0].index(self.domains[0].extents[digits[2]])
        names = [[side.names[axis] for axis in digits] for side in self.sides]
        for (whole, outer, inner), (whole2, outer2, inner2) in (names, names[::-1]):
            gap = f"{whole2} - {whole} - {inner2} + {inner}"
            self.sides[0].facts += [
                f"{outer} >= 0 and ({outer} > 0 or {whole} = {inner})",
                f"{outer2} < {outer} or ({outer2} = {outer} and {gap} = 0) or ({outer2} ="
                f" {outer} + 1 and {gap} = {size})"
                f" or ({outer2} > {outer} + 1 and {gap} >= 2 * {size})",
            ]

    def pairs(self, depth: int, comparison: str, *more: str) -> Any:
        """The pairs that run in the same steps of the outer loops, and compare so in the next."""
        values = [
            [side.names[x.axis] for x in d.loops] for side, d in zip(self.sides, self.domains)
        ]
        same = [f"{a} = {b}" for a, b in zip(values[0][:depth], values[1])]
        compared = f"{values[0][depth]} {comparison} {values[1][depth]}"
        return self.space.parse(*self.sides, tests=[*same, *more, compared])


def _digits(relation: relations.Relation) -> tuple[Any, ...] | None:
    """The whole, the outer and the inner axis of a split or a fusion."""
    if isinstance(relation, relations.Split):
        return (*relation.replaced, *relation.made)
    return (*relation.made, *relation.replaced) if isinstance(relation, relations.Fuse) else None


def _loop_values(space: Space, domain: Domain, prefix: str, with_reduced: bool) -> Formula:
    roots = domain.stage.roots
    side = Formula(space, prefix, roots if with_reduced else domain.stage.tensor.axes)
    for axis in domain.extents:
        if axis not in side.names:
            side.unknown(axis)
    side.within({axis: domain.extents[axis] for axis in roots})
    for relation in domain.relations:
        if (digits := _digits(relation)) is None:
            own = {axis: axis for axis in (*relation.replaced, *relation.kept)}
            [value] = relation.forward(own, domain.extents)
            side.facts.append(f"{side.names[relation.made[0]]} = {side.index(value)}")
            continue
        whole, outer, inner = (side.names[axis] for axis in digits)
        size = domain.extents[digits[2]]
        side.within({digits[2]: size})
        if isinstance(size, Const):
            side.facts.append(f"{whole} = {size.value} * {outer} + {inner}")
        else:
            space.is_exact = False
    return side


def _explained(
    space: Space, dependence: Dependence, pairs: Any, first: Stage, second: Stage
) -> str:
    values, sizes = space.example(pairs)
    count = len(first.tensor.axes)
    elements = [
        f"{s.tensor.name}{at}" for s, at in ((first, values[:count]), (second, values[count:]))
    ]
    hedge = "for example" if space.is_exact else "it cannot be ruled out that"
    return f"{dependence.reason}; {hedge} {dependence.instance.format(*elements)}{sizes}."


def _broken(
    timing: _Timing,
    dependences: Sequence[Dependence],
    loops: Sequence[Loop],
    parallel: Collection[int],
) -> str | None:
    """What is wrong with the outermost loop that breaks a dependence, if one does."""
    first, second = (domain.stage for domain in timing.domains)
    for depth, loop in enumerate(loops):
        is_parallel = depth in parallel or loop.kind in CONCURRENT
        for comparison in (">", "<") if is_parallel or loop.kind == VECTOR else (">",):
            wrong = timing.pairs(depth, comparison)
            for dependence in dependences:
                if (pairs := wrong.intersect(dependence.pairs)).is_empty():
                    continue
                subject = f"loop {loop.name} of {second.name}"
                others = " or ".join(other.name for other in loops if other.name != loop.name)
                if first is not second:
                    what = f"share {subject} with {first.name}"
                    way = "Share fewer loops, or use compute_at"
                elif comparison == ">":
                    what, way = f"run {subject} in this order", "Reverse or reorder it"
                    way += ", or skew it by an outer loop before tiling" if others else ""
                else:
                    what = f"run {subject} in parallel" if is_parallel else f"vectorize {subject}"
                    skew = f"Skew {others} by {loop.name} and put that loop outside"
                    way = skew if others else "Leave it serial"
                reason = _explained(timing.space, dependence, pairs, first, second)
                return f"cannot {what}: {reason} {way}, or leave the schedule out."
    return None


def check_stage(domain: Domain, readers: Sequence[Stage], parallel: Collection[int] = ()) -> None:
    """`parallel` gives the depths of further loops that run in parallel."""
    stage, space = domain.stage, Space()
    if stage.index_map:
        check_layout(stage, stage.index_map)
    _check_reduction(domain)
    _check_tails(stage)
    folding = folding_of(stage)
    if not is_recurrent(stage.body):
        if folding:
            _check_plain_folding(domain, folding, readers)
        return
    flow = reads_of(space, stage, stage)
    find_order(stage, space, flow)
    timing = _Timing(space, domain, domain)
    fault = _broken(timing, flow, domain.loops, parallel)
    if folding and not fault:
        upward = folding.overwrites(space)
        faults = [
            _lost(space, folding, overwrites, readers)
            or _broken(timing, folding.dependences(overwrites, flow), domain.loops, parallel)
            for overwrites in (upward, upward.reverse())
        ]
        fault = faults[0] if all(faults) else None
    if fault:
        raise ScheduleError(fault)


def _lost(space: Space, folding: Folding, overwrites: Any, readers: Sequence[Stage]) -> str | None:
    for reader in readers:
        if read := folding.lost_read(space, overwrites, reader):
            reason = _explained(space, read, read.pairs, folding.stage, reader)
            return (
                f"cannot fold axis {folding.replaced.name} of {folding.stage.name} to"
                f" {folding.factor} steps: {reason} That element is overwritten by then. Keep more"
                " steps, or compute the stage inside its reader."
            )
    return None


def _check_plain_folding(domain: Domain, folding: Folding, readers: Sequence[Stage]) -> None:
    """A stage that is no recurrence has no order, so no element that is read may alias."""
    assert domain.stage.folding is not None
    if index.less_equal(domain.extents[domain.stage.folding[0]], folding.factor) is not index.TRUE:
        space = Space()
        upward = folding.overwrites(space)
        if fault := _lost(space, folding, upward.union(upward.reverse()), readers):
            raise ScheduleError(fault)


def _check_reduction(domain: Domain) -> None:
    """The terms of a reduction may come in any order, but not two at once."""
    stage, space = domain.stage, Space()
    for depth, loop in enumerate(domain.loops):
        kind = stage.kinds.get(loop.scheduled or loop.axis)
        is_combined = kind in THREAD_AXES and not stage.has_mixed_loops
        if loop.axis.kind != REDUCED or kind not in CONCURRENT or is_combined:
            continue
        timing = _Timing(space, domain, domain, with_reduced=True)
        same = [" = ".join(side.names[axis] for side in timing.sides) for axis in stage.tensor.axes]
        if not (pairs := timing.pairs(depth, "<", *same)).is_empty():
            values, sizes = space.example(pairs)
            own, kept = element_name(stage), len(stage.tensor.axes)
            terms = values[kept : len(stage.roots)], values[len(stage.roots) + kept :]
            raise ScheduleError(
                f"cannot run loop {loop.name} of {stage.name} in parallel: one step reads {own} and"
                f" another writes {own}; for example terms {terms[0]} and {terms[1]} both go to"
                f" {stage.tensor.name}{values[:kept]}{sizes}. Use rfactor on that loop first, or"
                " choose a loop that is not reduced."
            )


def _check_tails(stage: Stage) -> None:
    """A loop that was given a tail must end up as the rows of a register tile."""
    for depth, loop in enumerate(stage.loops):
        if (tail := stage.tails.get(loop, "auto")) == "auto":
            continue
        inner = [stage.kinds.get(x) for x in stage.loops[depth:] if x.kind != REDUCED]
        is_tile = stage.kinds.get(loop) == UNROLLED and set(inner) <= {UNROLLED, VECTOR}
        is_in_reduction = any(x.kind == REDUCED for x in stage.loops[:depth])
        if not is_tile or not is_in_reduction or stage.has_mixed_loops:
            raise ScheduleError(
                f"loop {loop.name} of {stage.name} has tail={tail!r}, but is not the rows of a"
                " register tile. Unroll it inside a reduced loop, with only unrolled and vector"
                " spatial loops inside it, and no spatial loop fused or skewed with a reduced one."
            )


def check_fusion(writer: Domain, reader: Domain, depth: int, parallel: Collection[int]) -> None:
    """A stage may share loops with one that it reads if no step reads what a later one writes."""
    space = Space()
    reads = reads_of(space, writer.stage, reader.stage)
    if fault := _broken(_Timing(space, writer, reader), reads, reader.loops[:depth], parallel):
        raise ScheduleError(fault)


def check_layout(stage: Stage, index_map: IndexMap) -> None:
    space, axes = Space(), stage.tensor.axes
    first, second = (Formula(space, side, axes).within(axes) for side in "wr")
    same = [f"{first.index(x)} = {second.index(x)}" for x in index_map.apply([*axes])]
    differ = " or ".join(f"{first.names[a]} < {second.names[a]}" for a in axes) or "0 = 1"
    if not (pairs := space.parse(first, second, tests=[*same, differ])).is_empty():
        clash = Dependence(pairs, "two elements need two places", "{0} and {1} get the same")
        raise ScheduleError(
            f"cannot lay out {stage.name} so: {_explained(space, clash, pairs, stage, stage)} Keep"
            " both `//` and `%` of an index that you divide, and multiply only by constants."
        )
