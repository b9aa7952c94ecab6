"""Chooses a GEMM's microkernel, its register tile, by the cycles that each would take."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence

from tensorkiln.ir import bounds, dtypes
from tensorkiln.ir.expr import REDUCED, Axis, Const, Expr, is_op
from tensorkiln.ir.patterns import (
    Contraction,
    ContractionOperand,
    ample_points,
    extent_of,
    is_window,
    points,
    runs,
    step_size,
)
from tensorkiln.ir.poly import terms_of
from tensorkiln.ir.tensor import loads
from tensorkiln.schedule.auto import transforms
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
    `columns` are the axes that the vectors run along. If there is a `line`, the tile's rows stay
    within those axes. A tile of `dots` has few columns, and for each a vector that runs along K.
    """

    vectorized: ContractionOperand
    broadcast: ContractionOperand
    columns: list[Axis]
    lanes: int
    vectors: int
    height: int
    cycles: float
    line: Sequence[Axis] = ()
    dots: bool = False

    @property
    def width(self) -> int:
        return self.vectors if self.dots else self.lanes * self.vectors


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


def _line(
    stage: Stage, contraction: Contraction, broadcast: ContractionOperand, context: SchedulerContext
) -> list[Axis]:
    """The last axes of the rows, if only along them do the rows lie evenly in memory."""
    if broadcast.is_constant or not broadcast.axes:
        return []
    line = runs(broadcast.axes, [broadcast.offset, contraction.output_offset])[-1]
    is_local = any(x.tensor is broadcast.load.source for x in context.schedule.stages)
    is_sliding = stage.reduction and is_window(stage.reduction)
    if (
        not contraction.blocked.isdisjoint(line)
        and stage.attachment
        and is_local
        and not is_sliding
    ):
        return []  # from one block's buffer to another, which has the same rows
    return line if len(line) < len(broadcast.axes) else []


@dataclasses.dataclass(frozen=True)
class _Rows:
    """One way to tile the rows: how many tiles it makes, and what their addresses cost each."""

    height: int
    tiles: float
    addressing: float
    line: Sequence[Axis] = ()


def _row_tilings(
    stage: Stage, contraction: Contraction, broadcast: ContractionOperand, context: SchedulerContext
) -> Iterator[_Rows]:
    """A tile that may straddle two lines divides for each row, and one that may not wastes rows."""
    count, line = extent_of(broadcast.axes), _line(stage, contraction, broadcast, context)
    length, division = extent_of(line), context.target.costs.index_division
    is_fixed = isinstance(length, Const) and contraction.blocked.isdisjoint(line)
    for height in _heights(broadcast, context):
        tiles = _steps(count, height, 0.5 if has_short_versions(count, height) else 1)
        if not line or (is_fixed and length.low % height == 0):
            yield _Rows(height, tiles, 0)
            continue
        # Its loads and its stores both divide, and by a constant that is far cheaper.
        yield _Rows(height, tiles, division * height * (1 if is_fixed else 2))
        each = points(line)
        steps = math.ceil(each / height) if is_fixed else (each + (height - 1) / 2) / height
        yield _Rows(height, bounds.ample_estimate(count) / each * steps, division, line)


def choose_microkernel(
    stage: Stage, contraction: Contraction, dtype: str, context: SchedulerContext
) -> tuple[Microkernel, int]:
    """The microkernel, and how many of its tiles span a panel of the packed weights."""
    tiles = _candidates(stage, contraction, dtype, context)
    if context.packing_variant and any(operand.is_constant for operand in contraction.operands):
        leading = dataclasses.replace(context, target=context.packing_variant, reserved_registers=0)
        lead = _candidates(stage, contraction, dtype, leading)[0]
        tiles = [tile for tile in tiles if tile.vectorized is lead.vectorized]
        if lead.vectorized.is_constant and not lead.dots:
            tile = next(x for x in tiles if not x.dots and lead.width % x.width == 0)
            return tile, lead.width // tile.width
    named: dict[str, Microkernel] = {}
    for tile in tiles:
        way = "k" if tile.dots else "t" if tile.vectorized is contraction.operands[0] else ""
        named.setdefault(f"{tile.height}x{tile.vectors}x{tile.lanes}{way}", tile)
    return named[context.choose(stage, "tile", *named)], 1


def _candidates(
    stage: Stage, contraction: Contraction, dtype: str, context: SchedulerContext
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
        repeats = outputs / (ample_points(broadcast.axes) * ample_points(columns))
        is_stored_whole = step_size(contraction.output_offset, columns[-1]) == 1
        packing = 0.0
        if not vectorized.is_constant:
            per_element = target.costs.packing(step_size(vectorized.offset, columns[-1]))
            packing = per_element * k * ample_points(columns) * _steps(row_count, PACKED_ROWS)
        most = _MOST_VECTORS
        if not broadcast.axes and k * outputs * dtypes.itemsize(dtype) > target.l2_bytes:
            # One row waits for memory at any width, so narrow panels cost nothing and make tasks.
            most = min(max(outputs // (full * _PANELS_OF_ONE_ROW), 2), most)
        tilings = list(_row_tilings(stage, contraction, broadcast, context))
        for lanes, vectors, rows in itertools.product(widths, range(1, most + 1), tilings):
            height = rows.height
            sums = vectors * height
            spare = 1 + (vectors if height > 1 else 0)
            spare += 0 if target.fused_multiply_add else 1
            spare += vectors * (1 + len(vectorized.scales)) if vectorized.scales else 0
            if sums + spare > target.registers - context.reserved_registers:
                continue
            step_cycles = target.costs.microkernel_step(height, vectors, lanes / full)
            epilogue = target.costs.tile_stores(sums if is_stored_whole else sums * lanes)
            count = rows.tiles * _steps(column_count, lanes * vectors)
            cycles = repeats * (count * (k * step_cycles + epilogue + rows.addressing) + packing)
            tiles.append(
                Microkernel(
                    vectorized, broadcast, columns, lanes, vectors, height, cycles, rows.line
                )
            )
        lanes = _lanes_along_k(stage, vectorized, broadcast, widths)
        for vectors, rows in itertools.product(range(1, most + 1), tilings if lanes else ()):
            sums = vectors * rows.height
            if sums + vectors + 2 > target.registers - context.reserved_registers:
                continue
            work = k / lanes * target.costs.microkernel_step(rows.height, vectors)
            epilogue = target.costs.tile_stores(sums) + sums * target.costs.horizontal_sum(lanes)
            count = repeats * rows.tiles * _steps(column_count, vectors)
            cycles = count * (work + epilogue + rows.addressing)
            shape = lanes, vectors, rows.height
            tiles.append(
                Microkernel(vectorized, broadcast, columns, *shape, cycles, rows.line, True)
            )
    return sorted(tiles, key=lambda tile: tile.cycles)


def _lanes_along_k(
    stage: Stage, weights: ContractionOperand, rows: ContractionOperand, widths: Sequence[int]
) -> int:
    """The width of vectors along K, if weights with few columns suit dot products; or else 0."""
    assert stage.reduction is not None
    [term] = stage.reduction.values
    is_plain = is_op(term, "mul") and set(term.children) == set(loads(term))
    if not is_plain or not weights.is_constant or extent_of(weights.axes).high >= widths[0]:
        return 0
    along = [axis for axis in stage.reduced_loops if step_size(rows.offset, axis) == 1]
    fitting = (n for n in widths for axis in along if transforms.divides(n, axis))
    return next(fitting, 0) if len(along) == 1 else 0
