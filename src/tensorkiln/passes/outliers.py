"""Finds the Winograd tiles in which one huge pixel would spoil the outputs of its neighbours.

A pixel outside an output's window cancels in the transforms, but its rounding error does not. So a
tile is unsafe if it is far larger than one of its windows. Both sizes are estimated from a few
elements, as mean squares over the channels: the tile's from transformed elements that together
cover it, and a window's from the tile's central pixel that lies in it.
"""

import functools
import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from tensorkiln.ir import scalar
from tensorkiln.ir.dtypes import Array
from tensorkiln.ir.expr import Axis, Combiner, Expr, Load, Reduce, Var, is_op
from tensorkiln.ir.rewrite import rewrite
from tensorkiln.ir.tensor import Compute, Tensor

_FLOAT, _COMBINER = "float32", "outliers"
# A tile may be so many times the size of a window.
_MOST_CONTRAST = 8


def can_spoil(side: int) -> bool:
    """In a tile of two, an output is made only from the pixels of its own window."""
    return side > 2


def centres(side: int) -> list[int]:
    """The rows of a tile such that each window holds one of them."""
    return sorted({2, side - 1})


def probes(side: int) -> list[tuple[int, int]]:
    """Transformed elements that cover all but the corners, which only their own outputs use.

    No pattern of pixels with one value cancels in all of them.
    """
    return [(1, 1), (0, 1), (1, 0), (side + 1, 1), (1, side + 1)]


def channel_shares(weights: Array) -> Array:
    """How much each channel of (tap, tap, channel, filter) weights counts. They sum to 1."""
    squares = np.square(weights, dtype=np.float64).sum((0, 1, 3))
    shares: Array = (squares / (squares.sum() or 1)).astype(_FLOAT)
    return shares


def poison(
    to_points: Array, probed: Sequence[Expr], central: Sequence[Expr], share: Expr, channel: Axis
) -> Expr:
    """NaN for an unsafe tile, and zero for any other."""

    def weighted_squares(*values: Expr) -> Expr:
        squares = scalar.reduce("add", (scalar.op("mul", x, x) for x in values))
        return scalar.op("mul", squares, share)

    norms = np.square(to_points).sum(1)
    gain = sum(norms[a] * norms[b] for a, b in probes(len(to_points) - 2))
    terms = (weighted_squares(*probed), *map(weighted_squares, central), scalar.const(0, _FLOAT))
    combiner = _combiner(len(central), float(gain) * _MOST_CONTRAST**2)
    return Reduce(combiner, terms, (channel,), len(terms) - 1)


def is_test(tensor: Tensor) -> bool:
    """Whether a tensor holds the `poison` of each tile."""
    body = tensor.body if isinstance(tensor, Compute) else None
    return isinstance(body, Reduce) and body.combiner.name == _COMBINER


def without_tests(
    bodies: Mapping[Compute, Expr], tests: Collection[Tensor]
) -> Mapping[Compute, Expr]:
    """Some stages as they would be if no tile were tested. A test on its own stays."""

    def unpoisoned(node: Expr) -> Expr | None:
        added = node.children[1] if is_op(node, "add") else None
        return node.children[0] if isinstance(added, Load) and added.source in tests else None

    if not tests:
        return bodies
    return {x: rewrite(body, unpoisoned) for x, body in bodies.items() if x not in tests} or bodies


@functools.cache
def _combiner(windows: int, most_ratio: float) -> Combiner:
    """Sums the sizes of a tile and of its windows in one loop, and ends with the verdict on them.

    A stage keeps only one accumulator of its reduction, so the verdict has to be one of them.
    """
    left, right = (tuple(Var(f"%{x}{n}", _FLOAT, False) for n in range(windows + 2)) for x in "ab")
    zero, one, nan = (scalar.const(x, _FLOAT) for x in (0, 1, math.nan))
    tile, *sizes = sums = [scalar.op("add", a, b) for a, b in zip(left[:-1], right[:-1])]
    least = scalar.op("mul", tile, scalar.const(1 / most_ratio, _FLOAT))
    # A pixel of zeros says nothing of the data's scale, and sparse images must stay fast.
    sizes = [scalar.where(scalar.op("eq", size, zero), one, size) for size in sizes]
    is_safe = scalar.all_of(scalar.op("lt", least, size) for size in sizes)
    results = (*sums, scalar.where(is_safe, zero, nan))
    return Combiner(_COMBINER, left, right, results, (zero,) * len(results))
