"""A value as a flat table of entries, each after those that it refers to."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
from collections.abc import Iterable, Iterator
from typing import Any

from tensorkiln.errors import UnsupportedError
from tensorkiln.ir.node import post_order
from tensorkiln.ir.serial.schema import Fields, NodeType, type_of

FORMAT, VERSION = "tensorkiln.ir", 1

# Only tuples nest inside an entry.
MAX_NESTING = 32
SCALARS = frozenset([type(None), bool, int, float, str])


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """A large table is all live objects, and searching it for garbage would double the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@dataclasses.dataclass(eq=False, slots=True)
class Entry:
    """`fields` are the value's own, and `children` the entries of the nodes among them."""

    value: Any
    type: NodeType
    fields: Fields
    children: list[Entry]


class Table:
    def __init__(self, root: Any) -> None:
        self._entries: dict[int, Entry] = {}
        self.roots: list[Entry] = []
        self._collect([root], self.roots, 0)
        self.entries = post_order(self.roots, self._expand)
        done: set[Entry] = set()
        for entry in self.entries:
            if not done.issuperset(entry.children):
                raise UnsupportedError(f"a {entry.type.key} contains itself, so it is no node")
            done.add(entry)

    def __getitem__(self, value: Any) -> Entry:
        if (entry := self._entries.get(id(value))) is None:
            node_type = type_of(value)
            entry = self._entries[id(value)] = Entry(value, node_type, node_type.split(value), [])
        return entry

    def _expand(self, entry: Entry) -> list[Entry]:
        self._collect(entry.fields.values(), entry.children, 0)
        return entry.children

    def _collect(self, values: Iterable[Any], found: list[Entry], depth: int) -> None:
        if depth > MAX_NESTING:
            raise UnsupportedError(f"tuples are nested over {MAX_NESTING} deep; use lists")
        for value in values:
            if type(value) is tuple:
                self._collect(value, found, depth + 1)
            elif type(value) not in SCALARS:
                found.append(self[value])
