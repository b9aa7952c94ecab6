"""What the access patterns of a stage say about it. Operators' names play no part."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Collection, Iterable, Sequence

from tensorkiln.ir import bounds, index, relations
from tensorkiln.ir.expr import REDUCED, Axis, Check, Expr, Load, Reduce, is_op
from tensorkiln.ir.node import post_order
from tensorkiln.ir.rewrite import nodes, reductions, rewrite, substitute_all
from tensorkiln.ir.tensor import Tensor, is_constant, loads

_LONGEST_REACH = 16
_MOST_CASES = 8

Splitter = Callable[[Axis, Expr], tuple[Axis, Axis]]


def points(axes: Iterable[Axis]) -> int:
    """About how many steps some loops make together."""
    return math.prod(bounds.estimate(axis.extent) for axis in axes)


def offset(load: Load) -> Expr:
    assert isinstance(load.source, Tensor)
    return index.flatten(load.indices, load.source.shape)


def _imagined_split(axis: Axis, factor: Expr) -> tuple[Axis, Axis]:
    outer, inner = relations.split(axis, factor).made
    return outer, inner


def refine(
    axes: Sequence[Axis], offsets: Sequence[Expr], split: Splitter = _imagined_split
) -> tuple[dict[Axis, Axis], list[Expr]]:
    """Split each axis that is taken apart by `//` or `%`, so that offsets become affine.

    Gives the new axes in order, each with the one that it came from, and the offsets over them.
    """
    origins, offsets = {axis: axis for axis in axes}, list(offsets)
    while True:
        for node in nodes(*offsets):
            if is_op(node, "floordiv", "mod"):
                axis, factor = node.children
                is_size = factor.low >= 0 and not factor.axes and not factor.reads
                if (
                    isinstance(axis, Axis)
                    and axis in origins
                    and is_size
                    and index.divides(factor, axis.extent)
                ):
                    break
        else:
            return origins, offsets
        outer, inner = split(axis, factor)
        offsets = substitute_all(offsets, {axis: index.add(index.mul(outer, factor), inner)})
        origins = {
            part: root
            for old, root in origins.items()
            for part in ((outer, inner) if old is axis else (old,))
        }


def follows(outer: Axis, inner: Axis, offsets: Iterable[Expr]) -> bool:
    """Whether two axes walk memory as one."""
    for position in offsets:
        big, small = index.stride(position, outer), index.stride(position, inner)
        if big is None or small is None or big is not index.mul(small, inner.extent):
            return False
    return True


def runs(axes: Sequence[Axis], offsets: Sequence[Expr]) -> list[list[Axis]]:
    """The axes, in groups of neighbours that walk memory as one."""
    groups: list[list[Axis]] = []
    for axis in axes:
        if groups and follows(groups[-1][-1], axis, offsets):
            groups[-1].append(axis)
        else:
            groups.append([axis])
    return groups


def step_size(position: Expr, axis: Axis) -> float:
    """About how far an offset moves along an axis."""
    step = index.stride(position, axis)
    if step is None:
        return math.inf
    constant = index.constant(step)
    return max(bounds.estimate(step), 2) if constant is None else abs(constant)


def axes_used_as_values(*exprs: Expr) -> set[Axis]:
    """The axes that matter other than through the address of a read."""
    found = post_order(exprs, lambda node: () if isinstance(node, Load) else node.children)
    return {node for node in found if isinstance(node, Axis)}


def is_window(reduction: Reduce) -> bool:
    """Whether a reduction slides: some index is made of both a kept and a reduced axis."""
    return any(
        len({axis.kind == REDUCED for axis in position.axes}) == 2
        for load in loads(*reduction.values)
        for position in load.indices
    )


def case_axis(body: Expr) -> Axis | None:
    """A short axis whose steps each have a formula of their own, over reads that they share."""
    if not is_op(body, "where") or body.children[0].reads or len(body.children[0].axes) != 1:
        return None
    [axis] = body.children[0].axes
    if axis.extent.high > _MOST_CASES or any(axis in load.axes for load in loads(body)):
        return None
    first, others = (set(loads(arm)) for arm in body.children[1:])
    return axis if len(first & others) > 1 else None


def unclamped(position: Expr) -> Expr:
    """An index as it is in the interior, where no clamp takes effect."""

    def rule(node: Expr) -> Expr | None:
        moving = [child for child in node.children if child.axes]
        return moving[0] if is_op(node, "min", "max") and len(moving) == 1 else None

    return rewrite(position, rule)


def reach(position: Expr, axis: Axis) -> tuple[int, int] | None:
    """The least and the most by which an index differs from an axis, if it stays near it.

    An index may be clamped to its tensor, as at the border of an image.
    """
    if position.reads or (axis not in position.axes and position is not index.ZERO):
        return None
    if position is index.ZERO:
        return (0, 0) if axis.extent is index.ONE else None

    plain, gap = index.sub(unclamped(position), axis), index.sub(position, axis)
    low, high = (plain.low, plain.high) if plain is gap else (min(plain.low, 0), max(plain.high, 0))
    if max(-low, high) > _LONGEST_REACH:
        return None
    is_proved = all(map(bounds.is_nonnegative, (index.sub(gap, low), index.sub(high, gap))))
    return (low, high) if is_proved else None


@dataclasses.dataclass(frozen=True, eq=False)
class ContractionOperand:
    """One of a contraction's two reads. `axes` are the output's that it alone depends on.

    Weights may have `companions`, such as their scales: constants that go along the same axes.
    """

    load: Load
    offset: Expr
    axes: list[Axis]
    companions: tuple[Load, ...] = ()

    @property
    def is_constant(self) -> bool:
        return is_constant(self.load.source)


@dataclasses.dataclass(frozen=True, eq=False)
class Contraction:
    """A reduction over two reads, each of which serves many outputs, so that tiles pay.

    Its axes are refined ones: `origins` gives them in order, with the stage's axis for each.
    The axes along which it is computed in blocks are `blocked`, and cannot serve for the lanes.
    """

    operands: tuple[ContractionOperand, ContractionOperand]
    origins: dict[Axis, Axis]
    output_offset: Expr
    blocked: frozenset[Axis] = frozenset()

    def orientations(self) -> list[tuple[ContractionOperand, ContractionOperand]]:
        """The ways to choose an operand for the lanes and one to broadcast."""
        a, b = self.operands
        ways = [(x, y) for x, y in ((b, a), (a, b)) if x.axes and (y.axes or x.is_constant)]
        return [
            (x, y) for x, y in ways if self.blocked.isdisjoint(x.load.axes) and not y.companions
        ]


def _without_companions(
    reads: list[Load], reduction: Reduce
) -> tuple[list[Load], tuple[Load, ...]]:
    known = sorted((x for x in reads if is_constant(x.source)), key=lambda x: -len(x.axes))
    if len(known) < 2 or len(known) != len(reads) - 1:
        return reads, ()
    kept = known[0].axes.difference(reduction.over)
    if any(not kept <= x.axes <= known[0].axes for x in known):
        return reads, ()
    return [*(x for x in reads if x not in known), known[0]], tuple(known[1:])


def operand_reads(reduction: Reduce | None) -> tuple[list[Load], tuple[Load, ...]] | None:
    """The two reads that a reduction combines, and the companions of the second."""
    if reduction is None or len(reduction.values) > 1 or reductions(reduction.values[0]):
        return None
    every = loads(*reduction.values)
    reads = [load for load in every if not load.axes.isdisjoint(reduction.over)]
    reads, companions = _without_companions(reads, reduction)
    is_plain = not any(position.reads for load in every for position in load.indices)
    if len(reads) != 2 or not is_plain or any(isinstance(n, Check) for n in nodes(reduction)):
        return None
    return reads, companions


def match_contraction(
    axes: Sequence[Axis],
    reduction: Reduce | None,
    blocked: Collection[Axis] = (),
    is_refined: bool = False,
) -> Contraction | None:
    """If the axes are refined already, the match splits none, and so speaks of just these."""
    if reduction is None or (found := operand_reads(reduction)) is None:
        return None
    reads, companions = found
    output = index.flatten(axes, [axis.extent for axis in axes])
    live = [axis for axis in (*axes, *reduction.over) if axis.extent is not index.ONE]
    offsets = [*map(offset, reads), output]
    origins, (a, b, output) = (
        ({x: x for x in live}, offsets) if is_refined else refine(live, offsets)
    )
    kept = [axis for axis in origins if axis.kind != REDUCED and axis.extent is not index.ONE]
    first = ContractionOperand(reads[0], a, [axis for axis in kept if axis in a.axes - b.axes])
    second = ContractionOperand(
        reads[1], b, [axis for axis in kept if axis in b.axes - a.axes], companions
    )
    match = Contraction((first, second), origins, output, frozenset(blocked))
    return match if match.orientations() else None
