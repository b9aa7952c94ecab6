"""C's functions and closures, as Python calls them."""

import ctypes
import inspect
from typing import Any, NoReturn

from tensorkiln.errors import ExtensionError
from tensorkiln.interop.ffi import abi, signatures, values
from tensorkiln.interop.ffi.failures import ArgumentError
from tensorkiln.interop.ffi.objects import Payload

_Result = ctypes.c_char * abi.VALUE.size


class ExtensionFunction:
    """The call is made without the GIL."""

    def __init__(self, name: str, signature: str, invoke: int, body: int, data: Payload) -> None:
        self.__name__, self._signature = name, signatures.parse(signature)
        self._invoke, self._body, self._data = abi.Invoke(invoke), body, data

    @property
    def __signature__(self) -> inspect.Signature:
        return self._signature.python

    def __call__(self, /, *given: Any, **keywords: Any) -> Any:
        with values.Frame() as frame:
            try:
                arguments = self._signature.arguments(given, keywords)
                encoded = b"".join([values.encode(value, frame) for value in arguments])
            except ArgumentError as error:
                raise ArgumentError(f"{self.__name__}({self._signature.text}): {error}") from None
            result = _Result()
            self._invoke(result, self._body, self._data.pointer, encoded, len(arguments))
            return values.decode(result)

    def __reduce__(self) -> NoReturn:
        raise ExtensionError(f"cannot copy or pickle {self!r}; look it up by its name instead")

    def __repr__(self) -> str:
        return f"<C function {self.__name__}({self._signature.text})>"
