"""DLPack: its tensor structure and types, and numpy arrays to and from its capsules."""

import ctypes
import sys
from typing import Any

import numpy as np

from tensorkiln.runtime.artifact import Array, register_dtypes

UNSIGNED, BFLOAT = 1, 4
# DLPack's type codes by numpy's kinds, and numpy's types by DLPack's code, bits and lanes.
TYPE_CODES = {"i": 0, "u": UNSIGNED, "f": 2, "c": 5, "b": 6}
DTYPES = {(TYPE_CODES[x.kind], 8 * x.itemsize, 1): x for x in map(np.dtype, "bhiqBHIQefdFD?")}
CPU = 1
# Memory on a CUDA device, and memory that CUDA moves there when it is used.
CUDA, CUDA_DEVICES = 2, (2, 13)
# The CPU, and main memory that CUDA or ROCm has pinned.
_HOST_DEVICES = (CPU, 3, 11)
_DEVICE_NAMES = {2: "CUDA", 4: "OpenCL", 7: "Vulkan", 8: "Metal", 10: "ROCm", 14: "oneAPI"}
# Where the tensor lies in what each kind of capsule points to. Flags come just before it.
_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}
_READ_ONLY, _COPIED = 1, 2

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )

    def dtype(self) -> np.dtype[Any]:
        element = self.code, self.bits, self.lanes
        if element == (BFLOAT, 16, 1):
            register_dtypes(["bfloat16"])
            return np.dtype("bfloat16")
        if element not in DTYPES:
            raise BufferError(f"numpy has no type with the code, bits and lanes {element}")
        return DTYPES[element]


def described(capsule: object) -> tuple[DLTensor, bool]:
    """The tensor in a capsule, and whether its owner would see what is written to it."""
    name = _capsule_name(capsule)
    if name not in _OFFSETS:
        raise BufferError("its __dlpack__ gives no DLPack capsule")
    start = _capsule_pointer(capsule, name) + _OFFSETS[name]
    flags = ctypes.c_uint64.from_address(start - 8).value if _OFFSETS[name] else 0
    return DLTensor.from_address(start), not flags & (_READ_ONLY | _COPIED)


def relabel(capsule: object, old: int, new: int) -> bool:
    """Change the code of a 16-bit type, if it is `old`. numpy itself knows no bfloat16."""
    if _capsule_name(capsule) not in _OFFSETS:
        return False
    tensor = described(capsule)[0]
    if (tensor.code, tensor.bits) != (old, 16):
        return False
    tensor.code = new
    return True


def export(array: Array, **options: Any) -> Any:
    """`array.__dlpack__`, which also takes bfloat16."""
    if array.dtype.kind in TYPE_CODES:
        return array.__dlpack__(**options)
    capsule = array.view(np.uint16).__dlpack__(**options)
    relabel(capsule, UNSIGNED, BFLOAT)
    return capsule


class _Bits:
    """Exports a bfloat16 tensor as uint16, and any other as it is."""

    def __init__(self, source: Any) -> None:
        self._source, self.is_bfloat16 = source, False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._source.__dlpack__(**options)
        self.is_bfloat16 = relabel(capsule, BFLOAT, UNSIGNED)
        return capsule


def view(source: Any) -> Array:
    """Raises BufferError, with the reason, if the memory cannot be shared."""
    try:
        if _is_plain_torch(source):
            array: Array = source.numpy()  # the same memory, at a fifth of the cost
            return array
        if hasattr(source, "__dlpack_device__"):
            _require_host(*source.__dlpack_device__())
        # torch exports no tensor that has a gradient, and drops a negation that is still pending.
        if getattr(source, "requires_grad", False):
            source = source.detach()
        if hasattr(source, "is_neg") and source.is_neg():
            raise BufferError("its negation is pending; call .resolve_neg() first")
        bits: Any = _Bits(source)
        array = np.from_dlpack(bits)
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise BufferError(str(error)) from None
    if bits.is_bfloat16:
        register_dtypes(["bfloat16"])
        return array.view("bfloat16")
    return array


def _is_plain_torch(source: Any) -> bool:
    torch: Any = sys.modules.get("torch")
    return (
        type(source) is getattr(torch, "Tensor", None)
        and source.is_cpu
        and not source.requires_grad
        and source.dtype is not torch.bfloat16
    )


def _require_host(kind: int, number: int) -> None:
    if kind not in _HOST_DEVICES:
        name = _DEVICE_NAMES.get(kind, f"type {int(kind)}")
        raise BufferError(f"it is on another device ({name}, number {number}); move it to the CPU")
