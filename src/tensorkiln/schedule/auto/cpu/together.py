"""Automatic schedules of several stages that share a kernel. The last stage is its output."""

from collections.abc import Mapping

from tensorkiln.ir import index
from tensorkiln.ir.expr import Axis
from tensorkiln.ir.patterns import points
from tensorkiln.ir.relations import ancestors
from tensorkiln.schedule.auto import shaping
from tensorkiln.schedule.auto.cpu.general import (
    Analysis,
    schedule_general,
    shape_inner_loops,
    spread_reduction,
)
from tensorkiln.schedule.stage import Stage
from tensorkiln.target.machines import Target

# Each stage, with the axes that its group names.
Stages = Mapping[Stage, list[Axis]]

_TILE_ELEMENTS, _TILE_WIDTH = 16384, 512
_SHORTEST_SIDE, _LONGEST_SIDE = 8, 64
_SHARED_ELEMENTS = 4096


def by_rows(rows: Stages, target: Target) -> None:
    """All the stages finish one row, or one vector of rows, while it is in the cache."""
    *members, root = rows
    if not rows[root]:
        for stage in rows:
            schedule_general(stage, target)
        return
    analyses = [Analysis(stage, target) for stage in rows]
    cycles = sum(analysis.total_cycles() for analysis in analyses)
    leader = next((analysis for analysis in analyses if analysis.reduced), analyses[-1])
    run = leader.best_run()
    along = leader.origins[run[-1]] if run else None
    outer = sorted(rows[root], key=root.loops.index)
    if along in rows[leader.stage]:
        which = rows[leader.stage].index(along)
        steps, lane = root.split(rows[root][which], leader.lanes([along]))
        outer[outer.index(rows[root][which])] = steps
        root.vectorize(lane)
        for stage in members:
            stage.vectorize(rows[stage][which])
    else:
        for stage in rows:
            shape_inner_loops(stage, target, rows[stage])
    shaping.arrange(root, *outer, *(loop for loop in root.loops if loop not in outer))
    task = shaping.fuse_all(root, outer)
    if shaping.is_parallel(root, cycles):
        root.parallel(task)
    for stage in members:
        stage.compute_at(root, task)


def by_tiles(stages: Stages, target: Target) -> None:
    """Each tile of the output computes all that it needs, repeating what neighbours need too."""
    *members, root = stages
    loops = shape_inner_loops(root, target, is_tiled=True)
    tiles: list[Axis] = []
    covered = 1
    for loop in reversed(loops):
        [axis] = ancestors(root.relations, [loop]).intersection(root.tensor.axes)
        side = min(_TILE_ELEMENTS // covered, _LONGEST_SIDE)
        if covered == 1:
            side = _TILE_WIDTH if len(loops) > 1 else _TILE_ELEMENTS
        elif axis in stages[root]:
            side = max(side, _SHORTEST_SIDE)
        side = min(side, axis.extent.high)
        count = side * points([loop]) // points([axis])
        tiles.insert(0, root.split(loop, max(count, 1))[0] if count > 1 or covered == 1 else loop)
        covered *= max(side, 2 if covered == 1 else 1)
    shaping.arrange(root, *tiles, *(loop for loop in root.loops if loop not in tiles))
    task = shaping.fuse_all(root, tiles)
    root.parallel(task)
    for stage in members:
        shape_inner_loops(stage, target, is_tiled=True)
        stage.compute_at(root, task)


def side_by_side(stages: Stages, target: Target) -> None:
    """The stages take their common input a block at a time, so that it is fetched once."""
    sweeps: dict[Stage, Axis] = {}
    for given in stages:
        for stage in spread_reduction(given) or [given]:
            first = next((x for x in stage.spatial_loops if x.extent is not index.ONE), None)
            is_part = stage is not given
            is_flat = len([x for x in stage.loops if x.extent is not index.ONE]) < 2
            if first is None:
                schedule_general(stage, target)
            elif not is_part and (is_flat or Analysis(stage, target).best_run() == [first]):
                steps, *_ = shape_inner_loops(stage, target)
                block = _SHARED_ELEMENTS * points([steps]) // points(stage.roots)
                sweeps[stage] = stage.split(steps, max(block, 1))[0]
            else:
                shape_inner_loops(stage, target, [first])
                sweeps[stage] = first
    for number, (stage, sweep) in enumerate(sweeps.items()):
        shaping.arrange(stage, sweep, *(loop for loop in stage.loops if loop is not sweep))
        stage.parallel(sweep)
        for leader in list(sweeps)[:number]:
            if sweeps[leader].extent is sweep.extent:
                stage.compute_with(leader, sweep)
                break
