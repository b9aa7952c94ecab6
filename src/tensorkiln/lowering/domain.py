"""A stage's loops once the region that it must compute is known."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence

from tensorkiln.errors import ScheduleError
from tensorkiln.ir import bounds, index
from tensorkiln.ir.expr import LANE, REDUCED, Axis, Const, Expr
from tensorkiln.ir.loops import SERIAL, UNROLLED, VECTOR
from tensorkiln.ir.rewrite import reductions
from tensorkiln.schedule import axes as relations
from tensorkiln.schedule.stage import Stage
from tensorkiln.target import Target

MAX_LANES = 64
MAX_UNROLLED = 4096


@dataclasses.dataclass(frozen=True)
class Span:
    """The part of one axis of a tensor that is computed."""

    start: Expr
    extent: Expr


@dataclasses.dataclass(frozen=True, eq=False)
class Loop:
    """`axis` is the schedule's name for the loop, and `variable` the one in the code."""

    axis: Axis
    variable: Axis
    kind: str

    @property
    def value(self) -> Expr:
        return index.ZERO if self.variable.extent is index.ONE else self.variable

    @property
    def is_reduced(self) -> bool:
        return self.axis.kind == REDUCED


@dataclasses.dataclass(frozen=True, eq=False)
class Limit:
    """A condition that must hold for `axis` to be in range."""

    axis: Axis
    condition: Expr


class Domain:
    """`outside` holds the variables of the loops that the stage is computed in."""

    def __init__(
        self, stage: Stage, region: Sequence[Span], outside: frozenset[Axis], target: Target
    ) -> None:
        self.stage, self.region, self.outside = stage, region, outside
        self.relations = list(stage.relations)
        roots = {axis: axis.extent for axis in stage.roots}
        roots |= {axis: span.extent for axis, span in zip(stage.tensor.axes, region)}
        self.extents = relations.derive_extents(self.relations, roots)
        order = [(axis, stage.kinds.get(axis, SERIAL)) for axis in stage.loops]
        vector = next((axis for axis, kind in order if kind == VECTOR), None)
        if vector is not None:
            order = self._with_lanes_last(order, vector, target)
        self.loops = [self._loop(axis, kind) for axis, kind in order]
        self._require_sound_loops()
        self.values, self.limits = self.resolve(())

    def _with_lanes_last(
        self, order: list[tuple[Axis, str]], vector: Axis, target: Target
    ) -> list[tuple[Axis, str]]:
        """A vector's width is a power of two: any other extent is split, with a masked tail."""
        extent = self.extents[vector]
        width = target.lanes(self.stage.tensor.dtype)
        if extent.high <= MAX_LANES:
            width = 1 << max(extent.high - 1, 0).bit_length()
        if extent is index.of(width):
            return [*(item for item in order if item[0] is not vector), (vector, VECTOR)]
        split = relations.split(vector, index.of(width))
        self.relations.append(split)
        self.extents.update(zip(split.made, split.extents(self.extents)))
        rest = [(split.made[0], SERIAL) if axis is vector else (axis, kind) for axis, kind in order]
        return [*rest, (split.made[1], VECTOR)]

    def _loop(self, axis: Axis, kind: str) -> Loop:
        extent = self.extents[axis]
        if extent is index.ONE:
            kind = UNROLLED
        return Loop(axis, Axis(axis.name, extent, LANE if kind == VECTOR else axis.kind), kind)

    def _require_sound_loops(self) -> None:
        copies = 1
        for loop in self.loops:
            if loop.kind == UNROLLED:
                copies *= max(loop.variable.extent.high, 1)
                if not isinstance(loop.variable.extent, Const) or copies > MAX_UNROLLED:
                    raise ScheduleError(
                        f"cannot unroll loop {loop.axis.name} of {self.stage.name}: its extent is"
                        f" {loop.variable.extent}, and a stage may have at most {MAX_UNROLLED}"
                        " copies of its body. Split it, and unroll the inner loop."
                    )
            if loop.kind == VECTOR:
                varying = relations.ancestors(self.relations, [loop.axis])
                inner = [a for r in reductions(self.stage.definition) for a in r.over]
                if any(not axis.extent.axes.isdisjoint(varying) for axis in inner):
                    raise ScheduleError(
                        f"cannot vectorize loop {loop.axis.name} of {self.stage.name}: the length"
                        " of a reduction depends on it"
                    )

    def resolve(self, clamped: Collection[Axis]) -> tuple[dict[Axis, Expr], list[Limit]]:
        """Every axis in terms of the loop variables, and the limits that do not always hold.

        Past its end, a `clamped` axis repeats its last position in place of having a limit.
        """
        limits: list[Limit] = []

        def overhang(axis: Axis, value: Expr, conditions: list[Expr]) -> Expr:
            if axis in clamped:
                return index.minimum(index.maximum(value, 0), index.sub(self.extents[axis], 1))
            limits.extend(Limit(axis, condition) for condition in conditions)
            return value

        loops = {loop.axis: loop.value for loop in self.loops}
        values = relations.derive_values(self.relations, self.extents, loops, overhang)
        for axis, span in zip(self.stage.tensor.axes, self.region):
            if span.start is not index.ZERO or span.extent is not axis.extent:
                value = values[axis] = index.add(span.start, values[axis])
                ends = (index.nonnegative(value), index.less(value, axis.extent))
                limits += [Limit(axis, end) for end in ends if end is not index.TRUE]
        return values, limits

    def enclosing(self, axis: Axis) -> frozenset[Axis]:
        """The variables that are fixed inside one of the loops."""
        for count, loop in enumerate(self.loops, 1):
            if loop.axis is axis and self.stage.kinds.get(axis) != VECTOR:
                return self.outside | {outer.variable for outer in self.loops[:count]}
        raise ScheduleError(
            f"no stage can be computed in vector loop {axis.name} of {self.stage.name}"
        )


def needed_span(size: Expr, reads: Sequence[Expr], fixed: frozenset[Axis]) -> Span:
    """The part of an axis that some indices cover while the `fixed` loops stand still."""
    whole = Span(index.ZERO, size)
    if not reads or any(position.reads for position in reads):
        return whole
    low = high = None
    for position in reads:
        least = most = position
        while moving := (least.axes | most.axes) - fixed:
            least, most = bounds.lower_bound(least, moving), bounds.upper_bound(most, moving)
        low = least if low is None else index.minimum(low, least)
        high = most if high is None else index.maximum(high, most)
    assert low is not None and high is not None
    length = index.add(high, 1, index.mul(low, -1))
    length = bounds.upper_bound(length, length.axes)
    if length.reads or low.reads or length.low < 1:
        return whole
    if length is index.ONE:
        return Span(low, length)
    is_smaller = length.high < size.high and length.high <= 2**24
    return Span(low, length) if is_smaller and low is not index.ZERO else whole
