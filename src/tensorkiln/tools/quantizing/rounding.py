"""Chooses scales, and rounds weights to them."""

import dataclasses
import math

import ml_dtypes
import numpy as np

from tensorkiln.runtime.artifact import Array

# The product of two scales, which is a bias's, must be a normal float32.
_SMALLEST_SCALE = 2.0**-60
# Rounding at most doubles a weight, so a sum that is below this beforehand fits int32.
_LARGEST_SUM = 2.0**30 - 2.0**10
# Multiples of the scale that just clips nothing. Larger ones may land nearer the weights.
_CANDIDATES = {4: (1.0, 1.06, 0.96, 0.92, 0.88, 0.84, 0.78), 8: (1.0, 1.01, 1.02, 0.995)}
_ELEMENTS_IN_CACHE = 2**16


@dataclasses.dataclass
class Noise:
    """Sums of squares: of the float values, and of their errors."""

    signal: float = 0.0
    error: float = 0.0

    def add(self, exact: Array, rounded: Array) -> None:
        with np.errstate(all="ignore"):
            # An infinity that both have, as in a mask, is no error.
            is_counted = np.isfinite(exact) | (exact != rounded)
            wide = np.where(is_counted, exact, 0).astype("float64")
            self.signal += float(np.square(wide).sum())
            self.error += float(np.square(wide - np.where(is_counted, rounded, 0)).sum())

    @property
    def decibels(self) -> float:
        if self.error == 0:
            return math.inf
        ratio = self.signal / self.error
        return 10 * math.log10(ratio) if ratio > 0 else -math.inf


@dataclasses.dataclass(frozen=True)
class RoundedWeights:
    numbers: Array
    scales: Array
    noise: Noise


def scale_and_zero_point(
    low: float, high: float, floor: float, ceiling: float
) -> tuple[float, int]:
    """For uint8. No value is outside `floor` and `ceiling`, so an engine may drop the Clip."""
    low, high = min(low, 0.0), max(high, 0.0)  # so that zero is exact
    if low == high:
        low, high = max(floor, -1.0), min(ceiling, 1.0)
    zero = round(-low / (high - low) * 255)
    scale = (high - low) / 255
    if zero > 0:
        scale = min(scale, -floor / zero)
    if zero < 255:
        scale = min(scale, ceiling / (255 - zero))
    return float(np.float32(max(scale, _SMALLEST_SCALE))), zero


def by_channel(weight: Array, axis: int, bias: Array | None, input_scale: float) -> RoundedWeights:
    """Symmetric int8, with scales large enough that no channel's accumulator overflows int32."""
    across = tuple(other for other in range(weight.ndim) if other != axis)
    sizes = np.abs(weight)
    scales = sizes.max(across).astype("float64") / 127
    scales[scales == 0] = scales.max() or 1 / 127
    largest_sums = 255 * sizes.sum(across, dtype="float64")
    if bias is not None:
        largest_sums += np.abs(bias).astype("float64") / input_scale
    scales = np.maximum(scales, largest_sums / _LARGEST_SUM)
    scales = scales.clip(_SMALLEST_SCALE, np.finfo("float32").max).astype("float32")
    steps, noise = np.expand_dims(scales, across), Noise()
    numbers = np.rint(weight / steps).clip(-127, 127)
    noise.add(weight, numbers * steps)
    return RoundedWeights(numbers.astype("int8"), scales, noise)


def by_block(weight: Array, bits: int, block: int) -> RoundedWeights:
    """Symmetric, with a scale for each `block` rows of a column. The last block may be short."""
    rows, columns = weight.shape
    numbers, noise = np.empty((rows, columns), "int8"), Noise()
    scales = np.empty((-(-rows // block), columns), weight.dtype)
    width = max(1, _ELEMENTS_IN_CACHE // block)
    for row in range(0, rows, block):
        for column in range(0, columns, width):
            place = np.s_[row : row + block, column : column + width]
            part = np.ascontiguousarray(weight[place], "float32")
            steps = _best_scales(part, bits, weight.dtype)
            numbers[place] = _nearest(part / steps, bits)
            scales[row // block, place[1]] = steps
            noise.add(part, numbers[place] * steps)
    return RoundedWeights(numbers.astype(ml_dtypes.int4) if bits == 4 else numbers, scales, noise)


def _nearest(values: Array, bits: int) -> Array:
    return np.asarray(np.rint(values).clip(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1))


def _best_scales(part: Array, bits: int, dtype: np.dtype[np.generic]) -> Array:
    """For each column, the candidate that errs least once it is fitted to its own numbers."""
    half = 2 ** (bits - 1)
    widest = np.maximum(part.max(0) / (half - 1), part.min(0) / -half)
    widest = np.where(widest > 0, widest.clip(_SMALLEST_SCALE), 1)
    units = part / widest
    best, least = np.ones_like(widest), np.full_like(widest, np.inf)
    # Large weights matter more than their share of the squared error, so they count for more.
    importance = np.abs(units) + np.sqrt(np.square(units).mean(0))
    for factor in _CANDIDATES[bits]:
        numbers = _nearest(units / factor, bits)
        weighted = numbers * importance
        power, overlap = (np.einsum("kn,kn->n", weighted, x) for x in (numbers, units))
        fitted = np.divide(overlap, power, out=np.ones_like(power), where=power > 0)
        error = np.einsum("kn,kn->n", np.square(units - numbers * fitted), importance)
        best, least = np.where(error < least, fitted, best), np.minimum(error, least)
    smallest = np.nextafter(np.zeros((), dtype), np.ones((), dtype))
    return np.asarray(np.maximum((best * widest).astype(dtype), smallest), "float32")
