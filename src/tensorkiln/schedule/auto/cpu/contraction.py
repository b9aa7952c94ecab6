"""The automatic schedule of a contraction: a register tile, packed operands and cache blocks.

for batch, row block, panel of columns:     one parallel loop
  for slab of the reduction:                only if a panel is too large for the cache
    for tile of rows:
      for the rest of the reduction:
        rows x vectors x lanes              unrolled, in registers
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from tensorkiln.ir import dtypes, index
from tensorkiln.ir.expr import Axis, Const, Expr
from tensorkiln.ir.patterns import axes_used_as_values, points, runs, step_size
from tensorkiln.ir.relations import even_factor
from tensorkiln.schedule.auto import shaping
from tensorkiln.schedule.auto.cpu.matching import Match
from tensorkiln.schedule.auto.cpu.tiles import PACKED_ROWS, Tile, choose_tile
from tensorkiln.schedule.stage import Stage
from tensorkiln.target.machines import Target

_STREAMED_ROWS = 256
_FEWEST_ROWS = 64
# What a search may try.
_ROWS_OF_A_TASK, _SLAB_SHARES = (64, 128, 32, 512, 1024, 4096), (3, 10, 20, 40, 5)
# An operand that is packed at run time serves at least so many rows.
_FEWEST_PACKED_ROWS = 24
_SHORT_LOOP = 3
# So many steps that take their weights from one word are unrolled.
_FIELDS = 8


def schedule_contraction(stage: Stage, target: Target, match: Match) -> None:
    tiling = Tiling(stage, target, match)
    tile, outer = tiling.tile, [*tiling.batch, tiling.panel]
    is_streamed = _is_streamed(tile, tiling.panel_bytes * points([tiling.panel]), target)
    row_loops = tiling.cut_rows(tile.broadcast.axes)
    is_streamed = shaping.either(stage, "streamed", is_streamed) if row_loops else is_streamed
    if row_loops and is_streamed:
        size = _tiles_per_task(stage, tile, row_loops[0], outer)
        row_loops = [*shaping.split(stage, row_loops[0], size)]
    outer[-1:-1] = row_loops[:1]
    tiles = row_loops[1:]
    tiling.arrange(outer, tiles)
    is_reused = points(tile.broadcast.axes) > 2 * tile.height
    packed = tiling.pack(is_reused)
    if tile.broadcast.is_constant and tile.broadcast.axes and not target.packs_like:
        order = [*tiling.batch, *row_loops, *tiling.slabs, *tiling.depth, *tiling.rows]
        shaping.pack(stage, tile.broadcast.load, order)

    has_tasks_enough = not is_streamed and points(outer[:-1]) >= shaping.ENOUGH_TASKS
    if len(outer) > 1:
        has_tasks_enough = shaping.either(stage, "tasks", has_tasks_enough)
    task = shaping.fuse_all(stage, outer[:-1] if has_tasks_enough else outer)
    if packed:
        packed.compute_at(stage, (tiling.slabs or [tiling.panel if has_tasks_enough else task])[-1])
    if shaping.is_parallel(stage, tile.cycles):
        stage.parallel(task)
    tiling.finish(tiling.panel if has_tasks_enough else task, (tiles or [task])[0])


def shape_block(stage: Stage, target: Target, match: Match) -> Stage | None:
    """Tile one block. Gives the copy of an operand that is packed at run time, to be placed."""
    tiling = Tiling(stage, target, match)
    tiles = tiling.cut_rows([match.blocks.get(x, x) for x in tiling.tile.broadcast.axes])
    tiling.arrange([*tiling.batch, tiling.panel], tiles)
    packed = tiling.pack(is_reused=True)
    tiling.finish(tiling.panel, (tiles or [tiling.panel])[0])
    return packed


class Tiling:
    """The steps that give a stage its register tile, to be taken in order."""

    def __init__(self, stage: Stage, target: Target, match: Match) -> None:
        self.stage, self.target = stage, target
        contraction, values = match.contraction, match.terms
        pick = functools.partial(shaping.choose, stage, "tile")
        tile, self.across = choose_tile(contraction, shaping.widest_type(*values), target, pick)
        counted = axes_used_as_values(*values)
        self.tile, self.counts_positions = tile, bool(counted) and not tile.wide.companions
        others = [x for x in match.free if x not in (*tile.columns, *tile.broadcast.axes)]
        self.batch = [*match.fixed, *(match.blocks.get(x, x) for x in others)]
        self.depth = _reduced_loops(stage, tile)
        columns, self.lane = stage.split(shaping.fuse_all(stage, tile.columns), tile.lanes)
        self.panel, self.vector = stage.split(columns, tile.vectors)
        self.strips: list[Axis] = []
        if self.across > 1:
            self.panel, *self.strips = stage.split(self.panel, self.across)
        self.step_bytes = self.across * tile.width * dtypes.itemsize(tile.wide.load.dtype)
        self.panel_bytes = points(self.depth) * self.step_bytes
        self.rows: list[Axis] = []
        self.slabs: list[Axis] = []
        self._repeated: list[Axis] = []
        self._is_shared = self._is_packed = False

    def cut_rows(self, loops: Sequence[Axis]) -> list[Axis]:
        """Gives the loop over tiles of rows, if there are rows."""
        if not loops:
            return []
        tiles, *self.rows = self.stage.split(shaping.fuse_all(self.stage, loops), self.tile.height)
        return [tiles]

    def arrange(self, outer: Sequence[Axis], tiles: Sequence[Axis]) -> None:
        """Order the loops. A panel, or a slab of it, stays in the cache for all the `tiles`."""
        stage, cache = self.stage, self.target.l2_bytes
        self._is_shared = bool(tiles) and points(self.tile.broadcast.axes) > self.tile.height
        if self._is_shared:
            smaller = [n for n in _SLAB_SHARES if cache // n < self.panel_bytes]
            # A slab takes one part in so many of the cache.
            if share := shaping.choose(
                stage, "slab", 5 * (self.panel_bytes > cache // 3), 0, *smaller
            ):
                steps = max(cache // share // self.step_bytes, 1)
                self.slabs, self.depth = _slabs(stage, self.depth, steps, self.target)
        self.depth, self._repeated = _unrolled_depth(stage, self.depth, self.tile, self.target)
        inner = [*self.strips, *self.depth, *self.rows, self.vector, self.lane]
        shaping.arrange(stage, *outer, *self.slabs, *tiles, *inner)

    def pack(self, is_reused: bool) -> Stage | None:
        """Pack the wide operand. Gives the copy's stage, if that must run."""
        stage, wide = self.stage, self.tile.wide
        is_contiguous = step_size(wide.offset, self.tile.columns[-1]) == 1
        if (
            is_contiguous
            and not wide.is_constant
            and not shaping.either(stage, "packed", is_reused)
        ):
            return None
        inner = [*self.slabs, *self.depth, *self.strips, self.vector, self.lane]
        packed = shaping.pack(stage, wide.load, [*self.batch, self.panel, *inner])
        self._is_packed = packed is not None
        for companion in wide.companions:
            copy = shaping.pack(stage, companion, [*self.batch, self.panel, *inner])
            self._is_packed = self._is_packed and copy is not None
        if packed and wide.is_constant and shaping.either(stage, "prefetch", self._is_shared):
            stage.prefetch(packed, (self.slabs or [self.panel])[-1])
        if packed is None or wide.is_constant:
            return None
        _schedule_packing(stage.schedule[packed], is_contiguous)
        return stage.schedule[packed]

    def finish(self, panels: Axis, tiles: Axis) -> None:
        """Unroll and vectorise, given the loops that now step through panels and through tiles."""
        stage, tile = self.stage, self.tile
        for axis in (*self._repeated, *self.rows, self.vector):
            stage.unroll(axis)
        stage.vectorize(self.lane)
        columns = index.mul(*(axis.extent for axis in tile.columns))
        is_ragged = not index.divides(index.of(tile.width * self.across), columns)
        if is_ragged and not (self._is_packed and self.target.cheap_masks):
            stage.partition(panels)
        if self.counts_positions and self.rows:
            stage.partition(tiles)


def _is_streamed(tile: Tile, wide_bytes: int, target: Target) -> bool:
    """Whether each panel goes through many rows, not each tile of rows through all panels."""
    rows = points(tile.broadcast.axes)
    return not tile.wide.is_constant or wide_bytes > target.l2_bytes // 2 or rows <= _FEWEST_ROWS


def _reduced_loops(stage: Stage, tile: Tile) -> list[Axis]:
    """The reduced loops, in the order in which the operands that are not packed lie in memory."""
    offsets = [x.offset for x in (tile.broadcast, tile.wide) if not x.is_constant]
    reduced = stage.reduced_loops
    reduced.sort(key=lambda axis: -step_size(offsets[0], axis) if offsets else 0)
    if stage.reduction and axes_used_as_values(*stage.reduction.values):
        return reduced
    return [
        shaping.fuse_all(stage, run)
        for run in runs(reduced, [tile.broadcast.offset, tile.wide.offset])
    ]


def _tiles_per_task(stage: Stage, tile: Tile, tiles: Axis, others: Sequence[Axis]) -> Expr:
    """How many tiles of rows a panel serves once it is packed, or fetched from memory."""
    most, least = (
        (_STREAMED_ROWS, 1) if tile.wide.is_constant else (PACKED_ROWS, _FEWEST_PACKED_ROWS)
    )
    sizes = [n for n in _ROWS_OF_A_TASK if n // 2 < points(tile.broadcast.axes)]
    most = shaping.choose(stage, "rows", most, *sizes)
    most, least = (max(rows // tile.height, 1) for rows in (most, least))
    if tile.broadcast.is_constant:  # packed in this order, so the size must be a constant
        parts = min(-(-shaping.ENOUGH_TASKS // points(others)), points([tiles]))
        return index.of(min(max(-(-points([tiles]) // parts), least), most))
    return shaping.task_size(tiles.extent, others, most, least)


def _slabs(
    stage: Stage, depth: list[Axis], steps: int, target: Target
) -> tuple[list[Axis], list[Axis]]:
    """Part the reduced loops into outer ones, and inner ones that make about so many steps."""
    for place in reversed(range(len(depth))):
        count = points([depth[place]])
        if count > steps:
            factor = even_factor(count, steps)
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
    is_field = tile.wide.companions and last not in tile.wide.offset.axes
    if isinstance(last.extent, Const) and last.extent.value <= (
        _FIELDS if is_field else _SHORT_LOOP
    ):
        return depth, [last]
    counts = [n for n in (4, 2, 1, 8) if shaping.divides(n, last)]
    is_small = target.registers <= 16 and (tile.height > 1 or not tile.wide.companions)
    if (count := shaping.choose(stage, "unroll", counts[0] if is_small else 1, *counts)) > 1:
        outer, inner = stage.split(last, count)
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
