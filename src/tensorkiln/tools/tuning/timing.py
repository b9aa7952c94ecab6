"""Compares two things that take turns on a noisy machine."""

import dataclasses
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from tensorkiln.runtime.artifact import Array

T = TypeVar("T")

# A winner must gain this much beyond the noise, since where memory lies can decide as much.
MARGIN = 0.01
# From a median deviation to the standard error of a median, and how many of those are noise.
_TO_ERROR, _ERRORS = 1.4826 * 1.2533, 2.5


@dataclasses.dataclass(frozen=True)
class Ratio:
    """The second's time over the first's, give or take a share of it."""

    value: float
    noise: float

    @classmethod
    def of(cls, pairs: Sequence[tuple[float, float]]) -> "Ratio":
        logs = [math.log(max(new, 1e-9) / max(old, 1e-9)) for old, new in pairs]
        middle = statistics.median(logs)
        deviation = statistics.median(abs(x - middle) for x in logs)
        return cls(math.exp(middle), _ERRORS * _TO_ERROR * deviation / math.sqrt(len(logs)))

    @property
    def wins(self) -> bool:
        return self.value * (1 + self.noise) < 1 - MARGIN


def in_turns(
    first: Callable[[], T], second: Callable[[], T], least: int, seconds: float, most: int = 400
) -> list[tuple[T, T]]:
    """Each goes first as often as the other."""
    deadline, pairs = time.monotonic() + seconds, list[tuple[T, T]]()
    while len(pairs) < least or (len(pairs) < most and time.monotonic() < deadline):
        pairs.append((second(), first())[::-1] if len(pairs) % 2 else (first(), second()))
    return pairs


def difference(results: Sequence[Array], expected: Sequence[Array]) -> str | None:
    """What is wrong with some results, if more than another order of sums explains."""
    for number, (got, want) in enumerate(zip(results, expected)):
        if got.shape != want.shape:
            return f"output {number} has shape {list(got.shape)}, not {list(want.shape)}"
        if np.array_equal(got, want):
            continue
        a, b = got.astype("float64"), want.astype("float64")
        if "float" in got.dtype.name:
            share = 2e-2 if got.dtype.itemsize == 2 else 1e-3
            typical = np.abs(b[np.isfinite(b)]).mean() if np.isfinite(b).any() else 0.0
            is_wrong = ~np.isclose(a, b, rtol=share, atol=share * typical, equal_nan=True)
        else:
            # A float that lay on the border may be quantised to the next byte.
            is_wrong = a != b
            if got.dtype.itemsize == 1 and is_wrong.mean() < 1e-3:
                is_wrong = np.abs(a - b) > 1
        if is_wrong.any():
            return f"{int(is_wrong.sum())} of {got.size} elements of output {number} differ"
    return None
