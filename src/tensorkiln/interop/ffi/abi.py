"""The layouts that `include/tensorkiln.h` declares. `KilnTensor` is `dlpack.DLTensor`."""

import ctypes
import enum
import struct
from ctypes import c_char_p, c_size_t, c_uint32, c_void_p

VERSION = 1
ENTRY_POINT = "kiln_extension"


class Kind(enum.IntEnum):
    NONE = 0
    BOOL = 1
    INT = 2
    FLOAT = 3
    STR = 4
    BYTES = 5
    LIST = 6
    TENSOR = 7
    OBJECT = 8
    FUNCTION = 9
    NODE = 10
    ERROR = 11


# KilnValue: kind, read_only, handle, size, type_key, data, and the union.
VALUE = struct.Struct("iiQNPPq")
REAL_VALUE = struct.Struct("iiQNPPd")


class KilnExtension(ctypes.Structure):
    _fields_ = (
        ("abi_version", c_uint32),
        ("name", c_char_p),
        ("invoke", c_void_p),
        ("init", c_void_p),
    )


EntryPoint = ctypes.CFUNCTYPE(c_void_p, c_void_p)
Invoke = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_void_p, c_void_p, c_size_t)
Destroy = ctypes.CFUNCTYPE(None, c_void_p)


def address_of(content: bytes) -> int:
    return ctypes.cast(ctypes.c_char_p(content), c_void_p).value or 0


def text(content: bytes | None) -> str:
    """A name or a message from C, where NULL is as good as empty."""
    return (content or b"").decode(errors="replace")
