"""The automatic schedule of a recurrence.

One that is small, or has independent problems enough, runs in the plainest legal order. A large
one is skewed until it can be tiled, and its tiles run in parallel wavefronts. A table of which
only the end is read runs along its anti-diagonals, in vectors.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tensorkiln.ir import dtypes, index
from tensorkiln.ir.expr import Axis, Const
from tensorkiln.ir.patterns import points
from tensorkiln.ir.polyhedra import Space
from tensorkiln.ir.rewrite import reductions
from tensorkiln.schedule.auto import transforms
from tensorkiln.schedule.auto.ordering import (
    Distances,
    Row,
    find_order,
    impose,
    scheduled_order,
    unit,
)
from tensorkiln.schedule.dependences import Folding, reads_of, union
from tensorkiln.schedule.stage import Stage
from tensorkiln.target.machines import Target

_MOST_KEPT_STEPS = 16
_FEWEST_TILED_POINTS = 2**18
_FEWEST_TILED_STEPS = 8
_FEWEST_PROBLEMS = 8
# Elements in one step of a serial loop below which it is not worth a barrier.
_PARALLEL_POINTS = 2**14
_BLOCK_OF_LANES = 256
_INTERLEAVED_ROWS = 4
# A symbolic size of a recurrence is planned for as this: wavefronts cost a small one little.
_LARGE_SIZE = 1024


def _size(*axes: Axis) -> int:
    return math.prod(points([a]) if isinstance(a.extent, Const) else _LARGE_SIZE for a in axes)


def _leading(row: Row) -> int:
    """The last axis that a loop moves along."""
    return max(place for place, scale in enumerate(row) if scale)


def _tile_sizes(rank: int, is_vector: bool) -> list[int]:
    """The sides of a wavefront's tile, outermost first. The more there are, the shorter each is."""
    middle = rank - 2
    if not is_vector:
        return [max(64 // 4**middle, 4)] * (rank - 1) + [512]
    return [16, *[32 // middle] * middle, 1024] if middle else [16, 8192]


class RecurrenceScheduler:
    """`readers` are all the stages that read the recurrence, or none if it must be kept whole."""

    def __init__(self, stage: Stage, readers: Sequence[Stage], target: Target) -> None:
        self.stage, self.readers, self.target = stage, readers, target
        self.axes, self.rank, self.space = stage.tensor.axes, len(stage.tensor.axes), Space()
        self.flow = reads_of(self.space, stage, stage)
        self.rows = find_order(stage, self.space, self.flow)
        self.pairs = union(self.flow)
        self.distances = Distances.of(self.pairs)
        places = range(self.rank)
        self.batch = [n for n in places if not self.distances.is_carried_by(unit(n, self.rank))]
        self.band = [n for n in places if n not in self.batch]
        self.last = max((n for n in places if self.axes[n].extent is not index.ONE), default=-1)

    def schedule(self) -> None:
        if not self.rank or (not self._can_vectorize(self.rows) and self._along_diagonals()):
            return
        self._fold_an_axis()
        if not self._in_wavefronts():
            self._in_order()

    def _can_vectorize(self, rows: Sequence[Row]) -> bool:
        """Whether one loop alone moves along the contiguous axis, and carries no dependence."""
        moving = [row for row in rows if self.last >= 0 and row[self.last]]
        if len(moving) != 1 or moving[0][self.last] != 1:
            return False
        others = [row for row in rows if row is not moving[0]]
        return self.distances.allows(others)

    def _direction(self, place: int) -> Row | None:
        rows = (unit(place, self.rank, sign) for sign in (1, -1))
        return next((row for row in rows if self.distances.goes_forward(row)), None)

    def _folding(self, row: Row, replaced: Axis) -> tuple[int, Any] | None:
        """The factor for folding storage along a row, and the dependences that folding adds."""
        factors = range(2, _MOST_KEPT_STEPS + 1)
        factor = next((n for n in factors if not self.distances.where(row, f">= {n}")), None)
        if factor is None or not self.readers:
            return None
        position = index.add(*(index.mul(axis, scale) for axis, scale in zip(self.axes, row)))
        folding = Folding(self.stage, position, replaced, factor)
        overwrites = folding.overwrites(self.space, next_only=True)
        lost = (folding.lost_read(self.space, overwrites, reader) for reader in self.readers)
        if overwrites.is_empty() or any(lost):
            return None
        return factor, union(folding.dependences(overwrites, self.flow))

    def _fold_an_axis(self) -> None:
        for place in self.band:
            row = self._direction(place)
            if row is None or (found := self._folding(row, self.axes[place])) is None:
                continue
            pairs = self.pairs.union(found[1])
            distances = Distances.of(pairs)
            rows = distances.plain_order(self.rank) or scheduled_order(
                self.stage, self.space, pairs
            )
            if rows is not None:
                self.stage.fold_storage(self.axes[place], found[0])
                self.pairs, self.distances, self.rows = pairs, distances, rows
                return

    def _along_diagonals(self) -> bool:
        directions = [row for place in self.band if (row := self._direction(place))]
        if len(self.band) != 2 or len(directions) != 2 or reductions(self.stage.body):
            return False
        diagonal = tuple(a + b for a, b in zip(*directions))
        found = self._folding(diagonal, self.axes[self.band[1]])
        rows = [*(unit(n, self.rank) for n in self.batch), diagonal, unit(self.band[0], self.rank)]
        if found is None or not Distances.of(self.pairs.union(found[1])).allows(rows[:-1]):
            return False
        first, second = (self.axes[place] for place in self.band)
        sign = directions[0][self.band[0]]
        second = self.stage.reverse(second) if directions[1][self.band[1]] < 0 else second
        _, wavefront = self.stage.skew(first, second, sign)
        transforms.arrange(self.stage, wavefront, first)
        self.stage.fold_storage(wavefront, found[0])
        self._finish(first, True)
        if self.batch:
            self.stage.parallel(transforms.fuse_all(self.stage, [self.axes[n] for n in self.batch]))
        return True

    def _finish(self, innermost: Axis, is_vector: bool) -> None:
        if is_vector:
            self.stage.vectorize(innermost)
        self.stage.partition(innermost)

    def _in_wavefronts(self) -> bool:
        band = [self.axes[place] for place in self.band]
        problems = _size(*(self.axes[place] for place in self.batch))
        if len(band) < 2 or _size(*band) < _FEWEST_TILED_POINTS or problems >= _FEWEST_PROBLEMS:
            return False
        rows = scheduled_order(self.stage, self.space, self.pairs)
        if rows is None or not all(map(self.distances.goes_forward, rows)):
            return False
        rows.sort(key=_leading)
        is_vector = self._can_vectorize(rows)
        if self._can_vectorize(self.rows):
            step_bytes = _size(*band[1:]) * dtypes.itemsize(self.stage.tensor.dtype)
            is_worthwhile = (
                2 * step_bytes > self.target.l2_bytes and _size(band[0]) >= _FEWEST_TILED_STEPS
            )
            if not (is_vector and is_worthwhile):
                return False
        loops = impose(self.stage, rows)
        tiled = [loop for loop, row in zip(loops, rows) if self.distances.is_carried_by(row)]
        sizes = _tile_sizes(len(tiled), is_vector)
        outers, inners = zip(*(self.stage.split(loop, size) for loop, size in zip(tiled, sizes)))
        wavefront, across = outers[1], [outers[0], *outers[2:]]
        for loop in across:
            _, wavefront = self.stage.skew(loop, wavefront, 1)
        inside = [inners[tiled.index(loop)] if loop in tiled else loop for loop in loops]
        transforms.arrange(self.stage, wavefront, *across, *inside)
        self.stage.parallel(transforms.fuse_all(self.stage, across))
        if is_vector:
            self._finish(inside[rows.index(self._innermost(rows))], True)
        else:
            # Each element waits for the last, so several rows run together, a step apart.
            _, row = self.stage.split(inners[-2], _INTERLEAVED_ROWS)
            _, column = self.stage.skew(row, inners[-1], 1)
            transforms.arrange(self.stage, column, row)
            self.stage.unroll(row)
            self.stage.partition(column)
        return True

    def _innermost(self, rows: Sequence[Row]) -> Row:
        return next((row for row in reversed(rows) if self.last >= 0 and row[self.last]), rows[-1])

    def _in_order(self) -> None:
        stage, is_vector = self.stage, self._can_vectorize(self.rows)
        loops = dict(zip(self.rows, impose(stage, self.rows)))
        innermost = loops[self._innermost(self.rows)]
        work = _size(*self.axes) * max((_size(*r.over) for r in reductions(stage.body)), default=1)
        problems = [x for row, x in loops.items() if not self.distances.is_carried_by(row)]
        task: list[Axis] = [loop for loop in problems if loop is not innermost]
        if innermost in problems and _size(*task) < _FEWEST_PROBLEMS:
            block, innermost = stage.split(innermost, _BLOCK_OF_LANES)
            task.append(block)
        if task and _size(*task) > 1:
            transforms.put_outermost(stage, *task)
            parallel = transforms.fuse_all(stage, task) if work >= _PARALLEL_POINTS else None
        else:
            parallel = None
            for depth, row in enumerate(self.rows):
                if not self.distances.left_by(self.rows[:depth]) and work >= _PARALLEL_POINTS:
                    parallel = loops[row] if loops[row] in stage.loops else None
                    if parallel is innermost:
                        parallel, innermost = stage.split(innermost, _BLOCK_OF_LANES // 4)
                    break
                work //= _size(loops[row])
        if parallel is not None:
            stage.parallel(parallel)
        self._finish(innermost, is_vector)
