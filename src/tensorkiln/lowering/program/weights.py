"""Lays out all constants in one block, packed as their kernels read them."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from tensorkiln.errors.internal import compiler_pass
from tensorkiln.ir import dtypes, interpret, scalar
from tensorkiln.ir.dtypes import Array
from tensorkiln.ir.tensor import Compute, Constant
from tensorkiln.lowering.kernel.passes import ALIGNMENT
from tensorkiln.runtime.artifact import aligned_buffer
from tensorkiln.schedule.trace import IndexMap

# In bytes. Most of the time for a smaller weight is spent in Python, which threads cannot share.
_SMALLEST_SHARED = 2**19


@dataclasses.dataclass(frozen=True)
class Packing:
    """How a constant is rearranged at compile time: `definition` computes the copy from it.

    The copy takes `count` elements. They lie in row-major order, or else at `offsets`.
    """

    definition: Compute
    count: int
    offsets: IndexMap | None

    def write(self, source: Array, place: Array) -> None:
        definition = self.definition
        arrays = dict.fromkeys(definition.inputs, source)
        if self.offsets is None:
            interpret.evaluate(definition, arrays, place.reshape([n.low for n in definition.shape]))
            return
        offset = scalar.cast(self.offsets.indices[0], "int64")
        where = Compute("offsets", "int64", definition.shape, self.offsets.axes, offset, ())
        place[:] = 0
        place[interpret.evaluate(where)] = interpret.evaluate(definition, arrays)


@dataclasses.dataclass(frozen=True)
class PackedWeight:
    constant: Constant
    packing: Packing


Item = Constant | PackedWeight


def _layout(item: Item) -> tuple[int, str, int]:
    """The number of elements, their type, and the bytes that they take with padding."""
    count, dtype = (
        (item.packing.count, item.packing.definition.dtype)
        if isinstance(item, PackedWeight)
        else (item.array.size, item.dtype)
    )
    size = count * dtypes.itemsize(dtype)
    return count, dtype, size + -size % ALIGNMENT


def _write(item: Item, place: Array, nodes: Iterable[str]) -> None:
    if isinstance(item, PackedWeight):
        with compiler_pass("pack_weights", nodes):
            item.packing.write(item.constant.array, place)
    else:
        place.reshape(item.array.shape)[...] = item.array


def lay_out_weights(
    items: Mapping[Item, Iterable[str]], threads: int
) -> tuple[Array, dict[Item, int]]:
    """The block, and each item's offset in it. Each item comes with the nodes that read it.

    Each value is written once, in its final place. Equal copies of a constant, as several ISA
    variants make, share a place; the memory that this leaves over is never touched.
    """
    layouts = {item: _layout(item) for item in items}
    block = aligned_buffer(sum(size for _, _, size in layouts.values()))
    offsets: dict[Item, int] = {}
    copies: dict[tuple[Constant, int], list[int]] = defaultdict(list)
    writes: dict[int, Future[None]] = {}
    end, writers = 0, ThreadPoolExecutor(threads)

    def words(start: int, size: int) -> Array:
        if start in writes:
            writes[start].result()
        return block[start : start + size].view("int64")

    try:
        for item, (count, dtype, size) in layouts.items():
            place: Array = np.ndarray(count, dtype, block, end)
            block[end + place.nbytes : end + size] = 0
            earlier = copies[item.constant if isinstance(item, PackedWeight) else item, size]
            if threads > 1 and size >= _SMALLEST_SHARED and not earlier:
                writes[end] = writers.submit(_write, item, place, items[item])
            else:
                _write(item, place, items[item])
            same = (at for at in earlier if np.array_equal(words(at, size), words(end, size)))
            offsets[item] = next(same, end)
            if offsets[item] == end:
                earlier.append(end)
                end += size
        for write in writes.values():
            write.result()
    finally:
        writers.shutdown(cancel_futures=True)
    return block[:end], offsets
