"""Chooses a GEMM's microkernel, its register tile, by the cycles that each would take."""

from __future__ import annotations

import dataclasses
import itertools
import math

from tensorkiln.ir import bounds, dtypes, index
from tensorkiln.ir.expr import REDUCED, Axis, Const, Expr
from tensorkiln.ir.patterns import (
    Contraction,
    ContractionOperand,
    ample_points,
    extent_of,
    points,
    runs,
    step_size,
)
from tensorkiln.ir.poly import terms_of
from tensorkiln.schedule.auto.context import SchedulerContext
from tensorkiln.schedule.stage import Stage

# Each row of an unpacked operand is a stream, with a pointer and a way of the first-level cache.
_MOST_ROWS, _MOST_PACKED_ROWS = 8, 14
_MOST_VECTORS = 8
_PANELS_OF_ONE_ROW = 64
_NARROWEST_BYTES = 16
_FEW_TILES = 48
# A packed panel serves about this many rows before it is packed again.
PACKED_ROWS = 512


@dataclasses.dataclass(frozen=True)
class Microkernel:
    """A GEMM's innermost loop over K, by the register tile that it accumulates.

    The tile is `height` rows of the `broadcast` operand by `vectors` vectors of the other one.
    `columns` are the axes that the vectors run along.
    """

    vectorized: ContractionOperand
    broadcast: ContractionOperand
    columns: list[Axis]
    lanes: int
    vectors: int
    height: int
    cycles: float

    @property
    def width(self) -> int:
        return self.lanes * self.vectors


def has_short_versions(rows: Expr, height: int) -> bool:
    """Whether the last of a dynamic number of tiles may be so much of the work that it has them."""
    return (
        not isinstance(rows, Const) and height > 1 and bounds.estimate(rows) <= _FEW_TILES * height
    )


def _steps(extent: Expr, size: int, grain: float = 1) -> float:
    """How many steps of a size cover an extent, where the last one comes in shares of `grain`.

    A dynamic extent may end anywhere in its last step. A multiple of a dynamic size, as with a
    batch of images, is as likely as not the first one.
    """
    typical = bounds.ample_estimate(extent)
    if isinstance(extent, Const):
        return math.ceil(typical / size)
    anywhere = typical / size + grain * (size - 1) / (2 * size)
    least = math.gcd(*terms_of(extent).values())
    if least < size:
        return anywhere
    return (anywhere + math.ceil(least / size / grain) * grain * typical / least) / 2


def _heights(broadcast: ContractionOperand, context: SchedulerContext) -> range:
    is_packed = broadcast.is_constant and not context.packing_variant
    most = _MOST_PACKED_ROWS if is_packed else _MOST_ROWS
    return range(1, max(min(most, extent_of(broadcast.axes).high), 1) + 1)


def _straddles(contraction: Contraction, broadcast: ContractionOperand, height: int) -> bool:
    """Whether the rows of a tile may lie unevenly: across the end of a line, or of a block."""
    lines = runs(broadcast.axes, [broadcast.offset, contraction.output_offset])
    line = [axis for run in lines[-1:] for axis in run if axis not in contraction.blocked]
    is_broken = 0 < len(line) < len(broadcast.axes) and not broadcast.is_constant
    return is_broken and not index.divides(index.of(height), extent_of(line))


def choose_microkernel(
    stage: Stage, contraction: Contraction, dtype: str, context: SchedulerContext
) -> tuple[Microkernel, int]:
    """The microkernel, and how many of its tiles span a panel of the packed weights."""
    tiles = _candidates(contraction, dtype, context)
    if context.packing_variant and any(operand.is_constant for operand in contraction.operands):
        leading = dataclasses.replace(context, target=context.packing_variant, reserved_registers=0)
        lead = _candidates(contraction, dtype, leading)[0]
        tiles = [tile for tile in tiles if tile.vectorized is lead.vectorized]
        if lead.vectorized.is_constant:
            tile = next(tile for tile in tiles if lead.width % tile.width == 0)
            return tile, lead.width // tile.width
    named = {}
    for tile in tiles:
        transposed = "t" if tile.vectorized is contraction.operands[0] else ""
        named[f"{tile.height}x{tile.vectors}x{tile.lanes}{transposed}"] = tile
    return named[context.choose(stage, "tile", *named)], 1


def _candidates(
    contraction: Contraction, dtype: str, context: SchedulerContext
) -> list[Microkernel]:
    """Every microkernel that fits in the registers, the fastest first."""
    target = context.target
    k = ample_points(axis for axis in contraction.origins if axis.kind == REDUCED)
    outputs = points(axis for axis in contraction.origins if axis.kind != REDUCED)
    full = target.lanes(dtype)
    widths = [
        w for w in (full, full // 2, full // 4) if w * dtypes.itemsize(dtype) >= _NARROWEST_BYTES
    ]
    tiles = []
    for vectorized, broadcast in contraction.orientations():
        laid_out = [
            contraction.output_offset,
            *([] if vectorized.is_constant else [vectorized.offset]),
        ]
        columns = runs(vectorized.axes, laid_out)[-1]
        row_count, column_count = extent_of(broadcast.axes), extent_of(columns)
        repeats = outputs / points([*broadcast.axes, *columns])
        is_stored_whole = step_size(contraction.output_offset, columns[-1]) == 1
        packing = 0.0
        if not vectorized.is_constant:
            per_element = target.costs.packing(step_size(vectorized.offset, columns[-1]))
            packing = per_element * k * ample_points(columns) * _steps(row_count, PACKED_ROWS)
        most = _MOST_VECTORS
        if not broadcast.axes and k * outputs * dtypes.itemsize(dtype) > target.l2_bytes:
            # One row waits for memory at any width, so narrow panels cost nothing and make tasks.
            most = min(max(outputs // (full * _PANELS_OF_ONE_ROW), 2), most)
        straddles = {n: _straddles(contraction, broadcast, n) for n in _heights(broadcast, context)}
        shapes = itertools.product(widths, range(1, most + 1), straddles)
        for lanes, vectors, height in shapes:
            sums = vectors * height
            spare = 1 + (vectors if height > 1 else 0)
            spare += 0 if target.fused_multiply_add else 1
            spare += vectors * (1 + len(vectorized.scales)) if vectorized.scales else 0
            if sums + spare > target.registers - context.reserved_registers:
                continue
            step_cycles = target.costs.microkernel_step(height, vectors, lanes / full)
            epilogue = target.costs.tile_stores(sums if is_stored_whole else sums * lanes)
            epilogue += target.costs.index_division * height if straddles[height] else 0
            grain = 0.5 if has_short_versions(row_count, height) else 1
            count = _steps(row_count, height, grain) * _steps(column_count, lanes * vectors)
            cycles = repeats * (count * (k * step_cycles + epilogue) + packing)
            tiles.append(
                Microkernel(vectorized, broadcast, columns, lanes, vectors, height, cycles)
            )
    return sorted(tiles, key=lambda tile: tile.cycles)
