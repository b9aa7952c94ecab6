"""How a stage's loops derive from the axes of its tensor."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence

from tensorkiln.ir import index
from tensorkiln.ir.expr import REDUCED, Axis, Expr

Extents = Mapping[Axis, Expr]
Values = Mapping[Axis, Expr]


@dataclasses.dataclass(frozen=True, eq=False)
class Relation:
    """A loop transformation: the `made` axes take the place of the `replaced` ones.

    The values of the replaced axes follow from those of the made and the `kept` ones.
    """

    replaced: tuple[Axis, ...]
    made: tuple[Axis, ...]
    kept: tuple[Axis, ...] = ()
    factor: int = 0

    def extents(self, known: Extents) -> list[Expr]:
        """The made axes' extents."""
        raise NotImplementedError

    def forward(self, values: Values, extents: Extents) -> list[Expr]:
        """The made axes' values."""
        raise NotImplementedError

    def backward(self, values: Values, extents: Extents) -> list[Expr]:
        """The replaced axes' values."""
        raise NotImplementedError


def _flattened(outer: Axis, inner: Axis, values: Values, extents: Extents) -> list[Expr]:
    return [index.add(index.mul(values[outer], extents[inner]), values[inner])]


def _unflattened(whole: Axis, inner: Axis, values: Values, extents: Extents) -> list[Expr]:
    return [index.floordiv(values[whole], extents[inner]), index.mod(values[whole], extents[inner])]


class Split(Relation):
    def extents(self, known: Extents) -> list[Expr]:
        return [index.ceildiv(known[self.replaced[0]], self.made[1].extent), self.made[1].extent]

    def forward(self, values: Values, extents: Extents) -> list[Expr]:
        return _unflattened(self.replaced[0], self.made[1], values, extents)

    def backward(self, values: Values, extents: Extents) -> list[Expr]:
        return _flattened(self.made[0], self.made[1], values, extents)


class Fuse(Relation):
    def extents(self, known: Extents) -> list[Expr]:
        return [index.mul(*(known[axis] for axis in self.replaced))]

    def forward(self, values: Values, extents: Extents) -> list[Expr]:
        return _flattened(self.replaced[0], self.replaced[1], values, extents)

    def backward(self, values: Values, extents: Extents) -> list[Expr]:
        return _unflattened(self.made[0], self.replaced[1], values, extents)


class Skew(Relation):
    """Adds `factor` times the kept axis, and for a negative factor enough to start at 0."""

    def _shift(self, values: Values, extents: Extents) -> Expr:
        [along] = self.kept
        start = index.sub(extents[along], 1) if self.factor < 0 else index.ZERO
        return index.mul(index.sub(values[along], start), self.factor)

    def extents(self, known: Extents) -> list[Expr]:
        reach = index.mul(index.sub(known[self.kept[0]], 1), abs(self.factor))
        return [index.maximum(index.add(known[self.replaced[0]], reach), 0)]

    def forward(self, values: Values, extents: Extents) -> list[Expr]:
        return [index.add(values[self.replaced[0]], self._shift(values, extents))]

    def backward(self, values: Values, extents: Extents) -> list[Expr]:
        return [index.sub(values[self.made[0]], self._shift(values, extents))]


class Reverse(Relation):
    def extents(self, known: Extents) -> list[Expr]:
        return [known[self.replaced[0]]]

    def forward(self, values: Values, extents: Extents) -> list[Expr]:
        return [index.sub(index.sub(extents[self.replaced[0]], 1), values[self.replaced[0]])]

    def backward(self, values: Values, extents: Extents) -> list[Expr]:
        return [index.sub(index.sub(extents[self.replaced[0]], 1), values[self.made[0]])]


def _made(relation: Relation, name: str) -> Relation:
    """The relation, with the one axis that it makes. One made from a reduced axis is reduced."""
    used = (*relation.replaced, *relation.kept)
    kind = REDUCED if any(axis.kind == REDUCED for axis in used) else used[0].kind
    [extent] = relation.extents({axis: axis.extent for axis in used})
    return dataclasses.replace(relation, made=(Axis(name, extent, kind),))


def split(whole: Axis, factor: Expr) -> Relation:
    outer = Axis(f"{whole.name}_o", index.ceildiv(whole.extent, factor), whole.kind)
    return Split((whole,), (outer, Axis(f"{whole.name}_i", factor, whole.kind)))


def fuse(outer: Axis, inner: Axis) -> Relation:
    return _made(Fuse((outer, inner), ()), f"{outer.name}_{inner.name}")


def skew(along: Axis, moved: Axis, factor: int) -> Relation:
    return _made(Skew((moved,), (), (along,), factor), f"{moved.name}_s")


def reverse(axis: Axis) -> Relation:
    return _made(Reverse((axis,), ()), f"{axis.name}_r")


def derive_extents(relations: Sequence[Relation], roots: Extents) -> dict[Axis, Expr]:
    """The extent of every axis, when the tensor's own have these."""
    extents = dict(roots)
    for relation in relations:
        extents.update(zip(relation.made, relation.extents(extents)))
    return extents


def derive_coordinates(
    relations: Sequence[Relation], extents: Extents, roots: Values
) -> dict[Axis, Expr]:
    """The value of every axis at a point of the tensor's own."""
    values = dict(roots)
    for relation in relations:
        values.update(zip(relation.made, relation.forward(values, extents)))
    return values


def range_tests(value: Expr, extent: Expr) -> list[Expr]:
    return [index.nonnegative(value), index.less(value, extent)]


# Given an axis, its value and the unproved conditions for its being in range: the value to use.
Overhang = Callable[[Axis, Expr, list[Expr]], Expr]


def derive_values(
    relations: Sequence[Relation], extents: Extents, loops: Values, overhang: Overhang
) -> dict[Axis, Expr]:
    """The value of every axis that the values of these loops decide."""
    values = dict(loops)
    for relation in reversed(relations):
        if all(axis in values for axis in (*relation.made, *relation.kept)):
            for axis, value in zip(relation.replaced, relation.backward(values, extents)):
                ends = []
                if isinstance(relation, Split | Skew):
                    ends.append(index.less(value, extents[axis]))
                if isinstance(relation, Skew):
                    ends.append(index.nonnegative(value))
                unproved = [end for end in ends if end is not index.TRUE]
                values[axis] = overhang(axis, value, unproved) if unproved else value
    return values


def ancestors(relations: Sequence[Relation], axes: Iterable[Axis]) -> set[Axis]:
    """The axes, and all those whose values depend on them."""
    found = set(axes)
    for relation in reversed(relations):
        if not found.isdisjoint((*relation.made, *relation.kept)):
            found.update(relation.replaced)
    return found


def descendants(relations: Sequence[Relation], axes: Iterable[Axis]) -> set[Axis]:
    """The axes, and all those that their values depend on."""
    found = set(axes)
    for relation in relations:
        if not found.isdisjoint(relation.replaced):
            found.update((*relation.made, *relation.kept))
    return found


def next_power_of_two(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def even_factor(count: int, most: int) -> int:
    """A factor of at most `most` that cuts `count` into parts of nearly one size."""
    return -(-count // -(-count // max(most, 1)))
