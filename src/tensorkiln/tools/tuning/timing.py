"""Compares two builds of the same computation: their times, on a noisy machine, and results."""

import dataclasses
import math
import statistics
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from tensorkiln.runtime.artifact import Array
from tensorkiln.tools.timing import repeats

T = TypeVar("T")

# A winner must gain this much beyond the noise, as the placement of memory alone can.
MARGIN = 0.01
# From a median deviation to the standard error of a median, and how many of those are noise.
_TO_ERROR, _ERRORS = 1.4826 * 1.2533, 2.5
_MOST_PAIRS = 400


@dataclasses.dataclass(frozen=True)
class Ratio:
    """The new time over the old one, and its relative uncertainty."""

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


def interleaved(
    first: Callable[[], T], second: Callable[[], T], least: int, seconds: float
) -> list[tuple[T, T]]:
    """Pairs of results. The two alternate in going first."""
    pairs = []
    for number in repeats(least, _MOST_PAIRS, seconds):
        if number % 2:
            of_second = second()
            pairs.append((first(), of_second))
        else:
            pairs.append((first(), second()))
    return pairs


def difference(results: Sequence[Array], expected: Sequence[Array]) -> str | None:
    """Describes the first mismatch that a different order of summation does not explain."""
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
            # A float at a rounding boundary may be quantised to the next integer.
            is_wrong = a != b
            if got.dtype.itemsize == 1 and is_wrong.mean() < 1e-3:
                is_wrong = np.abs(a - b) > 1
        if is_wrong.any():
            return f"{int(is_wrong.sum())} of {got.size} elements of output {number} differ"
    return None
