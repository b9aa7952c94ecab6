"""Callers' tensors that lie on a device, as the runtime sees them for the length of a call."""

from __future__ import annotations

import math
import types
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorkiln.runtime.artifact import Array
from tensorkiln.runtime.gpu.device import Device, DeviceBlock, Mark, Stream

STRIDED = "it is not contiguous in row-major order; pass a contiguous copy"


class DeviceTensor:
    """Contiguous, and ready in its `stream`. It has enough of an array's attributes for the checks.

    `value` is the caller's object, and `owner` what must be kept while work uses the memory.
    """

    flags = types.SimpleNamespace(c_contiguous=True, carray=True, writeable=True)
    # Of a call's tensors, one with the highest decides the stream and the class of the outputs.
    precedence = 0

    def __init__(
        self,
        device: Device,
        stream: Stream,
        address: int,
        shape: Sequence[int],
        dtype: np.dtype[Any],
        value: Any,
        owner: object,
    ) -> None:
        self.device, self.stream, self.address = device, stream, address
        self.shape, self.dtype, self.value, self.owner = tuple(shape), dtype, value, owner
        self.ndim, self.size = len(shape), math.prod(shape)
        self.nbytes = self.size * dtype.itemsize

    def like(
        self, shape: Sequence[int], dtype: np.dtype[Any], blocks: list[DeviceBlock]
    ) -> DeviceTensor:
        """A new tensor of the same library. `blocks` are those of this output's earlier runs."""
        raise NotImplementedError

    def written(self, mark: Mark) -> None:
        """Learn where in the stream the content is complete."""

    def numpy(self) -> Array:
        array = np.empty(self.shape, self.dtype)
        with self.device:
            if self.nbytes:
                self.device.download(self.stream, array, self.address)
            self.device.wait(self.stream)
        return array
