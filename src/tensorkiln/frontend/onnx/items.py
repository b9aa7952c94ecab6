"""What a name in an ONNX graph can stand for. Only tensors reach the Graph."""

import dataclasses
import functools
from collections.abc import Callable

from tensorkiln.graph.builder import Builder
from tensorkiln.graph.control import capture
from tensorkiln.graph.graph import Value
from tensorkiln.graph.ops.sizes import Shape, simplest
from tensorkiln.te.expr import Expr, Size, to_node
from tensorkiln.te.functions import select

# The shape of some tensors of one rank, with None for each size that they may not share.
SharedShape = tuple[Expr | int | None, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Single:
    """One tensor of a sequence. A body inside `owner` captures it only if it reads it."""

    owner: Builder
    value: Value

    @property
    def count(self) -> Size:
        return 1

    @property
    def shape(self) -> Shape:
        return self.value.shape

    def value_in(self, builder: Builder) -> Value:
        return capture(builder, self.owner, self.value)


@dataclasses.dataclass(frozen=True, eq=False)
class Packed:
    """A dynamic number of tensors of a sequence, end to end in the vector `data`.

    `table` has a row for each: its offset, and then its shape. 16-bit floats are held in float32.
    """

    owner: Builder
    data: Value
    table: Value
    shape: SharedShape

    @property
    def count(self) -> Size:
        return self.table.shape[0]

    def values_in(self, builder: Builder) -> tuple[Value, Value]:
        return capture(builder, self.owner, self.data), capture(builder, self.owner, self.table)


Part = Single | Packed


@dataclasses.dataclass(frozen=True)
class Listed:
    """A sequence of tensors."""

    parts: tuple[Part, ...]
    element_type: str

    @property
    def dtype(self) -> str:
        return f"seq({self.element_type})"

    @functools.cached_property
    def length(self) -> Size:
        return simplest(sum(part.count for part in self.parts))


@dataclasses.dataclass(frozen=True, eq=False)
class Either:
    """A tensor whose rank depends on data: a value for each rank, the highest first.

    Exactly one of the conditions holds, and the other values mean nothing. `depth` counts the
    nodes that it has come through, each of them converted once for each case.
    """

    owner: Builder
    cases: tuple[tuple[Expr, Value], ...]
    depth: int = 0

    @property
    def dtype(self) -> str:
        return self.cases[0][1].dtype


@dataclasses.dataclass(frozen=True)
class Absent:
    """An optional that holds nothing. One that holds something is that thing."""

    dtype = "optional"


Item = Value | Listed | Either | Absent


def captured(inner: Builder, owner: Builder, item: Item) -> Item:
    """What an item of `owner` is called in a builder inside it."""
    return capture(inner, owner, item) if isinstance(item, Value) else item


def cases_of(builder: Builder, item: Value | Either) -> list[tuple[Expr, Value]]:
    """A tensor's cases, as a builder calls them. A plain one has a single case."""
    if isinstance(item, Value):
        return [(Expr(to_node(True)), item)]
    return [(holds, capture(builder, item.owner, value)) for holds, value in item.cases]


def by_case(item: Value | Either, number: Callable[[Value], int]) -> Expr:
    """The number of whichever case holds, as an int64."""
    if isinstance(item, Value):
        return Expr(to_node(number(item), "int64"))
    result = by_case(item.cases[-1][1], number)
    for holds, value in item.cases[:-1]:
        result = select(holds, number(value), result)
    return result


def rank(value: Value) -> int:
    return value.ndim


def singles(builder: Builder, *values: Value) -> tuple[Single, ...]:
    return tuple(Single(builder, value) for value in values)
