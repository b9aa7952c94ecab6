"""An immutable sequence of nodes under structural equality."""

from __future__ import annotations

import collections
import functools
import operator
import sys
from collections.abc import Iterable
from typing import Any, SupportsIndex, TypeVar, overload

from tensorkiln.ir.serial.equality import fingerprint

T = TypeVar("T")


class Array(tuple[T, ...]):
    """A tuple whose items are compared by `structural_equal`. Positions may be negative."""

    @functools.cached_property
    def _keys(self) -> tuple[bytes, ...]:
        return tuple(map(fingerprint, self))

    @overload
    def __getitem__(self, at: SupportsIndex) -> T: ...
    @overload
    def __getitem__(self, at: slice) -> Array[T]: ...
    def __getitem__(self, at: SupportsIndex | slice) -> T | Array[T]:
        if isinstance(at, slice):
            return Array(super().__getitem__(at))
        return super().__getitem__(self._position(at, len(self)))

    def _position(self, at: SupportsIndex, end: int) -> int:
        position = operator.index(at)
        if not -len(self) <= position < end:
            raise IndexError(f"position {position} is outside an Array of {len(self)} items")
        return position + len(self) if position < 0 else position

    def __contains__(self, item: object) -> bool:
        return fingerprint(item) in self._keys

    def index(self, item: Any, start: SupportsIndex = 0, stop: SupportsIndex = sys.maxsize) -> int:
        try:
            return self._keys.index(fingerprint(item), start, stop)
        except ValueError:
            raise ValueError("no item of the Array is structurally equal to this one") from None

    def count(self, item: Any) -> int:
        return self._keys.count(fingerprint(item))

    def set(self, at: SupportsIndex, item: T) -> Array[T]:
        position = self._position(at, len(self))
        return Array((*self[:position], item, *self[position + 1 :]))

    def insert(self, at: SupportsIndex, item: T) -> Array[T]:
        """With the item before the one now at a position, or last if that is the length."""
        position = self._position(at, len(self) + 1)
        return Array((*self[:position], item, *self[position:]))

    def remove_at(self, at: SupportsIndex) -> Array[T]:
        position = self._position(at, len(self))
        return self[:position] + self[position + 1 :]

    def intersection(self, other: Iterable[Any]) -> Array[T]:
        """The items that `other` has too, in their order here."""
        theirs = frozenset(_keys_of(other))
        return Array(item for item, key in zip(self, self._keys) if key in theirs)

    def reversed(self) -> Array[T]:
        return self[::-1]

    def same(self, other: Iterable[Any], ordered: bool = True) -> bool:
        """Whether the items are equal one by one; unless `ordered`, in any order."""
        if ordered:
            return self._keys == _keys_of(other)
        return collections.Counter(self._keys) == collections.Counter(_keys_of(other))

    def __add__(self, other: Any) -> Array[Any]:
        return Array((*self, *other)) if isinstance(other, tuple | list) else NotImplemented

    def __radd__(self, other: Any) -> Array[Any]:
        return Array((*other, *self)) if isinstance(other, tuple | list) else NotImplemented

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Array) and self.same(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self._keys)

    def __repr__(self) -> str:
        return f"Array({list(self)!r})"


def _keys_of(items: Iterable[Any]) -> tuple[bytes, ...]:
    return (items if isinstance(items, Array) else Array(items))._keys
