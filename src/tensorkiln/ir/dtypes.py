"""Element types, under numpy's names."""

from typing import Any

import numpy as np
import numpy.typing as npt

from tensorkiln.errors import UnsupportedError
from tensorkiln.runtime.artifact import register_dtypes

Array = npt.NDArray[Any]

# Sizes and positions. Unlike int64 data they are taken never to wrap, so algebra holds for them.
INDEX = "index"
BOOL = "bool"
SIGNED = ("int8", "int16", "int32", "int64")
UNSIGNED = ("uint8", "uint16", "uint32", "uint64")
FLOATS = ("float32", "float64")
# These are only stored: arithmetic on them is done in float32, and rounded.
HALVES = ("float16", "bfloat16")
STORABLE = (BOOL, *SIGNED, *UNSIGNED, *FLOATS, *HALVES)

_BYTES = {name: 2 if name in HALVES else np.dtype(name).itemsize for name in STORABLE} | {INDEX: 8}
_RANGES = {name: (int(np.iinfo(name).min), int(np.iinfo(name).max)) for name in SIGNED + UNSIGNED}
_RANGES |= {BOOL: (0, 1), INDEX: _RANGES["int64"]}


def parse(dtype: Any) -> str:
    """The name of anything that numpy takes for a type."""
    if isinstance(dtype, str):
        register_dtypes([dtype])
        if dtype in STORABLE:
            return str(dtype)
    try:
        name = np.dtype(dtype).name if dtype is not None else "None"
    except (TypeError, ValueError):
        name = str(dtype)
    if name not in STORABLE:
        raise UnsupportedError(f"type {name} is not supported; use one of {', '.join(STORABLE)}")
    return name


def stored(dtype: str) -> str:
    """The type that holds a value of this type in memory."""
    return "int64" if dtype == INDEX else dtype


def computed(dtype: str) -> str:
    """The type in which arithmetic on this one is done."""
    return "float32" if dtype in HALVES else dtype


def itemsize(dtype: str) -> int:
    return _BYTES[dtype]


def bits(dtype: str) -> int:
    return 8 * _BYTES[dtype]


def is_float(dtype: str) -> bool:
    return dtype in FLOATS or dtype in HALVES


def is_integer(dtype: str) -> bool:
    return dtype != BOOL and not is_float(dtype)


def is_signed(dtype: str) -> bool:
    return dtype in SIGNED or dtype == INDEX


def integer_range(dtype: str) -> tuple[int, int]:
    return _RANGES[dtype]


def lowest(dtype: str) -> float:
    return -np.inf if is_float(dtype) else _RANGES[dtype][0]


def highest(dtype: str) -> float:
    return np.inf if is_float(dtype) else _RANGES[dtype][1]
