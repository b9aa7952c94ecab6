"""The automatic schedule of a contraction: a register tile, packed operands and cache blocks.

for batch, row block, panel of columns:     one parallel loop
  for slab of the reduction:                only if a panel is too large for the cache
    for tile of rows:
      for the rest of the reduction:
        rows x vectors x lanes              unrolled, in registers
"""

from __future__ import annotations

from tensorkiln.ir import dtypes, index
from tensorkiln.ir.expr import Axis, Const, Reduce
from tensorkiln.schedule import shaping
from tensorkiln.schedule.patterns import (
    axes_used_as_values,
    match_contraction,
    points,
    runs,
    step_size,
)
from tensorkiln.schedule.stage import Stage
from tensorkiln.schedule.tiles import PACKED_ROWS, Tile, choose_tile
from tensorkiln.target import Target

_STREAMED_ROWS = 256
_FEWEST_ROWS = 64
_FEWEST_TASKS = 8
_SHORT_LOOP = 3


def schedule_contraction(stage: Stage, target: Target) -> None:
    shaping.refine_loops(stage)
    assert stage.reduction is not None
    reduction = Reduce(stage.reduction.combiner, stage.reduction.values, (*stage.reduced_loops,), 0)
    contraction = match_contraction(stage.spatial_loops, reduction)
    assert contraction is not None
    dtype = shaping.widest_type(*stage.reduction.values)
    tile, tiles_across = choose_tile(contraction, dtype, target)
    wide, broadcast = tile.wide, tile.broadcast
    tiled = {*tile.columns, *broadcast.axes}
    batch = [axis for axis in stage.spatial_loops if axis not in tiled]
    depth = _reduced_loops(stage, tile)

    columns, lane = stage.split(shaping.fuse_all(stage, tile.columns), tile.lanes)
    panel, vector = stage.split(columns, tile.vectors)
    strips: list[Axis] = []
    if tiles_across > 1:
        panel, *strips = stage.split(panel, tiles_across)
    panel_bytes = points([*depth, *strips]) * tile.width * dtypes.itemsize(wide.load.dtype)
    is_streamed = _is_streamed(tile, panel_bytes * points([panel]), target)
    outer, tiles, rows = [*batch, panel], [], []
    row_loops: list[Axis] = []
    if broadcast.axes:
        row_tile, row = stage.split(shaping.fuse_all(stage, broadcast.axes), tile.height)
        outer, rows, row_loops = [*batch, row_tile, panel], [row], [row_tile]
        if is_streamed:
            size = _tiles_per_block(tile, points([row_tile]), points([*batch, panel]))
            row_loops = [*stage.split(row_tile, size)]
            outer, tiles = [*batch, row_loops[0], panel], row_loops[1:]
    slabs: list[Axis] = []
    if points(tiles) > 1 and panel_bytes > target.l2_bytes // 3:
        step_bytes = panel_bytes // points(depth)
        slabs, depth = _slabs(stage, depth, target.l2_bytes // 5 // step_bytes, target)
    depth, repeated = _unrolled_depth(stage, depth, tile, target)
    shaping.arrange(stage, *outer, *slabs, *tiles, *strips, *depth, *rows, vector, lane)

    is_reused = points(tiles) > 2 or step_size(wide.offset, tile.columns[-1]) != 1
    packed = None
    if wide.is_known or is_reused:
        packed = shaping.pack(
            stage, wide.load, [*batch, panel, *slabs, *depth, *strips, vector, lane]
        )
    if packed and wide.is_known and points(tiles) > 1:
        stage.prefetch(packed, (slabs or [panel])[-1])
    if broadcast.is_known and broadcast.axes and not target.packs_like:
        shaping.pack(stage, broadcast.load, [*batch, *row_loops, *slabs, *depth, *rows])

    has_tasks_enough = not is_streamed and points(outer[:-1]) >= shaping.ENOUGH_TASKS
    task = shaping.fuse_all(stage, outer[:-1] if has_tasks_enough else outer)
    if packed and not wide.is_known:
        stage.schedule[packed].compute_at(stage, (slabs or [task])[-1])
        _schedule_packing(stage.schedule[packed], step_size(wide.offset, tile.columns[-1]) == 1)
    if tile.cycles > shaping.PARALLEL_CYCLES:
        stage.parallel(task)
    for axis in (*repeated, *rows, vector):
        stage.unroll(axis)
    stage.vectorize(lane)
    is_ragged = not index.divides(
        index.of(tile.width * tiles_across), index.mul(*(a.extent for a in tile.columns))
    )
    if is_ragged and (packed is None or not target.cheap_masks):
        stage.partition(panel if has_tasks_enough else task)
    if axes_used_as_values(*stage.reduction.values) and rows:
        stage.partition((tiles or [task])[0])


def _is_streamed(tile: Tile, wide_bytes: int, target: Target) -> bool:
    """Whether each panel goes through many rows, not each tile of rows through all panels."""
    rows = points(tile.broadcast.axes)
    return not tile.wide.is_known or wide_bytes > target.l2_bytes // 2 or rows <= _FEWEST_ROWS


def _reduced_loops(stage: Stage, tile: Tile) -> list[Axis]:
    """The reduced loops, in the order in which the operands that are not packed lie in memory."""
    offsets = [x.offset for x in (tile.broadcast, tile.wide) if not x.is_known]
    reduced = stage.reduced_loops
    reduced.sort(key=lambda axis: -step_size(offsets[0], axis) if offsets else 0)
    if stage.reduction and axes_used_as_values(*stage.reduction.values):
        return reduced
    return [
        shaping.fuse_all(stage, run)
        for run in runs(reduced, [tile.broadcast.offset, tile.wide.offset])
    ]


def _tiles_per_block(tile: Tile, tiles: int, other_tasks: int) -> int:
    """How many tiles of rows a panel serves once it is packed, or fetched from memory."""
    rows = _STREAMED_ROWS if tile.wide.is_known else PACKED_ROWS
    while rows > _FEWEST_ROWS and other_tasks * -(-tiles * tile.height // rows) < _FEWEST_TASKS:
        rows //= 2
    most = max(rows // tile.height, 1)
    is_static = all(isinstance(axis.extent, Const) for axis in tile.broadcast.axes)
    return shaping.even_factor(tiles, most) if is_static else most


def _slabs(
    stage: Stage, depth: list[Axis], steps: int, target: Target
) -> tuple[list[Axis], list[Axis]]:
    """Part the reduced loops into outer ones, and inner ones that make about so many steps."""
    for place in reversed(range(len(depth))):
        count = points([depth[place]])
        if count > steps:
            factor = shaping.even_factor(count, steps)
            if target.packs_like:  # padding would make each level's weights its own
                factor = max(n for n in range(1, max(steps, 1) + 1) if count % n == 0)
                if factor < steps // 4:
                    break
            if factor < 2:
                return depth[: place + 1], depth[place + 1 :]
            outer, inner = stage.split(depth[place], factor)
            return [*depth[:place], outer], [inner, *depth[place + 1 :]]
        steps //= count
    return [], depth


def _unrolled_depth(
    stage: Stage, depth: list[Axis], tile: Tile, target: Target
) -> tuple[list[Axis], list[Axis]]:
    """The reduced loops, and those of them to unroll so that the loop's own cost is small."""
    if not depth:
        return depth, []
    last = depth[-1]
    if isinstance(last.extent, Const) and last.extent.value <= _SHORT_LOOP:
        return depth, [last]
    if target.registers <= 16 and tile.height > 1 and shaping.divides(2, last):
        outer, inner = stage.split(last, 2)
        return [*depth[:-1], outer, inner], [inner]
    return depth, []


def _schedule_packing(copy: Stage, is_contiguous: bool) -> None:
    *outer, vector, lane = copy.axes
    if is_contiguous:
        copy.unroll(vector)
        copy.partition(copy.axes[0])
    else:
        # Each vector's lanes are rows of the source, which are walked to their ends in turn.
        long, short = copy.split(outer[-1], shaping.TRANSPOSED_READS)
        shaping.arrange(copy, vector, long, short, lane)
        copy.unroll(short)
        copy.partition(long)
    copy.vectorize(lane)
