"""Converters: functions that turn one ONNX node into calls of operators.

A converter takes a `OnnxNode`, then the node's inputs by position and its attributes by keyword.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from tensorkiln.errors import ModelError, UnsupportedError, quoted
from tensorkiln.frontend.onnx.values import OnnxValue
from tensorkiln.graph.builder import Builder
from tensorkiln.graph.graph import Value
from tensorkiln.graph.ops.registry import Operator, require
from tensorkiln.graph.ops.reshape import reshape
from tensorkiln.graph.ops.sizes import Shape, product
from tensorkiln.graph.undecided import undecided
from tensorkiln.te import Expr
from tensorkiln.te.expr import Size, to_node

OLDEST_OPSET, NEWEST_OPSET = 7, 29
STANDARD, MICROSOFT = "", "com.microsoft"
_LONGEST_LIST, _LONGEST_READ = 2**16, 2**10

Converter = Callable[..., OnnxValue | Sequence[OnnxValue | None]]
F = TypeVar("F", bound=Converter)
T = TypeVar("T")

# For each domain and operator type, the converters by the first opset that they serve.
CONVERTERS: dict[tuple[str, str], dict[int, Converter]] = {}
# Those that see the declared type of a 16-bit float. Others get float32.
KEEPING_TYPES: set[tuple[str, str]] = set()


def converts(
    op_type: str, since: int = 1, domain: str = STANDARD, keeps_types: bool = False
) -> Callable[[F], F]:
    """Outside the standard domain there is no schema but the converter's own parameters."""

    def register(converter: F) -> F:
        versions = CONVERTERS.setdefault((domain, op_type), {})
        if versions.setdefault(since, converter) is not converter:
            raise ValueError(f"{op_type} has two converters for opset {since}")
        KEEPING_TYPES.update([(domain, op_type)] * keeps_types)
        return converter

    return register


def find_converter(op_type: str, opset: int, domain: str = STANDARD) -> Converter | None:
    versions = CONVERTERS.get((domain, op_type), {})
    return versions.get(max((since for since in versions if since <= opset), default=0))


@functools.cache
def attributes_read(converter: Converter) -> frozenset[str]:
    parameters = inspect.signature(converter).parameters.values()
    return frozenset(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)


def choose(attribute: str, value: object, choices: dict[Any, T]) -> T:
    """What an attribute's value stands for."""
    if value not in choices:
        raise UnsupportedError(
            f"attribute {attribute} is {quoted(value)}, but must be one of"
            f" {', '.join(map(quoted, choices))}"
        )
    return choices[value]


@dataclasses.dataclass(frozen=True)
class OnnxNode:
    """The node that is being converted. `used` says of each output whether anything reads it."""

    builder: Builder
    opset: int
    used: tuple[bool, ...]

    def call(self, op: Operator, *inputs: Value | None, **attributes: Any) -> Value:
        return self.builder.call(op, *inputs, **attributes)

    def wants(self, output: int) -> bool:
        return output < len(self.used) and self.used[output]

    def scalar(self, value: Value, what: str) -> Value:
        """A tensor of one element, without its axes."""
        if any(isinstance(size, int) and size != 1 for size in value.shape):
            raise ModelError(f"input {what} must hold one value, but has shape {value.shape}")
        return self.call(reshape, value, shape=())

    def widened(self, value: Value) -> Value:
        """In float32, if it is a 16-bit float."""
        return self.builder.widened(value)

    def needs_specialization(self, what: str, *needed: Value | Size) -> UnsupportedError:
        """The error to raise if something must be a constant, and depends on `needed`.

        Where the model's inputs decide those, it is then compiled for each value that they take.
        """
        causes = [x if isinstance(x, Value) else to_node(x) for x in needed]
        return undecided(self.builder, what, *causes)

    def static_size(self, size: Size, what: str) -> int:
        """A size that must be a constant."""
        if isinstance(size, int):
            return size
        raise self.needs_specialization(what, size)

    def elements(self, value: Value, what: str) -> list[Expr]:
        """The elements of a short input, as expressions that shapes and guards may hold."""
        if value.ndim > 1:
            raise ModelError(f"input {what} must be a list, but has {value.ndim} axes")
        count = self.static_size(product(value.shape), f"the length of input {what}")
        if count > (_LONGEST_LIST if value.array is not None else _LONGEST_READ):
            raise ModelError(f"input {what} is too long: it has {count} entries")
        return self.builder.read(value)

    def sizes(self, value: Value, what: str) -> Shape:
        """The elements of an integer input: ints, or expressions of sizes and of data."""
        return tuple(map(self.builder.as_size, self.elements(value, what)))

    def size(self, value: Value, what: str) -> Size:
        """The one element of an integer input, which must not be negative."""
        [size] = self.sizes(self.scalar(value, what), what)
        message = f"{what} must not be negative, but is {{0}}"
        self.builder.requiring(lambda: require(size >= 0, message, size))
        return self.builder.named_shape([size])[0]

    def numbers(self, value: Value, what: str) -> tuple[Any, ...]:
        """The elements of an input that must be a constant."""
        if value.array is None:
            raise self.needs_specialization(f"input {what}", value)
        self.elements(value, what)
        return tuple(value.array.ravel().tolist())

    def number(self, value: Value, what: str) -> Any:
        return self.numbers(self.scalar(value, what), what)[0]
