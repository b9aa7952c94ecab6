"""Reads of (batch, channel, ...) images at positions that data gives, between their pixels."""

import itertools
import math
from collections.abc import Callable, Sequence

from tensorkiln import te
from tensorkiln.errors import UnsupportedError
from tensorkiln.graph.ops.convolution import add_bias, group_size, require_channels
from tensorkiln.graph.ops.elementwise import number, size_as
from tensorkiln.graph.ops.registry import operator
from tensorkiln.graph.ops.reshape import regroup
from tensorkiln.graph.ops.resize import cubic_weight
from tensorkiln.graph.ops.sizes import (
    Shape,
    all_of,
    larger,
    product,
    proved,
    require_rank,
    require_shape,
    require_sizes,
    unflatten,
)
from tensorkiln.graph.ops.windows import Padding, slide
from tensorkiln.ir import dtypes
from tensorkiln.te import Expr, Tensor
from tensorkiln.te.expr import Size, to_index
from tensorkiln.te.functions import select

_TAPS = {"nearest": 1, "linear": 2, "cubic": 4}
_MOST_WRITTEN_OUT = 16
_FEW_CHANNELS = 4
_CUBIC_A = -0.75
# No tap of a position this far outside reaches the image.
_MARGIN = 3


def as_integer(value: Expr) -> Expr:
    """A float that is a whole number within bounds, as an int64. NaN gives 0."""
    return select(te.isnan(value), 0, value).astype("int64")


def pixel(x: Tensor, n: Size, c: Size, places: Sequence[Expr]) -> Expr:
    """The element at places that data gives, or zero if any is outside."""
    inside = all_of((i >= 0) & (i < size) for i, size in zip(places, x.shape[2:]))
    return te.where(inside, x(n, c, *places), number(0, x))


def _grid_taps(
    grid: Tensor, entry: int, size: Size, mode: str, padding: str, align_corners: bool, stores: bool
) -> tuple[Callable[..., Expr], Callable[..., Expr]]:
    """For one axis: the places that each point of the grid reads, and their weights."""
    extent = size_as(size, grid.dtype)
    period = larger(2 * size - (2 if align_corners else 0), 1)

    def position(*at: Expr) -> Expr:
        shifted = grid(*at, entry) + 1
        value = shifted / 2 * (extent - 1) if align_corners else (shifted * extent - 1) / 2
        if padding == "reflection":
            return te.fmod(value, size_as(period, grid.dtype))
        return te.clip(value, -_MARGIN, extent + _MARGIN)

    def table(shape: Shape, entry: Callable[..., Expr], name: str) -> Callable[..., Expr]:
        return te.compute(shape, entry, name) if stores else entry

    points = table(grid.shape[:-1], position, "points")
    behind = (_TAPS[mode] - 1) // 2

    def place(tap: Size, *at: Expr) -> Expr:
        first = (te.rint if mode == "nearest" else te.floor)(points(*at))
        i = Expr(to_index(as_integer(first), "a place")) + tap - behind
        if padding == "reflection":
            return te.minimum(i % period, period - (0 if align_corners else 1) - i % period)
        return te.clip(i, 0, size - 1) if padding == "border" else i

    def weight(tap: Size, *at: Expr) -> Expr:
        point = points(*at)
        if mode == "nearest":
            return select(te.isnan(point), point, 1)
        distance = abs(point - te.floor(point) - size_as(tap - behind, grid.dtype))
        return 1 - distance if mode == "linear" else cubic_weight(distance, _CUBIC_A)

    shape = (_TAPS[mode], *grid.shape[:-1])
    return table(shape, place, "places"), table(shape, weight, "weights")


@operator
def grid_sample(x: Tensor, grid: Tensor, *, mode: str, padding: str, align_corners: bool) -> Tensor:
    """The grid's last axis holds a position from -1 to 1 for each axis, the last one first.

    A position that is NaN gives NaN, or 0 in an image of integers.
    """
    require_rank(x, "the input", 3)
    require_rank(grid, "the grid, like the input,", x.ndim, x.ndim)
    sizes = x.shape[2:]
    require_shape(grid, (x.shape[0], *grid.shape[1:-1], len(sizes)), "the grid")
    # For an image of a few colours, tables would be larger than the result that they serve.
    stores = padding == "reflection" or not proved(x.shape[1] <= _FEW_CHANNELS)
    tables = [
        _grid_taps(grid, len(sizes) - 1 - axis, size, mode, padding, align_corners, stores)
        for axis, size in enumerate(sizes)
    ]

    def sample(n: Expr, c: Expr, *at: Expr) -> Expr:
        def tap(numbers: Sequence[Size]) -> tuple[Expr, Expr]:
            value = pixel(x, n, c, [places(t, n, *at) for t, (places, _) in zip(numbers, tables)])
            return value, _product([weights(t, n, *at) for t, (_, weights) in zip(numbers, tables)])

        def term(numbers: Sequence[Size]) -> Expr:
            value, weight = tap(numbers)
            if dtypes.is_float(x.dtype):
                return value * weight.astype(x.dtype)
            return value.astype("float64") * weight

        if mode == "nearest" and not dtypes.is_float(x.dtype):
            value, weight = tap([0] * len(sizes))
            return select(weight == 1, value, number(0, x))
        total = _sum_of_taps(term, _TAPS[mode], len(sizes))
        if dtypes.is_float(x.dtype):
            return total
        return select(te.isnan(total), 0, total).astype(x.dtype)

    return te.compute((*x.shape[:2], *grid.shape[1:-1]), sample, "grid_sample")


def _sum_of_taps(term: Callable[[Sequence[Size]], Expr], count: int, rank: int) -> Expr:
    """Written out where they are few, so that the taps share their places and weights."""
    if count**rank > _MOST_WRITTEN_OUT:
        taps = [te.reduce_axis(count) for _ in range(rank)]
        return te.sum(term(taps), taps)
    first, *rest = map(term, itertools.product(range(count), repeat=rank))
    return sum(rest, first)


def _product(factors: Sequence[Expr]) -> Expr:
    return math.prod(factors[1:], start=factors[0])


def corners(read: Callable[[list[Expr]], Expr], point: Sequence[Expr]) -> list[Expr]:
    """The weighted terms of a linear interpolation, at a point within bounds or NaN."""
    sides = []
    for value in point:
        low = te.floor(value)
        sides.append([(as_integer(low), 1 - (value - low)), (as_integer(low) + 1, value - low)])
    return [
        read([place for place, _ in corner]) * _product([weight for _, weight in corner])
        for corner in itertools.product(*sides)
    ]


@operator
def deform_conv(
    x: Tensor,
    weights: Tensor,
    offsets: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    *,
    strides: tuple[int, ...],
    dilations: tuple[int, ...],
    padding: Padding,
    groups: int,
    offset_groups: int,
) -> Tensor:
    """The patches are sampled first, so that the rest is a plain product."""
    require_rank(weights, "the weights", 3)
    filters, depth, *kernel = weights.shape
    if len(kernel) > 4:
        raise UnsupportedError(
            f"a kernel of {len(kernel)} axes has too many corners; 4 is the most"
        )
    windows = slide(x, tuple(kernel), strides, dilations, padding)
    per_group = larger(group_size(filters, groups, "filters"), 1)
    require_channels(x, depth * groups)
    sharing = larger(group_size(x.shape[1], offset_groups, "channels"), 1)
    batch, counts, taps = x.shape[0], [w.count for w in windows], product(kernel)
    require_shape(offsets, (batch, offset_groups * taps * len(kernel), *counts), "the offsets")
    if mask is not None:
        require_shape(mask, (batch, offset_groups * taps, *counts), "the mask")

    def patch(n: Expr, c: Expr, tap: Expr, *at: Expr) -> Expr:
        entry, point = c // sharing * taps + tap, []
        for axis, (w, i, k) in enumerate(zip(windows, at, unflatten(tap, kernel))):
            moved = offsets(n, entry * len(kernel) + axis, *at) + (w.position(i, k) - w.before)
            point.append(te.clip(moved, -_MARGIN, size_as(w.size + _MARGIN, x.dtype)))
        first, *rest = corners(lambda places: pixel(x, n, c, places), point)
        value = sum(rest, first)
        return value if mask is None else value * mask(n, entry, *at)

    patches = te.compute((batch, x.shape[1], taps, *counts), patch, "patches")
    flat = regroup(weights, (filters, depth, taps))

    def apply(n: Expr, co: Expr, *at: Expr) -> Expr:
        tap, ci = te.reduce_axis(taps, "tap"), te.reduce_axis(depth, "ci")
        channel = ci if groups == 1 else co // per_group * depth + ci
        return te.sum(patches(n, channel, tap, *at) * flat[co, ci, tap], [tap, ci])

    return add_bias(te.compute((batch, filters, *counts), apply, "deform_conv"), bias)


@operator
def affine_grid(theta: Tensor, *, sizes: Shape, align_corners: bool) -> Tensor:
    """A grid for `grid_sample`: each pixel's own position, times a matrix and plus an offset."""
    rank = len(sizes)
    require_rank(theta, "theta", 3, 3)
    require_shape(theta, (theta.shape[0], rank, rank + 1), "theta")
    require_sizes(sizes)

    def own(i: Expr, size: Size) -> Expr:
        if align_corners:
            return size_as(2 * i, theta.dtype) / larger(size - 1, 1) - 1
        return size_as(2 * i + 1, theta.dtype) / size - 1

    def moved(n: Expr, *at: Expr) -> Expr:
        point = [own(i, size) for i, size in zip(at, sizes)][::-1]
        terms = (theta[n, at[-1], k] * value for k, value in enumerate(point))
        return sum(terms, theta[n, at[-1], rank])

    return te.compute((theta.shape[0], *sizes, rank), moved, "affine_grid")
