"""Stages that share their outer loops, through `compute_with`."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from tensorkiln.errors import ScheduleError
from tensorkiln.ir import index, scalar
from tensorkiln.ir.expr import SPATIAL, Axis, Expr
from tensorkiln.ir.loops import (
    CONCURRENT,
    SERIAL,
    VECTOR,
    For,
    Statement,
    block,
    map_expressions,
    when,
)
from tensorkiln.ir.node import post_order
from tensorkiln.ir.rewrite import substitute
from tensorkiln.lowering.kernel.domain import Domain
from tensorkiln.schedule.stage import Stage

Team = tuple[Stage, ...]


def form_teams(stages: Sequence[Stage]) -> list[Team]:
    """The stages in teams that share loops, each team after those that it reads."""
    team_of: dict[Stage, Team] = {stage: (stage,) for stage in stages}
    for stage in stages:
        if stage.companion and (partner := stage.companion[0]) in team_of:
            if stage.attachment != partner.attachment:
                raise ScheduleError(
                    f"{stage.name} and {partner.name} cannot share loops unless they are computed"
                    " in the same place; give both the same compute_at, or neither"
                )
            if stage.attachment and {stage.tensor, partner.tensor} & {
                *stage.inputs,
                *partner.inputs,
            }:
                raise ScheduleError(
                    f"one of {stage.name} and {partner.name} reads the other, so inside another"
                    " stage they cannot share loops; use compute_at"
                )
            joined = tuple(sorted({*team_of[stage], *team_of[partner]}, key=stages.index))
            team_of.update(dict.fromkeys(joined, joined))
    by_tensor = {stage.tensor: stage for stage in stages}

    def producers(stage: Stage) -> list[Stage]:
        return [by_tensor[tensor] for tensor in stage.inputs if tensor in by_tensor]

    teams = post_order(
        team_of.values(), lambda team: [team_of[p] for x in team for p in producers(x)]
    )
    place = {team: number for number, team in enumerate(teams)}
    for stage in stages:
        for producer in producers(stage):
            if place[team_of[producer]] > place[team_of[stage]]:
                shared = max(team_of[producer], team_of[stage], key=len)
                raise ScheduleError(
                    f"{' and '.join(member.name for member in shared)} cannot share loops:"
                    f" {stage.name} reads {producer.name}, and so a stage must run between them."
                    " Inline that stage, or let it share the loops too."
                )
    return teams


def shared_depth(team: Team, domains: Mapping[Stage, Domain]) -> int:
    """How many loops a team shares. A reduction's own loops and vector loops are never shared."""
    depths = []
    for stage in team:
        loops = () if stage.has_mixed_loops else domains[stage].loops
        plain = (n for n, loop in enumerate(loops) if loop.is_reduced or loop.kind == VECTOR)
        depths.append(next(plain, len(loops)))
        if stage.companion:
            depths += [n + 1 for n, loop in enumerate(loops) if loop.given is stage.companion[1]]
    return min(depths) if len(team) > 1 else 0


def parallel_depths(team: Team, domains: Mapping[Stage, Domain], depth: int) -> dict[int, str]:
    """The kinds of the shared loops whose steps run at once."""
    kinds = ((n, domains[stage].loops[n].kind) for stage in team for n in range(depth))
    return {n: kind for n, kind in kinds if kind in CONCURRENT}


def share_loops(
    bodies: Mapping[Domain, Statement], depth: int, parallel: Mapping[int, str]
) -> Statement:
    """Loops as long as the longest stage's, around what each has inside its own."""
    shared = []
    for n in range(depth):
        own = [domain.loops[n].variable for domain in bodies]
        extent = functools.reduce(index.maximum, (variable.extent for variable in own))
        shared.append(Axis(own[0].name, extent, SPATIAL))

    def joined(domain: Domain, body: Statement) -> Statement:
        renamed: dict[Axis, Expr] = {x.variable: new for x, new in zip(domain.loops, shared)}
        inside = scalar.all_of(index.less(new, old.extent) for old, new in renamed.items())
        return when(inside, map_expressions(body, lambda expr: substitute(expr, renamed)))

    result = block(joined(domain, body) if shared else body for domain, body in bodies.items())
    for n in reversed(range(depth)):
        result = For(shared[n], shared[n].extent, parallel.get(n, SERIAL), result)
    return result
