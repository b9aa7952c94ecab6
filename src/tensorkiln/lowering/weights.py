"""Lays out all constants in one block, packed as their kernels read them."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterable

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


Item = Constant | Packed


def _layout(item: Item) -> tuple[list[int], str, int]:
    tensor = item.definition if isinstance(item, Packed) else item
    shape = [extent.low for extent in tensor.shape]
    size = math.prod(shape) * dtypes.itemsize(tensor.dtype)
    return shape, tensor.dtype, size + -size % ALIGNMENT


def lay_out_weights(items: Iterable[Item]) -> tuple[Array, dict[Item, int]]:
    """The block, and each item's offset in it.

    Each value is written once, where it stays. Copies of one constant that come out the same, as
    they do for several levels of a target, share a place; the room left over is never touched.
    """
    layouts = {item: _layout(item) for item in items}
    block = aligned_buffer(sum(size for _, _, size in layouts.values()))
    offsets: dict[Item, int] = {}
    copies: dict[tuple[Constant, int], list[int]] = defaultdict(list)
    end = 0
    for item, (shape, dtype, size) in layouts.items():
        place: Array = np.ndarray(shape, dtype, block, end)
        block[end + place.nbytes : end + size] = 0
        if isinstance(item, Packed):
            arrays = dict.fromkeys(item.definition.inputs, item.constant.array)
            interpret.evaluate(item.definition, arrays, place)
        else:
            place[...] = item.array
        earlier = copies[item.constant if isinstance(item, Packed) else item, size]
        new = block[end : end + size].view("int64")
        same = (at for at in earlier if np.array_equal(block[at : at + size].view("int64"), new))
        offsets[item] = next(same, end)
        if offsets[item] == end:
            earlier.append(end)
            end += size
    return block[:end], offsets
