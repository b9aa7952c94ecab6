"""The layouts that `include/tensorkiln.h` declares."""

import ctypes
import enum
import struct
from ctypes import c_char_p, c_int32, c_size_t, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p

VERSION = 1
ENTRY_POINT = "kiln_extension"
CPU = 1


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

# DLPack's type codes, by numpy's kinds.
TYPE_CODES = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}


class KilnTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", c_uint64),
    )


class Extension(ctypes.Structure):
    _fields_ = (
        ("abi_version", c_uint32),
        ("name", c_char_p),
        ("invoke", c_void_p),
        ("init", c_void_p),
    )


EntryPoint = ctypes.CFUNCTYPE(c_void_p, c_void_p)
Invoke = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_void_p, c_void_p, c_size_t)
Destroy = ctypes.CFUNCTYPE(None, c_void_p)


def _answering(*parameters: type) -> type:
    return ctypes.CFUNCTYPE(None, c_void_p, *parameters)


HOST_FUNCTIONS = {
    "make_text": _answering(c_int32, c_void_p, c_size_t),
    "make_list": _answering(c_void_p, c_size_t),
    "make_error": _answering(c_char_p, c_char_p),
    "make_object": _answering(c_char_p, c_void_p, c_void_p),
    "make_tensor": _answering(c_void_p, c_char_p, c_void_p, c_void_p),
    "make_function": _answering(c_char_p, c_char_p, c_void_p, c_void_p, c_void_p, c_void_p),
    "call": _answering(c_void_p, c_void_p, c_size_t),
    "get_global": _answering(c_char_p),
    "register_global": _answering(c_char_p, c_void_p),
    "register_op": _answering(c_char_p, c_char_p, c_void_p),
    "retain": _answering(c_void_p),
    "release": ctypes.CFUNCTYPE(None, c_uint64),
}


class Host(ctypes.Structure):
    _fields_ = (("abi_version", c_uint32), ("is_exiting", c_uint32), *HOST_FUNCTIONS.items())


def address_of(content: bytes) -> int:
    return ctypes.cast(ctypes.c_char_p(content), c_void_p).value or 0


def text(content: bytes | None) -> str:
    """A name or a message from C, where NULL is as good as empty."""
    return (content or b"").decode(errors="replace")
