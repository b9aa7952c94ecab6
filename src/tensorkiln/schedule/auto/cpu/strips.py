"""Strip mining: the CPU schedule of stages that compute a strip of their output at a time.

for strip:                  parallel, if there are enough and the weights are small
  each stage in turn:       otherwise a parallel loop over the part that the strip needs

A strip of a thread's own needs no barriers, and none of its rows changes cores.
"""

import math
from collections.abc import Callable, Sequence

from tensorkiln.ir import bounds, dtypes, index
from tensorkiln.ir.expr import THREADS, Axis, Expr
from tensorkiln.ir.patterns import points
from tensorkiln.ir.relations import ancestors
from tensorkiln.ir.tensor import loads
from tensorkiln.passes.groups import Strips
from tensorkiln.schedule.auto import transforms
from tensorkiln.schedule.auto.context import SchedulerContext, Stages
from tensorkiln.schedule.auto.cpu.gemm import schedule_gemm
from tensorkiln.schedule.auto.cpu.vectorization import vectorize_inner_loops
from tensorkiln.schedule.auto.matching import match_stage
from tensorkiln.schedule.stage import Stage
from tensorkiln.target.costs import Costs

# A strip grows with the threads' caches, but only to about the size of the node's input.
_FEWEST_STRIPS, _MOST_UNITS = 8, 2**16
# So many units, as rows of a product, outweigh the fetch of its weights. Threads take strips of
# their own where a typical image has so many strips of that size.
_EFFICIENT_UNITS, _PRIVATE_STRIPS = 24, 16


def by_strips(stages: Stages, strips: Strips, context: SchedulerContext) -> None:
    *members, root = stages
    counts = [index.ceildiv(x.extent, unit) for x, unit in zip(stages[root], strips.units)]
    costs, total = context.target.costs, index.mul(*counts)
    is_private = bounds.estimate(total) >= _PRIVATE_STRIPS * _EFFICIENT_UNITS
    is_private = is_private and strips.weight_bytes <= costs.shared_cache_bytes // 4
    units = _shared_units(total, strips, len(stages), costs)
    if is_private:
        units = _private_units(total, units, costs.shared_cache_bytes // strips.unit_bytes)
    lengths = _lengths(counts, strips, units, index.ceildiv if is_private else index.floordiv)
    outer, inner = zip(*(root.split(x, n) for x, n in zip(stages[root], lengths)))
    vectorize_inner_loops(root, context, [*outer, *inner, *stages[root]])
    strip = transforms.fuse_outermost(root, outer)
    if is_private:
        root.parallel(strip)
    _parallelize(root, context, stages[root], inner, strip)
    for stage in members:
        if match := match_stage(stage):
            schedule_gemm(stage, context, match)
        else:
            loops = vectorize_inner_loops(stage, context, is_tiled=True)
            cut = [
                x for x in loops if not ancestors(stage.relations, [x]).isdisjoint(stages[stage])
            ]
            _parallelize(stage, context, stages[stage], cut)
        stage.compute_at(root, strip)


def _shared_units(total: Expr, strips: Strips, stages: int, costs: Costs) -> Expr:
    least = costs.least_strip(stages, strips.weight_bytes) // strips.unit_bytes
    cached = index.floordiv(index.mul(THREADS, costs.l2_bytes), strips.unit_bytes)
    most = index.minimum(index.floordiv(total, _FEWEST_STRIPS), _MOST_UNITS)
    return transforms.clamp(cached, least, most)


def _private_units(total: Expr, shared: Expr, cached: int) -> Expr:
    """A thread's part of a `shared` strip, or more while those of all threads stay `cached`."""
    threads = index.maximum(THREADS, 1)
    efficient = index.mul(threads, _EFFICIENT_UNITS)
    most = index.floordiv(index.maximum(shared, index.minimum(efficient, cached)), threads)
    # Each gets equally many strips, and several if there is someone to steal them.
    several = index.mul(index.sub(threads, 1), _FEWEST_STRIPS)
    each = transforms.clamp(index.floordiv(total, efficient), 1, several)
    return transforms.clamp(index.ceildiv(total, index.mul(threads, each)), 1, most)


def _lengths(
    counts: Sequence[Expr], strips: Strips, units: Expr, divide: Callable[[Expr, Expr], Expr]
) -> list[Expr]:
    """A strip's steps along each axis. It takes whole rows if it can, and then whole images."""
    lengths: list[Expr] = []
    for count, unit in reversed(list(zip(counts, strips.units))):
        length = transforms.even_length(count, index.maximum(units, 1))
        lengths.insert(0, index.mul(length, unit))
        units = divide(units, length)
    return lengths


def _parallelize(
    stage: Stage,
    context: SchedulerContext,
    cuts: Sequence[Axis],
    loops: Sequence[Axis],
    *outside: Axis,
) -> None:
    """Make tasks of the `loops` along the cuts, so that a thread keeps its part of the image."""
    if not loops:
        return
    *outer, last = loops
    if last not in stage.partitioned:
        reads = len(loads(stage.reduction)) if stage.reduction else 1
        step_elements = reads * points(axis for axis in stage.roots if axis not in cuts)
        costs = context.target.costs
        cycles = costs.stream(
            2 * step_elements * dtypes.itemsize(stage.tensor.dtype), costs.l2_bytes
        )
        outer.append(stage.split(last, math.ceil(costs.task_work / cycles))[0])
    outer = outer or [last]
    transforms.arrange(stage, *outer, *(x for x in stage.loops if x not in (*outside, *outer)))
    stage.parallel(transforms.fuse_all(stage, outer))
