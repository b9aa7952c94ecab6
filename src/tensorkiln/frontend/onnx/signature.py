"""A model's inputs, as the file declares them and the caller pins them, and its size labels."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensorkiln.errors import InputError, ModelError, UnsupportedError, quoted
from tensorkiln.errors.internal import call_user_code
from tensorkiln.frontend.onnx.package import protos
from tensorkiln.frontend.onnx.tensors import element_type
from tensorkiln.graph.builder import size_variable
from tensorkiln.graph.pinning import ANY_RANK
from tensorkiln.ir.dtypes import Array
from tensorkiln.ir.expr import MAX_SIZE
from tensorkiln.runtime.artifact import TensorInfo
from tensorkiln.te.expr import Size

# A fixed size, or a label, which is empty if the file gives none.
Dimension = int | str

# Words, which may hold dots and colons. Anything else is an expression, or a mark for "unknown".
_NAME = re.compile(r"[^\W\d][\w.:]*( [\w.:]+)*")
_UNKNOWN = ("None", "none", "unknown")


def declared_shape(info: protos.ValueInfoProto) -> list[Dimension] | None:
    if not info.type.tensor_type.HasField("shape"):
        return None
    return [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else str(dim.dim_param)
        for dim in info.type.tensor_type.shape.dim
    ]


def declared_type(info: protos.ValueInfoProto) -> str:
    what = f"input {quoted(info.name)}"
    kind = info.type.WhichOneof("value")
    if kind not in (None, "tensor_type"):
        raise UnsupportedError(
            f"{what} has the {kind.replace('_', ' ')}, which is not supported;"
            " export the model with tensors as its inputs"
        )
    return element_type(info.type.tensor_type.elem_type, what)


def declared_output(info: protos.ValueInfoProto) -> TensorInfo:
    """What the file claims. A type that it leaves out is "unknown"."""
    code = info.type.tensor_type.elem_type
    dtype = element_type(code, f"output {quoted(info.name)}") if code else "unknown"
    shape = tuple(size if size != "" else "?" for size in declared_shape(info) or ())
    return TensorInfo(str(info.name), dtype, shape)


def check_names(argument: str, given: object, inputs: Sequence[str]) -> Mapping[str, Any]:
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise InputError(f"{argument} must be a dict by input name, not {type(given).__name__}")
    for name in given:
        if name not in inputs:
            raise InputError(
                f"{argument} names {quoted(name)}, which is no input; the inputs are"
                f" {', '.join(map(quoted, inputs)) or 'none'}"
            )
    return given


def input_shape(info: protos.ValueInfoProto, wanted: Any, argument: str) -> list[Dimension]:
    """The declared shape, with the caller's entries in place of the file's, or `ANY_RANK`."""
    name, declared = quoted(info.name), declared_shape(info)
    if wanted is None:
        if declared is None:
            return list(ANY_RANK)
        if any(isinstance(size, int) and size > MAX_SIZE for size in declared):
            raise ModelError(f"input {name} has the impossible shape {declared}")
        return declared
    if isinstance(wanted, np.ndarray):
        wanted = wanted.tolist()
    if not isinstance(wanted, Sequence) or isinstance(wanted, str | bytes):
        raise InputError(f"the shape of {name} must be a sequence of sizes, not {wanted!r}")
    if declared is not None and len(wanted) != len(declared):
        raise InputError(
            f"input {name} has {len(declared)} axes, {declared}, but {argument} gives {len(wanted)}"
        )
    shape: list[Dimension] = []
    for axis, (entry, own) in enumerate(zip(wanted, declared or [""] * len(wanted))):
        what = f"axis {axis} of input {name}"
        if entry is None or isinstance(entry, str):
            shape.append(own if entry is None else entry)
        elif isinstance(entry, bool) or not isinstance(entry, int | np.integer):
            raise InputError(f"{what} takes an integer, a label or None, not {entry!r}")
        elif not 0 <= int(entry) <= MAX_SIZE:
            raise InputError(f"{what} cannot have size {entry}; use None to leave it dynamic")
        elif isinstance(own, int) and entry != own:
            raise InputError(f"{what} is fixed at {own} in the file, but {argument} gives {entry}")
        else:
            shape.append(int(entry))
    return shape


def usable_label(label: str) -> bool:
    return bool(_NAME.fullmatch(label)) and label not in _UNKNOWN


def input_sizes(
    name: str, shape: Sequence[Dimension], hints: Sequence[int], assumes: bool = True
) -> list[Size]:
    """A size without a usable label is called `name[axis]`, which no usable label can be.

    Files reuse labels for sizes that differ, so that they are equal is an assumption.
    """

    def size(axis: int, label: str) -> Size:
        usable = assumes and usable_label(label)
        return size_variable(label if usable else f"{name}[{axis}]", assumes, hints[axis])

    return [dim if isinstance(dim, int) else size(axis, dim) for axis, dim in enumerate(shape)]


def pinned_value(info: protos.ValueInfoProto, value: Any, shape: Any) -> Array:
    """A private copy of a caller's value. Python's numbers take the input's type if they fit."""
    dtype, what = np.dtype(declared_type(info)), f"the constant for input {quoted(info.name)}"
    try:
        given = call_user_code(np.asarray, value)
    except (TypeError, ValueError) as error:
        raise InputError(f"{what} is no array: {error}") from None
    if isinstance(value, np.ndarray | np.generic):
        fits = given.dtype.name == dtype.name
    elif given.dtype.kind in "iu" and dtype.kind in "iu":
        fits = bool((given.astype(dtype) == given).all())
    else:
        fits = not given.size or given.dtype.kind in (
            "iuf" if "float" in dtype.name else dtype.kind
        )
    if not fits:
        raise InputError(f"{what} must fit type {dtype}, but is {given.dtype}; convert it")
    input_shape(info, given.shape, "constants")
    if shape is not None:
        pinned = input_shape(info, shape, "shapes")
        if len(pinned) != given.ndim or any(
            isinstance(a, int) and a != b for a, b in zip(pinned, given.shape)
        ):
            raise InputError(f"{what} has shape {given.shape}, but shapes gives {tuple(pinned)}")
    return np.array(given, dtype, order="C")


def labels(declared: Sequence[Dimension], sizes: Sequence[Size]) -> tuple[Dimension, ...]:
    """The file's names for the dynamic sizes, and the numbers for the fixed ones."""
    return tuple(
        size if isinstance(size, int) else label if label and isinstance(label, str) else str(size)
        for label, size in zip(declared, sizes)
    )
