"""Strip mining: the CPU schedule of stages that compute a strip of their output at a time.

for strip:                  serial
  each stage in turn:       a parallel loop over the part that the strip needs
"""

import math
from collections.abc import Sequence

from tensorkiln.ir import dtypes, index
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

# A strip grows with the threads' caches, but only to about the size of the node's input.
_FEWEST_STRIPS, _MOST_UNITS = 8, 2**16


def by_strips(stages: Stages, strips: Strips, context: SchedulerContext) -> None:
    *members, root = stages
    lengths = _lengths(stages, strips, context)
    outer, inner = zip(*(root.split(x, n) for x, n in zip(stages[root], lengths)))
    vectorize_inner_loops(root, context, [*outer, *inner, *stages[root]])
    strip = transforms.fuse_outermost(root, outer)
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


def _lengths(stages: Stages, strips: Strips, context: SchedulerContext) -> list[Expr]:
    """A strip's steps along each axis. It takes whole rows if it can, and then whole images."""
    *_, axes = stages.values()
    counts = [index.ceildiv(axis.extent, unit) for axis, unit in zip(axes, strips.units)]
    least = context.target.costs.least_strip(len(stages), strips.weight_bytes) // strips.unit_bytes
    cached = index.floordiv(index.mul(THREADS, context.target.l2_bytes), strips.unit_bytes)
    most = index.minimum(index.floordiv(index.mul(*counts), _FEWEST_STRIPS), _MOST_UNITS)
    units = transforms.clamp(cached, least, most)
    lengths: list[Expr] = []
    for count, unit in reversed(list(zip(counts, strips.units))):
        length = transforms.even_length(count, index.maximum(units, 1))
        lengths.insert(0, index.mul(length, unit))
        units = index.floordiv(units, length)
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
