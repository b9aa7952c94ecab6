"""The kinds of ONNX value: tensors, sequences and optionals. Only tensors reach the Graph."""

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
class SingleTensor:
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
class PackedTensors:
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


Chunk = SingleTensor | PackedTensors


@dataclasses.dataclass(frozen=True)
class TensorSequence:
    """An ONNX sequence, as consecutive chunks: single tensors, and packed runs of them."""

    chunks: tuple[Chunk, ...]
    element_type: str

    @property
    def dtype(self) -> str:
        return f"seq({self.element_type})"

    @functools.cached_property
    def length(self) -> Size:
        return simplest(sum(chunk.count for chunk in self.chunks))


@dataclasses.dataclass(frozen=True, eq=False)
class DynamicRank:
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
class EmptyOptional:
    """An optional that holds nothing. A filled optional is represented by its content."""

    dtype = "optional"


OnnxValue = Value | TensorSequence | DynamicRank | EmptyOptional


def captured(inner: Builder, owner: Builder, value: OnnxValue) -> OnnxValue:
    """A value of `owner`, as seen from a nested builder."""
    return capture(inner, owner, value) if isinstance(value, Value) else value


def cases_of(builder: Builder, value: Value | DynamicRank) -> list[tuple[Expr, Value]]:
    """A tensor's (condition, value) cases, captured by a builder. A plain tensor has one case."""
    if isinstance(value, Value):
        return [(Expr(to_node(True)), value)]
    return [(holds, capture(builder, value.owner, tensor)) for holds, tensor in value.cases]


def by_case(value: Value | DynamicRank, number: Callable[[Value], int]) -> Expr:
    """`number` applied to the case that holds at run time, as an int64."""
    if isinstance(value, Value):
        return Expr(to_node(number(value), "int64"))
    result = by_case(value.cases[-1][1], number)
    for holds, tensor in value.cases[:-1]:
        result = select(holds, number(tensor), result)
    return result


def rank(value: Value) -> int:
    return value.ndim


def singles(builder: Builder, *values: Value) -> tuple[SingleTensor, ...]:
    return tuple(SingleTensor(builder, value) for value in values)
