"""Arrow's columns as numpy arrays, and back."""

import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from tensorkiln.errors import InputError, quoted
from tensorkiln.runtime.artifact import Array
from tensorkiln.tools.distributed.predictor import has_nulls, ragged

_LISTS = (
    pa.ListType,
    pa.LargeListType,
    pa.FixedSizeListType,
    pa.ListViewType,
    pa.LargeListViewType,
)
_RAY_TENSORS = (b"ray.data.arrow_tensor", b"ray.data.arrow_tensor_v2")


def to_numpy(column: Any, field: Any) -> Array:
    """Scalars, lists to any depth, or the tensors of Arrow or Ray."""
    name, shape = field.name, [len(column)]
    tensor_shape, permutation = _tensor_layout(field)
    while True:
        if column.null_count:
            raise has_nulls(name)
        if isinstance(column, pa.ExtensionArray):
            column = column.storage
        elif isinstance(column, pa.DictionaryArray):
            column = column.dictionary_decode()
        elif isinstance(column.type, _LISTS):
            lengths = column.value_lengths().to_numpy()
            if (lengths != lengths[:1]).any():
                raise ragged(name)
            shape.append(int(lengths[0]) if len(lengths) else 0)
            column = column.flatten()
        elif isinstance(column, pa.StructArray) and _names(column.type) == ["data", "shape"]:
            # A tensor with a shape for each row.
            shapes = to_numpy(column.field("shape"), pa.field(name, pa.null()))
            if (shapes != shapes[:1]).any():
                raise ragged(name)
            column, tensor_shape = column.field("data"), [n for n in shapes[0] if n >= 0]
        else:
            break
    kinds = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean)
    if not any(is_kind(column.type) for is_kind in kinds):
        raise InputError(f"column {quoted(name)} holds {column.type}, and a model takes numbers")
    array: Array = column.to_numpy(zero_copy_only=False)
    array = array.reshape(shape if tensor_shape is None else [shape[0], *tensor_shape])
    return array.transpose(0, *(axis + 1 for axis in permutation)) if permutation else array


def _names(struct: Any) -> list[str]:
    return [field.name for field in struct]


def _tensor_layout(field: Any) -> tuple[Sequence[int] | None, Sequence[int] | None]:
    if isinstance(field.type, pa.BaseExtensionType):
        shape = getattr(field.type, "shape", None)
        return shape, getattr(field.type, "permutation", None)
    # Until Ray Data is imported, Arrow does not know its types, and leaves them as a note.
    notes = field.metadata or {}
    if notes.get(b"ARROW:extension:name") in _RAY_TENSORS:
        return json.loads(notes[b"ARROW:extension:metadata"]), None
    return None, None


def from_numpy(array: Array, row_shape: Sequence[int | str]) -> Any:
    """Nested lists, which any reader knows. They have a fixed size where `row_shape` has."""
    column = pa.array(array.astype(array.dtype.newbyteorder("="), copy=False).ravel())
    for axis in range(array.ndim - 1, 0, -1):
        size = array.shape[axis]
        if size and isinstance(row_shape[axis - 1], int):
            column = pa.FixedSizeListArray.from_arrays(column, size)
        else:
            offsets = np.arange(math.prod(array.shape[:axis]) + 1) * size
            column = pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), column)
    return column
