"""The table of functions that a library is given. No exception escapes from them into C."""

from __future__ import annotations

import atexit
import contextvars
import ctypes
import dataclasses
import functools
from collections.abc import Callable
from ctypes import c_char_p, c_int32, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any

from tensorkiln.errors import ExtensionError, quoted
from tensorkiln.interop.ffi import abi, registry, tensors, values
from tensorkiln.interop.ffi.abi import text
from tensorkiln.interop.ffi.failures import ArgumentError, exception
from tensorkiln.interop.ffi.functions import ExtensionFunction
from tensorkiln.interop.ffi.objects import Object, Payload, instance, registered_class
from tensorkiln.runtime.dlpack import DLTensor
from tensorkiln.runtime.extensions import FUNCTION, OPERATOR, Registrations


@dataclasses.dataclass
class Loading:
    """A library whose init is running. A failed registration counts even if init ignores it."""

    registrations: Registrations
    failure: Exception | None = None


loading: contextvars.ContextVar[Loading | None] = contextvars.ContextVar("loading", default=None)


def _value_at(address: int) -> Any:
    return values.read(address, 1)[0]


def _make_text(kind: int, data: int | None, size: int) -> str | bytes:
    content = values.read_bytes(data, size)
    return content.decode(errors="surrogateescape") if kind == abi.Kind.STR else content


def _make_error(kind: bytes | None, message: bytes | None) -> None:
    raise exception(text(kind), text(message))


def _make_object(type_key: bytes | None, data: int | None, destroy: int | None) -> Object:
    payload, cls = Payload(data, destroy), registered_class(type_key) or Object
    if not type_key:
        raise ExtensionError('kiln_object needs a type key, such as "pkg.Type"')
    if issubclass(cls, tensors.NDArray):
        raise ExtensionError(
            f"{quoted(text(type_key))} is registered as a kiln.NDArray, so make it with kiln_tensor"
        )
    return instance(cls, type_key, payload)


def _make_tensor(
    tensor: int | None, type_key: bytes | None, data: int | None, destroy: int | None
) -> tensors.NDArray:
    payload = Payload(data, destroy)
    if not tensor:
        raise ExtensionError("kiln_tensor needs a KilnTensor, not NULL")
    return tensors.adopt(DLTensor.from_address(tensor), type_key or None, payload)


def _make_function(
    name: bytes | None,
    signature: bytes | None,
    invoke: int,
    body: int | None,
    data: int | None,
    destroy: int | None,
) -> ExtensionFunction:
    payload = Payload(data, destroy)
    try:
        if not body or signature is None:
            raise ExtensionError('it needs a body and a signature; "any..." takes everything')
        return ExtensionFunction(text(name), text(signature), invoke, body, payload)
    except ExtensionError as error:
        raise ExtensionError(f"cannot make the function {quoted(text(name))}: {error}") from None


def _call(function: int, arguments: int | None, count: int) -> Any:
    callee, given = _value_at(function), values.read(arguments, count)
    if not callable(callee):
        raise ArgumentError(f"kiln_call needs a function, not a {type(callee).__name__}")
    return callee(*given)


def _get_global(name: bytes | None) -> Any:
    library = loading.get()
    staged = library.registrations.staged(FUNCTION, (text(name),)) if library else None
    return registry.get_global_func(text(name)) if staged is None else staged


def _register(kind: str, *arguments: Any) -> None:
    """The arguments are the parts of the name, and then the address of the function."""
    name, library = tuple(map(text, arguments[:-1])), loading.get()
    registrations = library.registrations if library else Registrations("a C library")
    try:
        function = _value_at(arguments[-1])
        registry.check_function(".".join(name), function)
        registrations.add(kind, name, function)
    except Exception as error:
        if library and not library.failure:
            library.failure = error
        raise
    if not library:
        registrations.commit()


def _c_function(function: Callable[..., Any], *parameters: type, is_retained: bool = False) -> Any:
    """It writes its result or error, as a `KilnValue`, through a pointer before the parameters."""

    def call(out: int, *arguments: Any) -> None:
        made: set[int] = set()
        try:
            encoded = values.encode(function(*arguments), made)
        except BaseException as error:
            while made:
                values.release(made.pop())
            encoded = values.encode_error(error, made)
        if not is_retained:
            values.current_frame().update(made)
        ctypes.memmove(out, encoded, len(encoded))

    return ctypes.CFUNCTYPE(None, c_void_p, *parameters)(call)


# In the order of the header's `KilnHost`.
_FUNCTIONS = {
    "make_text": _c_function(_make_text, c_int32, c_void_p, c_size_t),
    "make_list": _c_function(values.read, c_void_p, c_size_t),
    "make_error": _c_function(_make_error, c_char_p, c_char_p),
    "make_object": _c_function(_make_object, c_char_p, c_void_p, c_void_p),
    "make_tensor": _c_function(_make_tensor, c_void_p, c_char_p, c_void_p, c_void_p),
    "make_function": _c_function(_make_function, c_char_p, c_char_p, *[c_void_p] * 4),
    "call": _c_function(_call, c_void_p, c_void_p, c_size_t),
    "get_global": _c_function(_get_global, c_char_p),
    "register_global": _c_function(functools.partial(_register, FUNCTION), c_char_p, c_void_p),
    "register_op": _c_function(
        functools.partial(_register, OPERATOR), c_char_p, c_char_p, c_void_p
    ),
    "retain": _c_function(_value_at, c_void_p, is_retained=True),
    "release": ctypes.CFUNCTYPE(None, c_uint64)(values.release),
}


class KilnHost(ctypes.Structure):
    _fields_ = (
        ("abi_version", c_uint32),
        ("is_exiting", c_uint32),
        *((name, type(function)) for name, function in _FUNCTIONS.items()),
    )


TABLE = KilnHost(abi.VERSION, 0, *_FUNCTIONS.values())
# A library's static destructors run after Python has ended. They still read the table, and it
# tells them to release nothing.
ctypes.pythonapi.Py_IncRef(ctypes.py_object(TABLE))
atexit.register(setattr, TABLE, "is_exiting", 1)
