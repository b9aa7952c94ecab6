"""The record of the primitives that made a schedule."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")
S = TypeVar("S")


@dataclasses.dataclass(frozen=True)
class Step:
    """One call: `subject` is the stage or schedule that it was made on."""

    subject: Any
    primitive: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    result: Any


class Trace(list[Step]):
    """The calls in order. Those that a primitive makes itself are left out."""

    busy = False


def primitive(method: Callable[Concatenate[S, P], R]) -> Callable[Concatenate[S, P], R]:
    """Record each successful call of a method in its object's `trace`."""

    @functools.wraps(method)
    def recorded(subject: S, /, *arguments: P.args, **keywords: P.kwargs) -> R:
        trace: Trace = subject.trace  # type: ignore[attr-defined]
        nested, trace.busy = trace.busy, True
        try:
            result = method(subject, *arguments, **keywords)
        finally:
            trace.busy = nested
        if not nested:
            copied = {k: tuple(v) if isinstance(v, list) else v for k, v in keywords.items()}
            trace.append(Step(subject, method.__name__, arguments, copied, result))
        return result

    return recorded
