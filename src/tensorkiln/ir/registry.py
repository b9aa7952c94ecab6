"""What saved text can name: node types, and global objects such as operators."""

from __future__ import annotations

import dataclasses
import inspect
from typing import Any

from tensorkiln.errors import ModelError, quoted
from tensorkiln.ir.node import defining_place

NODE, OPERATOR, COMBINER, DTYPE = "node", "operator", "combiner", "dtype"


@dataclasses.dataclass(frozen=True)
class Registration:
    """`value` is the class, for a node type, or else the global object itself."""

    kind: str
    key: str
    value: Any
    description: str
    file: str
    line: int


BY_KEY: dict[tuple[str, str], Registration] = {}
# By identity, since a registered value need not be hashable. The registration keeps it alive.
BY_IDENTITY: dict[int, Registration] = {}


def register(
    kind: str, key: str, value: Any, description: str, place: tuple[str, int] | None = None
) -> None:
    if taken := BY_KEY.get((kind, key)) or BY_IDENTITY.get(id(value)):
        raise ModelError(
            f"cannot register {quoted(key)}: {taken.kind} {quoted(taken.key)} is already"
            f" registered, at {taken.file}:{taken.line}"
        )
    entry = Registration(kind, key, value, description, *(place or defining_place()))
    BY_KEY[kind, key] = BY_IDENTITY[id(value)] = entry


def summary(definition: Any) -> str:
    """The first paragraph of a docstring, on one line."""
    return " ".join(inspect.cleandoc(definition.__doc__ or "").split("\n\n")[0].split())
