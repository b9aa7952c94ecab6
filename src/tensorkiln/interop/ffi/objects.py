"""Objects that C makes. They have no reference count but Python's."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, NoReturn, Self, TypeVar

from tensorkiln.errors import ExtensionError, quoted
from tensorkiln.interop.ffi import abi
from tensorkiln.runtime import extensions

T = TypeVar("T", bound="Object")


class Payload:
    """A library's pointer, which is destroyed along with this."""

    __slots__ = ("_destroy", "_is_destroyed", "_pointer")
    _thread = threading.local()

    def __init__(self, pointer: int | None, destroy: int | None) -> None:
        self._pointer, self._is_destroyed = pointer or 0, False
        self._destroy = abi.Destroy(destroy) if destroy else None

    @property
    def pointer(self) -> int:
        # The finalisers in a cycle run in any order, and one may still use its neighbour.
        if self._is_destroyed:
            raise ExtensionError("an object was used after the garbage collector destroyed it")
        return self._pointer

    def __del__(self) -> None:
        self._is_destroyed = True
        if self._destroy is None:
            return
        # A destructor may release another object. They queue, or a long chain would fill the stack.
        if (waiting := getattr(self._thread, "waiting", None)) is not None:
            waiting.append((self._destroy, self._pointer))
            return
        waiting = self._thread.waiting = [(self._destroy, self._pointer)]
        try:
            while waiting:
                destroy, pointer = waiting.pop()
                destroy(pointer)
        finally:
            self._thread.waiting = None


class Object:
    """An object of a C library. `register_object` gives a type key a subclass of its own."""

    _type_key: bytes | None = None
    _payload: Payload | None = None

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        raise ExtensionError(
            f"only its library can make a {cls.__name__}; call the library's function for that,"
            " or give the class a __new__ that does"
        )

    @property
    def type_key(self) -> str | None:
        return None if self._type_key is None else abi.text(self._type_key)

    def __reduce__(self) -> NoReturn:
        raise ExtensionError(f"cannot copy or pickle {self!r}: only its library knows its fields")

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {quoted(self.type_key)}>"


def register_object(type_key: str) -> Callable[[type[T]], type[T]]:
    """A decorator: C's objects with this type key arrive as the class."""
    if not isinstance(type_key, str):
        raise ExtensionError('register_object takes a type key, as in @register_object("pkg.Type")')

    def register(cls: type[T]) -> type[T]:
        if not (isinstance(cls, type) and issubclass(cls, Object)):
            raise ExtensionError(
                f"the class for {quoted(type_key)} must derive from kiln.Object or kiln.NDArray"
            )
        extensions.register(extensions.CLASS, (type_key,), cls)
        return cls

    return register


def registered_class(type_key: bytes | None) -> type[Object] | None:
    found: type[Object] | None = extensions.registered(extensions.CLASS, (abi.text(type_key),))
    return found


def instance(cls: type[T], type_key: bytes | None, payload: Payload | None) -> T:
    made = object.__new__(cls)
    vars(made).update(_type_key=type_key, _payload=payload)
    return made
