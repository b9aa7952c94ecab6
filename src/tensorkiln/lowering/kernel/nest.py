"""The loop nest of one stage."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any

from tensorkiln.errors import ScheduleError
from tensorkiln.ir import bounds, index, scalar
from tensorkiln.ir.combiners import combine
from tensorkiln.ir.expr import (
    LANE,
    REDUCED,
    SPATIAL,
    Axis,
    Expr,
    Load,
    Reduce,
    Var,
    by_age,
    is_op,
    may_fail,
)
from tensorkiln.ir.loops import (
    BOUND,
    PARALLEL,
    SERIAL,
    TENSORIZED,
    UNROLLED,
    VECTOR,
    Allocate,
    Buffer,
    Combine,
    Cooperate,
    For,
    Isolate,
    Statement,
    Store,
    at,
    block,
    map_inner,
    walk,
    when,
)
from tensorkiln.ir.poly import terms_of
from tensorkiln.ir.relations import Skew, ancestors, derive_coordinates
from tensorkiln.ir.rewrite import nodes, rewrite_all, rewrite_loads, substitute, substitute_all
from tensorkiln.ir.tensor import SelfReference, Storage, loads, tensors_read
from tensorkiln.lowering.kernel import prefetch
from tensorkiln.lowering.kernel.domain import Domain, Limit, Loop, projected
from tensorkiln.lowering.kernel.partition import bounded, partition, split_range
from tensorkiln.lowering.kernel.placement import BufferLayout

# An epilogue of more operations than this, over a whole tile, is a loop and is not unrolled.
# On a GPU, a loop would move the tile from registers to memory.
_UNROLLED_EPILOGUE, _UNROLLED_GPU_EPILOGUE = 400, 4000


# Wraps the body of a loop in the stages that are computed there.
Guests = Mapping[Axis, Callable[[Statement], Statement]]


def _stands_outside(limit: Limit, inner: set[Axis]) -> bool:
    """Whether it can be tested around a reduction. One without terms must still be stored."""
    return limit.axis.kind != REDUCED and limit.condition.axes.isdisjoint(inner)


def _unites(statement: Statement) -> bool:
    is_tensorized = isinstance(statement, For) and statement.kind == TENSORIZED
    return is_tensorized or isinstance(statement, Cooperate | Combine)


def _first_step(statement: Statement, axis: Axis) -> Statement:
    if isinstance(statement, For) and statement.axis is axis:
        return dataclasses.replace(statement, extent=index.ONE)
    return map_inner(statement, lambda inner: _first_step(inner, axis))


class Nest:
    """`hosted` gives, for each tensor that is computed inside one of these loops, that loop.

    `threads` are the kernel's variables that are bound to threads.
    """

    def __init__(
        self,
        domain: Domain,
        placements: Mapping[Storage, BufferLayout],
        guests: Guests,
        hosted: Mapping[Storage, Axis],
        threads: Set[Axis],
    ) -> None:
        self.domain, self.stage, self.threads = domain, domain.stage, threads
        self.placements, self.guests, self.hosted = placements, guests, hosted

    def build(self, shared: int = 0) -> Statement:
        """The nest, less the outermost `shared` loops, which the caller puts around it."""
        loops, limits, reduction = self.domain.loops, self.domain.limits, self.stage.reduction
        first = next((n for n, loop in enumerate(loops) if loop.is_reduced), None)
        if first is None or reduction is None:
            return self._loops(
                loops, limits, self._prefetching(self._store(self.domain.values)), True, shared
            )
        if self.stage.has_mixed_loops:
            return self._reduce_in_place(reduction)
        first += sum(loop.is_across_threads for loop in loops)
        inner = {loop.variable for loop in loops[first:]}
        limits = [*limits, *self.domain.idle_tiles()]
        outer_limits = [limit for limit in limits if _stands_outside(limit, inner)]
        body = self._reduce(reduction, loops[first:])
        return self._loops(loops[:first], outer_limits, body, True, shared)

    def _lowered(self, expr: Expr, values: Mapping[Axis, Expr]) -> Expr:
        """An expression over the loop variables and flat buffers."""

        def flatten(node: Expr) -> Expr | None:
            if isinstance(node, Load) and (source := self._stored(node)) in self.placements:
                return self.placements[source].element(node.indices)
            return None

        done: dict[Any, Expr] = dict(values)
        return rewrite_all([expr], flatten, done)[0]

    def _store(self, values: Mapping[Axis, Expr], result: Expr | None = None) -> Statement:
        tensor = self.stage.tensor
        spatial = {axis: value for axis, value in values.items() if axis.kind != REDUCED}
        target = self.placements[tensor].element([spatial[axis] for axis in tensor.axes])
        value = self._lowered(self.stage.body, spatial)
        if result is not None:
            value = substitute(value, {self.stage.result: result})
        return Store((target,), (value,))

    def _loops(
        self,
        loops: Sequence[Loop],
        limits: Sequence[Limit],
        body: Statement,
        hosts: bool = False,
        shared: int = 0,
    ) -> Statement:
        """Loops around a body, each limit tested as far out as it can be."""
        conditions = [limit.condition for limit in limits]
        is_skewed = any(isinstance(relation, Skew) for relation in self.domain.relations)
        for depth, loop in reversed(list(enumerate(loops))):
            if hosts and loop.given and loop.given in self.guests:
                body = self.guests[loop.given](body)
            own = [c for c in conditions if loop.variable in c.axes]
            conditions = [c for c in conditions if loop.variable not in c.axes]
            if is_skewed:  # much of its box is empty, which the outer loops should skip
                implied = (projected(condition, [loop.variable]) for condition in own)
                conditions += [
                    c for c in dict.fromkeys(implied) if c is not index.TRUE and c not in conditions
                ]
            start, extent = index.of(0), loop.variable.extent
            if depth >= shared and loop.kind in (SERIAL, PARALLEL):
                start, extent, own = bounded(loop.variable, own)
            body = when(scalar.all_of(own), body)
            # Threads that work together must all take the same copy of a body.
            united = self.threads if self.threads and any(map(_unites, walk(body))) else set()
            if hosts and loop.given in self.stage.partitioned:
                body = partition(body, self._unlikely(), united)
            if (loop.value is not index.ZERO or loop.kind in BOUND) and depth >= shared:
                whole = For(loop.variable, extent, loop.kind, body, start)
                body = split_range(whole) if united.isdisjoint(start.axes | extent.axes) else whole
        return when(scalar.all_of(conditions), body)

    def _unlikely(self) -> set[Expr]:
        """The stage's own tests that fail in the middle of its tensor."""
        tests = [x for x in nodes(self.stage.definition) if is_op(x, "nonnegative") and not x.reads]
        failing = [test for test in tests if bounds.middle(test.children[0]) < 0]
        return {self._lowered(test, self.domain.values) for test in failing}

    def _reduce_in_place(self, reduction: Reduce) -> Statement:
        """For loops that mix elements and terms: an accumulator in memory for every element."""
        domain, axes = self.domain, self.stage.tensor.axes
        self._require_epilogue_inputs(domain.loops)
        plain = [Loop(a, Axis(a.name, domain.extents[a], SPATIAL), SERIAL, None) for a in axes]
        totals = _Accumulators("partial", reduction.combiner.identities, plain)
        local = {
            x.variable: index.sub(domain.values[x.axis], s.start)
            for x, s in zip(plain, domain.region)
        }
        old = substitute_all(totals.elements(), local)
        terms = [self._lowered(value, domain.values) for value in reduction.values]
        step = Store(tuple(old), tuple(combine(reduction.combiner, old, terms)))
        roots = dict.fromkeys(reduction.over, index.of(0)) | {x.axis: x.value for x in plain}
        values = derive_coordinates(domain.relations, domain.extents, roots)
        limits = []
        for axis, span in zip(axes, domain.region):
            value = values[axis] = index.add(span.start, values[axis])
            limits += [
                Limit(axis, c) for c in (index.nonnegative(value), index.less(value, axis.extent))
            ]
        store = self._store(values, totals.elements()[reduction.pick])
        clear = self._loops(plain, (), Store(totals.elements(), reduction.combiner.identities))
        update = self._loops(domain.loops, domain.limits, self._prefetching(step), hosts=True)
        return totals.around(block([clear, update, self._loops(plain, limits, store)]))

    def _reduce(self, reduction: Reduce, loops: Sequence[Loop]) -> Statement:
        """Loops from the first reduced one inward, with accumulators for the spatial ones.

        The unrolled and vector loops at the end make a tile that stays in registers. If a plain
        spatial loop stands outside it, tiles rest in a larger buffer between visits.
        """
        self._require_epilogue_inputs(loops)
        wide = [loop for loop in loops if not loop.is_reduced or loop.kind == VECTOR]
        rolled = [loop for loop in wide if loop.kind not in (UNROLLED, VECTOR)]
        cut = loops.index(rolled[-1]) + 1 if rolled else 0
        tile_loops = [loop for loop in wide if loop in loops[cut:]]
        identities = reduction.combiner.identities
        tile = _Accumulators("acc", identities, tile_loops)
        step, limits = self._step(reduction, tile, loops, cut)
        inner = {loop.variable for loop in loops[cut:]}
        step = self._prefetching(step)
        own = [x for x in limits if not (rolled and x.condition.axes.isdisjoint(inner))]
        update = self._sparing_rows(self._loops(loops[cut:], own, step, True), tile_loops)
        copies = math.prod(loop.variable.extent.high for loop in tile_loops if loop.kind != VECTOR)
        most = _UNROLLED_GPU_EPILOGUE if self.domain.target.gpu else _UNROLLED_EPILOGUE
        is_light = copies * len(nodes(self.stage.body)) <= most or copies == 1
        start = self._loops(tile_loops, (), Store(tile.elements(), identities))
        if not rolled and is_light:
            return tile.around(block([start, update, self._finish(reduction, tile, wide)]))
        resting = _Accumulators("partial", identities, wide)
        save = self._loops(tile_loops, (), Store(resting.elements(), tile.elements()))
        plain = [_rolled(loop) for loop in wide]
        if not rolled:
            whole = Isolate(tile.around(block([start, update, save])))
            return resting.around(block([whole, self._finish(reduction, resting, plain)]))
        clear = self._loops(plain, (), Store(resting.elements(), identities))
        resume = self._loops(tile_loops, (), Store(tile.elements(), resting.elements()))
        outer_limits = [limit for limit in limits if limit.condition.axes.isdisjoint(inner)]
        visit = tile.around(block([resume, update, save]))
        visit = visit if is_light else Isolate(visit)
        work = self._loops(loops[:cut], outer_limits, visit, hosts=True)
        return resting.around(block([clear, work, self._finish(reduction, resting, plain)]))

    def _sparing_rows(self, update: Statement, tile: Sequence[Loop]) -> Statement:
        """An open number of rows is often one, as when a model decodes. That gets its own loop."""
        variables = {loop.variable for loop in tile}
        for limit in () if self.domain.target.gpu else self.domain.limits:
            rows, terms = by_age(limit.condition.axes & variables), terms_of(limit.axis.extent)
            is_open = list(terms.values()) == [1] and all(
                isinstance(x, Var) for x in next(iter(terms))
            )
            if (
                is_open
                and len(rows) == 1
                and rows[0].lanes == 1
                and is_op(limit.condition, "nonnegative")
            ):
                [row], [room] = rows, limit.condition.children
                if limit.axis.kind != REDUCED and index.stride(room, row) is index.of(-1):
                    has_more = substitute(limit.condition, {row: index.ONE})
                    return when(has_more, update, _first_step(update, row))
        return update

    def _require_epilogue_inputs(self, loops: Sequence[Loop]) -> None:
        for tensor in tensors_read(self.stage.body):
            if any(loop.given is self.hosted[tensor] for loop in loops if tensor in self.hosted):
                raise ScheduleError(
                    f"{self.stage.name} reads {tensor.name} after its reduction, so that cannot be"
                    f" computed in loop {self.hosted[tensor].name}; choose a loop further out"
                )

    def _step(
        self, reduction: Reduce, tile: _Accumulators, loops: Sequence[Loop], cut: int
    ) -> tuple[Statement, list[Limit]]:
        """The update of the accumulators, and the limits that its loops must still test.

        Where a tile overhangs the tensor, its spare accumulators get harmless values: that keeps
        tests out of the innermost loop.
        """
        domain = self.domain
        inner = {loop.variable for loop in loops}
        in_tile = {loop.variable for loop in loops[cut:]}
        is_safe = not any(may_fail(node) for node in nodes(*reduction.values))
        read = loads(*reduction.values)
        local = [load for load in read if self.placements[self._stored(load)].is_shifted]
        is_plain = is_safe and not any(position.reads for x in read for position in x.indices)
        untouchable = {axis for load in local for axis in load.axes if not is_plain}

        def clamps(limit: Limit) -> bool:
            return (
                limit.axis.kind != REDUCED
                and limit.condition.lanes == 1
                and not limit.condition.axes.isdisjoint(in_tile)
                and untouchable.isdisjoint(ancestors(domain.relations, [limit.axis]))
            )

        clamped, limits = domain.resolve(clamps)
        values: dict[Any, Expr] = dict(clamped)
        if is_plain:
            values |= {load: self._read_in_region(load, clamped, clamps) for load in local}
        limits += domain.idle_tiles()
        limits = [limit for limit in limits if not _stands_outside(limit, inner)]
        masks = [limit for limit in limits if limit.condition.lanes > 1]
        operands = list(reduction.values)
        if is_safe:
            for limit in [limit for limit in masks if limit.axis.kind != REDUCED]:
                operands = [self._masking_reads(operand, limit) for operand in operands]
                masks.remove(limit)
        old = tile.elements()
        new = combine(reduction.combiner, old, [self._lowered(v, values) for v in operands])
        mask = scalar.all_of(limit.condition for limit in masks)
        step = Store(old, tuple(scalar.where(mask, a, b) for a, b in zip(new, old)))
        return step, [limit for limit in limits if limit.condition.lanes == 1]

    def _read_in_region(
        self, load: Load, values: Mapping[Axis, Expr], clamps: Callable[[Limit], bool]
    ) -> Expr:
        """A clamp to the tensor's end could leave a region, whose buffer covers the overhang."""
        placement = self.placements[self._stored(load)]
        near, _ = self.domain.resolve(
            lambda limit: clamps(limit) and limit.condition.axes.isdisjoint(placement.fixed)
        )
        return placement.element(
            [
                substitute(position, values if span.start is index.ZERO else near)
                for position, span in zip(load.indices, placement.region)
            ]
        )

    def _stored(self, load: Load) -> Storage:
        return self.stage.tensor if isinstance(load.source, SelfReference) else load.source

    def _masking_reads(self, expr: Expr, limit: Limit) -> Expr:
        affected = ancestors(self.domain.relations, [limit.axis])

        def mask(load: Load) -> Expr | None:
            if load.axes.isdisjoint(affected):
                return None
            return scalar.where(limit.condition, load, scalar.const(0, load.dtype))

        return rewrite_loads(expr, mask)

    def _prefetching(self, step: Statement) -> Statement:
        def lower(expr: Expr) -> Expr:
            return self._lowered(expr, self.domain.values)

        return block([*prefetch.hints(self.domain, self.placements, lower), step])

    def _finish(self, reduction: Reduce, totals: _Accumulators, loops: Sequence[Loop]) -> Statement:
        """The epilogue, after folding the lanes of a reduced vector loop into one."""
        folds: list[Statement] = []
        first_lane: Expr | None = None
        if loops and loops[-1].is_reduced:
            width, loops, first_lane = loops[-1].variable.lanes, loops[:-1], index.ZERO
            while width := width // 2:
                lane = Axis("lane", index.of(width), LANE)
                value = lane if width > 1 else index.ZERO
                low, high = totals.elements(value), totals.elements(index.add(value, width))
                fold = Store(low, tuple(combine(reduction.combiner, low, high)))
                folds.append(For(lane, lane.extent, VECTOR, fold) if width > 1 else fold)
        sums = totals.elements(first_lane)
        store = self._store(self.domain.values, sums[reduction.pick])
        for loop in self.domain.loops:
            if loop.is_across_threads:
                folds.append(Combine(sums, sums, reduction.combiner, loop.kind))
                store = when(index.less(loop.value, 1), store)
        own = {loop.variable for loop in loops}
        limits = [
            limit
            for limit in self.domain.limits
            if limit.axis.kind != REDUCED and not limit.condition.axes.isdisjoint(own)
        ]
        return self._loops(loops, limits, block([*folds, store]))


class _Accumulators:
    """A buffer for each accumulator of a reduction, with an element for each step of some loops."""

    def __init__(self, name: str, identities: Sequence[Expr], loops: Sequence[Loop]) -> None:
        self.loops = loops
        self.shape = [loop.variable.extent for loop in loops]
        size = index.mul(*self.shape)
        suffixes = [""] if len(identities) == 1 else map(str, range(len(identities)))
        self.buffers = [Buffer(name + n, x.dtype, size, True) for n, x in zip(suffixes, identities)]

    def elements(self, lane: Expr | None = None) -> tuple[Expr, ...]:
        indices = [loop.value for loop in self.loops]
        offset = index.flatten(indices if lane is None else [*indices[:-1], lane], self.shape)
        return tuple(at(buffer, offset) for buffer in self.buffers)

    def around(self, body: Statement) -> Statement:
        for buffer in self.buffers:
            body = Allocate(buffer, body)
        return body


def _rolled(loop: Loop) -> Loop:
    return dataclasses.replace(loop, kind=SERIAL) if loop.kind == UNROLLED else loop
