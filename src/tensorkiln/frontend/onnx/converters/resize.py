"""Resize and Upsample."""

import math
from collections.abc import Sequence
from typing import Literal

from tensorkiln import te
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.frontend.onnx.registry import OnnxNode, check_choice, choose, converts
from tensorkiln.graph.graph import Value
from tensorkiln.graph.ops.resize import (
    BY_DIRECTION,
    COORDINATES,
    ROUNDINGS,
    WHOLE,
    Ratio,
    Region,
    Sampling,
    resize,
)
from tensorkiln.graph.ops.sizes import larger, normalize_axes, same, simplest
from tensorkiln.ir.expr import Const
from tensorkiln.te.expr import Expr, Size, to_node
from tensorkiln.te.functions import select

# These keep the fractions for source positions well within 64 bits.
_LARGEST_SCALE, _LONGEST_AXIS = 2**12, 2**24
_REGION_DENOMINATOR = 2**26
# Every float32 scale that is allowed is a whole multiple of its inverse.
_SCALE_DENOMINATOR = 2**35
_POLICIES = ("stretch", "not_larger", "not_smaller")


def _given(value: Value | None) -> Value | None:
    """Old opsets leave an input out by making it empty."""
    return None if value is None or any(same(size, 0) for size in value.shape) else value


def _check_count(entries: Sequence[object], count: int, what: str) -> None:
    if len(entries) != count:
        raise ModelError(f"input {what} must have {count} entries, but has {len(entries)}")


def _in_units(node: OnnxNode, number: Expr, denominator: int) -> Size:
    return node.builder.as_size(te.rint(number.astype("float64") * denominator).astype("int64"))


def _scaled(node: OnnxNode, size: Size, scale: Expr) -> tuple[Size, Ratio]:
    node.require(scale > 0, "the scales must be positive")
    fits = (scale >= 1 / _LARGEST_SCALE) & (scale <= _LARGEST_SCALE)
    message = f"a scale beyond {_LARGEST_SCALE} times is not supported; give sizes"
    if isinstance(scale.node, Const):
        if not to_node(fits).low:
            raise UnsupportedError(message)
        up, down = scale.node.value.as_integer_ratio()
    else:
        node.require(fits, message)
        message = f"scales that vary can make an axis of {_LONGEST_AXIS} at most; give sizes"
        node.require(te.maximum(scale, 1) * size <= _LONGEST_AXIS, message)
        up, down = _in_units(node, scale, _SCALE_DENOMINATOR), _SCALE_DENOMINATOR
    if node.opset >= 11 or down <= _LARGEST_SCALE:
        return simplest(size * up // down), (up, down)
    # Before there was an input `sizes`, exporters divided the new size by the old, in float32.
    nearest = te.rint(scale.astype("float64") * size)
    is_quotient = nearest.astype("float32") / size == scale
    count = _in_units(
        node, select(is_quotient, nearest, te.floor(scale.astype("float64") * size)), 1
    )
    return count, (
        simplest(select(is_quotient, count, up)),
        simplest(select(is_quotient, size, down)),
    )


def _from_scales(node: OnnxNode, old: Sequence[Size], scales: Value) -> list[tuple[Size, Ratio]]:
    entries = node.elements(scales, "scales")
    _check_count(entries, len(old), "scales")
    return [_scaled(node, size, scale) for size, scale in zip(old, entries)]


def _from_sizes(old: Sequence[Size], new: Sequence[Size], policy: str) -> list[tuple[Size, Ratio]]:
    _check_count(new, len(old), "sizes")
    if policy == "stretch":
        return [(count, (count, size)) for size, count in zip(old, new)]
    up, down = new[0], old[0]
    for size, count in zip(old, new):
        # The common scale is the least of the axes' scales, or else the greatest.
        excess = up * size - count * down
        binds = (excess if policy == "not_larger" else -excess) > 0
        up, down = simplest(select(binds, count, up)), simplest(select(binds, size, down))
    return [(simplest((2 * size * up + down) // larger(2 * down, 1)), (up, down)) for size in old]


def _regions(node: OnnxNode, roi: Value | None, count: int) -> list[Region]:
    if roi is None:
        raise ModelError("tf_crop_and_resize needs input roi")
    ends = node.elements(roi, "roi")
    _check_count(ends, 2 * count, "roi")
    for end in ends:
        node.require(abs(end) <= _LARGEST_SCALE, "input roi must hold fractions of the axes")
    whole = [_in_units(node, end, _REGION_DENOMINATOR) for end in ends]
    return [_reduced(a, b, _REGION_DENOMINATOR) for a, b in zip(whole, whole[count:])]


def _reduced(start: Size, end: Size, unit: int) -> Region:
    if not isinstance(start, int) or not isinstance(end, int):
        return start, end, unit
    common = math.gcd(start, end, unit)
    return start // common, end // common, unit // common


@converts("Upsample")
def _upsample(
    node: OnnxNode, x: Value, *, scales: tuple[float, ...], mode: str = "nearest"
) -> Value:
    return _by_scales(node, x, node.constant(scales, "float32"), mode=mode)


@converts("Upsample", since=9)
@converts("Resize")
def _by_scales(node: OnnxNode, x: Value, scales: Value, *, mode: str = "nearest") -> Value:
    mode = choose("mode", mode, {"nearest": "nearest", "linear": "linear", "bilinear": "linear"})
    targets = _from_scales(node, x.shape, scales)
    return node.call(
        resize,
        x,
        counts=node.builder.named_shape([count for count, _ in targets]),
        scales=tuple(ratio for _, ratio in targets),
        regions=(WHOLE,) * x.ndim,
        sampling=Sampling(mode, "asymmetric", BY_DIRECTION, 0.0, False, False, 0.0),
    )


@converts("Resize", since=11)
def _resize(
    node: OnnxNode,
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    antialias: int = 0,
    axes: tuple[int, ...] = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Value:
    check_choice("coordinate_transformation_mode", coordinate_transformation_mode, COORDINATES)
    check_choice("nearest_mode", nearest_mode, ROUNDINGS)
    chosen = normalize_axes(axes or range(x.ndim), x.ndim)
    old = [x.shape[axis] for axis in chosen]
    scales, sizes = _given(scales), _given(sizes)
    if scales and not sizes:
        targets = _from_scales(node, old, scales)
    elif sizes and not scales:
        check_choice("keep_aspect_ratio_policy", keep_aspect_ratio_policy, _POLICIES)
        targets = _from_sizes(old, node.sizes(sizes, "sizes"), keep_aspect_ratio_policy)
    else:
        raise ModelError("exactly one of the inputs scales and sizes must be given")
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    regions = dict(zip(chosen, _regions(node, _given(roi), len(chosen)))) if crops else {}
    by_axis = dict(zip(chosen, targets))
    counts, ratios = zip(*(by_axis.get(axis, (size, (1, 1))) for axis, size in enumerate(x.shape)))
    return node.call(
        resize,
        x,
        counts=node.builder.named_shape(counts),
        scales=ratios,
        regions=tuple(regions.get(axis, WHOLE) for axis in range(x.ndim)),
        sampling=Sampling(
            mode=mode,
            coordinates=coordinate_transformation_mode,
            rounding=nearest_mode,
            cubic_a=cubic_coeff_a,
            antialias=bool(antialias),
            exclude_outside=bool(exclude_outside),
            outside=extrapolation_value,
        ),
    )
