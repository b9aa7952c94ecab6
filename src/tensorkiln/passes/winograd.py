"""Rewrites 3 x 3 convolutions so that they need fewer multiplications (Winograd, Toom-Cook).

A tile of the image and a filter are each evaluated at a few points, as polynomials. There the
convolution is a plain product over channels, and interpolation gives a tile of the output.

That would spread an infinity or a NaN over its tile. So an output that does not come out finite
is computed again, directly. A tile that holds an outlier is made NaN, and so takes the same way.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Collection, Sequence

import numpy as np
from numpy.polynomial import polynomial

from tensorkiln.ir import bounds, index, scalar
from tensorkiln.ir.dtypes import Array
from tensorkiln.ir.expr import REDUCED, SPATIAL, Axis, Expr, Load, Reduce, axes_of, is_op
from tensorkiln.ir.rewrite import (
    element,
    main_reduction,
    map_bodies,
    positions,
    substitute,
)
from tensorkiln.ir.tensor import Compute, Constant, Tensor
from tensorkiln.options.choices import Decisions
from tensorkiln.passes import outliers
from tensorkiln.passes.keys import structure_key
from tensorkiln.passes.normalize import is_padding

_TAPS, _FLOAT = 3, "float32"
# For each size of tile, the finite points. Those near 1 round least, and pairs share sums.
_POINTS = {2: (0, 1, -1), 3: (0, 1, -1, 0.5), 4: (0, 0.625, -0.625, 1.5, -1.5)}
# In multiply-adds: fetching a weight from memory, and one transformed element.
_FETCH, _TRANSFORM = 20, 14
# The transformed weights are larger, so the rewrite must save a good part of the time.
_WORTHWHILE = 0.8
# 16 bits cannot hold transformed weights, so a 16-bit model has them only where they are few.
_MOST_WIDENED_BYTES = 3 * 2**20


@dataclasses.dataclass(frozen=True)
class _Convolution:
    """A sum over taps and a channel. `weights` are ordered (tap, tap, channel, filter)."""

    reduction: Reduce
    image: Load
    weights: Array
    batch: list[Axis]
    filters: Axis
    places: list[Axis]
    taps: list[Axis]
    channel: Axis

    def pixel(self, batch: Sequence[Expr], row: Expr, column: Expr, channel: Expr) -> Expr:
        """The image, padded with zeros so far that every tile is whole."""
        given = dict(zip((*self.batch, *self.places, self.channel), (*batch, row, column, channel)))
        given |= dict.fromkeys(self.taps, index.ZERO)
        source, indices = self.image.source, [substitute(i, given) for i in self.image.indices]
        value: Expr = Load(source, tuple(indices))
        if isinstance(source, Compute) and is_padding(source.body):
            # Its bounds tests may assume its own size, which tiles go beyond.
            value = element(source.axes, source.body, indices)
        ends = [index.add(place.extent, _TAPS - 1) for place in self.places]
        is_inside = scalar.all_of(map(index.less, (row, column), ends))
        return scalar.where(is_inside, value, scalar.const(0, _FLOAT))


def rewrite_convolutions(
    outputs: Sequence[Tensor],
    decisions: Decisions | None = None,
    halves: Collection[str] = (),
) -> list[Tensor]:
    """`halves` are the nodes that the model declares in a 16-bit float."""

    def change(tensor: Compute) -> Expr:
        convolution = _match(tensor)
        if convolution is None:
            return tensor.body
        size = _best_tile(convolution)
        is_half = any(name in halves for name in tensor.origins)
        if is_half and _transformed_bytes(convolution, size) > _MOST_WIDENED_BYTES:
            size = 1
        if decisions is not None:
            extents = [axis.extent for axis in (*convolution.batch, *convolution.places)]
            key = structure_key(("winograd", extents, convolution.weights.shape))
            choices = decisions.about("winograd", key, tensor.origins)
            size = choices.pick(
                "winograd", size, *sorted((1, *_POINTS), key=lambda n: abs(n - size))
            )
        if size == 1 or not np.isfinite(convolution.weights).all():
            return tensor.body
        fast = _transformed(convolution, size, tensor)
        is_finite = scalar.op("lt", scalar.op("abs", fast), scalar.const(math.inf, _FLOAT))
        value = scalar.where(is_finite, fast, _direct(convolution))
        return substitute(tensor.body, {convolution.reduction: value})

    return map_bodies(outputs, change)


def _match(tensor: Compute) -> _Convolution | None:
    reduction = main_reduction(tensor.body)
    if reduction is None or reduction.combiner.name != "sum" or reduction.dtype != _FLOAT:
        return None
    [term] = reduction.values
    reads = [factor for factor in term.children if isinstance(factor, Load)]
    if not is_op(term, "mul") or len(reads) != 2 or len(reduction.over) != 3:
        return None
    image, filters = sorted(reads, key=lambda load: isinstance(load.source, Constant))
    if isinstance(image.source, Constant) or not isinstance(filters.source, Constant):
        return None
    places, taps, plain = [], [], []
    for position in image.indices:
        axes = sorted(position.axes, key=lambda axis: axis.kind == REDUCED)
        if isinstance(position, Axis):
            plain.append(position)
        elif len(axes) == 2 and not index.sub(position, index.add(*axes)).axes:
            places.append(axes[0])
            taps.append(axes[1])
        elif axes:
            return None
    channels = [axis for axis in plain if axis.kind == REDUCED]
    own = [axis for axis in tensor.axes if axis in filters.axes - image.axes]
    used = [*plain, *places, *taps]
    is_window = len(taps) == 2 and all(x.kind == REDUCED and x.extent.low == _TAPS for x in taps)
    is_distinct = len(set(used)) == len(used) and all(x.kind == SPATIAL for x in places)
    if not is_window or not is_distinct or len(channels) != 1 or len(own) != 1:
        return None
    order = [*taps, *channels, *own]
    array = filters.source.array
    if set(filters.indices) != set(order) or array.ndim != len(order):
        return None
    weights = array.transpose([filters.indices.index(axis) for axis in order])
    if any(axis.extent is not index.of(size) for axis, size in zip(order, weights.shape)):
        return None
    batch = [axis for axis in plain if axis.kind != REDUCED]
    return _Convolution(reduction, image, weights, batch, own[0], places, taps, channels[0])


def _transformed_bytes(convolution: _Convolution, side: int) -> int:
    return (side + _TAPS - 1) ** 2 * int(convolution.weights[0, 0].nbytes)


def _best_tile(convolution: _Convolution) -> int:
    """The cheapest side for output tiles; 1 is the direct convolution. A dynamic batch may be 1."""
    channels, filters = convolution.weights.shape[2:]
    images = math.prod(max(axis.extent.low, 1) for axis in convolution.batch)

    def cost(side: int) -> float:
        tiles = images * math.prod(
            -(-bounds.estimate(x.extent) // side) for x in convolution.places
        )
        transforms = tiles * _TRANSFORM * (max(channels, 16) + max(filters, 16)) if side > 1 else 0
        products: int = channels * filters * max(tiles, _FETCH)
        return (side + _TAPS - 1) ** 2 * (products + transforms)

    best = min(_POINTS, key=cost)
    return best if cost(best) < _WORTHWHILE * cost(1) else 1


@functools.cache
def _matrices(side: int) -> tuple[Array, Array, Array]:
    """The transforms of the image, of the filter and of the product, along one axis."""
    points = _POINTS[side]
    others = [[q for q in points if q != p] for p in points]

    def evaluation(terms: int) -> Array:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    image = [np.append(polynomial.polyfromroots(roots), 0) for roots in others]
    scales = [math.prod(p - q for q in roots) for p, roots in zip(points, others)]
    filters = evaluation(_TAPS) / np.append(scales, 1)[:, np.newaxis]
    return np.array([*image, polynomial.polyfromroots(points)]), filters, evaluation(side).T


def _combination(row: Array, values: Sequence[Expr], groups: Sequence[Sequence[int]]) -> Expr:
    """A weighted sum, group by group. Each group is scaled last, so that rows can share it."""

    def weighted(terms: Sequence[tuple[float, Expr]]) -> Expr:
        (first, total), *rest = terms
        total = scalar.op("mul", total, scalar.const(first, _FLOAT))
        for weight, value in rest:
            scaled = scalar.op("mul", value, scalar.const(abs(weight), _FLOAT))
            total = scalar.op("add" if weight > 0 else "sub", total, scaled)
        return total

    parts = []
    for group in groups:
        if used := [n for n in reversed(group) if abs(row[n]) > 1e-12]:
            scale = float(row[used[0]])
            parts.append((scale, weighted([(float(row[n]) / scale, values[n]) for n in used])))
    unscaled_first = sorted(parts, key=lambda part: part[0] != 1)
    return weighted(unscaled_first)


def _cases(matrix: Array, case: Expr, values: Sequence[Expr], pairs: bool = False) -> Expr:
    """Row number `case` of a matrix, times some values.

    Opposite points share the sums of their even and odd terms, or the sum of their `pairs`.
    """
    count = len(values)
    groups: Sequence[Sequence[int]] = [range(0, count, 2), range(1, count, 2)]
    if pairs:
        groups = [[0], *(range(n, min(n + 2, count)) for n in range(1, count, 2))]
    *rows, result = (_combination(row, values, groups) for row in matrix)
    for number, row in reversed(list(enumerate(rows))):
        result = scalar.where(index.less_equal(case, number), row, result)
    return result


def _transformed(convolution: _Convolution, side: int, like: Compute) -> Expr:
    """The convolution's value, as a read of the last of some new tensors."""
    to_points, filter_to_points, from_points = _matrices(side)
    count, (channels, filters) = len(to_points), convolution.weights.shape[2:]
    batch = [axis.extent for axis in convolution.batch]
    down, across = (index.ceildiv(axis.extent, side) for axis in convolution.places)

    def tensor(label: str, shape: Sequence[Expr | int], body: Callable[..., Expr]) -> Compute:
        """Its axes are the batch, which `body` is given last, and then `shape`."""
        axes = axes_of(map(index.of, (*batch, *shape)))
        at = positions(axes)
        value = body(*at[len(batch) :], at[: len(batch)])
        if label == "tiles":  # each pair of points is a matrix of its own
            axes = (*axes[len(batch) :][:2], *axes[: len(batch)], *axes[len(batch) :][2:])
        sizes = tuple(axis.extent for axis in axes)
        return Compute(f"{like.name}_{label}", _FLOAT, sizes, axes, value, like.origins)

    def read(source: Tensor, *indices: Expr | int) -> Expr:
        return Load(source, tuple(map(index.of, indices)))

    def within(tile: Expr, offset: int) -> Expr:
        return index.add(index.mul(tile, side), offset)

    steps = range(count)
    weights = _transformed_weights(convolution.weights, filter_to_points)
    columns = tensor(
        "columns",
        (down, count, within(across, _TAPS - 1), channels),
        lambda y, a, x, c, n: _cases(
            to_points, a, [convolution.pixel(n, within(y, i), x, c) for i in steps]
        ),
    )
    tiles = tensor(
        "tiles",
        (count, count, down, across, channels),
        lambda a, b, y, x, c, n: _cases(
            to_points, b, [read(columns, *n, y, a, within(x, j), c) for j in steps]
        ),
    )

    def product(a: Expr, b: Expr, y: Expr, x: Expr, k: Expr, n: Sequence[Expr]) -> Expr:
        c = Axis("c", index.of(channels), REDUCED)
        term = scalar.op("mul", read(tiles, a, b, *n, y, x, c), read(weights, a, b, c, k))
        return Reduce(convolution.reduction.combiner, (term,), (c,), 0)

    products = tensor("products", (count, count, down, across, filters), product)
    rows = tensor(
        "rows",
        (down, side, across, count, filters),
        lambda y, i, x, b, k, n: _cases(
            from_points, i, [read(products, *n, a, b, y, x, k) for a in steps], pairs=True
        ),
    )

    def poison(y: Expr, x: Expr, n: Sequence[Expr]) -> Expr:
        c = Axis("c", index.of(channels), REDUCED)
        # A tile that overhangs the image has the centre of its last window instead.
        central = (
            [index.minimum(within(tile, i), place.extent) for i in outliers.centres(side)]
            for tile, place in zip((y, x), convolution.places)
        )
        return outliers.poison(
            to_points,
            [read(tiles, a, b, *n, y, x, c) for a, b in outliers.probes(side)],
            [convolution.pixel(n, row, column, c) for row, column in itertools.product(*central)],
            read(Constant.of("shares", outliers.channel_shares(convolution.weights)), c),
            c,
        )

    def output(y: Expr, i: Expr, x: Expr, j: Expr, k: Expr, n: Sequence[Expr]) -> Expr:
        values = [read(rows, *n, y, i, x, b, k) for b in steps]
        if outliers.can_spoil(side):  # every output of a tile uses its second point
            unsafe = tensor("poison", (down, across), poison)
            values[1] = scalar.op("add", values[1], read(unsafe, *n, y, x))
        return _cases(from_points, j, values, pairs=True)

    result = tensor("result", (down, side, across, side, filters), output)
    places = [part(x, side) for x in convolution.places for part in (index.floordiv, index.mod)]
    return read(result, *convolution.batch, *places, convolution.filters)


def _transformed_weights(weights: Array, matrix: Array) -> Constant:
    flat = weights.astype(np.float64).reshape(_TAPS * _TAPS, -1)
    with np.errstate(over="ignore"):
        array = (np.kron(matrix, matrix) @ flat).astype(_FLOAT)
    return Constant.of("weights", array.reshape(len(matrix), len(matrix), *weights.shape[2:]))


def _direct(convolution: _Convolution) -> Expr:
    """The plain sum, over the image as it is before any padding."""
    over = (*convolution.taps, convolution.channel)
    places = [index.add(place, tap) for place, tap in zip(convolution.places, convolution.taps)]
    pixel = convolution.pixel(convolution.batch, places[0], places[1], convolution.channel)
    weight = Load(Constant.of("weights", convolution.weights), (*over, convolution.filters))
    return Reduce(convolution.reduction.combiner, (scalar.op("mul", pixel, weight),), over, 0)
