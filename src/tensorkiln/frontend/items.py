"""What a name in an ONNX graph can stand for. Sequences and optionals end at compile time."""

import dataclasses

from tensorkiln.graph.graph import Value


@dataclasses.dataclass(frozen=True)
class Listed:
    """A sequence of tensors."""

    values: tuple[Value, ...]
    element_type: str

    @property
    def dtype(self) -> str:
        return f"seq({self.element_type})"


@dataclasses.dataclass(frozen=True)
class Absent:
    """An optional that holds nothing. One that holds something is that thing."""

    dtype = "optional"


Item = Value | Listed | Absent
