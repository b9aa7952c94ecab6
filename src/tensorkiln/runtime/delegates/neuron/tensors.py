"""Operands and parameters as Neuron's tensors."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from tensorkiln.errors import DelegateError
from tensorkiln.runtime.delegates.interface import Layer, Operand
from tensorkiln.runtime.delegates.neuron.network import NeuronTensor, Type

UNSIGNED = Type.TENSOR_QUANT8_ASYMM
SIGNED = Type.TENSOR_QUANT8_ASYMM_SIGNED
TYPES = {
    "float32": Type.TENSOR_FLOAT32,
    "int32": Type.TENSOR_INT32,
    "uint8": UNSIGNED,
    "int8": SIGNED,
}
DTYPES = {type_: np.dtype(name) for name, type_ in TYPES.items()}
FUSE_CODES = {"none": 0, "relu": 1, "relu1": 2, "relu6": 3}

Argument = NeuronTensor | bool | int | float


class Refusal(DelegateError):
    """Neuron cannot do what a layer asks. The message tells the user why."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Refusal(reason)


def as_float32(value: float) -> float:
    """A value rounded to float32, as the driver sees it."""
    with np.errstate(over="ignore"):
        return float(np.float32(value))


def tensor_of(operand: Operand) -> NeuronTensor:
    """Neuron has no tensors of rank 0, so those get one axis."""
    require(len(operand.scales) <= 1, "Neuron has per-channel scales only for weights")
    shape = operand.shape or (1,)
    value = None if operand.array is None else operand.array.reshape(shape)
    scale = as_float32(operand.scales[0]) if operand.scales else 0.0
    return NeuronTensor(TYPES[operand.dtype], shape, scale, operand.zero_point, value)


def like(tensor: NeuronTensor, shape: Sequence[int] | None = None) -> NeuronTensor:
    """A new result with the same type and quantisation."""
    shape = tensor.shape if shape is None else tuple(shape)
    return NeuronTensor(tensor.type, shape, tensor.scale, tensor.zero_point)


def same_encoding(a: NeuronTensor, b: NeuronTensor) -> bool:
    return (a.type, a.scale, a.zero_point) == (b.type, b.scale, b.zero_point)


def with_type(tensor: NeuronTensor, type_: Type) -> NeuronTensor:
    """The same real values in the other signedness, if that is what `type_` has."""
    if tensor.type == type_:
        return tensor
    zero_point = tensor.zero_point + (128 if type_ == UNSIGNED else -128)
    value = tensor.value
    if value is not None:
        value = (value.view(np.uint8) ^ np.uint8(128)).view(DTYPES[type_])
    return dataclasses.replace(tensor, type=type_, zero_point=zero_point, value=value)


def encoded(real: float, tensor: NeuronTensor) -> int:
    """The nearest of a quantised tensor's values."""
    require(not math.isnan(real), "a quantised tensor cannot hold NaN")
    limits = np.iinfo(DTYPES[tensor.type])
    return int(np.clip(np.rint(real / tensor.scale) + tensor.zero_point, limits.min, limits.max))


def zeros(tensor: NeuronTensor, shape: tuple[int, ...] = (1,)) -> NeuronTensor:
    value = np.full(shape, tensor.zero_point, DTYPES[tensor.type])
    return dataclasses.replace(like(tensor, shape), value=value)


def parameter(value: Argument) -> NeuronTensor:
    """An operation's input. A Python number becomes a scalar of its own type."""
    if isinstance(value, NeuronTensor):
        return value
    if isinstance(value, bool):
        return NeuronTensor(Type.BOOL, value=np.array(value, np.bool_))
    if isinstance(value, float):
        return NeuronTensor(Type.FLOAT32, value=np.array(value, np.float32))
    return NeuronTensor(Type.INT32, value=np.array(value, np.int32))


def integers(values: Sequence[int] | Sequence[tuple[int, int]]) -> NeuronTensor:
    array = np.array(values, np.int32)
    return NeuronTensor(Type.TENSOR_INT32, array.shape, value=array)


def fuse_code(layer: Layer) -> int:
    return FUSE_CODES[layer.attributes["activation"]]
