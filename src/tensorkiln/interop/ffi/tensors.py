"""Tensors that C and Python share without a copy."""

from __future__ import annotations

import ctypes
import types
from typing import Any, Self

import numpy as np

from tensorkiln.errors import ExtensionError, quoted
from tensorkiln.interop.ffi import abi
from tensorkiln.interop.ffi.failures import ArgumentError
from tensorkiln.interop.ffi.objects import Object, Payload, instance, registered_class
from tensorkiln.runtime import dlpack
from tensorkiln.runtime.artifact import Array
from tensorkiln.runtime.dlpack import DLTensor

_MAX_RANK = 64
TYPE_NAMES = frozenset(dtype.name for dtype in dlpack.DTYPES.values()) | {"bfloat16"}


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
        return dlpack.export(self._array, **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CPU, 0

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
    if array.dtype not in dlpack.DTYPES.values() and array.dtype.name != "bfloat16":
        raise ArgumentError(f"a tensor cannot have type {array.dtype}; convert it with astype")
    if not array.flags.aligned or any(stride % array.itemsize for stride in array.strides):
        raise ArgumentError("the tensor is not aligned to its elements; pass a copy")
    return array


def describe(array: Array) -> DLTensor:
    """An array as C sees it. The result keeps its own shape and strides alive."""
    sizes = ctypes.c_int64 * array.ndim
    return DLTensor(
        data=array.ctypes.data,
        device_type=dlpack.CPU,
        ndim=array.ndim,
        code=dlpack.TYPE_CODES.get(array.dtype.kind, dlpack.BFLOAT),
        bits=8 * array.itemsize,
        lanes=1,
        shape=sizes(*array.shape),
        strides=sizes(*(stride // array.itemsize for stride in array.strides)),
    )


def adopt(tensor: DLTensor, type_key: bytes | None, payload: Payload) -> NDArray:
    """C's tensor, as the class that is registered for its type key."""
    cls = registered_class(type_key) or NDArray
    if not issubclass(cls, NDArray):
        raise ExtensionError(
            f"{quoted(abi.text(type_key))} is a tensor, so its class {cls.__name__} must derive"
            " from kiln.NDArray"
        )
    try:
        shape, dtype = _checked_shape(tensor), tensor.dtype()
    except BufferError as error:
        raise ExtensionError(f"kiln_tensor cannot make this tensor: {error}") from None
    if tensor.data:
        steps = tensor.strides[: len(shape)] if tensor.strides else None
        interface = {
            "version": 3,
            "data": (tensor.data + tensor.byte_offset, False),
            "typestr": f"|V{dtype.itemsize}",
            "shape": shape,
            "strides": tuple(step * dtype.itemsize for step in steps) if steps else None,
        }
        zeros = None
    else:
        zeros = np.zeros(shape, f"V{dtype.itemsize}")
        interface = zeros.__array_interface__
    # This is the base of every view, so none outlives the memory's owner.
    memory = types.SimpleNamespace(__array_interface__=interface, owners=(payload, zeros))
    made = instance(cls, type_key, payload)
    made._array = np.asarray(memory).view(dtype)  # the interface has no name for bfloat16
    return made


def _checked_shape(tensor: DLTensor) -> tuple[int, ...]:
    if tensor.device_type != dlpack.CPU:
        raise BufferError(f"its device.type is {tensor.device_type}, but must be KILN_CPU")
    if not 0 <= tensor.ndim <= _MAX_RANK:
        raise BufferError(f"its ndim is {tensor.ndim}, but must be from 0 to {_MAX_RANK}")
    if tensor.ndim and not tensor.shape:
        raise BufferError("its shape is NULL")
    shape = tuple(tensor.shape[axis] for axis in range(tensor.ndim))
    if any(size < 0 for size in shape):
        raise BufferError(f"its shape {list(shape)} has a negative size")
    return shape
