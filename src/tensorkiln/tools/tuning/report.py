"""What a search has found."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class ModelTiming:
    """The whole model on the example's inputs, before and after, in one run."""

    sizes: str
    default_ms: float
    tuned_ms: float
    noise: float

    @property
    def speedup(self) -> float:
        return self.default_ms / self.tuned_ms


@dataclasses.dataclass(frozen=True)
class TuningReport:
    """`changes` and `dropped` have a line for each winner, and for each candidate that failed."""

    timings: tuple[ModelTiming, ...]
    trials: int
    seconds: float
    changes: tuple[str, ...]
    dropped: tuple[str, ...]

    @property
    def speedup(self) -> float:
        """With the sizes pinned to the example's."""
        return self.timings[0].speedup

    def lines(self) -> list[str]:
        found = [f"Dropped {line}" for line in self.dropped] + list(self.changes)
        found.append(
            f"Tried {self.trials} candidates in {self.seconds:.0f} s, and dropped"
            f" {len(self.dropped)}. {len(self.changes)} changes stand."
        )
        for x in self.timings:
            gain = f"a gain of {x.speedup - 1:.1%}, give or take {x.noise:.1%}"
            found.append(f"With {x.sizes}: {x.default_ms:.3f} ms, now {x.tuned_ms:.3f} ms; {gain}.")
        return found

    def __str__(self) -> str:
        return "\n".join(self.lines())
