"""All that the compiler hands to the runtime: code, weights and a signature."""

import dataclasses
from typing import Any

import numpy as np
import numpy.typing as npt

from tensorkiln.runtime import abi

Array = npt.NDArray[Any]


@dataclasses.dataclass(frozen=True)
class TensorInfo:
    """An input or an output. A size that varies is given by its name."""

    name: str
    dtype: str
    shape: tuple[int | str, ...]


@dataclasses.dataclass(frozen=True)
class Site:
    """A place where a run can fail. `message` holds `{0}`, `{1}`, ... for the details.

    `sizes` lists the input axes, as (input, axis), that the failed condition is about. A site
    that is `anonymous` is in a kernel that serves many nodes, and the failed step names them.
    """

    message: str
    sizes: tuple[tuple[int, int], ...] = ()
    anonymous: bool = False


@dataclasses.dataclass(frozen=True)
class Step:
    """One kernel call, which does the work of the user's `nodes`."""

    kernel: str
    nodes: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Artifact:
    """`static_outputs` has each output's shape if no input can change it."""

    target: str
    code: tuple[bytes, ...]
    pool_code: bytes
    weights: Array
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    static_outputs: tuple[tuple[int, ...] | None, ...]
    sites: tuple[Site, ...]
    steps: tuple[Step, ...]
    metadata: dict[str, str]


def aligned_buffer(size: int) -> Array:
    """Uninitialised bytes that start on a cache line."""
    raw = np.empty(size + abi.CACHE_LINE, np.uint8)
    start = -raw.ctypes.data % abi.CACHE_LINE
    return raw[start : start + size]
