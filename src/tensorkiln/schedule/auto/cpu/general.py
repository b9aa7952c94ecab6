"""The automatic schedule of all but contractions: element-wise work, windows and reductions."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Sequence

from tensorkiln.ir import index, patterns
from tensorkiln.ir.expr import REDUCED, Axis, Const, Expr, Load, Op, is_op
from tensorkiln.ir.patterns import points, step_size
from tensorkiln.ir.rewrite import nodes, reductions
from tensorkiln.ir.tensor import is_constant, loads
from tensorkiln.schedule.auto import shaping
from tensorkiln.schedule.stage import Stage
from tensorkiln.target.machines import Target

# The cycles of work below which a step of a parallel loop is not worth its index arithmetic.
_TASK_CYCLES = 1000
# Sums in flight at once, to hide the latency of an addition.
_ACCUMULATORS = 4
_MOST_TAPS = 72
_STENCIL_READS, _SMALL_BODY = 4, 100
_WIDEST = 64
# A reduction with this few outputs is shared among threads, in chunks of about so many terms.
_FEW_OUTPUTS, _CHUNK, _FEW_CHUNKS = 256, 2**15, 8
_SLOW = {"exp": 15, "log": 20, "tanh": 15, "erf": 15, "sin": 20, "cos": 20, "div": 8, "sqrt": 8}


@dataclasses.dataclass(frozen=True, eq=False)
class _Access:
    """A read, or the store if there is no `load`."""

    load: Load | None
    offset: Expr
    is_inner: bool

    @property
    def can_be_packed(self) -> bool:
        return self.load is not None and is_constant(self.load.source) and not self.offset.reads


def _operations(*exprs: Expr) -> int:
    inner = sum(points(r.over) for expr in exprs for r in reductions(expr))
    return inner + sum(_SLOW.get(n.name, 1) for n in nodes(*exprs) if isinstance(n, Op) and n.reads)


class Analysis:
    """The axes and accesses of a stage whose loops are at most refined; `rows` are left out."""

    def __init__(
        self, stage: Stage, target: Target, rows: Sequence[Axis] = (), is_tiled: bool = False
    ) -> None:
        self.stage, self.target = stage, target
        values = stage.reduction.values if stage.reduction else ()
        reads = [(x, True) for x in loads(*values)] + [(x, False) for x in loads(stage.body)]
        store = index.flatten(stage.spatial_loops, [axis.extent for axis in stage.spatial_loops])
        free = [axis for axis in stage.loops if axis.extent is not index.ONE and axis not in rows]
        offsets = [*(patterns.offset(x) for x, _ in reads), store]
        origins, offsets = (
            ({x: x for x in free}, offsets) if is_tiled else patterns.refine(free, offsets)
        )
        self.accesses = [
            _Access(load, position, is_inner)
            for (load, is_inner), position in zip([*reads, (None, False)], offsets)
        ]
        self.origins = origins
        self.reduced = [axis for axis in origins if axis.kind == REDUCED]
        self.is_tiled, self.rows = is_tiled, rows
        self.inner_operations, self.outer_operations = (
            _operations(*values) + 1,
            _operations(stage.body),
        )
        self.full_width = target.lanes(shaping.widest_type(*values, stage.body))
        ragged = {x for r in reductions(stage.definition) for a in r.over for x in a.extent.axes}
        self.vectorizable = [axis for axis, root in origins.items() if root not in ragged]
        counted = patterns.axes_used_as_values(*values, stage.body) | ragged
        apart = [
            axis
            for axis, root in origins.items()
            if root in counted or (is_tiled and axis.kind != REDUCED)
        ]
        # A quotient of itself keeps an axis from joining a run.
        walked = [*offsets, *(index.floordiv(index.mul(axis, axis), 2) for axis in apart)]
        inner_offsets = [access.offset for access in self.accesses if access.is_inner]
        self.reduced.sort(
            key=lambda axis: -max((step_size(x, axis) for x in inner_offsets[:1]), default=0)
        )
        spatial = [axis for axis in origins if axis.kind != REDUCED]
        self.runs = patterns.runs(spatial, walked) + patterns.runs(self.reduced, walked)

    def lanes(self, run: Sequence[Axis]) -> int:
        longest = max(math.prod(axis.extent.high for axis in run), 1)
        return min(self.full_width, 1 << (longest - 1).bit_length())

    def is_dense(self, axis: Axis) -> bool:
        return all(step_size(access.offset, axis) <= 1 for access in self.accesses)

    def _traffic(self, axis: Axis | None, lanes: int, is_inner: bool) -> float:
        total = 0.0
        for access in self.accesses:
            if access.is_inner == is_inner:
                step = 0 if axis is None else step_size(patterns.unclamped(access.offset), axis)
                if step <= 1 or access.can_be_packed:
                    total += 1
                elif access.load is not None and step <= 4:
                    total += step + 1
                else:
                    total += lanes * (1 if access.load is not None and step < math.inf else 2)
        return total + (self.inner_operations if is_inner else self.outer_operations)

    def cycles(self, run: Sequence[Axis] | None) -> float:
        """The cost of one output element, with vectors along a run of axes or along none."""
        axis, lanes = (run[-1], self.lanes(run)) if run else (None, 1)
        busy = points(run) / math.ceil(points(run) / lanes) if run else 1
        inner = points(self.reduced) * self._traffic(axis, lanes, True) if self.reduced else 0
        if axis is not None and axis.kind == REDUCED:
            return inner / busy + self._traffic(None, 1, False) + 3 * math.log2(lanes)
        return (inner + self._traffic(axis, lanes, False)) / busy

    def best_run(self) -> list[Axis] | None:
        choices = [run for run in reversed(self.runs) if run[-1] in self.vectorizable]
        return min([*choices, None], key=self.cycles)

    def total_cycles(self) -> float:
        return points(self.stage.tensor.axes) * self.cycles(self.best_run())


def shape_inner_loops(
    stage: Stage, target: Target, rows: Sequence[Axis] = (), is_tiled: bool = False
) -> list[Axis]:
    """Vectorise and unroll along all but the rows. Gives the plain spatial loops left outside.

    If the stage will be computed a tile at a time, its spatial axes are kept apart.
    """
    cases = [x for x in stage.loops if x is patterns.case_axis(stage.body) and x not in rows]
    if not is_tiled:
        shaping.refine_loops(stage, [*rows, *cases])
    analysis = Analysis(stage, target, [*rows, *cases], is_tiled)
    best = analysis.best_run()
    shaping.arrange(stage, *(axis for run in analysis.runs for axis in run))
    loops = {shaping.fuse_all(stage, run): run for run in analysis.runs}
    spatial = [loop for loop in loops if loop.kind != REDUCED]
    reduced = [loop for loop in loops if loop.kind == REDUCED]
    if best is None:
        return spatial
    [along] = [loop for loop, run in loops.items() if run is best]
    lanes = analysis.lanes(best)
    if along.kind == REDUCED:
        wider = [lanes * n for n in (_ACCUMULATORS, 2) if lanes * n * 4 <= points(best)]
        widths = [lanes * n for n in (1, 2, 4, 8) if lanes * n <= min(_WIDEST, points(best))]
        lanes = shaping.choose(stage, "lanes", min(wider[0], _WIDEST) if wider else lanes, *widths)
        steps, lane = stage.split(along, lanes)
        shaping.arrange(stage, *(loop for loop in reduced if loop is not along), steps, lane)
        _finish_vectors(stage, analysis, best[-1], steps, lane, shaping.divides(lanes, along))
        return spatial
    widths = [n for n in (2 * lanes, 4 * lanes) if n <= min(_WIDEST, points(best))]
    if analysis.is_dense(best[-1]):
        most = lanes * _vectors_of_a_step(stage, target, bool(rows), bool(cases))
        lanes = max([lanes, *(n for n in widths if n <= most and shaping.divides(n, along))])
    lanes = shaping.choose(stage, "lanes", lanes, analysis.lanes(best), *widths)
    steps, lane = stage.split(along, lanes)
    is_exact = shaping.divides(lanes, along)
    spatial = [loop for loop in spatial if loop is not along]
    unrolled: list[Axis] = []
    if cases:
        unrolled = cases
    elif spatial and _has_neighbours(stage):
        # Neighbouring windows share their weights and most of their reads.
        last = spatial[-1]
        factor = _neighbours(stage, last, target)
        factor = shaping.choose(stage, "neighbours", factor, 7, 4, 8, 2, 6, 3)
        taps = shaping.choose(stage, "taps", _MOST_TAPS, _MOST_TAPS // 3)
        spatial[-1], neighbour = stage.split(last, min(factor, max(last.extent.high, 1)))
        unrolled = [*_short_loops(reduced, taps // factor), neighbour]
    elif stage.reduction and points([steps]) >= _ACCUMULATORS:
        count = shaping.choose(stage, "sums", _ACCUMULATORS, 8, 2)
        steps, neighbour = stage.split(steps, count)
        unrolled, is_exact = [neighbour], shaping.divides(lanes * count, along)
    elif not stage.reduction and (across := _transposed_loop(analysis, best[-1], spatial, loops)):
        place = spatial.index(across)
        spatial[place], neighbour = stage.split(across, shaping.TRANSPOSED_READS)
        spatial[place], line = stage.split(spatial[place], lanes // shaping.TRANSPOSED_READS or 1)
        unrolled, reduced = [neighbour], [line]
        is_exact = is_exact and shaping.divides(shaping.TRANSPOSED_READS, across)
    inner = [loop for loop in reduced if loop not in unrolled]
    shaping.arrange(stage, *spatial, steps, *inner, *unrolled, lane)
    for loop in unrolled:
        stage.unroll(loop)
    _finish_vectors(stage, analysis, best[-1], steps, lane, is_exact)
    return [*spatial, steps]


def _vectors_of_a_step(stage: Stage, target: Target, is_cached: bool, has_cases: bool) -> int:
    """Several vectors share the cost of the loop, which shows in a short body over cached rows."""
    if not is_cached:
        return 1
    if has_cases:  # each vector holds a register for each read
        return 2 if target.registers > 16 else 1
    if stage.reduction or _has_neighbours(stage):
        return 1
    has_branch = bool(reductions(stage.body))
    return 4 if has_branch or target.registers <= 16 else 1


def _has_neighbours(stage: Stage) -> bool:
    """Whether a stage is a window, or a stencil that is written out read by read."""
    if stage.reduction:
        return patterns.is_window(stage.reduction)
    reads = Counter((load.source, load.axes) for load in loads(stage.body))
    return (
        max(reads.values(), default=0) >= _STENCIL_READS and len(nodes(stage.body)) <= _SMALL_BODY
    )


def _neighbours(stage: Stage, along: Axis, target: Target) -> int:
    """With few registers, many neighbours pay only where they share weights, unlike a pool's."""
    counts = (4, 7, 5, 6, 3)
    if target.registers <= 16 and stage.reduction:
        if len(loads(*stage.reduction.values)) == 1:
            return 2
        counts = (7, 4, 5, 6, 3)
    return next((n for n in counts if shaping.divides(n, along)), _ACCUMULATORS)


def _short_loops(loops: Sequence[Axis], budget: int) -> list[Axis]:
    """The innermost loops that make no more than so many steps together."""
    chosen: list[Axis] = []
    for loop in reversed(loops):
        if not isinstance(loop.extent, Const) or points([loop, *chosen]) > budget:
            break
        chosen.insert(0, loop)
    return chosen


def _transposed_loop(
    analysis: Analysis, axis: Axis, spatial: Sequence[Axis], runs: dict[Axis, list[Axis]]
) -> Axis | None:
    """A loop along which a read is contiguous, where the vector's lanes take it with a stride."""
    for access in analysis.accesses:
        if access.load and not access.can_be_packed and step_size(access.offset, axis) >= 4:
            for loop in spatial:
                if step_size(access.offset, runs[loop][-1]) == 1:
                    return loop
    return None


def _finish_vectors(
    stage: Stage, analysis: Analysis, axis: Axis, steps: Axis, lane: Axis, is_exact: bool
) -> None:
    is_strided = False
    for access in analysis.accesses:
        if step_size(access.offset, axis) > 1:
            packed = (
                access.load
                and access.can_be_packed
                and not (stage.attachment and access.offset.axes.intersection(analysis.rows))
                and shaping.pack(stage, access.load, stage.axes)
            )
            is_strided = is_strided or not packed
    stage.vectorize(lane)
    is_clamped = any(
        is_op(x, "min", "max") and x.axes for a in analysis.accesses for x in nodes(a.offset)
    )
    has_border = (
        is_clamped or analysis.is_tiled or bool(patterns.axes_used_as_values(stage.definition))
    )
    if has_border or (not is_exact and (is_strided or not analysis.target.cheap_masks)):
        stage.partition(steps)


def spread_reduction(stage: Stage) -> list[Stage]:
    """Cut a long reduction with few outputs into chunks, and give the stages that reduce those.

    The cut depends on the shapes alone, so the result does not depend on the threads.
    """
    if stage.reduction is None or index.mul(*stage.tensor.shape).high > _FEW_OUTPUTS:
        return []
    work = index.mul(*(axis.extent for axis in stage.roots))
    if work.high < 4 * _CHUNK or patterns.is_window(stage.reduction):
        return []
    reads = [patterns.offset(load) for load in loads(*stage.reduction.values)]
    loops = sorted(
        stage.reduced_loops, key=lambda a: -max((step_size(x, a) for x in reads), default=0)
    )
    while len(loops) > 1 and loops[0].extent.high < _FEW_CHUNKS:
        loops.pop(0)
    steps = max(_CHUNK * points(loops[:1]) // points(stage.roots), 1)
    chunks = stage.split(loops[0], 1 << (steps.bit_length() - 1))[0] if steps > 1 else loops[0]
    made = stage.schedule.rfactor(stage, chunks)
    parts = [stage.schedule[part] for part in (made if isinstance(made, tuple) else [made])]
    stage.vectorize(stage.spatial_loops[-1] if points(stage.spatial_loops) > 1 else stage.loops[-1])
    return parts


def schedule_general(stage: Stage, target: Target) -> None:
    if parts := spread_reduction(stage):
        for part in parts:
            chunks = part.loops[0]
            shape_inner_loops(part, target, [chunks])
            shaping.arrange(part, chunks, *(loop for loop in part.loops if loop is not chunks))
            part.parallel(chunks)
            if part is not parts[0]:
                part.compute_with(parts[0], chunks)
        return
    cycles = Analysis(stage, target).total_cycles()
    outer = shape_inner_loops(stage, target)
    if not outer or not shaping.is_parallel(stage, cycles):
        return
    loops, chosen = list(outer), [outer.pop(0)]
    while outer and points(chosen) < shaping.ENOUGH_TASKS and outer[0] not in stage.partitioned:
        if cycles / points([*chosen, outer[0]]) < _TASK_CYCLES and points(chosen) > 1:
            break
        chosen.append(outer.pop(0))
    count = shaping.choose(stage, "tasks", len(chosen), *range(1, len(loops) + 1))
    stage.parallel(shaping.fuse_all(stage, loops[:count]))
