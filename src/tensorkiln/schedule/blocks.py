"""The automatic schedule of a chain of stages, a block of rows at a time.

for what stands still, share of the blocks:     one parallel loop
  pack the operands that every block reads
  for block:
    each stage in turn, on just the rows that the block needs
"""

import dataclasses
from collections.abc import Mapping

from tensorkiln.ir import index
from tensorkiln.ir.expr import THREADS, Axis, Expr
from tensorkiln.schedule import shaping
from tensorkiln.schedule.contraction import shape_block
from tensorkiln.schedule.general import schedule_general, shape_inner_loops
from tensorkiln.schedule.groups import Blocking
from tensorkiln.schedule.matching import Block, match_stage
from tensorkiln.schedule.patterns import points
from tensorkiln.schedule.stage import Stage
from tensorkiln.target import Target

_MOST_BLOCKS = 2**20


def by_blocks(stages: Mapping[Stage, list[Axis]], blocking: Blocking, target: Target) -> None:
    *members, root = stages
    *fixed, cut = stages[root]
    sizes = [n for n in (2, 1, 4, 3, 8, 16) if (n - 1) * blocking.unit < points([cut])]
    units = shaping.choose(root, "block", blocking.units, *sizes)
    if units != blocking.units:
        lengths = tuple(-(-length * units // blocking.units) for length in blocking.lengths)
        blocking = dataclasses.replace(blocking, units=units, lengths=lengths)
    if blocking.overlap:
        # LLVM keeps a window's zero in a register throughout, and spills a tile that fills them.
        target = dataclasses.replace(target, registers=target.registers - 1)
    blocks, steps = shaping.split(root, cut, _block_length(cut, fixed, blocking))
    for stage in members:
        if stages[stage]:
            stage.compute_at(root, blocks)
    copies = []
    for (stage, axes), length in zip(stages.items(), blocking.lengths):
        if not axes:
            continue
        *still, loop = (*fixed, blocks, steps) if stage is root else axes
        if match := match_stage(stage, still, [Block(axes[-1], loop, length)]):
            copies.append(shape_block(stage, target, match))
        else:
            shape_inner_loops(stage, target, [*still, loop, axes[-1]])
    outer, inner = [*fixed, blocks], list[Axis]()
    if any(copies):
        size = shaping.task_size(blocks.extent, fixed, _MOST_BLOCKS)
        outer[-1], *inner = shaping.split(root, blocks, size)
    shaping.arrange(root, *outer, *inner, *(x for x in root.loops if x not in (*outer, *inner)))
    task = shaping.fuse_all(root, outer)
    if shaping.is_parallel(root, blocking.cycles):
        root.parallel(task)
    for copy in filter(None, copies):
        copy.compute_at(root, task)
    for stage in members:
        if not stages[stage]:
            if any(copy and stage.tensor in copy.inputs for copy in copies):
                stage.inline()
            else:
                schedule_general(stage, target)


def _block_length(cut: Axis, fixed: list[Axis], blocking: Blocking) -> Expr:
    """Blocks that overlap are as long as the plan allows, and as keeps every thread busy."""
    if not blocking.overlap:
        return index.of(blocking.unit * blocking.units)
    units = index.ceildiv(cut.extent, blocking.unit)
    others = index.maximum(index.mul(*(axis.extent for axis in fixed)), 1)
    threads, fewest = index.maximum(THREADS, 1), index.ceildiv(units, blocking.units)
    tasks = index.mul(index.ceildiv(index.mul(fewest, others), threads), threads)
    parts = index.maximum(index.floordiv(tasks, others), 1)
    size = index.maximum(index.minimum(index.ceildiv(units, parts), blocking.units), 1)
    return index.mul(size, blocking.unit)
