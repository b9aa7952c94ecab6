"""Dependence analysis: which elements must be computed before which, as isl relations."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any

from tensorkiln.ir import index
from tensorkiln.ir.expr import Axis, Expr
from tensorkiln.ir.polyhedra import Formula, Space, reaching_paths
from tensorkiln.ir.tensor import loads, self_reads
from tensorkiln.schedule.stage import Stage


@dataclasses.dataclass(frozen=True)
class Dependence:
    """`pairs` relates each element that comes first to one that must wait for it.

    `reason` says why in general, and `instance` for a pair, which stands for `{0}` and `{1}`.
    """

    pairs: Any
    reason: str
    instance: str


def element_name(stage: Stage) -> str:
    return f"{stage.tensor.name}[{', '.join(axis.name for axis in stage.tensor.axes)}]"


def reads_of(space: Space, writer: Stage, reader: Stage) -> list[Dependence]:
    """One stage's reads of another's elements, or a recurrence's of its own."""
    found, body, axes = [], reader.plain_definition, reader.tensor.axes
    paths = reaching_paths(body)
    reads = [load for load in loads(body) if load.source is writer.tensor]
    for load in self_reads(body) if writer is reader else reads:
        for path in paths[load]:
            first = Formula(space, "w", writer.tensor.axes).within(writer.tensor.axes)
            second = Formula(space, "r", axes).within(axes).assuming(path)
            for axis, position in zip(writer.tensor.axes, load.indices):
                second.facts.append(f"{first.names[axis]} = {second.index(position)}")
            reason = f"{element_name(reader)} reads {load}"
            found.append(Dependence(space.parse(first, second), reason, "{1} reads {0}"))
    return found


def union(dependences: Iterable[Dependence]) -> Any:
    return functools.reduce(lambda a, b: a.union(b), (item.pairs for item in dependences))


@dataclasses.dataclass(frozen=True)
class Folding:
    """Storage folding: elements alias if they differ only in `position`, by a multiple of `factor`.

    `position` is affine in the tensor's axes, and takes the place of the `replaced` one.
    """

    stage: Stage
    position: Expr
    replaced: Axis
    factor: int

    def overwrites(self, space: Space, next_only: bool = False) -> Any:
        """From each element to those that take its place, if the position counts up."""
        axes = self.stage.tensor.axes
        first, second = (Formula(space, side, axes).within(axes) for side in "wr")
        turns = "1" if next_only else second.unknown(Axis("turns", index.ZERO, ""))
        second.facts += [
            f"{first.names[a]} = {second.names[a]}" for a in axes if a is not self.replaced
        ]
        gap = f"{second.index(self.position)} - {first.index(self.position)}"
        second.facts.append(f"{gap} = {self.factor} * {turns} and {turns} >= 1")
        return space.parse(first, second)

    def dependences(self, overwrites: Any, flow: Sequence[Dependence]) -> list[Dependence]:
        """An element is written after the last one in its place, and after all that read that."""
        kept = f"only {self.factor} steps of {self.stage.tensor.name} are kept"
        found = [Dependence(overwrites, kept, "{1} takes the place of {0}")]
        for read in flow:
            pairs = read.pairs.reverse().apply_range(overwrites)
            pairs = pairs.subtract(pairs.domain().identity())
            found.append(
                Dependence(pairs, f"{read.reason}, and {kept}", "{1} overwrites what {0} reads")
            )
        return found

    def lost_read(self, space: Space, overwrites: Any, reader: Stage) -> Dependence | None:
        """A later stage's read of an element that has been overwritten, if it has one."""
        for read in reads_of(space, self.stage, reader):
            if not (pairs := read.pairs.intersect_domain(overwrites.domain())).is_empty():
                return dataclasses.replace(read, pairs=pairs)
        return None


def folding_of(stage: Stage) -> Folding | None:
    if stage.folding is None:
        return None
    axis, factor = stage.folding
    root = axis
    for relation in stage.lineage(axis):
        root = relation.replaced[0] if root in relation.made else root
    return Folding(stage, stage.coordinates()[axis], root, factor)
