"""The automatic schedule of stages that run a strip of their output at a time.

for strip:                  serial
  each stage in turn:       a parallel loop over the part that the strip needs
"""

from collections.abc import Mapping, Sequence

from tensorkiln.ir import index
from tensorkiln.ir.expr import THREADS, Axis, Expr
from tensorkiln.ir.patterns import points
from tensorkiln.ir.relations import ancestors
from tensorkiln.ir.tensor import loads
from tensorkiln.passes.groups import Strips
from tensorkiln.schedule.auto import shaping
from tensorkiln.schedule.auto.cpu.contraction import schedule_contraction
from tensorkiln.schedule.auto.cpu.general import shape_inner_loops
from tensorkiln.schedule.auto.cpu.matching import match_stage
from tensorkiln.schedule.stage import Stage
from tensorkiln.target.machines import Target

# A strip goes through all the weights and waits at a few barriers, so it is at least this large,
# and so many times the weights.
_LEAST_BYTES, _TIMES_WEIGHTS = 4 * 2**20, 2
# Beyond that it grows with the threads' caches, but only to about the size of the node's input.
_FEWEST_STRIPS, _MOST_CELLS = 8, 2**16
_TASK_ELEMENTS = 8192


def by_strips(stages: Mapping[Stage, list[Axis]], strips: Strips, target: Target) -> None:
    *members, root = stages
    lengths = _lengths(stages[root], strips, target)
    outer, inner = zip(*(shaping.split(root, x, n) for x, n in zip(stages[root], lengths)))
    shape_inner_loops(root, target, [*outer, *inner, *stages[root]])
    shaping.arrange(root, *(loop for loop in root.loops if loop not in outer))
    strip = shaping.fuse_all(root, outer)
    _share(root, stages[root], inner, strip)
    for stage in members:
        if match := match_stage(stage):
            schedule_contraction(stage, target, match)
        else:
            loops = shape_inner_loops(stage, target, is_tiled=True)
            cut = [
                x for x in loops if not ancestors(stage.relations, [x]).isdisjoint(stages[stage])
            ]
            _share(stage, stages[stage], cut)
        stage.compute_at(root, strip)


def _lengths(axes: Sequence[Axis], strips: Strips, target: Target) -> list[Expr]:
    """A strip's steps along each axis. It takes whole rows if it can, and then whole images."""
    counts = [index.ceildiv(axis.extent, unit) for axis, unit in zip(axes, strips.units)]
    least = max(_LEAST_BYTES, _TIMES_WEIGHTS * strips.weight_bytes) // strips.cell_bytes
    cached = index.floordiv(index.mul(THREADS, target.l2_bytes), strips.cell_bytes)
    most = index.minimum(index.floordiv(index.mul(*counts), _FEWEST_STRIPS), _MOST_CELLS)
    cells = index.maximum(index.minimum(cached, most), least)
    lengths: list[Expr] = []
    for count, unit in reversed(list(zip(counts, strips.units))):
        length = shaping.even_length(count, index.maximum(cells, 1))
        lengths.insert(0, index.mul(length, unit))
        cells = index.floordiv(cells, length)
    return lengths


def _share(stage: Stage, cuts: Sequence[Axis], loops: Sequence[Axis], *outside: Axis) -> None:
    """Make tasks of the `loops` along the cuts, so that a thread keeps its part of the image."""
    if not loops:
        return
    *outer, last = loops
    if last not in stage.partitioned:
        reads = len(loads(stage.reduction)) if stage.reduction else 1
        cell = reads * points(axis for axis in stage.roots if axis not in cuts)
        outer.append(stage.split(last, max(_TASK_ELEMENTS // cell, 1))[0])
    outer = outer or [last]
    shaping.arrange(stage, *outer, *(x for x in stage.loops if x not in (*outside, *outer)))
    stage.parallel(shaping.fuse_all(stage, outer))
