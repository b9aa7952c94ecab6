"""The cost model that chooses a contraction's register tile. Costs are in cycles."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable

from tensorkiln.ir import bounds, dtypes, index
from tensorkiln.ir.expr import REDUCED, Axis, Const, Expr
from tensorkiln.ir.patterns import Contraction, ContractionOperand, points, runs, step_size
from tensorkiln.ir.poly import terms_of
from tensorkiln.target.machines import Target

# Two multiply-adds and two loads start in a cycle, and a multiply-add takes four.
_PORTS, _LATENCY = 2, 4
# Each row of an unpacked operand is a stream, with a pointer and a way of the first-level cache.
_MOST_ROWS, _MOST_PACKED_ROWS = 8, 14
_MOST_VECTORS = 8
_PANELS_OF_ONE_ROW = 64
_NARROWEST_BYTES = 16
# Finding a row's address by division, in a tile that may straddle two lines of an image.
_DIVISION = 12
# A packed panel serves about this many rows before it is packed again.
PACKED_ROWS = 512


@dataclasses.dataclass(frozen=True)
class Tile:
    """`height` rows of the `broadcast` operand against `vectors` vectors of the `wide` one.

    `columns` are the axes that the vectors run along.
    """

    wide: ContractionOperand
    broadcast: ContractionOperand
    columns: list[Axis]
    lanes: int
    vectors: int
    height: int
    cycles: float

    @property
    def width(self) -> int:
        return self.lanes * self.vectors


def _steps(extent: Expr, size: int) -> float:
    """How many steps of a size cover an extent. A symbolic one may end anywhere in the last.

    A multiple of a symbolic size, as with a batch of images, is as likely as not the first one.
    """
    typical = bounds.estimate(extent)
    if isinstance(extent, Const):
        return math.ceil(typical / size)
    least = math.gcd(*terms_of(extent).values())
    if least < size:
        return math.ceil(typical / size) + 0.25
    return (math.ceil(typical / size) + math.ceil(least / size) * typical / least) / 2


def _extent(axes: list[Axis]) -> Expr:
    return index.mul(*(axis.extent for axis in axes))


def _heights(broadcast: ContractionOperand, target: Target) -> range:
    most = _MOST_PACKED_ROWS if broadcast.is_constant and not target.packs_like else _MOST_ROWS
    return range(1, max(min(most, _extent(broadcast.axes).high), 1) + 1)


def _straddles(contraction: Contraction, broadcast: ContractionOperand, height: int) -> bool:
    """Whether the rows of a tile may lie unevenly: across the end of a line, or of a block."""
    lines = runs(broadcast.axes, [broadcast.offset, contraction.output_offset])
    line = [axis for run in lines[-1:] for axis in run if axis not in contraction.blocked]
    is_broken = 0 < len(line) < len(broadcast.axes) and not broadcast.is_constant
    return is_broken and not index.divides(index.of(height), _extent(line))


def choose_tile(
    contraction: Contraction, dtype: str, target: Target, pick: Callable[..., str]
) -> tuple[Tile, int]:
    """The tile, and how many of them span a panel of the packed weights.

    `pick` is given the names of those that fit, the likeliest to be fastest first.
    """
    tiles = _candidates(contraction, dtype, target)
    if target.packs_like and any(operand.is_constant for operand in contraction.operands):
        sharing = dataclasses.replace(target.packs_like, packs_like=target.packs_like)
        lead = _candidates(contraction, dtype, sharing)[0]
        tiles = [tile for tile in tiles if tile.wide is lead.wide]
        if lead.wide.is_constant:
            tile = next(tile for tile in tiles if lead.width % tile.width == 0)
            return tile, lead.width // tile.width
    named = {
        f"{x.height}x{x.vectors}x{x.lanes}{'t' * (x.wide is contraction.operands[0])}": x
        for x in tiles
    }
    return named[pick(*named)], 1


def _candidates(contraction: Contraction, dtype: str, target: Target) -> list[Tile]:
    """Every tile that fits in the registers, the fastest first."""
    depth = points(axis for axis in contraction.origins if axis.kind == REDUCED)
    outputs = points(axis for axis in contraction.origins if axis.kind != REDUCED)
    full = target.lanes(dtype)
    widths = [
        w for w in (full, full // 2, full // 4) if w * dtypes.itemsize(dtype) >= _NARROWEST_BYTES
    ]
    tiles = []
    for wide, broadcast in contraction.orientations():
        laid_out = [contraction.output_offset, *([] if wide.is_constant else [wide.offset])]
        columns = runs(wide.axes, laid_out)[-1]
        row_count, column_count = _extent(broadcast.axes), _extent(columns)
        repeats = outputs / points([*broadcast.axes, *columns])
        is_stored_whole = step_size(contraction.output_offset, columns[-1]) == 1
        packing = 0.0
        if not wide.is_constant:
            step = step_size(wide.offset, columns[-1])
            per_element = 0.1 if step == 1 else 0.5 if step < math.inf else 3
            packing = per_element * depth * points(columns) * _steps(row_count, PACKED_ROWS)
        most = _MOST_VECTORS
        if not broadcast.axes and depth * outputs * dtypes.itemsize(dtype) > target.l2_bytes:
            # One row waits for memory at any width, so narrow panels cost nothing and make tasks.
            most = min(max(outputs // (full * _PANELS_OF_ONE_ROW), 2), most)
        straddles = {n: _straddles(contraction, broadcast, n) for n in _heights(broadcast, target)}
        shapes = itertools.product(widths, range(1, most + 1), straddles)
        for lanes, vectors, height in shapes:
            sums = vectors * height
            spare = 1 + (vectors if height > 1 else 0) + (not target.fused_multiply_add)
            spare += vectors * (1 + len(wide.companions)) if wide.companions else 0
            if sums + spare > target.registers:
                continue
            # The wide operand streams from the second-level cache, which is never quite free.
            step_cycles = max(sums / _PORTS, (vectors + height) / _PORTS, _LATENCY)
            step_cycles += 0.15 * vectors + 0.05 * height + 0.2 * lanes / full
            finish = 20 + sums * (1.5 if is_stored_whole else 1.5 * lanes)
            finish += _DIVISION * height * straddles[height]
            count = _steps(row_count, height) * _steps(column_count, lanes * vectors)
            cycles = repeats * (count * (depth * step_cycles + finish) + packing)
            tiles.append(Tile(wide, broadcast, columns, lanes, vectors, height, cycles))
    return sorted(tiles, key=lambda tile: tile.cycles)
