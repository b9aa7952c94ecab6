"""The schedule of one kernel: which of its stages share a launch, and how."""

from collections.abc import Mapping

from tensorkiln.ir import dtypes, index
from tensorkiln.ir.dots import WARP
from tensorkiln.ir.expr import Axis
from tensorkiln.ir.patterns import points
from tensorkiln.ir.polyhedra import Space
from tensorkiln.ir.rewrite import reductions
from tensorkiln.ir.tensor import is_constant, is_recurrent, loads
from tensorkiln.passes.groups import BLOCKS, ROWS, Group
from tensorkiln.schedule.auto import shaping
from tensorkiln.schedule.auto.cpu.matching import ChainBlock, match_stage
from tensorkiln.schedule.auto.gpu import contraction, general
from tensorkiln.schedule.auto.gpu.steps import long_loops
from tensorkiln.schedule.auto.ordering import Distances, find_order, impose
from tensorkiln.schedule.dependences import reads_of, union
from tensorkiln.schedule.stage import Stage
from tensorkiln.target.machines import Target

Stages = Mapping[Stage, list[Axis]]

# Blocks whose rows may not fit in shared memory take turns at so many places in scratch memory.
_MOST_BLOCKS = 1024
_HELD_BYTES = 24 * 1024
# Fewer independent steps do not repay a launch.
_FEWEST_STEPS = 256


def schedule_on_gpu(stages: Stages, group: Group, target: Target) -> None:
    *_, root = stages
    if group.kind == BLOCKS:
        _by_blocks(stages, target)
    elif group.kind == ROWS and stages[root]:
        _by_rows(stages, target)
    else:
        for stage in stages:
            if is_recurrent(stage.body):
                _schedule_recurrence(stage)
            elif (match := match_stage(stage)) and contraction.is_tiled(match.contraction):
                contraction.schedule_contraction(stage, target, match.contraction)
            else:
                general.schedule_general(stage, target)


def _by_rows(stages: Stages, target: Target) -> None:
    """A warp or a block finishes a row. It works its elements out again rather than store them."""
    *members, root = stages
    for stage in members:
        if not reductions(stage.definition):
            stage.inline()
    live = [stage for stage in stages if not stage.inlined]
    rows = sorted(stages[root], key=root.loops.index)
    leader = next((stage for stage in live if stage.reduction), None)
    length = points(leader.reduced_loops) if leader else 0
    if leader and length >= WARP // 2 and general.runs_along_memory(leader):
        threads = general.threads_of_row(length, points(rows))
        own = {stage: stages[stage] for stage in live}
        own = _held_rows(own, general.rows_of_block(threads)) | own
        for stage, axes in own.items():
            shaping.refine_loops(stage, axes)
            general.along_lanes(stage, target, axes, threads)
        live = list(own)
        row = general.rows_to_blocks(root, rows, threads)
    else:
        shaping.arrange(root, *rows, *(loop for loop in root.loops if loop not in rows))
        task, row = root.split(shaping.fuse_all(root, rows), 2 * WARP)
        root.bind(task, "block.x")
        root.bind(row, "thread.x")
    for stage in live[:-1]:
        stage.compute_at(root, row)


def _held_rows(stages: Stages, count: int) -> dict[Stage, list[Axis]]:
    """Copies, with their rows, of the inputs that several stages go through, if those fit."""
    schedule, room, copies = next(iter(stages)).schedule, _HELD_BYTES, {}
    for tensor in dict.fromkeys(x for stage in stages for x in stage.inputs):
        readers = [stage for stage in stages if tensor in stage.inputs]
        places = {
            tuple(load.indices.index(x) if x in load.indices else -1 for x in stages[stage])
            for stage in readers
            for load in loads(stage.definition)
            if load.source is tensor
        }
        rows = places.pop()
        if (
            places
            or -1 in rows
            or len(readers) < 2
            or schedule.stage_of(tensor)
            or is_constant(tensor)
        ):
            continue
        row = index.mul(*(size for n, size in enumerate(tensor.shape) if n not in rows))
        if row.low >= WARP and (size := count * row.high * dtypes.itemsize(tensor.dtype)) <= room:
            copy, room = schedule[schedule.cache_read(tensor, readers)], room - size
            copies[copy] = [copy.axes[n] for n in rows]
    return copies


def _by_blocks(stages: Stages, target: Target) -> None:
    """A block of threads takes some rows through all the stages, as in attention."""
    *members, root = stages
    *fixed, cut = stages[root]
    blocks, rows = root.split(cut, contraction.BLOCK_TILE.rows)
    for stage, axes in stages.items():
        if not axes:
            continue
        still, own = ([*fixed, blocks], rows) if stage is root else (axes[:-1], axes[-1])
        if match := match_stage(
            stage, still, [ChainBlock(axes[-1], own, contraction.BLOCK_TILE.rows)]
        ):
            contraction.shape_block(stage, match)
        else:
            shaping.refine_loops(stage, [*still, own])
            general.along_lanes(stage, target, [*still, own, axes[-1]], WARP)
            turn, warp = stage.split(own, contraction.BLOCK_THREADS // WARP)
            inner = [x for x in stage.loops if x not in (*still, turn, warp)]
            shaping.arrange(stage, warp, turn, *inner)
            stage.bind(warp, "thread.y")
    outer = [*fixed, blocks]
    shaping.arrange(root, *outer, *(loop for loop in root.loops if loop not in outer))
    task = step = shaping.fuse_all(root, outer)
    if task.extent.high > _MOST_BLOCKS:
        task, step = shaping.split(root, task, index.ceildiv(task.extent, _MOST_BLOCKS))
    root.bind(task, "block.x")
    for stage in members:
        if stages[stage]:
            stage.compute_at(root, step)
        else:
            stage.inline()


def _schedule_recurrence(stage: Stage) -> None:
    """Threads take independent problems, or else the steps that the outer loops leave free."""
    space = Space()
    flow = reads_of(space, stage, stage)
    rows, distances = find_order(stage, space, flow), Distances.of(union(flow))
    loops = impose(stage, rows)
    free = long_loops([x for row, x in zip(rows, loops) if not distances.where(row, "!= 0")])
    if free:
        shaping.arrange(stage, *free, *(loop for loop in loops if loop not in free))
    else:
        depth = next(n for n in range(len(rows) + 1) if not distances.left_by(rows[:n]))
        is_wide = index.mul(*(loop.extent for loop in loops[depth:])).high >= _FEWEST_STEPS
        free = loops[depth:] if is_wide else []
    if free:
        stage.parallel(shaping.fuse_all(stage, free))
