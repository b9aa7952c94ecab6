"""Lowers a schedule to one function of the Loops level."""

from __future__ import annotations

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Sequence

from tensorkiln.errors import ScheduleError
from tensorkiln.ir import index, interpret
from tensorkiln.ir.expr import THREADS, Axis, Expr
from tensorkiln.ir.loops import (
    THREAD,
    THREAD_AXES,
    Allocate,
    AllocateShared,
    Buffer,
    Cooperate,
    Function,
    Statement,
    block,
    expressions,
    walk,
)
from tensorkiln.ir.opaque import Procedure
from tensorkiln.ir.patterns import reach, unclamped
from tensorkiln.ir.relations import ancestors
from tensorkiln.ir.rewrite import substitute_all, variables, with_body
from tensorkiln.ir.tensor import Storage, Tensor, is_constant, is_recurrent, loads
from tensorkiln.lowering.gpu.launches import as_launches
from tensorkiln.lowering.kernel import legality, passes, sharing
from tensorkiln.lowering.kernel.domain import Domain, needed_span
from tensorkiln.lowering.kernel.nest import Nest
from tensorkiln.lowering.kernel.placement import BufferLayout, place, whole
from tensorkiln.lowering.program.weights import Packing
from tensorkiln.schedule.schedule import Schedule
from tensorkiln.schedule.stage import Stage
from tensorkiln.target.machines import Target


@dataclasses.dataclass(frozen=True)
class Lowered:
    """`tensors` says what each buffer of the function holds.

    Those in `packed` are copies of constants, to be made at compile time.
    """

    function: Function
    tensors: tuple[Tensor, ...]
    packed: dict[Tensor, Packing]


def lower_schedule(schedule: Schedule, name: str, target: Target) -> Lowered:
    lowering = _Lowering(schedule, target)
    body = passes.unroll(lowering.body())
    body = as_launches(body, name, target.gpu) if target.gpu else passes.widen_narrow_stores(body)
    buffers = tuple(lowering.placements[tensor].buffer for tensor in lowering.parameters)
    function = _function(name, buffers, *passes.place_buffers(body))
    return Lowered(function, tuple(lowering.parameters), lowering.packed)


def lower_procedure(procedure: Procedure, name: str, target: Target) -> Function:
    body = as_launches(procedure.body, name, target.gpu) if target.gpu else procedure.body
    return _function(name, procedure.buffers, *passes.place_buffers(body))


def _function(name: str, buffers: tuple[Buffer, ...], body: Statement, scratch: Expr) -> Function:
    local = [statement.buffer for statement in walk(body) if isinstance(statement, Allocate)]
    used = variables(*expressions(body), *(buffer.size for buffer in (*buffers, *local)))
    sizes = sorted((v for v in used if v not in (THREAD, THREADS)), key=lambda v: (v.name, v.dtype))
    function = Function(name, buffers, tuple(sizes), scratch, body)
    passes.verify(function)
    return function


def _is_packing(stage: Stage) -> bool:
    """Whether a stage only rearranges constants."""
    return (
        stage.reduction is None
        and stage.scope != "shared"
        and stage.tensor not in stage.schedule.outputs
        and len(stage.inputs) == 1
        and is_constant(stage.inputs[0])
        and stage.body.axes <= set(stage.tensor.axes)
        and not any(
            other.attachment and other.attachment[0] is stage for other in stage.schedule.stages
        )
        and not stage.tensor.origins
        and not (stage.folding or stage.companion or is_recurrent(stage.body))
        and interpret.work(with_body(stage.tensor, stage.body)) is not None
    )


class _Lowering:
    def __init__(self, schedule: Schedule, target: Target) -> None:
        self.schedule, self.target = schedule, target
        live = schedule.live_stages()
        copies = {stage.tensor: stage for stage in live if _is_packing(stage)}
        self.teams = sharing.form_teams([stage for stage in live if stage.tensor not in copies])
        self.stages = [stage for team in self.teams for stage in team]
        self.readers: dict[Tensor, list[Stage]] = defaultdict(list)
        for stage in self.stages:
            for tensor in stage.inputs:
                self.readers[tensor].append(stage)
        computed = {stage.tensor for stage in self.stages}
        outputs = list(dict.fromkeys(schedule.outputs))
        self.parameters = [tensor for tensor in self.readers if tensor not in computed] + outputs
        self.placements: dict[Storage, BufferLayout] = {}
        self.packed: dict[Tensor, Packing] = {}
        for tensor in self.parameters:
            own = schedule.stage_of(tensor)
            self.placements[tensor] = place(tensor, own, whole(tensor), tensor in computed)
            if own and tensor not in computed:
                self._pack(tensor, own)
        self.domains: dict[Stage, Domain] = {}
        # The stages that the threads of a block compute together, and the variables of threads.
        self.cooperative = {
            stage for team in self.teams if any(x.scope == "shared" for x in team) for stage in team
        }
        self.threads: set[Axis] = set()
        for stage in reversed(self.stages):
            self._resolve(stage)

    def _pack(self, tensor: Tensor, stage: Stage) -> None:
        placement = self.placements[tensor]
        if stage.index_map:
            legality.check_layout(stage, stage.index_map)
        is_static = not variables(*(placement.offsets.indices if placement.offsets else ()))
        if stage.folding or not is_static:
            raise ScheduleError(
                f"{stage.name} is a constant, so all of it is laid out at compile time: it cannot"
                " be folded, and its layout cannot use a te.var"
            )
        definition = with_body(stage.tensor, stage.body)
        self.packed[tensor] = Packing(definition, placement.buffer.size.low, placement.offsets)

    def _resolve(self, stage: Stage) -> None:
        """Find the region that a stage computes. Its readers are resolved already."""
        region, outside = whole(stage.tensor), frozenset[Axis]()
        if stage.attachment:
            host, axis = stage.attachment
            readers = self.readers[stage.tensor]
            for reader in readers:
                if host not in self.domains or not self._is_inside(reader, host, axis):
                    raise ScheduleError(
                        f"cannot compute {stage.name} in loop {axis.name} of {host.name}:"
                        f" {reader.name} reads it outside that loop, where it would be gone."
                        f" Compute {reader.name} in that loop too, or choose a loop further out."
                    )
            outside = self.domains[host].enclosing(axis)
            nests = (x for reader in readers for x in _nest_of(reader, host))
            if self.threads & outside and not self.cooperative.isdisjoint(nests):
                self.cooperative.add(stage)
            if stage in self.cooperative:
                outside -= self.threads
            reads = [
                substitute_all(indices, values)
                for reader in readers
                for values in [self.domains[reader].sweep(outside)]
                for indices in self._reads(reader, stage.tensor)
            ]
            # A packed copy was laid out for the whole of the axes that its loops came from.
            packed_along = stage.definition.axes.difference(stage.roots)
            pinned = ancestors(stage.relations, packed_along)
            for number, own in enumerate(stage.tensor.axes):
                if own not in pinned and not is_recurrent(stage.body):
                    region[number] = needed_span(own.extent, [at[number] for at in reads], outside)
        if stage.scope == "shared" and not self.target.gpu:
            raise ScheduleError(
                f'the CPU has no scope "shared", which {stage.name} has; use "local" or "global",'
                ' or build for target "cuda" or "opencl"'
            )
        domain = self.domains[stage] = Domain(stage, region, outside, self.target)
        self.threads.update(loop.variable for loop in domain.loops if loop.kind in THREAD_AXES)
        if stage.tensor not in self.placements:
            self.placements[stage.tensor] = place(stage.tensor, stage, region, written=True)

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
        return [ends for indices in found for ends in _between(indices, reader)]

    def _is_inside(self, reader: Stage, host: Stage, axis: Axis) -> bool:
        if reader is host:
            return True
        place, enclosing = _nest_of(reader, host)[-1].attachment, self.domains[host].enclosing
        return place is not None and enclosing(place[1]) >= enclosing(axis)

    def body(self) -> Statement:
        return self._computing([team for team in self.teams if not team[0].attachment], block([]))

    def _computing(self, teams: Sequence[sharing.Team], rest: Statement) -> Statement:
        """Some stages, and then `rest`, with the buffers of those stages in scope."""
        body = block([*map(self._team, teams), rest])
        for stage in reversed([stage for team in teams for stage in team]):
            if stage.tensor not in self.schedule.outputs:
                offset = index.ZERO if stage.scope == "global" else None
                allocate = AllocateShared if stage.scope == "shared" else Allocate
                body = allocate(self.placements[stage.tensor].buffer, body, offset)
        return body

    def _team(self, team: sharing.Team) -> Statement:
        depth = sharing.shared_depth(team, self.domains)
        parallel = sharing.parallel_depths(team, self.domains, depth)
        across = [n for n, kind in parallel.items() if kind in THREAD_AXES]
        for stage in team:
            self.threads.update(self.domains[stage].loops[n].variable for n in across)
            legality.check_stage(self.domains[stage], self.readers[stage.tensor], parallel)
            for reader in self.readers[stage.tensor]:
                if reader in team and depth:
                    legality.check_sharing(
                        self.domains[stage], self.domains[reader], depth, parallel
                    )
        bodies = {self.domains[stage]: self._nest(stage).build(depth) for stage in team}
        body = sharing.share_loops(bodies, depth, parallel)
        if self.cooperative.isdisjoint(team):
            return body
        return Cooperate(body, any(stage.is_doubled for stage in team))

    def _nest(self, stage: Stage) -> Nest:
        at_loop: dict[Axis, list[sharing.Team]] = defaultdict(list)
        hosted: dict[Storage, Axis] = {}
        for team in self.teams:
            if (attachment := team[0].attachment) and attachment[0] is stage:
                site = self.domains[stage].sites[attachment[1]]
                at_loop[site].append(team)
                hosted |= dict.fromkeys((guest.tensor for guest in team), site)
        guests = {axis: functools.partial(self._computing, some) for axis, some in at_loop.items()}
        return Nest(self.domains[stage], self.placements, guests, hosted, self.threads)


def _nest_of(stage: Stage, host: Stage) -> list[Stage]:
    """A stage and those that it is computed in, from the inside out, that are not yet the host."""
    found = [] if stage is host else [stage]
    while found and (place := found[-1].attachment) and place[0] is not host:
        found.append(place[0])
    return found


def _between(indices: Sequence[Expr], reader: Stage) -> list[Sequence[Expr]]:
    """Two reads that enclose one. A clamped index lies near its axis, which bounds cannot see."""
    ends: list[list[Expr]] = [list(indices), list(indices)]
    for number, position in enumerate(indices):
        if unclamped(position) is not position:
            for axis in position.axes.intersection(reader.tensor.axes):
                for end, gap in zip(ends, reach(position, axis) or ()):
                    end[number] = index.add(axis, gap)
    return [*ends]
