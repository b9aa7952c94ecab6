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
    """The step that is being converted."""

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
    return lambda converter: OPERATORS.setdefault(name, (count, converter))[1]


def _arithmetic(names: dict[str, Operator], count: int, kind: str = "") -> None:
    def convert(op: Operator, site: OperatorCall, *operands: Value) -> Value:
        values = site.widened(*operands)
        if not values[0].dtype.startswith(kind) or (values[0].dtype == "bool") != (kind == "bool"):
            raise ModelError(f"it takes {kind or 'numeric'} operands, not {operands[0].dtype}")
        return site.call(op, *values)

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
def _equal(site: OperatorCall, a: Value, b: Value) -> Value:
    return site.call(ops.equal, *site.widened(a, b))


@_converts("NotEqual", 2)
def _not_equal(site: OperatorCall, a: Value, b: Value) -> Value:
    return site.call(ops.invert, _equal(site, a, b))


@_converts("AddN", None)
def _add_n(site: OperatorCall, *values: Value) -> Value:
    return functools.reduce(functools.partial(site.call, ops.add), site.widened(*values))


@_converts("Rsqrt")
def _rsqrt(site: OperatorCall, x: Value) -> Value:
    return site.call(ops.reciprocal, OPERATORS["Sqrt"][1](site, x))


@_converts("IsInf")
def _is_inf(site: OperatorCall, x: Value) -> Value:
    return site.call(
        ops.isinf, site.call(ops.cast, x, dtype=_float(x)), negative=True, positive=True
    )


def _float(x: Value) -> str:
    return x.dtype if x.dtype in dtypes.FLOATS else "float32"


@_converts("Select", 3)
def _select(site: OperatorCall, condition: Value, a: Value, b: Value) -> Value:
    return site.call(ops.where, site.call(ops.cast, condition, dtype="bool"), a, b)


@_converts("Cast")
def _cast(site: OperatorCall, x: Value) -> Value:
    declared = site.step.result.dtype
    if (wanted := site.attribute("dst_type", (str,), declared)) != declared:
        raise ModelError(f"dst_type is {quoted(wanted)}, but its result is declared {declared}")
    return x


@_converts("BroadcastTo")
def _broadcast_to(site: OperatorCall, x: Value) -> Value:
    return site.call(views.expand, x, shape=site.step.result.shape)


@_converts("Reshape")
def _reshape(site: OperatorCall, x: Value) -> Value:
    return site.call(reshape, x, shape=site.step.result.shape)


@_converts("Transpose")
def _transpose(site: OperatorCall, x: Value) -> Value:
    order = tuple(normalize_axis(axis, x.ndim) for axis in site.integers("perm", x.ndim))
    return site.call(views.transpose, x, order=order)


def _reduce(kind: str, site: OperatorCall, x: Value) -> Value:
    axes = site.integers("axis") or tuple(range(x.ndim))
    keeps = site.attribute("keep_dims", (bool,), False)
    return site.call(reduction.reduce, *site.widened(x), kind=kind, axes=axes, keepdims=keeps)


for _kind in ("sum", "max", "min"):
    _converts(f"Reduce{_kind.title()}")(functools.partial(_reduce, _kind))


@_converts("ElemAny")
def _any(site: OperatorCall, x: Value) -> Value:
    flags = site.call(ops.cast, x, dtype="bool")
    return site.call(reduction.reduce, flags, kind="max", axes=(*range(x.ndim),), keepdims=False)


@_converts("MatMul", 2)
def _matmul(site: OperatorCall, a: Value, b: Value) -> Value:
    if a.ndim != 2:
        raise UnsupportedError(f"its operands must have 2 axes, not {a.ndim}")
    flags = {
        name: site.attribute(name, (bool,), site.step.attributes.get(other, False))
        for name, other in (("transpose_a", "transpose_x1"), ("transpose_b", "transpose_x2"))
    }
    return site.call(matmul.gemm, *site.widened(a, b), None, alpha=1.0, beta=1.0, **flags)


@_converts("Conv2D", 2)
def _conv(site: OperatorCall, image: Value, filters: Value) -> Value:
    if site.integers("group", 1, site.step.attributes.get("groups", 1)) != (1,):
        raise UnsupportedError("it must have one group")
    top, bottom, left, right = site.integers("pad_list", 4, [0] * 4)
    product = site.call(
        convolution.conv,
        *(site.call(views.transpose, x, order=(0, 3, 1, 2)) for x in site.widened(image, filters)),
        None,
        strides=site.integers("stride")[-2:],
        dilations=site.integers("dilation", None, [1, 1])[-2:],
        padding=(top, left, bottom, right),
        groups=1,
    )
    return site.call(views.transpose, product, order=(0, 2, 3, 1))


@_converts("PadAkg")
def _pad(site: OperatorCall, x: Value) -> Value:
    before, after = (site.integers(name, x.ndim) for name in ("head", "tail"))
    fill = site.number(site.attribute("pad_val", (float, int), 0), x.dtype)
    return site.call(assemble.pad, x, fill, before=before, after=after)


@_converts("UnPadAkg")
def _unpad(site: OperatorCall, x: Value) -> Value:
    after = tuple(-count for count in site.integers("tail", x.ndim))
    return site.call(assemble.pad, x, None, before=(0,) * x.ndim, after=after)


@_converts("OneHot", 3)
def _one_hot(site: OperatorCall, indices: Value, on: Value, off: Value) -> Value:
    [depth], [axis] = site.integers("depth", 1), site.integers("axis", 1, -1)
    values = site.call(
        assemble.concat, *(site.call(reshape, x, shape=(1,)) for x in (off, on)), axis=0
    )
    return site.call(creation.one_hot, indices, values, depth=depth, axis=axis, from_end=False)


def _unless_negative(site: OperatorCall, indices: Value, other: int) -> Value:
    """Indices as int64. Unlike in ONNX, a negative one does not count from the end."""
    if not dtypes.is_integer(indices.dtype):
        raise ModelError(f"its indices must be integers, not {indices.dtype}")
    wide = site.call(ops.cast, indices, dtype="int64")
    is_negative = site.call(ops.less, wide, site.number(0, "int64"))
    return site.call(ops.where, is_negative, site.number(other, "int64"), wide)


@_converts("Gather", 2)
def _gather(site: OperatorCall, x: Value, indices: Value) -> Value:
    """An index out of range gives 0."""
    axis = normalize_axis(site.integers("axis", 1, 0)[0], x.ndim)
    size = site.step.operands[0].shape[axis]
    places, last = _unless_negative(site, indices, size), site.number(size - 1, "int64")
    taken = site.call(gather.gather, x, site.call(ops.minimum, places, last), axis=axis)
    inside = site.call(ops.less_equal, places, last)
    inside = site.call(reshape, inside, shape=(*indices.shape, *[1] * (x.ndim - axis - 1)))
    return site.call(ops.where, inside, taken, site.number(0, x.dtype))


def _part(position: int, site: OperatorCall, x: Value) -> Value:
    return site.call(views.row, x, axis=x.ndim - 1, position=position)


_converts("CReal")(functools.partial(_part, 0))
_converts("CImag")(functools.partial(_part, 1))


@_converts("Complex", 2)
def _complex(site: OperatorCall, *parts: Value) -> Value:
    whole = (site.call(views.expand, x, shape=site.step.result.shape) for x in site.widened(*parts))
    return site.call(
        assemble.concat, *(site.call(unsqueeze, x, axes=(-1,)) for x in whole), axis=-1
    )
