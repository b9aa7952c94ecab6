"""The table of functions that a library is given. None lets an exception escape into C."""

from __future__ import annotations

import atexit
import contextvars
import ctypes
import dataclasses
from collections.abc import Callable
from typing import Any

from tensorkiln.errors import ExtensionError, quoted
from tensorkiln.interop.ffi import abi, registry, tensors, values
from tensorkiln.interop.ffi.abi import text
from tensorkiln.interop.ffi.failures import ArgumentError, exception
from tensorkiln.interop.ffi.functions import Function
from tensorkiln.interop.ffi.objects import Object, Payload, instance, registered_class
from tensorkiln.runtime.extensions import FUNCTION, OPERATOR, Registrations


@dataclasses.dataclass
class Loading:
    """A library whose init is running. A failed registration counts even if init ignores it."""

    registrations: Registrations
    failure: Exception | None = None


loading: contextvars.ContextVar[Loading | None] = contextvars.ContextVar("loading", default=None)


def _one(address: int) -> Any:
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
    return tensors.adopt(abi.KilnTensor.from_address(tensor), type_key or None, payload)


def _make_function(
    name: bytes | None,
    signature: bytes | None,
    invoke: int,
    body: int | None,
    data: int | None,
    destroy: int | None,
) -> Function:
    payload = Payload(data, destroy)
    try:
        if not body or signature is None:
            raise ExtensionError('it needs a body and a signature; "any..." takes everything')
        return Function(text(name), text(signature), invoke, body, payload)
    except ExtensionError as error:
        raise ExtensionError(f"cannot make the function {quoted(text(name))}: {error}") from None


def _call(function: int, arguments: int | None, count: int) -> Any:
    callee, given = _one(function), values.read(arguments, count)
    if not callable(callee):
        raise ArgumentError(f"kiln_call needs a function, not a {type(callee).__name__}")
    return callee(*given)


def _get_global(name: bytes | None) -> Any:
    library = loading.get()
    staged = library.registrations.staged(FUNCTION, (text(name),)) if library else None
    return registry.get_global_func(text(name)) if staged is None else staged


def _register(kind: str, name: tuple[str, ...], address: int) -> None:
    library = loading.get()
    registrations = library.registrations if library else Registrations("a C library")
    try:
        function = _one(address)
        registry.check_function(".".join(name), function)
        registrations.add(kind, name, function)
    except Exception as error:
        if library and not library.failure:
            library.failure = error
        raise
    if not library:
        registrations.commit()


def _answering(function: Callable[..., Any], lasting: bool = False) -> Callable[..., None]:
    def answer(out: int, *arguments: Any) -> None:
        made: set[int] = set()
        try:
            encoded = values.encode(function(*arguments), made)
        except BaseException as error:
            while made:
                values.release(made.pop())
            encoded = values.encode_error(error, made)
        if not lasting:
            values.current_frame().update(made)
        ctypes.memmove(out, encoded, len(encoded))

    return answer


_FUNCTIONS: dict[str, Callable[..., None]] = {
    "make_text": _answering(_make_text),
    "make_list": _answering(values.read),
    "make_error": _answering(_make_error),
    "make_object": _answering(_make_object),
    "make_tensor": _answering(_make_tensor),
    "make_function": _answering(_make_function),
    "call": _answering(_call),
    "get_global": _answering(_get_global),
    "register_global": _answering(lambda name, at: _register(FUNCTION, (text(name),), at)),
    "register_op": _answering(lambda d, name, at: _register(OPERATOR, (text(d), text(name)), at)),
    "retain": _answering(_one, lasting=True),
    "release": values.release,
}

TABLE = abi.Host(abi.VERSION, 0, *(c(_FUNCTIONS[name]) for name, c in abi.HOST_FUNCTIONS.items()))
# A library's static destructors run after Python has ended. They still read the table, and it
# tells them to release nothing.
ctypes.pythonapi.Py_IncRef(ctypes.py_object(TABLE))
atexit.register(setattr, TABLE, "is_exiting", 1)
