"""Tensors that C and Python share without a copy."""

from __future__ import annotations

import ctypes
from typing import Any, Self

import numpy as np
import numpy.typing as npt

from tensorkiln.errors import ExtensionError, quoted
from tensorkiln.interop.ffi import abi
from tensorkiln.interop.ffi.failures import ArgumentError
from tensorkiln.interop.ffi.objects import Object, Payload, instance, registered_class
from tensorkiln.runtime import dlpack
from tensorkiln.runtime.artifact import register_dtypes

Array = npt.NDArray[Any]

_MAX_RANK = 64
_DTYPES = {
    (abi.TYPE_CODES[dtype.kind], 8 * dtype.itemsize, 1): dtype
    for dtype in map(np.dtype, "bhiqBHIQefdFD?")
}
_BFLOAT16 = dlpack.BFLOAT, 16, 1
TYPE_NAMES = frozenset(dtype.name for dtype in _DTYPES.values()) | {"bfloat16"}


class NDArray(Object):
    """A tensor that C has made, or a view of any array that speaks DLPack."""

    _array: Array

    def __new__(cls, source: Any) -> Self:
        made = instance(cls, None, None)
        made._array = view(source)
        return made

    @property
    def shape(self) -> tuple[int, ...]:
        return self._array.shape

    @property
    def ndim(self) -> int:
        return self._array.ndim

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._array.dtype

    def numpy(self) -> Array:
        """A view, which keeps the memory alive."""
        return self._array.view()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        if self.dtype in _DTYPES.values():
            return self._array.__dlpack__(**options)
        capsule = self._array.view(np.uint16).__dlpack__(**options)
        dlpack.relabel(capsule, dlpack.UNSIGNED, dlpack.BFLOAT)
        return capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return abi.CPU, 0

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.dtype}{list(self.shape)}>"


def view(source: Any) -> Array:
    """Any DLPack tensor as an array over the same memory."""
    if isinstance(source, NDArray):
        return source.numpy()
    try:
        array = np.asarray(source) if isinstance(source, np.ndarray) else dlpack.view(source)
    except BufferError as error:
        raise ArgumentError(
            f"this {type(source).__name__} cannot be shared as a DLPack tensor: {error}"
        ) from None
    if array.dtype not in _DTYPES.values() and array.dtype.name != "bfloat16":
        raise ArgumentError(f"a tensor cannot have type {array.dtype}; convert it with astype")
    if not array.flags.aligned or any(stride % array.itemsize for stride in array.strides):
        raise ArgumentError("the tensor is not aligned to its elements; pass a copy")
    return array


def describe(array: Array) -> abi.KilnTensor:
    """An array as C sees it. The result keeps its own shape and strides alive."""
    sizes = ctypes.c_int64 * array.ndim
    return abi.KilnTensor(
        data=array.ctypes.data,
        device_type=abi.CPU,
        ndim=array.ndim,
        code=abi.TYPE_CODES.get(array.dtype.kind, dlpack.BFLOAT),
        bits=8 * array.itemsize,
        lanes=1,
        shape=sizes(*array.shape),
        strides=sizes(*(stride // array.itemsize for stride in array.strides)),
    )


class _Memory:
    """The base of every array over a library's tensor, so that no view outlives its owner."""

    def __init__(self, interface: dict[str, Any], *owners: object) -> None:
        self.__array_interface__, self._owners = interface, owners


def adopt(tensor: abi.KilnTensor, type_key: bytes | None, payload: Payload) -> NDArray:
    """C's tensor, as the class that is registered for its type key."""
    cls = registered_class(type_key) or NDArray
    if not issubclass(cls, NDArray):
        raise ExtensionError(
            f"{quoted(abi.text(type_key))} is a tensor, so its class {cls.__name__} must derive"
            " from kiln.NDArray"
        )
    dtype, shape = _checked(tensor)
    if tensor.data:
        steps = tensor.strides[: len(shape)] if tensor.strides else None
        interface = {
            "version": 3,
            "data": (tensor.data + tensor.byte_offset, False),
            "typestr": f"|V{dtype.itemsize}",
            "shape": shape,
            "strides": tuple(step * dtype.itemsize for step in steps) if steps else None,
        }
        memory = _Memory(interface, payload)
    else:
        zeros = np.zeros(shape, f"V{dtype.itemsize}")
        memory = _Memory(zeros.__array_interface__, payload, zeros)
    made = instance(cls, type_key, payload)
    made._array = np.asarray(memory).view(dtype)  # the interface has no name for bfloat16
    return made


def _checked(tensor: abi.KilnTensor) -> tuple[np.dtype[Any], tuple[int, ...]]:
    element = tensor.code, tensor.bits, tensor.lanes
    if tensor.device_type != abi.CPU:
        problem = f"its device.type is {tensor.device_type}, but must be KILN_CPU"
    elif element not in _DTYPES and element != _BFLOAT16:
        problem = f"numpy has no type with the code, bits and lanes {element}"
    elif not 0 <= tensor.ndim <= _MAX_RANK:
        problem = f"its ndim is {tensor.ndim}, but must be from 0 to {_MAX_RANK}"
    elif tensor.ndim and not tensor.shape:
        problem = "its shape is NULL"
    elif min(shape := tuple(tensor.shape[: tensor.ndim] if tensor.ndim else ()), default=0) < 0:
        problem = f"its shape {list(shape)} has a negative size"
    elif element == _BFLOAT16:
        register_dtypes(["bfloat16"])
        return np.dtype("bfloat16"), shape
    else:
        return _DTYPES[element], shape
    raise ExtensionError(f"kiln_tensor cannot make this tensor: {problem}")
