"""Each composite operator, as calls of ours. A complex tensor has a last axis for its two parts."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorkiln.errors import ModelError, UnsupportedError, quoted
from tensorkiln.frontend.composite.description import OperatorEntry
from tensorkiln.graph.builder import Builder
from tensorkiln.graph.graph import Value
from tensorkiln.graph.ops import assemble, convolution, creation, gather, matmul, reduction, views
from tensorkiln.graph.ops import elementwise as ops
from tensorkiln.graph.ops.registry import Operator
from tensorkiln.graph.ops.reshape import reshape, unsqueeze
from tensorkiln.graph.ops.sizes import normalize_axis
from tensorkiln.ir import dtypes


@dataclasses.dataclass(frozen=True)
class OperatorCall:
    """The entry of `op_desc` that is being converted."""

    builder: Builder
    step: OperatorEntry

    def call(self, op: Operator, *inputs: Value | None, **attributes: Any) -> Value:
        return self.builder.call(op, *inputs, **attributes)

    def number(self, value: float, dtype: str) -> Value:
        return self.builder.constant(np.array(value).astype(dtype))

    def widened(self, *values: Value) -> list[Value]:
        """Operands of one type, in which arithmetic is done."""
        if len(types := dict.fromkeys(dtypes.computed(x.dtype) for x in values)) > 1:
            raise ModelError(f"its operands must have one type, not {' and '.join(types)}")
        return [self.call(ops.cast, x, dtype=dtypes.computed(x.dtype)) for x in values]

    def attribute(self, name: str, kinds: tuple[type, ...], default: Any = None) -> Any:
        value = self.step.attributes.get(name, default)
        if type(value) not in kinds:
            problem = "is missing" if value is None else f"must be of type {kinds[0].__name__}"
            raise ModelError(f"attribute {quoted(name)} {problem}")
        return value

    def integers(self, name: str, count: int | None = None, default: Any = None) -> tuple[int, ...]:
        value = self.attribute(name, (list, tuple, int), default)
        listed = (value,) if isinstance(value, int) else tuple(value)
        if not all(type(x) is int for x in listed) or count not in (None, len(listed)):
            raise ModelError(f"attribute {quoted(name)} must list {count or 'only'} integers")
        return listed


Converter = Callable[..., Value]
# Each with the number of its operands, or None for any.
OPERATORS: dict[str, tuple[int | None, Converter]] = {}


def _converts(name: str, count: int | None = 1) -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        OPERATORS[name] = count, converter
        return converter

    return register


def _arithmetic(names: dict[str, Operator], count: int, kind: str = "numeric") -> None:
    """Registers elementwise operators whose operands are numeric, float or bool."""

    def convert(op: Operator, node: OperatorCall, *operands: Value) -> Value:
        values = node.widened(*operands)
        dtype = values[0].dtype
        if not (dtype != "bool" if kind == "numeric" else dtype.startswith(kind)):
            raise ModelError(f"it takes {kind} operands, not {operands[0].dtype}")
        return node.call(op, *values)

    for name, op in names.items():
        _converts(name, count)(functools.partial(convert, op))


_arithmetic({"Add": ops.add, "Sub": ops.subtract, "Mul": ops.multiply, "RealDiv": ops.divide}, 2)
_arithmetic({"Pow": ops.power, "Maximum": ops.maximum, "Minimum": ops.minimum}, 2)
_arithmetic({"Greater": ops.greater, "GreaterEqual": ops.greater_equal}, 2)
_arithmetic({"Less": ops.less, "LessEqual": ops.less_equal}, 2)
_arithmetic({"Neg": ops.negative, "Abs": ops.absolute, "IsNan": ops.isnan}, 1)
_arithmetic({"Exp": ops.exp, "Log": ops.log, "Tanh": ops.tanh, "Sqrt": ops.sqrt}, 1, "float")
_arithmetic({"Reciprocal": ops.reciprocal}, 1, "float")
_arithmetic({"LogicalOr": ops.or_, "LogicalAnd": ops.and_}, 2, "bool")
_arithmetic({"LogicalNot": ops.invert}, 1, "bool")


@_converts("Equal", 2)
def _equal(node: OperatorCall, a: Value, b: Value) -> Value:
    return node.call(ops.equal, *node.widened(a, b))


@_converts("NotEqual", 2)
def _not_equal(node: OperatorCall, a: Value, b: Value) -> Value:
    return node.call(ops.invert, _equal(node, a, b))


@_converts("AddN", None)
def _add_n(node: OperatorCall, *values: Value) -> Value:
    return functools.reduce(functools.partial(node.call, ops.add), node.widened(*values))


@_converts("Rsqrt")
def _rsqrt(node: OperatorCall, x: Value) -> Value:
    return node.call(ops.reciprocal, OPERATORS["Sqrt"][1](node, x))


@_converts("IsInf")
def _is_inf(node: OperatorCall, x: Value) -> Value:
    real = x if x.dtype in dtypes.FLOATS else node.call(ops.cast, x, dtype="float32")
    return node.call(ops.isinf, real, negative=True, positive=True)


@_converts("Select", 3)
def _select(node: OperatorCall, condition: Value, a: Value, b: Value) -> Value:
    return node.call(ops.where, node.call(ops.cast, condition, dtype="bool"), a, b)


@_converts("Cast")
def _cast(node: OperatorCall, x: Value) -> Value:
    declared = node.step.result.dtype
    if (wanted := node.attribute("dst_type", (str,), declared)) != declared:
        raise ModelError(f"dst_type is {quoted(wanted)}, but its result is declared {declared}")
    return x


@_converts("BroadcastTo")
def _broadcast_to(node: OperatorCall, x: Value) -> Value:
    return node.call(views.expand, x, shape=node.step.result.shape)


@_converts("Reshape")
def _reshape(node: OperatorCall, x: Value) -> Value:
    return node.call(reshape, x, shape=node.step.result.shape)


@_converts("Transpose")
def _transpose(node: OperatorCall, x: Value) -> Value:
    order = tuple(normalize_axis(axis, x.ndim) for axis in node.integers("perm", x.ndim))
    return node.call(views.transpose, x, order=order)


@_converts("ReduceSum")
@_converts("ReduceMax")
@_converts("ReduceMin")
def _reduce(node: OperatorCall, x: Value) -> Value:
    kind = node.step.name.removeprefix("Reduce").lower()
    axes = node.integers("axis") or tuple(range(x.ndim))
    keeps = node.attribute("keep_dims", (bool,), False)
    return node.call(reduction.reduce, *node.widened(x), kind=kind, axes=axes, keepdims=keeps)


@_converts("ElemAny")
def _any(node: OperatorCall, x: Value) -> Value:
    flags = node.call(ops.cast, x, dtype="bool")
    return node.call(reduction.reduce, flags, kind="max", axes=(*range(x.ndim),), keepdims=False)


@_converts("MatMul", 2)
def _matmul(node: OperatorCall, a: Value, b: Value) -> Value:
    if a.ndim != 2:
        raise UnsupportedError(f"its operands must have 2 axes, not {a.ndim}")
    flags = {
        name: node.attribute(name, (bool,), node.step.attributes.get(other, False))
        for name, other in (("transpose_a", "transpose_x1"), ("transpose_b", "transpose_x2"))
    }
    return node.call(matmul.gemm, *node.widened(a, b), None, alpha=1.0, beta=1.0, **flags)


@_converts("Conv2D", 2)
def _conv(node: OperatorCall, image: Value, filters: Value) -> Value:
    if node.integers("group", 1, node.step.attributes.get("groups", 1)) != (1,):
        raise UnsupportedError("it must have one group")
    top, bottom, left, right = node.integers("pad_list", 4, [0] * 4)
    product = node.call(
        convolution.conv,
        *(node.call(views.transpose, x, order=(0, 3, 1, 2)) for x in node.widened(image, filters)),
        None,
        strides=node.integers("stride")[-2:],
        dilations=node.integers("dilation", None, [1, 1])[-2:],
        padding=(top, left, bottom, right),
        groups=1,
    )
    return node.call(views.transpose, product, order=(0, 2, 3, 1))


@_converts("PadAkg")
def _pad(node: OperatorCall, x: Value) -> Value:
    before, after = (node.integers(name, x.ndim) for name in ("head", "tail"))
    fill = node.number(node.attribute("pad_val", (float, int), 0), x.dtype)
    return node.call(assemble.pad, x, fill, before=before, after=after)


@_converts("UnPadAkg")
def _unpad(node: OperatorCall, x: Value) -> Value:
    after = tuple(-count for count in node.integers("tail", x.ndim))
    return node.call(assemble.pad, x, None, before=(0,) * x.ndim, after=after)


@_converts("OneHot", 3)
def _one_hot(node: OperatorCall, indices: Value, on: Value, off: Value) -> Value:
    [depth], [axis] = node.integers("depth", 1), node.integers("axis", 1, -1)
    values = node.call(
        assemble.concat, *(node.call(reshape, x, shape=(1,)) for x in (off, on)), axis=0
    )
    return node.call(creation.one_hot, indices, values, depth=depth, axis=axis, from_end=False)


@_converts("Gather", 2)
def _gather(node: OperatorCall, x: Value, indices: Value) -> Value:
    """An index out of range gives 0. Unlike in ONNX, a negative one does not count from the end."""
    axis = normalize_axis(node.integers("axis", 1, 0)[0], x.ndim)
    if not dtypes.is_integer(indices.dtype):
        raise ModelError(f"its indices must be integers, not {indices.dtype}")
    size, wide = node.step.operands[0].shape[axis], node.call(ops.cast, indices, dtype="int64")
    zero, last, beyond = (node.number(n, "int64") for n in (0, size - 1, size))
    places = node.call(ops.where, node.call(ops.less, wide, zero), beyond, wide)
    taken = node.call(gather.gather, x, node.call(ops.minimum, places, last), axis=axis)
    inside = node.call(ops.less_equal, places, last)
    inside = node.call(reshape, inside, shape=(*indices.shape, *[1] * (x.ndim - axis - 1)))
    return node.call(ops.where, inside, taken, node.number(0, x.dtype))


@_converts("CReal")
@_converts("CImag")
def _part(node: OperatorCall, x: Value) -> Value:
    return node.call(views.row, x, axis=x.ndim - 1, position=0 if node.step.name == "CReal" else 1)


@_converts("Complex", 2)
def _complex(node: OperatorCall, *parts: Value) -> Value:
    whole = (node.call(views.expand, x, shape=node.step.result.shape) for x in node.widened(*parts))
    return node.call(
        assemble.concat, *(node.call(unsqueeze, x, axes=(-1,)) for x in whole), axis=-1
    )
