"""The programs that have been compiled for a model, by what they were compiled for."""

import copy
import dataclasses
import itertools
import os
import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from tensorkiln.errors import Error, ModelError, ScheduleError, UnsupportedError
from tensorkiln.frontend.onnx.pinned_file import SourceError

T = TypeVar("T")

# The programs used longest ago are dropped beyond this many, or these bytes of their own weights.
MOST_PROGRAMS, MOST_BYTES = 64, 2**31
_FEWEST_PROGRAMS, _MOST_REFUSALS = 2, 1024
# What the compiler says of a model or of inputs that it cannot take. It would say so again.
REFUSALS = (ModelError, UnsupportedError, ScheduleError)


@dataclasses.dataclass
class _Kept:
    program: Any
    size: int
    last_use: int


class ProgramTable:
    """Only compiling takes the lock, so neither a hit nor a known refusal ever waits."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, _Kept] = {}
        self._refusals: dict[Hashable, Error] = {}
        self._clock = itertools.count()
        # A forked child may have inherited a lock that is held, so each process has its own.
        self._locks: dict[int, threading.Lock] = {}

    def get(self, key: Hashable, compile: Callable[[], tuple[T, int]]) -> T:
        """The program for a key. `compile` gives it, with the bytes that it holds."""
        if (kept := self._known(key)) is None:
            with self._locks.setdefault(os.getpid(), threading.Lock()):
                kept = self._known(key) or self._compiled(key, compile)
        kept.last_use = next(self._clock)
        program: T = kept.program
        return program

    def _known(self, key: Hashable) -> _Kept | None:
        if self._refusals and (refusal := self._refusals.get(key)):
            raise copy.copy(refusal)  # without the traceback, which holds the model's file
        return self._kept.get(key)

    def _compiled(self, key: Hashable, compile: Callable[[], tuple[T, int]]) -> _Kept:
        try:
            new = _Kept(*compile(), next(self._clock))
        except SourceError:
            raise
        except REFUSALS as refusal:
            self._refusals[key] = copy.copy(refusal)
            if len(self._refusals) > _MOST_REFUSALS:
                del self._refusals[next(iter(self._refusals))]
            raise
        kept = self._kept
        kept[key] = new
        while len(kept) > MOST_PROGRAMS or (
            len(kept) > _FEWEST_PROGRAMS and sum(x.size for x in kept.values()) > MOST_BYTES
        ):
            del kept[min(kept, key=lambda other: kept[other].last_use)]
        return new
