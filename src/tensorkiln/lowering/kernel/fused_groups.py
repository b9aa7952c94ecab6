"""Fused groups: the stages that share their outer loops through `compute_with`."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from tensorkiln.errors import ScheduleError
from tensorkiln.ir import index, scalar
from tensorkiln.ir.expr import SPATIAL, Axis
from tensorkiln.ir.loops import (
    CONCURRENT,
    SERIAL,
    VECTOR,
    For,
    Statement,
    block,
    when,
)
from tensorkiln.ir.node import post_order
from tensorkiln.lowering.kernel.domain import Domain
from tensorkiln.lowering.kernel.passes import substituted
from tensorkiln.schedule.stage import Stage

FusedGroup = tuple[Stage, ...]


def form_groups(stages: Sequence[Stage]) -> list[FusedGroup]:
    """The fused groups, each after those that it reads. An unfused stage is a group of one."""
    group_of: dict[Stage, FusedGroup] = {stage: (stage,) for stage in stages}
    for stage in stages:
        if stage.fused_with and (partner := stage.fused_with[0]) in group_of:
            if stage.attachment != partner.attachment:
                raise ScheduleError(
                    f"{stage.name} and {partner.name} cannot share loops unless they are computed"
                    " in the same place; give both the same compute_at, or neither"
                )
            is_dependent = stage.tensor in partner.inputs or partner.tensor in stage.inputs
            if stage.attachment and is_dependent:
                raise ScheduleError(
                    f"one of {stage.name} and {partner.name} reads the other, so inside another"
                    " stage they cannot share loops; use compute_at"
                )
            joined = tuple(sorted({*group_of[stage], *group_of[partner]}, key=stages.index))
            group_of.update(dict.fromkeys(joined, joined))
    by_tensor = {stage.tensor: stage for stage in stages}

    def producers(stage: Stage) -> list[Stage]:
        return [by_tensor[tensor] for tensor in stage.inputs if tensor in by_tensor]

    groups = post_order(
        group_of.values(), lambda group: [group_of[p] for x in group for p in producers(x)]
    )
    place = {group: number for number, group in enumerate(groups)}
    for stage in stages:
        for producer in producers(stage):
            if place[group_of[producer]] > place[group_of[stage]]:
                shared = max(group_of[producer], group_of[stage], key=len)
                raise ScheduleError(
                    f"{' and '.join(member.name for member in shared)} cannot share loops:"
                    f" {stage.name} reads {producer.name}, and so a stage must run between them."
                    " Inline that stage, or let it share the loops too."
                )
    return groups


def shared_depth(group: FusedGroup, domains: Mapping[Stage, Domain]) -> int:
    """How many loops a group shares. A reduction's own loops and vector loops are never shared."""
    depths = []
    for stage in group:
        loops = () if stage.has_mixed_loops else domains[stage].loops
        plain = (n for n, loop in enumerate(loops) if loop.is_reduced or loop.kind == VECTOR)
        depths.append(next(plain, len(loops)))
        if stage.fused_with:
            depths += [
                n + 1 for n, loop in enumerate(loops) if loop.scheduled is stage.fused_with[1]
            ]
    return min(depths) if len(group) > 1 else 0


def parallel_depths(
    group: FusedGroup, domains: Mapping[Stage, Domain], depth: int
) -> dict[int, str]:
    """The kinds of the shared loops whose steps run at once."""
    kinds = ((n, domains[stage].loops[n].kind) for stage in group for n in range(depth))
    return {n: kind for n, kind in kinds if kind in CONCURRENT}


def share_loops(
    bodies: Mapping[Domain, Statement], depth: int, parallel: Mapping[int, str]
) -> Statement:
    """The shared loops, each as long as its longest stage's, around the stages' inner loops."""
    shared = []
    for n in range(depth):
        own = [domain.loops[n].variable for domain in bodies]
        extent = functools.reduce(index.maximum, (variable.extent for variable in own))
        shared.append(Axis(own[0].name, extent, SPATIAL))

    def joined(domain: Domain, body: Statement) -> Statement:
        renamed = {x.variable: new for x, new in zip(domain.loops, shared)}
        inside = scalar.all_of(index.less(new, old.extent) for old, new in renamed.items())
        return when(inside, substituted(body, renamed))

    result = block(joined(domain, body) if shared else body for domain, body in bodies.items())
    for n in reversed(range(depth)):
        result = For(shared[n], shared[n].extent, parallel.get(n, SERIAL), result)
    return result
