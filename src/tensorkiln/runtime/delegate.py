"""What an accelerator's delegate is shown, and what it must do. docs/delegates.md has the kinds."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

from tensorkiln.runtime.artifact import Array


@dataclasses.dataclass(frozen=True, eq=False)
class Operand:
    """A row-major tensor, with its axes in ONNX's order. A constant has an `array`.

    A quantised one stands for `(q - zero_point) * scale`, with one scale, or one for each position
    along `axis`.
    """

    dtype: str
    shape: tuple[int, ...]
    array: Array | None = None
    scales: tuple[float, ...] = ()
    zero_point: int = 0
    axis: int = 0


@dataclasses.dataclass(frozen=True, eq=False)
class Layer:
    """One operation, which does the work of the model's `nodes`."""

    kind: str
    inputs: tuple[Operand, ...]
    output: Operand
    attributes: dict[str, Any]
    nodes: tuple[str, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Subgraph:
    """Layers in an order in which they can run. An output may also be read by a later layer."""

    layers: tuple[Layer, ...]
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]


class Runner(abc.ABC):
    """A subgraph that is ready on the accelerator. It is called by one thread at a time."""

    # The compiled form, which a saved model keeps and gives back to `Delegate.prepare`.
    stored: bytes | None = None

    @abc.abstractmethod
    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        """Fill the outputs. The arrays are valid only during the call."""

    @abc.abstractmethod
    def close(self) -> None:
        """Release all that it holds. This is called once."""


@dataclasses.dataclass(frozen=True)
class Delegate(abc.ABC):
    """Runs parts of a model on an accelerator. Its fields are its options, and must fit JSON.

    A subgraph stays on the CPU unless it does `min_flops_per_byte` operations for each byte that
    crosses its border.
    """

    name: ClassVar[str]
    min_flops_per_byte: float = dataclasses.field(default=2.0, kw_only=True)

    @abc.abstractmethod
    def refusal(self, layer: Layer) -> str | None:
        """Why the accelerator cannot run a layer, or None. This must work without the driver."""

    @abc.abstractmethod
    def connect(self) -> None:
        """Raise `DelegateError` if the accelerator cannot be used on this machine at all."""

    @abc.abstractmethod
    def prepare(self, subgraph: Subgraph, stored: bytes | None) -> Runner:
        """Restore a subgraph, or else compile it. After `DelegateError`, it runs on the CPU."""
