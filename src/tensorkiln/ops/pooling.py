"""Reductions over sliding windows, on (batch, channel, ...) tensors."""

from collections.abc import Callable, Sequence
from typing import Any

from tensorkiln import te
from tensorkiln.errors import UnsupportedError
from tensorkiln.ir import dtypes
from tensorkiln.ops.elementwise import raised
from tensorkiln.ops.reduction import magnitude
from tensorkiln.ops.registry import operator, require
from tensorkiln.ops.sizes import (
    all_of,
    ceildiv,
    flatten,
    larger,
    product,
    same,
    smaller,
    unflatten,
)
from tensorkiln.ops.windows import Window, padded, positions, slide
from tensorkiln.te import Expr, Tensor
from tensorkiln.te.expr import Size
from tensorkiln.te.functions import select


def _pool(
    x: Tensor, windows: Sequence[Window], fill: float, reduce: Callable[..., Expr], name: str
) -> Tensor:
    source = padded(x, windows, fill)

    def window(n: Expr, c: Expr, *at: Expr) -> Expr:
        taps = [te.reduce_axis(w.kernel, f"k{number}") for number, w in enumerate(windows)]
        return reduce(source(n, c, *positions(windows, at, taps)), taps)

    return te.compute((*x.shape[:2], *(w.count for w in windows)), window, name)


@operator
def max_pool(x: Tensor, **geometry: Any) -> Tensor:
    """The attributes of every pool are the arguments of `windows.slide`."""
    return _pool(x, slide(x, **geometry), dtypes.lowest(x.dtype), te.max, "max_pool")


@operator
def max_pool_indices(x: Tensor, maxima: Tensor, *, column_major: bool, **geometry: Any) -> Tensor:
    """The offset in the whole input of the first largest element of each window."""
    windows = slide(x, **geometry)
    source = padded(x, windows, dtypes.lowest(x.dtype))
    kernel = [w.kernel for w in windows]

    def unpadded(at: Sequence[Expr], taps: Sequence[Size]) -> list[Size]:
        return [i - w.before for i, w in zip(positions(windows, at, taps), windows)]

    def first_match(n: Expr, c: Expr, *at: Expr) -> Expr:
        taps = [te.reduce_axis(size) for size in kernel]
        value = source(n, c, *positions(windows, at, taps))
        inside = all_of((i >= 0) & (i < w.size) for i, w in zip(unpadded(at, taps), windows))
        matches = inside & ((value == maxima(n, c, *at)) | (value != value))
        tap = select(matches, flatten(taps, kernel), product(kernel) - 1)
        return te.min(tap, axis=taps)

    winners = te.compute(maxima.shape, first_match, "winners")
    order = -1 if column_major else 1

    def offset(n: Expr, c: Expr, *at: Expr) -> Expr:
        place = unpadded(at, unflatten(winners(n, c, *at), kernel))
        return flatten((n, c, *place[::order]), (*x.shape[:2], *x.shape[2:][::order]))

    return te.compute(maxima.shape, offset, "max_pool_indices")


def _taps_inside(window: Window, place: Expr, count_padding: bool) -> Size:
    low, high = window.before, window.before + window.size
    if count_padding:
        low, high = 0, high + window.after
    if same(low, 0) and same(high, window.before + window.size + window.after + window.overhang):
        return window.kernel
    start = window.position(place, 0)
    first = larger(ceildiv(low - start, window.dilation), 0)
    return larger(smaller(ceildiv(high - start, window.dilation), window.kernel) - first, 1)


def _refuse_disputed(w: Window) -> None:
    if w.dilation == 1 or same(w.overhang, 0):
        return
    message = (
        "a dilated window that overhangs with ceil_mode and count_include_pad has no agreed"
        " divisor: ONNX's tests count the overhang, and ONNX Runtime does not; put the overhang in"
        " pads, or turn count_include_pad off"
    )
    if isinstance(w.size, int):
        raise UnsupportedError(message)
    require(w.position(w.count - 1, w.kernel - 1) < w.before + w.size + w.after, message)


@operator
def average_pool(x: Tensor, *, count_padding: bool, **geometry: Any) -> Tensor:
    windows = slide(x, **geometry)
    for window in windows if count_padding else ():
        _refuse_disputed(window)
    sums = _pool(x, windows, 0, te.sum, "window_sum")

    def average(n: Expr, c: Expr, *at: Expr) -> Expr:
        count = product(_taps_inside(w, place, count_padding) for w, place in zip(windows, at))
        return sums(n, c, *at) / count

    return te.compute(sums.shape, average, "average_pool")


@operator
def lp_pool(x: Tensor, *, p: int, **geometry: Any) -> Tensor:
    powers = te.compute(x.shape, lambda *at: magnitude(x(*at), p), "powers")
    sums = _pool(powers, slide(x, **geometry), 0, te.sum, "window_sum")
    return te.compute(sums.shape, lambda *at: raised(sums(*at), 1 / p).astype(x.dtype), "lp_pool")
