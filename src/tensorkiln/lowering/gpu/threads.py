"""Rewrites loops over threads as what each thread does.

Every thread must reach every barrier. So a test around work that threads do together sinks into
the regions inside it, and a loop whose ends differ from thread to thread runs for all its steps.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

from tensorkiln.errors import ScheduleError
from tensorkiln.ir import index, scalar
from tensorkiln.ir.combiners import combine
from tensorkiln.ir.device import WARPS_PER_GROUP, MultiplyShared
from tensorkiln.ir.expr import SPATIAL, Axis, Expr, Op, by_age
from tensorkiln.ir.loops import (
    COLLECTIVE,
    NOTHING,
    SERIAL,
    SHUFFLE,
    THREAD_AXES,
    WARP,
    Allocate,
    Barrier,
    Block,
    Buffer,
    Combine,
    Cooperate,
    For,
    If,
    Isolate,
    Statement,
    Store,
    WarpStore,
    at,
    block,
    expressions,
    find,
    walk,
    when,
)
from tensorkiln.lowering.gpu import warpgroups
from tensorkiln.lowering.gpu.barriers import ThreadRegion
from tensorkiln.lowering.gpu.combining import with_joined_combines
from tensorkiln.lowering.gpu.fragments import with_matrix_loads
from tensorkiln.lowering.gpu.memory import LaunchMemory, read_and_written
from tensorkiln.lowering.gpu.pipelines import fetched_at_once, pipelined
from tensorkiln.lowering.kernel.passes import allocating
from tensorkiln.lowering.kernel.tensorized import WHOLE_WARP, WHOLE_WARPGROUP
from tensorkiln.target.machines import Gpu

# How many partial results one thread combines between two barriers.
_RADIX = 8


@dataclasses.dataclass(frozen=True)
class _ThreadScope:
    """The loops over threads around a statement, and the conditions that guard it."""

    loops: tuple[For, ...] = ()
    uniform: tuple[Expr, ...] = ()
    varying: tuple[Expr, ...] = ()


def _is_collective(statement: Statement) -> bool:
    """Whether it holds anything that one thread cannot do alone."""
    return any(
        isinstance(inner, COLLECTIVE) or (isinstance(inner, For) and inner.kind in THREAD_AXES)
        for inner in walk(statement)
    )


def _who_runs(statement: Statement) -> str:
    if isinstance(statement, WarpStore):
        return "warpgroup" if isinstance(statement, MultiplyShared) else "warp"
    return "block" if _is_collective(statement) else "thread"


class Threads:
    """`axes` number all the threads of a block, of which a loop may use fewer."""

    def __init__(self, gpu: Gpu, sizes: Sequence[int], memory: LaunchMemory) -> None:
        self.gpu, self.memory, self.sizes = gpu, memory, dict(zip(THREAD_AXES, sizes))
        self.axes = {
            kind: Axis(kind.replace(".", "_"), index.of(size), SPATIAL)
            for kind, size in self.sizes.items()
            if size > 1
        }
        self._exchanges: dict[tuple[int, str], Buffer] = {}

    def flattened(self, body: Statement) -> Statement:
        return fetched_at_once(self._flatten(body, _ThreadScope()), self.memory)

    def _position(self, kind: str) -> Expr:
        return self.axes.get(kind, index.ZERO)

    def _running(self, place: _ThreadScope) -> Expr:
        """Along an axis that no loop is bound to, only the first thread works."""
        unbound = [x for x in THREAD_AXES if all(loop.kind != x for loop in place.loops)]
        firsts = (index.less(self._position(kind), 1) for kind in unbound)
        return scalar.all_of([*firsts, *place.uniform, *place.varying])

    def _varies(self, expr: Expr, place: _ThreadScope) -> bool:
        return not expr.axes.isdisjoint([*self.axes.values(), *(x.axis for x in place.loops)])

    def _under(self, place: _ThreadScope, *conditions: Expr) -> _ThreadScope:
        parts = [part for condition in conditions for part in scalar.conjuncts(condition)]
        uniform = (*place.uniform, *(x for x in parts if not self._varies(x, place)))
        varying = (*place.varying, *(x for x in parts if self._varies(x, place)))
        return _ThreadScope(place.loops, uniform, varying)

    def _flatten(self, statement: Statement, place: _ThreadScope) -> Statement:
        if not _is_collective(statement):
            return statement if statement is NOTHING else self._region(statement, place)
        match statement:
            case Block(statements):
                return self._sequence(warpgroups.without_clearing(statements), place)
            case Barrier():
                return statement
            case If(condition, then, otherwise):
                arms = (then, condition), (otherwise, scalar.op("not", condition))
                return block(self._flatten(arm, self._under(place, test)) for arm, test in arms)
            case For(_, extent, kind, body) if kind in THREAD_AXES:
                inside = dataclasses.replace(place, loops=(*place.loops, statement))
                is_needed = index.less(self._position(kind), extent)
                return self._flatten(body, self._under(inside, is_needed))
            case WarpStore():
                return self._sequence([statement], place)
            case For():
                return self._loop(statement, place)
            case Cooperate(body):
                used = {axis for expr in expressions(body) for axis in expr.axes}
                if bound := by_age(used.intersection(loop.axis for loop in place.loops)):
                    raise ScheduleError(
                        f"a shared tensor depends on loop {bound[0].name}, which is bound to"
                        " threads only through compute_with; bind that loop in each of its stages"
                    )
                flat = self._flatten(body, _ThreadScope(uniform=place.uniform))
                return dataclasses.replace(statement, body=flat) if statement.stages > 1 else flat
            case Combine():
                return self._combined(statement, place)
            case Isolate(body):
                return self._flatten(body, place)
        assert isinstance(statement, Allocate), statement
        return dataclasses.replace(statement, body=self._flatten(statement.body, place))

    def _sequence(self, statements: Sequence[Statement], place: _ThreadScope) -> Statement:
        parts: list[Statement] = []
        for who, run in itertools.groupby(statements, _who_runs):
            own: list[Any] = list(run)
            if who == "thread":
                parts.append(self._region(block(own), place))
            elif who == "warp":
                parts.append(self._on_warp(own, place))
            elif who == "warpgroup":
                parts.append(self._on_warpgroup(own, place))
            else:
                joined = with_joined_combines(own, math.prod(self.sizes.values()))
                parts += (self._flatten(statement, place) for statement in joined)
        return block(parts)

    def _region(self, statement: Statement, place: _ThreadScope) -> Statement:
        return ThreadRegion(when(self._running(place), statement))

    def _loop(self, loop: For, place: _ThreadScope) -> Statement:
        axis = loop.axis
        if self._varies(loop.start, place) or self._varies(loop.extent, place):
            ends = index.less_equal(loop.start, axis), index.less(axis, loop.extent)
            loop, place = For(axis, axis.extent, SERIAL, loop.body), self._under(place, *ends)
        if place.uniform and find(loop.body, MultiplyShared):
            # Behind a test, each product would wait for the last. So the loop has no steps instead.
            extent = scalar.where(scalar.all_of(place.uniform), loop.extent, loop.start)
            loop = dataclasses.replace(loop, extent=extent)
            place = dataclasses.replace(place, uniform=())
        body = self._flatten(loop.body, place)
        if isinstance(body, ThreadRegion) and not read_and_written(body):
            return ThreadRegion(dataclasses.replace(loop, body=body.body))
        return pipelined(dataclasses.replace(loop, body=body), self.memory)

    def _lane(self, statement: WarpStore, place: _ThreadScope) -> Axis:
        lanes = [x.axis for x in place.loops if x.kind == THREAD_AXES[0]]
        is_warp = bool(lanes) and self.sizes[THREAD_AXES[0]] == WARP
        if not is_warp or lanes[0] in self._running(place).axes:
            raise ScheduleError(f"cannot tensorize a loop as {statement.function}: {WHOLE_WARP}")
        return lanes[0]

    def _on_warp(self, run: Sequence[WarpStore], place: _ThreadScope) -> Statement:
        return self._region(with_matrix_loads(run, self._lane(run[0], place), self.memory), place)

    def _on_warpgroup(self, batch: Sequence[MultiplyShared], place: _ThreadScope) -> Statement:
        subject = f"cannot tensorize a loop as {batch[0].instruction}"
        self._lane(batch[0], place)
        has_groups = self.sizes[THREAD_AXES[1]] % WARPS_PER_GROUP == 0
        if not has_groups or self._varies(self._running(place), place):
            raise ScheduleError(f"{subject}: {WHOLE_WARPGROUP}")
        if not all(self.memory.is_private(x) and not x.axes for own in batch for x in own.targets):
            raise ScheduleError(
                f"{subject}: its sums must stay in registers, so a thread may have at most 256, and"
                " the spatial loops inside the reduction must be unrolled"
            )
        return block(self._region(x, place) for x in warpgroups.started_and_finished(batch))

    def _combined(self, statement: Combine, place: _ThreadScope) -> Statement:
        """Threads that are not running take part with the identity."""
        combiner, count = statement.combiner, self.sizes[statement.along]
        buffers = [Buffer("total", x.dtype, index.ONE, True) for x in statement.values]
        own = tuple(at(buffer, index.ZERO) for buffer in buffers)
        steps = [
            ThreadRegion(Store(own, combiner.identities)),
            self._region(Store(own, statement.values), place),
        ]
        in_warp = statement.along == THREAD_AXES[0] and WARP % count == 0
        if self.gpu.has_warps and in_warp and math.prod(self.sizes.values()) % WARP == 0:
            while count := count // 2:
                others = [Op(SHUFFLE, (x, index.of(count)), x.dtype) for x in own]
                steps.append(ThreadRegion(Store(own, tuple(combine(combiner, own, others)))))
        else:
            steps += self._through_shared_memory(statement, own)
        body = block([*steps, self._region(Store(statement.targets, own), place)])
        return allocating(buffers, body)

    def _through_shared_memory(self, statement: Combine, own: tuple[Expr, ...]) -> list[Statement]:
        kinds, combiner = THREAD_AXES[::-1], statement.combiner
        shape = [index.of(self.sizes[kind]) for kind in kinds]
        position, count = self._position(statement.along), self.sizes[statement.along]
        for key in enumerate(x.dtype for x in own):
            if key not in self._exchanges:
                buffer = Buffer("exchange", key[1], index.mul(*shape), True)
                self._exchanges[key] = self.memory.share(buffer)

        def slots(ahead: int) -> tuple[Expr, ...]:
            spot = [self._position(kind) for kind in kinds]
            spot[kinds.index(statement.along)] = index.add(position, ahead)
            keys = enumerate(x.dtype for x in own)
            return tuple(at(self._exchanges[key], index.flatten(spot, shape)) for key in keys)

        steps: list[Statement] = []
        while count > 1:
            left = -(-count // _RADIX)
            merges = (
                when(
                    index.less(position, count - ahead) if ahead + left > count else index.TRUE,
                    Store(own, tuple(combine(combiner, own, slots(ahead)))),
                )
                for ahead in range(left, count, left)
            )
            steps.append(ThreadRegion(when(index.less(position, count), Store(slots(0), own))))
            steps.append(ThreadRegion(when(index.less(position, left), block(merges))))
            count = left
        return steps
