"""Converters: functions that turn one ONNX node into calls of operators.

A converter takes a `Node`, then the node's inputs by position and its attributes by keyword.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from tensorkiln.errors import ModelError, UnsupportedError, quoted
from tensorkiln.graph.builder import Builder
from tensorkiln.graph.graph import Value
from tensorkiln.ops.registry import Operator
from tensorkiln.ops.reshape import reshape
from tensorkiln.ops.sizes import Shape
from tensorkiln.te import Expr

OLDEST_OPSET, NEWEST_OPSET = 11, 29
_LONGEST_LIST = 2**16

Converter = Callable[..., Value | Sequence[Value | None]]
F = TypeVar("F", bound=Converter)
T = TypeVar("T")

# For each operator type, the converters by the first opset that they serve.
CONVERTERS: dict[str, dict[int, Converter]] = {}


def converts(op_type: str, since: int = OLDEST_OPSET) -> Callable[[F], F]:
    def register(converter: F) -> F:
        if CONVERTERS.setdefault(op_type, {}).setdefault(since, converter) is not converter:
            raise ValueError(f"{op_type} has two converters for opset {since}")
        return converter

    return register


def find_converter(op_type: str, opset: int) -> Converter | None:
    versions = CONVERTERS.get(op_type, {})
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
class Node:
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

    def known(self, value: Value, what: str) -> list[Expr]:
        """The elements of an input that the output's shape depends on."""
        if value.ndim > 1:
            raise ModelError(f"input {what} must be a list, but has {value.ndim} axes")
        if value.array is not None and value.array.size > _LONGEST_LIST:
            raise ModelError(f"input {what} is too long: it has {value.array.size} entries")
        elements = self.builder.elements(value)
        if elements is None:
            raise UnsupportedError(
                f"input {what} depends on run-time data, but must be known when compiling;"
                " pin the model's input that it comes from with constants="
            )
        return elements

    def sizes(self, value: Value, what: str) -> Shape:
        """The elements of an integer input, as ints or expressions of the model's sizes."""
        return tuple(map(self.builder.as_size, self.known(value, what)))

    def numbers(self, value: Value, what: str) -> tuple[Any, ...]:
        """The elements of an input that must not even depend on sizes."""
        self.known(value, what)
        if value.array is None:
            raise UnsupportedError(
                f"input {what} depends on a symbolic size, but must be a constant;"
                " pin the size with shapes="
            )
        return tuple(value.array.ravel().tolist())

    def number(self, value: Value, what: str) -> Any:
        return self.numbers(self.scalar(value, what), what)[0]
