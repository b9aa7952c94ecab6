"""Lowers a schedule to one function of the Loops level."""

from __future__ import annotations

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Sequence

from tensorkiln.errors import ScheduleError
from tensorkiln.ir import index, interpret
from tensorkiln.ir.expr import Axis, Expr
from tensorkiln.ir.loops import (
    THREAD,
    THREADS,
    Allocate,
    Buffer,
    Function,
    Statement,
    block,
    expressions,
    walk,
)
from tensorkiln.ir.rewrite import substitute_all, variables, with_body
from tensorkiln.ir.tensor import Compute, Storage, Tensor, is_known, loads
from tensorkiln.lowering import passes
from tensorkiln.lowering.domain import Domain, Span, needed_span
from tensorkiln.lowering.nest import Nest, Placement
from tensorkiln.schedule.axes import ancestors
from tensorkiln.schedule.schedule import Schedule
from tensorkiln.schedule.stage import Stage
from tensorkiln.target import Target


@dataclasses.dataclass(frozen=True)
class Lowered:
    """`tensors` says what each buffer of the function holds.

    Those in `packed` are copies of constants, to be made at compile time as defined there.
    """

    function: Function
    tensors: tuple[Tensor, ...]
    packed: dict[Tensor, Compute]


def lower_schedule(schedule: Schedule, name: str, target: Target) -> Lowered:
    lowering = _Lowering(schedule, target)
    body, scratch = passes.place_buffers(passes.unroll(lowering.body()))
    buffers = tuple(lowering.placements[tensor].buffer for tensor in lowering.parameters)
    local = [statement.buffer for statement in walk(body) if isinstance(statement, Allocate)]
    used = variables(*expressions(body), *(buffer.size for buffer in (*buffers, *local)))
    sizes = sorted((v for v in used if v not in (THREAD, THREADS)), key=lambda v: (v.name, v.dtype))
    function = Function(name, buffers, tuple(sizes), scratch, body)
    passes.verify(function)
    return Lowered(function, tuple(lowering.parameters), lowering.packed)


def _is_packing(stage: Stage) -> bool:
    """Whether a stage only rearranges constants."""
    return (
        stage.reduction is None
        and stage.tensor not in stage.schedule.outputs
        and len(stage.inputs) == 1
        and is_known(stage.inputs[0])
        and stage.body.axes <= set(stage.tensor.axes)
        and not any(
            other.attachment and other.attachment[0] is stage for other in stage.schedule.stages
        )
        and not stage.tensor.origins
        and interpret.work(with_body(stage.tensor, stage.body)) is not None
    )


class _Lowering:
    def __init__(self, schedule: Schedule, target: Target) -> None:
        self.schedule, self.target = schedule, target
        live = schedule.live_stages()
        self.packed: dict[Tensor, Compute] = {
            stage.tensor: with_body(stage.tensor, stage.body)
            for stage in live
            if _is_packing(stage)
        }
        self.stages = [stage for stage in live if stage.tensor not in self.packed]
        self.readers: dict[Tensor, list[Stage]] = defaultdict(list)
        for stage in self.stages:
            for tensor in stage.inputs:
                self.readers[tensor].append(stage)
        computed = {stage.tensor for stage in self.stages}
        outputs = list(dict.fromkeys(schedule.outputs))
        self.parameters = [tensor for tensor in self.readers if tensor not in computed] + outputs
        self.placements: dict[Storage, Placement] = {}
        for tensor in self.parameters:
            self._place(tensor, _whole(tensor), written=tensor in computed)
        self.domains: dict[Stage, Domain] = {}
        for stage in reversed(self.stages):
            self._resolve(stage)

    def _place(self, tensor: Tensor, region: Sequence[Span], written: bool) -> None:
        size = index.mul(*(span.extent for span in region))
        self.placements[tensor] = Placement(
            Buffer(tensor.name, tensor.dtype, size, written), region
        )

    def _resolve(self, stage: Stage) -> None:
        """Find the region that a stage computes. Its readers are resolved already."""
        region, outside = _whole(stage.tensor), frozenset[Axis]()
        if stage.attachment:
            host, axis = stage.attachment
            readers = self.readers[stage.tensor]
            for reader in readers:
                if host not in self.domains or not self._is_inside(reader, host, axis):
                    raise ScheduleError(
                        f"cannot compute {stage.name} in loop {axis.name} of {host.name}:"
                        f" {reader.name} reads it outside that loop"
                    )
            outside = self.domains[host].enclosing(axis)
            reads = [
                substitute_all(indices, self.domains[reader].values)
                for reader in readers
                for indices in self._reads(reader, stage.tensor)
            ]
            # A packed copy was laid out for the whole of the axes that its loops came from.
            packed_along = stage.definition.axes.difference(stage.roots)
            pinned = ancestors(stage.relations, packed_along)
            for number, own in enumerate(stage.tensor.axes):
                if own not in pinned:
                    region[number] = needed_span(own.extent, [at[number] for at in reads], outside)
        self.domains[stage] = Domain(stage, region, outside, self.target)
        if stage.tensor not in self.placements:
            self._place(stage.tensor, region, written=True)

    def _reads(self, reader: Stage, tensor: Tensor) -> list[Sequence[Expr]]:
        """Where a stage reads a tensor. Another reduction may reuse the axes of its own."""
        own = reader.reduction.values if reader.reduction else ()
        hidden = {
            a: Axis(a.name, a.extent, a.kind) for a in reader.roots[len(reader.tensor.axes) :]
        }
        found: list[Sequence[Expr]] = [
            load.indices for load in loads(*own) if load.source is tensor
        ]
        for load in loads(reader.body):
            if load.source is tensor:
                found.append(substitute_all(load.indices, hidden))
        return found

    def _is_inside(self, reader: Stage, host: Stage, axis: Axis) -> bool:
        if reader is host:
            return True
        while reader.attachment and reader.attachment[0] is not host:
            reader = reader.attachment[0]
        return bool(
            reader.attachment and host.loops.index(reader.attachment[1]) >= host.loops.index(axis)
        )

    def body(self) -> Statement:
        return self._computing([stage for stage in self.stages if not stage.attachment], block([]))

    def _computing(self, stages: Sequence[Stage], rest: Statement) -> Statement:
        """Some stages, and then `rest`, with the buffers of those stages in scope."""
        body = block([*map(self._nest, stages), rest])
        for stage in reversed(stages):
            if stage.tensor not in self.schedule.outputs:
                body = Allocate(self.placements[stage.tensor].buffer, body)
        return body

    def _nest(self, stage: Stage) -> Statement:
        at_loop: dict[Axis, list[Stage]] = defaultdict(list)
        hosted: dict[Storage, Axis] = {}
        for guest in self.stages:
            if guest.attachment and guest.attachment[0] is stage:
                at_loop[guest.attachment[1]].append(guest)
                hosted[guest.tensor] = guest.attachment[1]
        guests = {axis: functools.partial(self._computing, some) for axis, some in at_loop.items()}
        return Nest(self.domains[stage], self.placements, guests, hosted).build()


def _whole(tensor: Tensor) -> list[Span]:
    return [Span(index.ZERO, size) for size in tensor.shape]
