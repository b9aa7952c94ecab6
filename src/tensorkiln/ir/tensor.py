"""Tensors: the nodes of the Stages level."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator
from functools import cached_property

from tensorkiln.ir.dtypes import INDEX, Array
from tensorkiln.ir.expr import Axis, Const, Expr, Load, Storage
from tensorkiln.ir.node import post_order, walk_remembered

MAX_RANK = 32
MAX_ELEMENTS = 2**42

_READS = operator.attrgetter("reads")


class Tensor(Storage):
    shape: tuple[Expr, ...]

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        """The tensors that this one reads."""
        return ()


class Placeholder(Tensor):
    """A tensor given at run time."""


class Weight(Placeholder):
    """A kernel's parameter that is always given a constant, so it can be packed at compile time."""


class SelfReference(Tensor, stored_as="Own"):
    """Stands for a recurrence in its own body, so that no node refers to itself."""


class Constant(Tensor):
    """A tensor known at compile time. The array may be a strided view."""

    array: Array

    @classmethod
    def of(cls, name: str, array: Array) -> Constant:
        return cls(name, array.dtype.name, tuple(Const(n, INDEX) for n in array.shape), array)


class Compute(Tensor):
    """A tensor whose element at `axes` is `body`. `origins` name the user's nodes behind it."""

    axes: tuple[Axis, ...]
    body: Expr
    origins: tuple[str, ...]

    @cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        return tensors_read(self.body)


def is_constant(source: Storage) -> bool:
    """Whether the values are there at compile time."""
    return isinstance(source, Constant | Weight)


def _reading_children(node: Expr) -> Iterable[Expr]:
    return filter(_READS, node.children)


def reading_nodes(*exprs: Expr) -> list[Expr]:
    """The expressions, and the distinct nodes in them that read or may fail, children first."""
    return walk_remembered(exprs, "reading_nodes", _reading_children)


def loads(*exprs: Expr) -> list[Load]:
    """The distinct reads in some expressions, innermost first."""
    return [node for node in reading_nodes(*exprs) if isinstance(node, Load)]


def self_reads(expr: Expr) -> list[Load]:
    return [load for load in loads(expr) if isinstance(load.source, SelfReference)]


def is_recurrent(body: Expr) -> bool:
    return bool(self_reads(body))


def tensors_read(expr: Expr) -> tuple[Tensor, ...]:
    sources = (load.source for load in loads(expr) if not isinstance(load.source, SelfReference))
    return tuple(dict.fromkeys(source for source in sources if isinstance(source, Tensor)))


def producers_first(outputs: Iterable[Tensor]) -> list[Tensor]:
    """All the tensors that the outputs need, each after those that it reads."""
    return post_order(outputs, lambda tensor: tensor.inputs)


def origins_behind(outputs: Iterable[Tensor]) -> Iterator[str]:
    """The user's names for all that is computed on the way to the outputs."""
    for tensor in producers_first(outputs):
        yield from tensor.origins if isinstance(tensor, Compute) else ()
