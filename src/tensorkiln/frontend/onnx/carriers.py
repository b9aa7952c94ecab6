"""The tensors that stand for each kind of state between the steps of a loop.

A sequence starts out as one that the steps only append to, which copies nothing that it already
holds, and a tensor as one that keeps its rank. A step that does more *widens* the carrier.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence

from tensorkiln.errors import ModelError
from tensorkiln.frontend.onnx import packing
from tensorkiln.frontend.onnx.branching import stand_in, stand_in_shape
from tensorkiln.frontend.onnx.items import (
    Absent,
    Either,
    Item,
    Listed,
    Packed,
    Part,
    SharedShape,
    Single,
    by_case,
    cases_of,
    rank,
    singles,
)
from tensorkiln.frontend.onnx.ranks import has_one_rank, one_tensor
from tensorkiln.graph.builder import Builder
from tensorkiln.graph.control import Kind, RanksDiffer
from tensorkiln.graph.graph import Value
from tensorkiln.graph.ops.sizes import Shape, same
from tensorkiln.ir import dtypes
from tensorkiln.te.expr import Size

_MOST_RANKS = 3

IsLocal = Callable[[Size], bool]


def tensors(builder: Builder, items: Sequence[Item]) -> list[Value]:
    """What a step gives, where nothing but tensors of one rank will do."""
    found = [x for x in items if isinstance(x, Value | Either)]
    if len(found) < len(items):
        raise RanksDiffer("it passes on a sequence or an optional in place of a tensor")
    return [one_tensor(builder, x, "an output of its subgraph") for x in found]


class Carrier:
    """How one state passes from step to step. This base carries an empty optional."""

    def states(self, builder: Builder, item: Item) -> list[Value]:
        """The tensors that stand for the state."""
        return []

    def logs(self) -> list[Kind]:
        return []

    def item(self, builder: Builder, states: Iterator[Value], logs: Iterator[Value]) -> Item:
        """The state again, from as many of the tensors as stand for it."""
        return Absent()

    def appended(self, builder: Builder, old: Item, new: Item) -> list[Sequence[Value]]:
        """What a step adds to each of the logs."""
        return []

    def widened(self, old: Item, new: Item, is_local: IsLocal) -> Carrier:
        """A carrier that also fits what a step made of the state: this one, if it does."""
        if not isinstance(new, Absent):
            raise RanksDiffer("a step fills an optional")
        return self


class _Tensor(Carrier):
    def states(self, builder: Builder, item: Item) -> list[Value]:
        return tensors(builder, [item])

    def item(self, builder: Builder, states: Iterator[Value], logs: Iterator[Value]) -> Item:
        return next(states)

    def widened(self, old: Item, new: Item, is_local: IsLocal) -> Carrier:
        shapes = _shapes_by_rank([old, new], is_local)
        return _AnyRank(old.dtype, shapes) if len(shapes) > 1 else self


def _shapes_by_rank(items: Sequence[Item], is_local: IsLocal) -> dict[int, Shape]:
    """For each rank that some tensors may have, a shape that can exist outside the body."""
    values = [x for x in items if isinstance(x, Value)]
    values += [value for x in items if isinstance(x, Either) for _, value in x.cases]
    return {x.ndim: stand_in_shape(x, is_local) for x in values}


@dataclasses.dataclass(frozen=True, eq=False)
class _AnyRank(Carrier):
    """A tensor whose rank changes: a state for each rank, and one that says which holds."""

    dtype: str
    shapes: dict[int, Shape]

    def states(self, builder: Builder, item: Item) -> list[Value]:
        if not isinstance(item, Value | Either) or has_one_rank(item):
            [item] = tensors(builder, [item])
        given = {value.ndim: value for _, value in cases_of(builder, item)}
        values = [
            given.get(ndim) or stand_in(builder, self.shapes[ndim], self.dtype)
            for ndim in sorted(self.shapes, reverse=True)
        ]
        return [*values, builder.symbolic([by_case(item, rank)], (), "int64")]

    def item(self, builder: Builder, states: Iterator[Value], logs: Iterator[Value]) -> Item:
        values = list(itertools.islice(states, len(self.shapes)))
        [ndim] = builder.read(next(states))
        return Either(builder, tuple((ndim == x.ndim, x) for x in values))

    def widened(self, old: Item, new: Item, is_local: IsLocal) -> Carrier:
        shapes = _shapes_by_rank([new], is_local) | self.shapes
        if len(shapes) > _MOST_RANKS:
            raise RanksDiffer("the steps keep changing the number of a state's axes")
        return self if len(shapes) == len(self.shapes) else _AnyRank(self.dtype, shapes)


@dataclasses.dataclass(frozen=True, eq=False)
class _Sequence(Carrier):
    """Any sequence: it is packed anew at each step. `shape` holds for all that is packed."""

    initial: Listed
    shape: SharedShape | None = None

    def states(self, builder: Builder, item: Item) -> list[Value]:
        whole = packing.pack(builder, self._checked(item), self.shape)
        return [whole.data, whole.table]

    def item(self, builder: Builder, states: Iterator[Value], logs: Iterator[Value]) -> Item:
        assert self.shape is not None
        return self._of([Packed(builder, next(states), next(states), self.shape)])

    def widened(self, old: Item, new: Item, is_local: IsLocal) -> Carrier:
        return self._holding(self._checked(new).parts, is_local)

    def _checked(self, item: Item) -> Listed:
        if isinstance(item, Absent):
            raise RanksDiffer("a step empties an optional")
        if not isinstance(item, Listed) or item.dtype != self.initial.dtype:
            raise ModelError(f"a step turns a state of type {self.initial.dtype} into {item.dtype}")
        return item

    def _of(self, parts: Sequence[Part]) -> Listed:
        return Listed(tuple(parts), self.initial.element_type)

    def _holding(self, parts: Sequence[Part], is_local: IsLocal) -> Carrier:
        shapes = [packing.outside_shape(part, is_local) for part in parts]
        if not shapes:
            return self
        packing.require_one_rank([*shapes, *(part.shape for part in self.initial.parts)])
        if self.shape is None:
            return dataclasses.replace(self, shape=packing.shared_shape(shapes))
        shape = packing.shared_shape([self.shape, *shapes])
        is_narrower = any(a is not None and b is None for a, b in zip(self.shape, shape))
        return dataclasses.replace(self, shape=shape) if is_narrower else self

    def _general(self, new: Listed, is_local: IsLocal) -> Carrier:
        return _Sequence(self.initial)._holding([*self.initial.parts, *new.parts], is_local)

    def _keeps_length(self, new: Listed) -> bool:
        parts = (*self.initial.parts, *new.parts)
        return all(isinstance(x, Single) for x in parts) and same(self.initial.length, new.length)


class _Fixed(_Sequence):
    """A sequence that keeps its constant length: each of its tensors is a state."""

    def states(self, builder: Builder, item: Item) -> list[Value]:
        return [x.value_in(builder) for x in self._checked(item).parts if isinstance(x, Single)]

    def item(self, builder: Builder, states: Iterator[Value], logs: Iterator[Value]) -> Item:
        return self._of(singles(builder, *itertools.islice(states, len(self.initial.parts))))

    def widened(self, old: Item, new: Item, is_local: IsLocal) -> Carrier:
        sequence = self._checked(new)
        return self if self._keeps_length(sequence) else self._general(sequence, is_local)


class _Growing(_Sequence):
    """The initial parts, and then two logs with what the steps have appended, if they do."""

    def states(self, builder: Builder, item: Item) -> list[Value]:
        return []

    def logs(self) -> list[Kind]:
        if self.shape is None:
            return []
        return [((), dtypes.computed(self.initial.element_type)), ((1 + len(self.shape),), "int64")]

    def item(self, builder: Builder, states: Iterator[Value], logs: Iterator[Value]) -> Item:
        if self.shape is None:
            return self.initial
        return self._of([*self.initial.parts, Packed(builder, next(logs), next(logs), self.shape)])

    def appended(self, builder: Builder, old: Item, new: Item) -> list[Sequence[Value]]:
        if self.shape is None:
            return []
        before, after = self._checked(old).parts, self._checked(new).parts
        log = before[-1]
        assert isinstance(log, Packed)
        pieces = packing.pieces(builder, after[len(before) :], offset=log.data.shape[0])
        return [[data for data, _ in pieces], [table for _, table in pieces]]

    def widened(self, old: Item, new: Item, is_local: IsLocal) -> Carrier:
        before, sequence = self._checked(old).parts, self._checked(new)
        if sequence.parts[: len(before)] == before:
            return self._holding(sequence.parts[len(before) :], is_local)
        if self._keeps_length(sequence):
            return _Fixed(self.initial)
        return self._general(sequence, is_local)


def carrier_for(item: Item) -> Carrier:
    if isinstance(item, Listed):
        return _Growing(item)
    return Carrier() if isinstance(item, Absent) else _Tensor()
