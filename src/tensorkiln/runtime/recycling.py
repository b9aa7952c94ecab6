"""Memory for large outputs. Fresh pages cost a fault each, which can outweigh the arithmetic."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorkiln.runtime.abi import CACHE_LINE
from tensorkiln.runtime.artifact import Array
from tensorkiln.runtime.buffers import address

SMALLEST, _LARGEST = 2**16, 2**28
# One that the caller still holds, one that it passes back as an input, and one to write.
_KEPT_BLOCKS = 3
_MOST_SLACK = 2


def _references(blocks: list[Array], position: int) -> int:
    return sys.getrefcount(blocks[position])


_UNUSED = _references([np.empty(0)], 0)


def recycled(blocks: list[Array], shape: Sequence[int], dtype: np.dtype[Any], size: int) -> Array:
    """An array of `size` bytes, in one of an output's `blocks` that nothing else refers to.

    Every view of the array, however it was made, keeps a reference to the block.
    """
    if not SMALLEST <= size <= _LARGEST:
        blocks.clear()
        return np.empty(shape, dtype)
    needed = size + CACHE_LINE
    unused = [n for n in range(len(blocks)) if _references(blocks, n) == _UNUSED]
    for position in reversed(unused):
        block = blocks.pop(position)
        if needed <= block.size <= _MOST_SLACK * needed:
            break
    else:
        # A key-value cache grows a little with every call. Pages that stay untouched cost nothing.
        block = np.empty(needed + needed // 4, np.uint8)
        del blocks[: 1 - _KEPT_BLOCKS]
    blocks.append(block)
    return np.ndarray(shape, dtype, block, -address(block) % CACHE_LINE)
