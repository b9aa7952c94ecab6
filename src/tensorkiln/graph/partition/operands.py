"""A graph's values as the operands that a delegate sees."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable, Sequence

import numpy as np

from tensorkiln.graph.graph import Call, Value
from tensorkiln.graph.ops.assemble import concat, pad
from tensorkiln.graph.ops.pooling import max_pool
from tensorkiln.graph.ops.quantization import (
    centred,
    dequantize_linear,
    quantize_linear,
    requantize,
    scale_ratio,
)
from tensorkiln.graph.ops.reshape import reshape, squeeze, unsqueeze
from tensorkiln.graph.ops.views import transpose
from tensorkiln.ir.dtypes import Array
from tensorkiln.runtime.delegates.interface import Operand

BYTES = ("int8", "uint8")
# These only move or select elements, so their inputs and outputs share a scale and zero point.
DATA_MOVEMENT = (reshape, squeeze, unsqueeze, transpose, max_pool, concat, pad)
# A scale and a zero point.
Quantization = tuple[float, int]


class NotDelegable(Exception):
    """Says why a call cannot be a delegate's layer, and so stays on the CPU."""


def producer(value: Value | None) -> Call | None:
    return None if value is None else value.call or value.folded


def constant_array(value: Value | None, what: str) -> Array:
    if value is None or value.array is None:
        raise NotDelegable(f"{what} is not a constant")
    return value.array


def _zero_point(zero: Value | None) -> int:
    points = np.unique(constant_array(zero, "a zero point")) if zero else np.zeros(1)
    if len(points) != 1:
        raise NotDelegable("its zero points differ between channels")
    return int(points[0])


def _scales(scale: Value | None) -> tuple[float, ...]:
    scales = constant_array(scale, "a scale").ravel()
    if scales.dtype != np.float32 or not (np.isfinite(scales) & (scales > 0)).all():
        raise NotDelegable("its scales are not positive float32 numbers")
    return tuple(scales.tolist())


def quantization_of(scale: Value | None, zero: Value | None) -> Quantization:
    first, *others = _scales(scale)
    if others:
        raise NotDelegable("a tensor that is no constant has more than one scale")
    return first, _zero_point(zero)


@dataclasses.dataclass(frozen=True)
class IntegerProduct:
    """A QLinearConv or QLinearMatMul. `operands` are bytes, each with a scale and a zero point."""

    product: Call
    operands: tuple[tuple[Value, Value | None, Value | None], ...]
    result: tuple[Value | None, Value | None]

    @classmethod
    def of(cls, last: Call) -> IntegerProduct:
        sums, ratio, zero = last.inputs
        product, scaling = producer(sums), producer(ratio)
        if product is None or scaling is None or scaling.op is not scale_ratio:
            raise NotDelegable("its sums come from no product with constant scales")
        operands = []
        for operand, scale in zip(product.inputs[:2], scaling.inputs):
            centring = producer(operand)
            if centring is None or centring.op is not centred or centring.inputs[0] is None:
                raise NotDelegable("it is no product of bytes")
            operands.append((centring.inputs[0], scale, centring.inputs[1]))
        return cls(product, tuple(operands), (scaling.inputs[2], zero))


class Operands:
    """One operand for each value.

    An 8-bit tensor gets the scale of a call that makes or reads it. Tensors that data movement
    connects share one, which a union-find tracks.
    """

    def __init__(self, calls: Sequence[Call], values: Iterable[Value]) -> None:
        self.values: dict[Operand, Value] = {}
        self._operands: dict[Value, Operand] = {}
        self._parents: dict[Value, Value] = {}
        self._quantizations: dict[Value, Quantization] = {}
        made = [(x, x.call) for x in values if x.call and x.dtype in BYTES]
        for value, call in made:
            for source in call.inputs:
                if call.op in DATA_MOVEMENT and source and source.array is None:
                    self._parents[self._root(source)] = self._root(value)
        uses = [(x, *c.inputs[1:]) for x, c in made if c.op is quantize_linear]
        for value, call in made:
            if call.op is requantize:
                with contextlib.suppress(NotDelegable):
                    product = IntegerProduct.of(call)
                    uses += [(value, *product.result), *product.operands]
        uses += [call.inputs for call in calls if call.op is dequantize_linear]
        for quantized, scale, zero in uses:
            assert quantized is not None
            with contextlib.suppress(NotDelegable):
                self._quantizations.setdefault(self._root(quantized), quantization_of(scale, zero))

    def _root(self, value: Value) -> Value:
        while (parent := self._parents.get(value, value)) is not value:
            value = parent
        return value

    def plain(self, value: Value | None) -> Operand:
        """A value as it is. Quantised weights that it decodes become floats."""
        assert value is not None
        if value not in self._operands:
            shape = tuple(size for size in value.shape if isinstance(size, int))
            if len(shape) < value.ndim:
                raise NotDelegable("a size is known only when the model runs")
            if 0 in shape:
                raise NotDelegable("a tensor is empty")
            operand = Operand(value.dtype, shape, self._constant(value))
            if value.dtype in BYTES and operand.array is None:
                scale, zero = self._quantizations.get(self._root(value), (1.0, 0))
                operand = dataclasses.replace(operand, scales=(scale,), zero_point=zero)
            self._operands[value], self.values[operand] = operand, value
        return self._operands[value]

    def _constant(self, value: Value) -> Array | None:
        call = value.call
        if call is None:
            return value.array
        if call.op is dequantize_linear and all(not x or x.array is not None for x in call.inputs):
            return real_values(self.bytes_of(value)).astype(value.dtype)
        return None

    def per_tensor(self, value: Value, scale: Value | None, zero: Value | None) -> Operand:
        """An 8-bit tensor with one scale and zero point, on which all its users must agree."""
        operand = self.plain(value)
        if value.dtype not in BYTES:
            raise NotDelegable(f"it is quantised to {value.dtype}, not to 8 bits")
        if quantization_of(scale, zero) != (*operand.scales, operand.zero_point):
            raise NotDelegable("another node gives the same bytes another scale or zero point")
        return operand

    def quantized(
        self, value: Value, scale: Value | None, zero: Value | None, axis: int
    ) -> Operand:
        if value.array is None:
            return self.per_tensor(value, scale, zero)
        array, scales, origin = value.array, _scales(scale), _zero_point(zero)
        if not array.size:
            raise NotDelegable("a tensor is empty")
        if len(scales) == 1:
            return Operand(value.dtype, array.shape, array, scales, origin)
        axis = axis % array.ndim if array.ndim > 1 else 0
        if len(scales) != array.shape[axis]:
            raise NotDelegable("its scales are not one for each channel")
        if origin:
            shifted = array.astype(np.int64) - origin
            if shifted.min() < -128 or shifted.max() > 127:
                raise NotDelegable(
                    "its weights have a scale for each channel, but are not symmetric"
                )
            array = shifted.astype(np.int8)
        return Operand(array.dtype.name, array.shape, array, scales, 0, axis)

    def bytes_of(self, value: Value | None) -> Operand:
        """The bytes that a float value is dequantised from."""
        call = producer(value)
        if call is None or call.op is not dequantize_linear:
            raise NotDelegable("an input is not quantised")
        if call.attributes["block"]:
            raise NotDelegable("its weights are quantised by blocks")
        source, scale, zero = call.inputs
        assert source is not None
        return self.quantized(source, scale, zero, call.attributes["axis"])


def real_values(operand: Operand) -> Array:
    """A quantised constant, dequantised to float64."""
    assert operand.array is not None
    shape = [-1 if axis == operand.axis else 1 for axis in range(len(operand.shape))]
    scales = np.reshape(operand.scales, shape)
    return np.asarray((operand.array.astype(np.float64) - operand.zero_point) * scales)


def constant(array: Array) -> Operand:
    return Operand(array.dtype.name, array.shape, array)
