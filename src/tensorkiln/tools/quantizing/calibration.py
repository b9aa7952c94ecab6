"""The range of each activation over the samples, in memory that does not grow with them."""

import math
from collections.abc import Sequence

import numpy as np

from tensorkiln.errors import InputError, quoted
from tensorkiln.runtime.artifact import Array
from tensorkiln.tools.quantizing.running import SampleRunner

# A value's histogram bin is the upper half of its bits, so bins are under 0.8% wide at any
# magnitude, and need no first pass. These are all the bins, from the most negative up.
_ASCENDING = np.concatenate([np.arange(0xFFFF, 0x7FFF, -1), np.arange(0x8000)])


class _RangeObserver:
    def __init__(self, percentile: float | None) -> None:
        self._low, self._high, self._percentile = 0.0, 0.0, percentile
        self._counts = np.zeros(0 if percentile is None else len(_ASCENDING), "int64")

    def add(self, values: Array) -> bool:
        """Returns whether the values are all finite."""
        low, high = float(values.min(initial=0)), float(values.max(initial=0))
        self._low, self._high = min(self._low, low), max(self._high, high)
        if self._percentile is not None:
            bins = values.reshape(-1).view("uint32") >> 16
            self._counts += np.bincount(bins, minlength=len(_ASCENDING))
        return math.isfinite(low) and math.isfinite(high)

    def range(self) -> tuple[float, float]:
        if self._percentile is None or not self._counts.any():
            return self._low, self._high
        low = max(self._low, min(0.0, self._edge(_ASCENDING[::-1], self._percentile)))
        high = min(self._high, max(0.0, self._edge(_ASCENDING, self._percentile)))
        # Of a tensor that is nearly all zeros, the rare values are all that matters.
        is_empty = high - low < np.finfo("float32").tiny
        return (self._low, self._high) if is_empty else (low, high)

    def _edge(self, order: Array, percentile: float) -> float:
        """The outer edge of the bin in which that share of the values is reached."""
        totals = np.cumsum(self._counts[order])
        found = order[np.searchsorted(totals, totals[-1] * (percentile / 100))]
        return float(np.uint32(found << 16 | 0xFFFF).view("float32"))


def calibrate(
    runner: SampleRunner, names: Sequence[str], percentile: float | None
) -> dict[str, tuple[float, float]]:
    observers = {name: _RangeObserver(percentile) for name in names}
    for label, results in runner.results("calibrating", names):
        for name, values in results.items():
            if not observers[name].add(values):
                raise InputError(
                    f"{label} makes NaN or infinity in tensor {quoted(name)}; drop that sample, or"
                    " exclude the nodes that make and read the tensor"
                )
    return {name: observer.range() for name, observer in observers.items()}
