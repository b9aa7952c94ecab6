"""Python's values as `KilnValue`s, and back.

C holds a value by a handle that is never used again, so a stale one is an error and not a crash.
"""

from __future__ import annotations

import ctypes
import itertools
import sys
import threading
import types
from collections.abc import Iterable
from typing import Any

import numpy as np

from tensorkiln.errors import ExtensionError
from tensorkiln.interop.ffi import abi, tensors
from tensorkiln.interop.ffi.abi import VALUE, Kind
from tensorkiln.interop.ffi.failures import ArgumentError, NestingError, exception
from tensorkiln.interop.ffi.objects import Object

_DEEPEST_LIST = 64
_DEEPEST_CALL = 100
# Python frames that a callback needs to report an error. One that runs out of them cannot.
_SPARE_FRAMES = 30
_NONE = VALUE.pack(Kind.NONE, 0, 0, 0, 0, 0, 0)
_PLAIN_KINDS: dict[type, Kind] = {
    type(None): Kind.NONE,
    bool: Kind.BOOL,
    int: Kind.INT,
    float: Kind.FLOAT,
    str: Kind.STR,
    bytes: Kind.BYTES,
    list: Kind.LIST,
    tuple: Kind.LIST,
    np.ndarray: Kind.TENSOR,
    tensors.NDArray: Kind.TENSOR,
    Object: Kind.OBJECT,
    types.FunctionType: Kind.FUNCTION,
    np.bool_: Kind.BOOL,
    np.integer: Kind.INT,
    np.floating: Kind.FLOAT,
    bytearray: Kind.BYTES,
}

# For each handle: the value, the handles of its items, and the memory that C's view points into.
_held: dict[int, tuple[Any, Iterable[int], Any]] = {}
_next_handle = itertools.count(1).__next__


class _Thread(threading.local):
    frame: Frame | None = None


_thread = _Thread()


class Frame(set[int]):
    """The handles that last until one call of a C function returns."""

    _depth: int

    def __enter__(self) -> Frame:
        outer = self._outer = _thread.frame
        self._depth = 1 if outer is None else outer._depth + 1
        if outer is not None and (self._depth > _DEEPEST_CALL or not _has_room(_SPARE_FRAMES)):
            raise NestingError(
                f"recursion through C is too deep: calls nest up to {_DEEPEST_CALL} times, within"
                " Python's recursion limit"
            )
        _thread.frame = self
        return self

    def __exit__(self, *failure: object) -> None:
        _thread.frame = self._outer
        for handle in self:
            release(handle)


def _has_room(frames: int) -> bool:
    """Trying is the only way to know, since calls in C count towards Python's limit too."""
    try:
        return not frames or _has_room(frames - 1)
    except RecursionError:
        return False


def current_frame() -> set[int]:
    """Outside the call of a body there is none, and C releases its values itself."""
    return set() if _thread.frame is None else _thread.frame


def release(handle: int) -> None:
    if _thread.frame is not None:
        _thread.frame.discard(handle)
    if held := _held.pop(handle, None):
        for item in held[1]:
            release(item)


def kind_of(value: Any) -> Kind | None:
    """None for what cannot be passed."""
    for cls in type(value).__mro__:
        if (kind := _PLAIN_KINDS.get(cls)) is not None:
            return kind
    if hasattr(type(value), "__dlpack__"):
        return Kind.TENSOR
    if _is_node(value):
        return Kind.NODE
    return Kind.FUNCTION if callable(value) else None


def _is_node(value: Any) -> bool:
    if "tensorkiln.ir.node" not in sys.modules:  # then there are none, and no need of the compiler
        return False
    from tensorkiln import te
    from tensorkiln.ir.node import Node

    return isinstance(value, te.Expr | te.Tensor | Node)


def encode(value: Any, owner: set[int], depth: int = 0) -> bytes:
    """A `KilnValue`. Its handle, if it needs one, is added to `owner`."""
    kind = kind_of(value)
    if kind is Kind.INT or kind is Kind.BOOL:
        if not -(2**63) <= (integer := int(value)) < 2**63:
            raise ArgumentError("an int must fit in 64 bits with a sign")
        return VALUE.pack(kind, 0, 0, 0, 0, 0, integer)
    if kind is Kind.FLOAT:
        return abi.REAL_VALUE.pack(kind, 0, 0, 0, 0, 0, value)
    if kind is Kind.NONE:
        return _NONE
    if kind is None:
        raise ArgumentError(
            f"a {type(value).__name__} cannot be passed to C; use None, a bool, int, float, str,"
            " bytes, list, tensor, kiln.Object, function or IR node"
        )
    handle, items = _next_handle(), set[int]()
    owner.add(handle)
    _held[handle] = (value, items, None)  # from here on, releasing the owner undoes everything
    read_only = size = type_key = data = pointer = 0
    memory: Any = None
    if isinstance(value, Object):
        type_key = abi.address_of(value._type_key) if value._type_key else 0
        data = value._payload.pointer if value._payload else 0
    if kind is Kind.TENSOR:
        array = tensors.view(value)
        memory = array, tensors.describe(array)
        read_only, pointer = not array.flags.writeable, ctypes.addressof(memory[1])
    elif kind is Kind.LIST:
        if depth == _DEEPEST_LIST:
            raise ArgumentError(f"lists may be nested {depth} deep, and may not hold themselves")
        value = value if isinstance(value, tuple) else list(value)
        memory = b"".join([encode(item, items, depth + 1) for item in value])
        size, pointer = len(value), abi.address_of(memory)
    elif kind is Kind.STR or kind is Kind.BYTES:
        memory = _utf8(value) if kind is Kind.STR else bytes(value)
        value = value if kind is Kind.STR else memory
        size, pointer = len(memory), abi.address_of(memory)
    _held[handle] = (value, items, memory)
    return VALUE.pack(kind, read_only, handle, size, type_key, data, pointer)


def _utf8(text: str) -> bytes:
    try:
        return text.encode(errors="surrogateescape")
    except UnicodeEncodeError as error:
        raise ArgumentError(f"a str must be valid Unicode: {error}") from None


def encode_error(error: BaseException, owner: set[int]) -> bytes:
    """C sees the kind and the message. If it hands the error back, it is raised as itself."""
    is_plain_key = isinstance(error, KeyError) and len(error.args) == 1  # its str() adds quotes
    message = str(error.args[0] if is_plain_key else error).encode(errors="backslashreplace")
    kind, handle = type(error).__name__.encode(), _next_handle()
    owner.add(handle)
    _held[handle] = (error, (), (kind, message))
    addresses = abi.address_of(kind), 0, abi.address_of(message)
    return VALUE.pack(Kind.ERROR, 0, handle, len(message), *addresses)


def decode(content: bytes | ctypes.Array[ctypes.c_char], offset: int = 0) -> Any:
    """The value that a `KilnValue` stands for. One that is an error is raised."""
    kind, _, handle, _, type_key, _, integer = VALUE.unpack_from(content, offset)
    if kind == Kind.INT:
        return integer
    if kind == Kind.FLOAT:
        return abi.REAL_VALUE.unpack_from(content, offset)[-1]
    if kind == Kind.BOOL:
        return bool(integer)
    if kind == Kind.NONE:
        return None
    if handle in _held:
        if kind == Kind.ERROR:
            raise _held[handle][0]
        return _held[handle][0]
    if kind == Kind.ERROR and not handle and type_key and integer:
        raise exception(*(abi.text(ctypes.string_at(at)) for at in (type_key, integer)))
    raise ExtensionError(
        "C used a value that was released or never made; to keep one after a function returns,"
        " store what kiln_retain gives"
    )


def read(address: int | None, count: int) -> list[Any]:
    """Decode a C array of `KilnValue`s."""
    content = read_bytes(address, count * VALUE.size)
    return [decode(content, offset) for offset in range(0, len(content), VALUE.size)]


def read_bytes(address: int | None, size: int) -> bytes:
    if size and not address:
        raise ExtensionError("C gave a NULL pointer with a size that is not zero")
    return bytes((ctypes.c_char * size).from_address(address)) if address else b""
