"""Finds the Winograd tiles in which one huge pixel would spoil the outputs of its neighbours.

A pixel outside an output's window cancels in the transforms, but its rounding error does not. So a
tile is unsafe if it is far larger than one of its windows. Both sizes are estimated from a few
elements, as mean squares over the channels: the tile's from transformed elements that together
cover it, and a window's from the tile's central pixel that lies in it.
"""

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from tensorkiln.ir import index, scalar
from tensorkiln.ir.dtypes import Array
from tensorkiln.ir.expr import Axis, Combiner, Expr, Load, Reduce, Var, is_op
from tensorkiln.ir.rewrite import rewrite
from tensorkiln.ir.tensor import Compute, Tensor
from tensorkiln.passes.tilings import Cut
from tensorkiln.passes.toom_cook import Algorithm

_FLOAT, _COMBINER = "float32", "outliers"
# A tile may be so many times the size of a window, by the number of its axes. Along one axis it has
# few pixels to dilute an outlier, and all its points are probed, so the limit can be higher.
_MOST_CONTRAST = {1: 24, 2: 8}


def can_spoil(cut: Cut) -> bool:
    """In a tile of two, an output is made only from the pixels under its own filter."""
    return cut.side > 2 or cut.padded_taps > cut.slide.taps


def centres(side: int, taps: int, chunk: Expr) -> list[Expr]:
    """Steps from a tile's start such that each window holds one of them.

    Each chunk of a long window has steps of its own, which all the windows hold.
    """
    if chunk.axes:
        return [index.minimum(index.add(index.mul(chunk, side), side - 1), taps - 1)]
    steps = range(taps - 1, side + taps - 1, taps)
    return [index.of(min(step, max(side - 1, taps // 2))) for step in steps]


def probes(algorithms: Sequence[Algorithm]) -> list[tuple[int, ...]]:
    """Transformed elements that cover all but the corners, which only their own outputs use.

    No pattern of pixels with one value cancels in all of them.
    """
    if len(algorithms) == 1:
        return [(point,) for point in range(1, algorithms[0].count - 1)]
    row, column = (algorithm.count - 1 for algorithm in algorithms)
    return [(1, 1), (0, 1), (1, 0), (row, 1), (1, column)]


def channel_shares(weights: Array, groups: int) -> Array:
    """How much each channel of (taps, channel in its group, filter) weights counts, of 1 in all."""
    grouped = weights.reshape(*weights.shape[:-1], groups, -1)
    axes = list(range(grouped.ndim))
    squares = np.einsum(grouped, axes, grouped, axes, [axes[-2], axes[-3]], dtype="f8").ravel()
    shares: Array = (squares / (squares.sum() or 1)).astype(_FLOAT)
    return shares


def poison(
    algorithms: Sequence[Algorithm],
    transformed: Callable[[Sequence[int]], Expr],
    central: Sequence[Expr],
    share: Expr,
    over: tuple[Axis, ...],
) -> Expr:
    """NaN for an unsafe tile, and zero for any other."""

    def weighted_squares(*values: Expr) -> Expr:
        squares = scalar.reduce("add", (scalar.op("mul", x, x) for x in values))
        return scalar.op("mul", squares, share)

    norms, probed = [np.square(x.to_points).sum(1) for x in algorithms], probes(algorithms)
    gain = sum(math.prod(own[n] for own, n in zip(norms, probe)) for probe in probed)
    tile = weighted_squares(*map(transformed, probed))
    terms = (tile, *map(weighted_squares, central), scalar.const(0, _FLOAT))
    combiner = _combiner(len(central), float(gain) * _MOST_CONTRAST[len(algorithms)] ** 2)
    return Reduce(combiner, terms, over, len(terms) - 1)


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
