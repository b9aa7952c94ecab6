"""Lays out all constants in one block, packed as their kernels read them."""

import dataclasses
import math
from collections.abc import Hashable

import numpy as np

from tensorkiln.ir import dtypes, interpret
from tensorkiln.ir.dtypes import Array
from tensorkiln.ir.tensor import Compute, Constant
from tensorkiln.lowering.passes import ALIGNMENT
from tensorkiln.runtime.artifact import aligned_buffer


@dataclasses.dataclass(frozen=True)
class Packed:
    """A constant as `definition` rearranges it; the definition's one input stands for it."""

    constant: Constant
    definition: Compute


class Weights:
    """Places come first and values last, so that each value is written once, where it stays."""

    def __init__(self) -> None:
        self._offsets: dict[Hashable, int] = {}
        self._items: list[tuple[int, Constant | Packed]] = []
        self._size = 0

    def place(self, item: Constant | Packed) -> int:
        if item not in self._offsets:
            tensor = item.definition if isinstance(item, Packed) else item
            size = math.prod(extent.low for extent in tensor.shape) * dtypes.itemsize(tensor.dtype)
            self._offsets[item] = self._size
            self._items.append((self._size, item))
            self._size += size + -size % ALIGNMENT
        return self._offsets[item]

    def fill(self) -> Array:
        block = aligned_buffer(self._size)
        ends = [offset for offset, _ in self._items[1:]] + [self._size]
        for (offset, item), end in zip(self._items, ends):
            tensor = item.definition if isinstance(item, Packed) else item
            shape = [extent.low for extent in tensor.shape]
            place: Array = np.ndarray(shape, tensor.dtype, block, offset)
            block[offset + place.nbytes : end] = 0
            if isinstance(item, Packed):
                arrays = dict.fromkeys(item.definition.inputs, item.constant.array)
                interpret.evaluate(item.definition, arrays, place)
            else:
                place[...] = item.array
        return block
