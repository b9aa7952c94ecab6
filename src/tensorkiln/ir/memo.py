"""Memoisation for the length of a compilation, which asks the same questions again and again."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])

# Enough for the largest kernels. Each has axes of its own, so older answers are seldom of use.
_MOST_ANSWERS = 2**10
_clearers: list[Callable[[], None]] = []


def memoized(function: F) -> F:
    """For a pure function of indices and literals. Its arguments are kept alive, so not tensors."""
    cached = functools.lru_cache(_MOST_ANSWERS)(function)
    _clearers.append(cached.cache_clear)
    return cast(F, cached)


@contextlib.contextmanager
def memo_scope() -> Iterator[None]:
    """At its end, all that is memoised is forgotten."""
    try:
        yield
    finally:
        for clear in _clearers:
            clear()
