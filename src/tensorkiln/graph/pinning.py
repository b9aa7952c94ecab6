"""What a model says of itself when it cannot be compiled until some inputs are known."""

import dataclasses
from collections.abc import Sequence

from tensorkiln.errors import UnsupportedError, quoted
from tensorkiln.runtime.artifact import Origin, TensorInfo

# The shape of an input for which the file gives none.
ANY_RANK = ("...",)


@dataclasses.dataclass(frozen=True)
class Pins:
    """The inputs whose values must be known, the (input, axis) whose sizes must, and ranks."""

    values: tuple[str, ...] = ()
    axes: tuple[tuple[str, int], ...] = ()
    ranks: tuple[str, ...] = ()

    def __or__(self, other: "Pins") -> "Pins":
        values = tuple(dict.fromkeys(self.values + other.values))
        axes = dict.fromkeys(x for x in self.axes + other.axes if x[0] not in values)
        return Pins(values, tuple(axes), tuple(dict.fromkeys(self.ranks + other.ranks)))

    def advice(self) -> str:
        values = ", ".join(map(quoted, self.values))
        sizes = [f"the rank of {quoted(name)}" for name in self.ranks]
        axes = ", ".join(sizes + [f"axis {axis} of {quoted(name)}" for name, axis in self.axes])
        parts = [f"{values} with `constants`"] * bool(values) + [f"{axes} with `shapes`"] * bool(
            axes
        )
        return f"pin {', and '.join(parts)}"


class NeedsSpecialization(UnsupportedError):
    """`what` depends on the values of some inputs, and on the sizes with some labels.

    The importer fills in the rest, from which a model that specialises itself is made.
    """

    def __init__(self, what: str, values: Sequence[str], labels: Sequence[str]) -> None:
        super().__init__(what)
        self.what, self.labels, self.pins = what, tuple(labels), Pins(tuple(values))
        self.inputs: tuple[TensorInfo, ...] = ()
        self.outputs: tuple[TensorInfo, ...] = ()
        self.metadata: dict[str, str] = {}
        self.origin: Origin | None = None

    def __str__(self) -> str:
        return f"{self.what} must be known when compiling; {self.pins.advice()}"

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.what, self.pins.values, self.labels), vars(self)
