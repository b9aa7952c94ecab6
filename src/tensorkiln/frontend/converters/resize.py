"""Resize."""

from collections.abc import Sequence
from fractions import Fraction

from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.frontend.registry import Node, choose, converts
from tensorkiln.graph.graph import Value
from tensorkiln.ops.resize import COORDINATES, ROUNDINGS, WHOLE, Ratio, Sampling, resize
from tensorkiln.ops.sizes import larger, normalize_axes, same, simplest
from tensorkiln.te.expr import Size
from tensorkiln.te.functions import select

# These keep the fractions for source positions well within 64 bits.
_LARGEST_SCALE = 2**12
_REGION_DENOMINATOR = 2**26


def _given(value: Value | None) -> Value | None:
    """Old opsets leave an input out by making it empty."""
    return None if value is None or any(same(size, 0) for size in value.shape) else value


def _check_count(entries: Sequence[object], count: int, what: str) -> None:
    if len(entries) != count:
        raise ModelError(f"input {what} must have {count} entries, but has {len(entries)}")


def _from_scales(old: Sequence[Size], scales: Sequence[float]) -> list[tuple[Size, Ratio]]:
    _check_count(scales, len(old), "scales")
    if not all(scale > 0 for scale in scales):
        raise ModelError(f"the scales must be positive, but are {list(scales)}")
    if not all(1 / _LARGEST_SCALE <= scale <= _LARGEST_SCALE for scale in scales):
        raise UnsupportedError(
            f"a scale beyond {_LARGEST_SCALE} times is not supported; give sizes"
        )
    ratios = [scale.as_integer_ratio() for scale in scales]
    return [(simplest(size * up // down), (up, down)) for size, (up, down) in zip(old, ratios)]


def _from_sizes(old: Sequence[Size], new: Sequence[Size], policy: str) -> list[tuple[Size, Ratio]]:
    _check_count(new, len(old), "sizes")
    policies = {"stretch": 0, "not_larger": 1, "not_smaller": -1}
    direction = choose("keep_aspect_ratio_policy", policy, policies)
    if not direction:
        return [(count, (count, size)) for size, count in zip(old, new)]
    up, down = new[0], old[0]
    for size, count in zip(old, new):
        binds = direction * (up * size - count * down) > 0
        up, down = simplest(select(binds, count, up)), simplest(select(binds, size, down))
    return [(simplest((2 * size * up + down) // larger(2 * down, 1)), (up, down)) for size in old]


def _regions(node: Node, roi: Value | None, count: int) -> list[tuple[Fraction, Fraction]]:
    if roi is None:
        raise ModelError("tf_crop_and_resize needs input roi")
    ends = node.numbers(roi, "roi")
    _check_count(ends, 2 * count, "roi")
    if not all(abs(end) <= _LARGEST_SCALE for end in ends):
        raise ModelError(f"input roi must hold fractions of the axes, but is {list(ends)}")
    exact = [Fraction(round(end * _REGION_DENOMINATOR), _REGION_DENOMINATOR) for end in ends]
    return list(zip(exact, exact[count:]))


@converts("Resize")
def _resize(
    node: Node,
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
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Value:
    choose("mode", mode, dict.fromkeys(["nearest", "linear", "cubic"]))
    choose("coordinate_transformation_mode", coordinate_transformation_mode, COORDINATES)
    choose("nearest_mode", nearest_mode, ROUNDINGS)
    chosen = normalize_axes(axes or range(x.ndim), x.ndim)
    old = [x.shape[axis] for axis in chosen]
    scales, sizes = _given(scales), _given(sizes)
    if scales and not sizes:
        targets = _from_scales(old, node.numbers(scales, "scales"))
    elif sizes and not scales:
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
        counts=counts,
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
