"""How a stage's loops derive from the axes of its tensor."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence

from tensorkiln.ir import index
from tensorkiln.ir.expr import Axis, Expr


@dataclasses.dataclass(frozen=True, eq=False)
class Split:
    whole: Axis
    outer: Axis
    inner: Axis


@dataclasses.dataclass(frozen=True, eq=False)
class Fuse:
    outer: Axis
    inner: Axis
    whole: Axis


Relation = Split | Fuse

# Given an axis, its value and its extent, where the value may pass the extent: the value to use.
Overhang = Callable[[Axis, Expr, Expr], Expr]


def split(whole: Axis, factor: Expr) -> Split:
    outer = Axis(f"{whole.name}_o", index.ceildiv(whole.extent, factor), whole.kind)
    return Split(whole, outer, Axis(f"{whole.name}_i", factor, whole.kind))


def fuse(outer: Axis, inner: Axis) -> Fuse:
    extent = index.mul(outer.extent, inner.extent)
    return Fuse(outer, inner, Axis(f"{outer.name}_{inner.name}", extent, outer.kind))


def derive_extents(relations: Sequence[Relation], roots: Mapping[Axis, Expr]) -> dict[Axis, Expr]:
    """The extent of every axis, when the tensor's own have these."""
    extents = dict(roots)
    for relation in relations:
        if isinstance(relation, Split):
            extents[relation.inner] = relation.inner.extent
            extents[relation.outer] = index.ceildiv(extents[relation.whole], relation.inner.extent)
        else:
            extents[relation.whole] = index.mul(extents[relation.outer], extents[relation.inner])
    return extents


def derive_values(
    relations: Sequence[Relation],
    extents: Mapping[Axis, Expr],
    loops: Mapping[Axis, Expr],
    overhang: Overhang,
) -> dict[Axis, Expr]:
    """The value of every axis that the values of these loops decide."""
    values = dict(loops)
    for relation in reversed(relations):
        outer, inner, whole = relation.outer, relation.inner, relation.whole
        if isinstance(relation, Fuse):
            if whole in values:
                values[outer] = index.floordiv(values[whole], extents[inner])
                values[inner] = index.mod(values[whole], extents[inner])
        elif outer in values and inner in values:
            value = index.add(index.mul(values[outer], extents[inner]), values[inner])
            fits = index.less(value, extents[whole]) is index.TRUE
            values[whole] = value if fits else overhang(whole, value, extents[whole])
    return values


def ancestors(relations: Sequence[Relation], axes: Iterable[Axis]) -> set[Axis]:
    """The axes, and all those that they were made from."""
    found = set(axes)
    for relation in reversed(relations):
        if isinstance(relation, Fuse):
            if relation.whole in found:
                found.update((relation.outer, relation.inner))
        elif relation.outer in found or relation.inner in found:
            found.add(relation.whole)
    return found
