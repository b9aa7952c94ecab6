"""The automatic schedule of a chain of stages, a block at a time.

for what stands still, share of the blocks:     one parallel loop
  pack the operands that every block reads
  for block:
    each stage in turn, on just the part that the block needs
"""

import dataclasses
from collections.abc import Mapping

from tensorkiln.ir import index
from tensorkiln.ir.expr import THREADS, Axis, Expr
from tensorkiln.ir.patterns import points
from tensorkiln.passes.groups import Blocking, Side
from tensorkiln.schedule.auto import shaping
from tensorkiln.schedule.auto.cpu.contraction import shape_block
from tensorkiln.schedule.auto.cpu.general import schedule_general, shape_inner_loops
from tensorkiln.schedule.auto.cpu.matching import ChainBlock, match_stage
from tensorkiln.schedule.stage import Stage
from tensorkiln.target.machines import Target

_MOST_BLOCKS = 2**20


def by_blocks(stages: Mapping[Stage, list[Axis]], blocking: Blocking, target: Target) -> None:
    *members, root = stages
    count = len(blocking.sides)
    fixed, cuts = stages[root][:-count], stages[root][-count:]
    sides = [_tuned(root, cuts[0], blocking.sides[0]), *blocking.sides[1:]]
    if any(side.overlap for side in sides):
        # LLVM keeps a window's zero in a register throughout, and spills a tile that fills them.
        target = dataclasses.replace(target, registers=target.registers - 1)
    splits = [
        shaping.split(root, cut, _even_length(cut, side)) for cut, side in zip(cuts[1:], sides[1:])
    ]
    others = [*fixed, *(blocks for blocks, _ in splits)]
    splits.insert(0, shaping.split(root, cuts[0], _shared_length(cuts[0], others, sides[0])))
    outer, steps = [*fixed, *(blocks for blocks, _ in splits)], [loop for _, loop in splits]
    shaping.arrange(root, *(loop for loop in root.loops if loop not in outer))
    for stage in members:
        if stages[stage]:
            stage.compute_at(root, outer[-1])
    copies = []
    for number, (stage, axes) in enumerate(stages.items()):
        if not axes:
            continue
        still, loops = (outer, steps) if stage is root else (axes[:-count], axes[-count:])
        lengths = [side.lengths[number] for side in sides]
        if match := match_stage(stage, still, list(map(ChainBlock, axes[-count:], loops, lengths))):
            copies.append(shape_block(stage, target, match))
        else:
            shape_inner_loops(stage, target, [*still, *loops, *axes[-count:]])
    inner: list[Axis] = []
    if any(copies):
        size = shaping.task_size(outer[-1].extent, outer[:-1], _MOST_BLOCKS)
        outer[-1], *inner = shaping.split(root, outer[-1], size)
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


def _tuned(root: Stage, cut: Axis, side: Side) -> Side:
    sizes = [n for n in (2, 1, 4, 3, 8, 16) if (n - 1) * side.unit < points([cut])]
    units = shaping.choose(root, "block", side.units, *sizes)
    lengths = tuple(-(-length * units // side.units) for length in side.lengths)
    return dataclasses.replace(side, units=units, lengths=lengths)


def _even_length(cut: Axis, side: Side) -> Expr:
    units = index.ceildiv(cut.extent, side.unit)
    return index.mul(shaping.even_length(units, side.units), side.unit)


def _shared_length(cut: Axis, others: list[Axis], side: Side) -> Expr:
    """Blocks are as long as the plan allows, and as keeps every thread busy."""
    if side.units == 1:
        return index.of(side.unit)
    units = index.ceildiv(cut.extent, side.unit)
    columns = index.maximum(index.mul(*(axis.extent for axis in others)), 1)
    threads, fewest = index.maximum(THREADS, 1), index.ceildiv(units, side.units)
    tasks = index.mul(index.ceildiv(index.mul(fewest, columns), threads), threads)
    parts = index.maximum(index.floordiv(tasks, columns), 1)
    size = index.maximum(index.minimum(index.ceildiv(units, parts), side.units), 1)
    return index.mul(size, side.unit)
