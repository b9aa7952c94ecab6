"""Convolutions, pools and resizing in numpy, from ONNX's definitions."""

import functools
import itertools

import numpy as np


class Unspecified(Exception):
    """ONNX does not say what happens at these sizes, and engines differ."""


def _padded(x, pads, fill=0, extra=0):
    rank = x.ndim - 2
    widths = [(0, 0), (0, 0), *zip(pads[:rank], np.add(pads[rank:], extra))]
    return np.pad(x, widths, constant_values=fill)


def _taps(kernel, counts, strides, dilations):
    """Each tap of a kernel, and the part of the padded input that it meets."""
    for tap in itertools.product(*map(range, kernel)):
        axes = zip(tap, counts, strides, dilations)
        yield (..., *tap), (..., *(slice(t * d, t * d + n * s, s) for t, n, s, d in axes))


def _room(x, kernel, pads, dilations):
    """How far a window can move along each axis."""
    spans = (np.array(kernel) - 1) * dilations + 1
    return x.shape[2:] + np.reshape(pads, (2, -1)).sum(0) - spans


def per_channel(values, x):
    return values.reshape(-1, *[1] * (x.ndim - 2))


def _mixed(x, w, groups):
    """A 1 x 1 convolution by `w`, which is (group, filter, channel)."""
    (batch, channels, *sizes), filters = x.shape, w.shape[1]
    flat = x.reshape(batch, groups, channels // groups, int(np.prod(sizes)))
    y = w * flat if channels == groups else np.ascontiguousarray(w) @ flat
    return y.reshape(batch, groups * filters, *sizes)


def conv(x, w, bias=None, *, kernel_shape, strides, dilations, group, pads=None, auto_pad=None):
    if auto_pad:
        sizes = np.array(x.shape[2:])
        last = (-(-sizes // strides) - 1) * strides
        total = np.maximum(last - _room(x, kernel_shape, [0, 0] * len(sizes), dilations), 0)
        pads = [*total // 2, *total - total // 2]
    counts = _room(x, kernel_shape, pads, dilations) // strides + 1
    if 0 in x.shape[2:]:
        raise Unspecified
    if counts.min() < 1:
        raise ValueError("the kernel is larger than the input")
    x, w = _padded(x, pads), w.reshape(group, -1, *w.shape[1:])
    taps = _taps(kernel_shape, counts, strides, dilations)
    y = sum(_mixed(x[part], w[tap], group) for tap, part in taps)
    return y if bias is None else y + per_channel(bias, y)


def conv_transpose(x, w, bias, *, kernel_shape, strides, pads, output_padding, group):
    sizes, rank = np.array(x.shape[2:]), x.ndim - 2
    if 0 in sizes:
        raise Unspecified
    whole = (sizes - 1) * strides + kernel_shape + output_padding
    y = np.zeros((len(x), len(bias), *whole), x.dtype)
    w = w.reshape(group, -1, *w.shape[1:]).swapaxes(1, 2)
    for tap, part in _taps(kernel_shape, sizes, strides, [1] * rank):
        y[part] += _mixed(x, w[tap], group)
    return y[(..., *map(slice, pads[:rank], whole - pads[rank:]))] + per_channel(bias, y)


def _windows(x, fill, overhang, kernel_shape, strides, pads, ceil_mode):
    """What each tap of a pool sees: `fill` in the padding, and `overhang` beyond it."""
    ones = [1] * len(strides)
    room = _room(x, kernel_shape, pads, ones)
    counts = (-(-room // strides) if ceil_mode else room // strides) + 1
    starts_in_padding = (counts - 1) * strides >= np.add(x.shape[2:], pads[: len(ones)])
    if room.min() < 0 or starts_in_padding.any():
        raise Unspecified
    x = _padded(_padded(x, pads, fill), [0, 0] * len(ones), overhang, strides)
    return [x[part] for _, part in _taps(kernel_shape, counts, strides, ones)]


def max_pool(x, **window):
    return functools.reduce(np.maximum, _windows(x, -np.inf, -np.inf, **window))


def average_pool(x, *, count_include_pad, **window):
    ones = np.ones(x.shape[2:], x.dtype)[None, None]
    return sum(_windows(x, 0, 0, **window)) / sum(_windows(ones, count_include_pad, 0, **window))


def resize(x, roi, scales, sizes=None, *, mode, coordinate_transformation_mode, nearest_mode):
    sizes = (x.shape * scales).astype(int) if sizes is None else sizes
    if 0 in x.shape or 0 in sizes:
        raise Unspecified
    for axis, (old, new) in enumerate(zip(x.shape, sizes)):
        if old == new:
            continue
        places = np.arange(new)
        if mode == "nearest":
            assert (coordinate_transformation_mode, nearest_mode) == ("asymmetric", "floor")
            x = x.take(places * old // new, axis)
            continue
        # In the type of the data, so that the error of float32 positions is measured too.
        places, old, new = places.astype(x.dtype), int(old), int(new)
        if coordinate_transformation_mode == "align_corners":
            at = places * (old - 1) / max(new - 1, 1)
        else:
            at = np.clip((places + 0.5) * old / new - 0.5, 0, old - 1)
        low, share = at.astype(int), (at % 1).reshape(-1, *[1] * (x.ndim - 1 - axis))
        x = x.take(low, axis) * (1 - share) + x.take(np.minimum(low + 1, old - 1), axis) * share
    return x
