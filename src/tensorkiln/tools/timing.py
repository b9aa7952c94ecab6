"""Measures a compiled model, as a whole and kernel by kernel."""

import dataclasses
import statistics
import time
from collections.abc import Iterator, Mapping

import numpy as np

from tensorkiln.runtime.artifact import Array
from tensorkiln.runtime.model import KernelTime, Model
from tensorkiln.tools.text import counted


@dataclasses.dataclass(frozen=True)
class Latency:
    """In milliseconds."""

    median: float
    min: float
    p90: float
    runs: int

    def __str__(self) -> str:
        return (
            f"median {self.median:.3f} ms, min {self.min:.3f} ms, p90 {self.p90:.3f} ms"
            f" over {counted(self.runs, 'run')}"
        )


def repeats(least: int, most: int, seconds: float) -> Iterator[int]:
    """Counts up for about `seconds`, but between `least` and `most` times."""
    deadline = time.perf_counter() + seconds
    for number in range(most):
        if number >= least and time.perf_counter() > deadline:
            return
        yield number


def measure_latency(
    model: Model, feed: Mapping[str, Array], runs: int | None, seed: int = 0
) -> Latency:
    for _ in repeats(2, 100, 0.2):
        model.run(feed, seed=seed)
    times = []
    for _ in range(runs) if runs else repeats(10, 2000, 1.0):
        start = time.perf_counter()
        model.run(feed, seed=seed)
        times.append((time.perf_counter() - start) * 1e3)
    return Latency(statistics.median(times), min(times), float(np.quantile(times, 0.9)), len(times))


def measure_kernels(model: Model, feed: Mapping[str, Array], runs: int | None) -> list[KernelTime]:
    """Each step, with its median time: that of all iterations of a loop, and 0 if it never ran."""
    profiles = [model.profile(feed) for _ in (range(runs) if runs else repeats(5, 100, 0.5))]
    return [
        dataclasses.replace(calls[0], seconds=statistics.median(call.seconds for call in calls))
        for calls in zip(*profiles)
    ]
