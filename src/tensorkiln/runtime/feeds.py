"""Turns what a caller passes into the arrays that generated code reads."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensorkiln.errors import InputError, quoted
from tensorkiln.runtime.artifact import Array, TensorInfo


def describe(tensor: TensorInfo) -> str:
    return f"{quoted(tensor.name)}: {tensor.dtype}[{', '.join(map(str, tensor.shape))}]"


def expected(inputs: Sequence[TensorInfo]) -> str:
    return f"the inputs are {', '.join(map(describe, inputs))}" if inputs else "there are no inputs"


def in_order(feed: Mapping[str, Any], inputs: Sequence[TensorInfo]) -> list[Any]:
    """A feed's values, in the order of the inputs."""
    if not isinstance(feed, Mapping):
        raise InputError(f"run takes a dict from names to arrays; {expected(inputs)}")
    if len(feed) == len(inputs) and all(tensor.name in feed for tensor in inputs):
        return [feed[tensor.name] for tensor in inputs]
    names = [tensor.name for tensor in inputs]
    faults = [f"input {quoted(name)} is missing" for name in names if name not in feed]
    faults += [f"there is no input {quoted(name)}" for name in feed if name not in names]
    raise InputError(f"{', and '.join(faults)}; {expected(inputs)}")


def _from_python(value: Any, tensor: TensorInfo) -> Array:
    """Python's numbers and lists have no type of their own: they take the input's, if they fit."""
    try:
        array = np.asarray(value)
        kinds = "biuf" if "float" in tensor.dtype else "b" if tensor.dtype == "bool" else "biu"
        if array.size == 0 or array.dtype.kind in kinds:
            return np.array(value, tensor.dtype)
    except (ValueError, OverflowError):
        pass
    raise InputError(f"cannot take this {type(value).__name__} for input {describe(tensor)}")


def as_array(value: Any, tensor: TensorInfo) -> Array:
    """A contiguous, aligned array of the input's type and rank; a copy only if need be."""
    if type(value) is np.ndarray:
        array = value
    elif hasattr(value, "dtype"):
        try:
            array = np.asarray(value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"cannot read input {quoted(tensor.name)}: {error}") from None
    else:
        array = _from_python(value, tensor)
    if array.dtype != tensor.dtype:
        if array.dtype.name != tensor.dtype:
            raise InputError(
                f"input {quoted(tensor.name)} must be {tensor.dtype}, not {array.dtype.name};"
                f' convert it with .astype("{tensor.dtype}")'
            )
        array = array.astype(tensor.dtype)  # the other byte order
    if array.ndim != len(tensor.shape):
        raise InputError(f"an array of shape {list(array.shape)} does not fit {describe(tensor)}")
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else np.array(array, order="C")
