"""Operators: functions from tensors to tensors, which are their only definition."""

import contextvars
import dataclasses
import inspect
import string
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from tensorkiln.errors import ModelError, literal, quoted
from tensorkiln.ir import expr as ir
from tensorkiln.ir import index, registry, scalar
from tensorkiln.ir.guard import Guard
from tensorkiln.runtime import abi
from tensorkiln.te import Tensor
from tensorkiln.te.expr import Expr, Operand, Size, to_index, to_node
from tensorkiln.te.tensor import current_origins

Operator = Callable[..., Tensor | Sequence[Tensor]]
F = TypeVar("F", bound=Operator)
T = TypeVar("T")

_guards: contextvars.ContextVar[list[Guard]] = contextvars.ContextVar("guards")


def operator(function: F) -> F:
    """Register an operator. Tensors (or None) come by position, attributes by keyword."""
    name = function.__name__
    usage = f"{name}({', '.join(inspect.signature(function).parameters)})"
    registry.register(registry.OPERATOR, name, function, registry.summary(function) or usage)
    return function


@dataclasses.dataclass(frozen=True)
class Expansion:
    outputs: tuple[Tensor, ...]
    guards: tuple[Guard, ...]


def expand(
    op: Operator,
    inputs: Sequence[Tensor | None],
    attributes: dict[str, Any],
    origins: tuple[str, ...],
) -> Expansion:
    """An operator's tensor expressions, and the guards on their sizes."""
    result, guards = with_guards(lambda: op(*inputs, **attributes), origins)
    return Expansion((result,) if isinstance(result, Tensor) else tuple(result), guards)


def with_guards(work: Callable[[], T], origins: tuple[str, ...]) -> tuple[T, tuple[Guard, ...]]:
    """A function's result, and the guards that it emitted through `require`."""
    guards: list[Guard] = []
    collecting, naming = _guards.set(guards), current_origins.set(origins)
    try:
        return work(), tuple(guards)
    finally:
        _guards.reset(collecting)
        current_origins.reset(naming)


def about_this_node(message: str) -> str:
    origins = current_origins.get()
    return f"node {literal(quoted(origins[0]))}: {message}" if origins else message


def _with_fewer_details(
    message: str, details: tuple[ir.Expr, ...]
) -> tuple[str, tuple[ir.Expr, ...]]:
    """A failed run reports only a few numbers, so constants and the excess are spelt out."""
    varying = dict.fromkeys(detail for detail in details if not isinstance(detail, ir.Const))
    kept = tuple(varying)[: abi.DETAILS - 1]
    spelt = [f"{{{kept.index(x)}}}" if x in kept else literal(repr(x)) for x in details]
    parts = string.Formatter().parse(message)
    return "".join(literal(text) + (spelt[int(n)] if n else "") for text, n, _, _ in parts), kept


def require(condition: Operand, message: str, *details: Size, retry: Operand = False) -> None:
    """Check a condition on sizes: now if it is constant, else by a guard when the model runs.

    `message` holds `{0}`, `{1}`, ... for the details. Give `retry` where a failure may mean only
    that an assumption was wrong; the model is then compiled for the sizes at hand.
    """
    test = to_node(condition)
    values = tuple(to_index(detail, "a size") for detail in details)
    if test is index.FALSE:
        raise ModelError(message.format(*values))
    if test is not index.TRUE:
        if len(values) >= abi.DETAILS:
            message, values = _with_fewer_details(message, values)
        _guards.get().append(Guard(test, about_this_node(message), values, to_node(retry)))


def checked(condition: Operand, value: Expr, message: str, *details: Operand) -> Expr:
    """`value`, evaluated after a test that depends on data. A failure stops the run."""
    values = [to_index(detail, "a detail") for detail in details]
    return Expr(scalar.check(to_node(condition), value.node, about_this_node(message), values))
