"""A schedule's trace: the record of its primitives, which can be saved and replayed."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

from tensorkiln.ir.expr import Axis, Expr
from tensorkiln.ir.node import Node
from tensorkiln.ir.rewrite import substitute_all
from tensorkiln.ir.tensor import Tensor
from tensorkiln.te import expr as wrapped

P = ParamSpec("P")
R = TypeVar("R")
S = TypeVar("S")

# The only names that a trace may call.
PRIMITIVES: set[str] = set()


class LoopOf(Node):
    """A stage's loop by its position at the time, or with `is_root` an axis of its tensor."""

    tensor: Tensor
    position: int
    is_root: bool


class IndexMap(Node):
    """Where each element of a tensor goes. It can be called like the function that it came from."""

    axes: tuple[Axis, ...]
    indices: tuple[Expr, ...]

    def apply(self, at: list[Expr]) -> list[Expr]:
        return substitute_all(self.indices, dict(zip(self.axes, at)))

    def __call__(self, *at: Any) -> tuple[wrapped.Expr, ...]:
        return tuple(map(wrapped.Expr, self.apply([wrapped.to_node(i) for i in at])))


Argument = LoopOf | IndexMap | Tensor | Expr | int | str | None | tuple[LoopOf | Tensor, ...]


class Step(Node):
    """One call of a primitive, on the stage of `subject` or else on the schedule.

    Of the tensors that it returned, the last is `made` and the others are `also_made`.
    """

    subject: Tensor | None
    primitive: str
    arguments: tuple[Argument, ...]
    keywords: tuple[tuple[str, Argument], ...]
    made: Tensor | None
    also_made: tuple[Tensor, ...] = ()

    @property
    def tensors_made(self) -> tuple[Tensor, ...]:
        return (*self.also_made, self.made) if self.made else ()


def primitive(method: Callable[Concatenate[S, P], R]) -> Callable[Concatenate[S, P], R]:
    """Record each successful call of a method of a stage or a schedule."""
    name = method.__name__.lstrip("_")
    PRIMITIVES.add(name)

    @functools.wraps(method)
    def recorded(subject: S, /, *arguments: P.args, **keywords: P.kwargs) -> R:
        schedule: Any = getattr(subject, "schedule", subject)
        result: R = schedule.call_primitive(subject, name, method, arguments, keywords)
        return result

    return recorded
