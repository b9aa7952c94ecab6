"""Sees what a product's operand is made of: narrow values, a zero point, a scale and padding."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from tensorkiln.ir import dtypes, index, scalar
from tensorkiln.ir.expr import SPATIAL, Axis, Const, Expr, Load, Reduce, is_op
from tensorkiln.ir.patterns import match_contraction
from tensorkiln.ir.rewrite import (
    element,
    main_reduction,
    positions,
    reductions,
    rewrite_loads,
    substitute,
    substitute_all,
    variables,
)
from tensorkiln.ir.tensor import Compute, Constant, Tensor, is_recurrent
from tensorkiln.passes.narrow_weights import narrowed_exactly
from tensorkiln.passes.normalize import is_padding

BYTES = ("uint8", "int8")
_DEEPEST = 12
_ONE, _NO_ZERO = scalar.const(1, "float32"), scalar.const(0, "int32")


@dataclasses.dataclass(frozen=True)
class Decoded:
    """`where(inside, (value - zero) * scale, 0)` at `axes`, which the product reads at `at`."""

    value: Load
    zero: Expr
    scale: Expr = _ONE
    inside: Expr = index.TRUE
    axes: tuple[Axis, ...] = ()
    at: tuple[Expr, ...] = ()

    def read(self, part: Expr) -> Expr:
        """A part, where the product reads it."""
        return substitute(part, dict(zip(self.axes, self.at)))

    def dimension(self, axis: Axis) -> int | None:
        """The one that a product's axis goes along, all the way and alone."""
        found = [n for n, position in enumerate(self.at) if axis in position.axes]
        if len(found) != 1 or self.at[found[0]] is not axis:
            return None
        return found[0] if self.axes[found[0]].extent is axis.extent else None


def product_of(tensor: Compute, statics: Statics) -> tuple[Reduce, Sequence[Expr]] | None:
    """A stage's sum of products and the two factors, if it is a contraction."""
    reduction = main_reduction(tensor.body)
    if (
        reduction is None
        or reduction.combiner.name != "sum"
        or not is_op(reduction.values[0], "mul")
    ):
        return None
    factors = reduction.values[0].children
    # A product of one row counts only with known weights, which these are once they are folded.
    is_one_row = any(
        row.axes <= set(reduction.over) < weights.axes and weights in statics
        for row, weights in (factors, factors[::-1])
    )
    return (reduction, factors) if is_one_row or match_contraction(tensor.axes, reduction) else None


def tensor_of(axes: Sequence[Axis], body: Expr, like: Compute, label: str) -> Compute:
    own = tuple(Axis(axis.name, axis.extent, SPATIAL) for axis in axes)
    body = substitute(body, dict(zip(axes, positions(own))))
    shape = tuple(axis.extent for axis in own)
    return Compute(f"{like.name}_{label}", body.dtype, shape, own, body, like.origins)


class Statics:
    """Remembers which tensors constants alone decide."""

    def __init__(self) -> None:
        self._known: set[object] = set()

    def note(self, tensor: Tensor) -> None:
        """Each tensor is noted after those that it reads."""
        is_plain = isinstance(tensor, Compute) and self._known.issuperset(tensor.inputs)
        if isinstance(tensor, Constant) or (
            isinstance(tensor, Compute) and is_plain and not variables(tensor.body, *tensor.shape)
        ):
            self._known.add(tensor)

    def __contains__(self, factor: Expr) -> bool:
        read = factor.children[0] if is_op(factor, "cast") else factor
        return isinstance(read, Load) and read.source in self._known


def _over_own_axes(factor: Expr) -> tuple[Expr, tuple[Axis, ...], tuple[Expr, ...]] | None:
    read = factor.children[0] if is_op(factor, "cast") else factor
    if not isinstance(read, Load) or not isinstance(read.source, Tensor):
        return None
    axes = tuple(Axis(f"i{n}", size, SPATIAL) for n, size in enumerate(read.source.shape))
    return scalar.cast(Load(read.source, (*positions(axes),)), factor.dtype), axes, read.indices


def quantized(factor: Expr) -> Decoded | None:
    """A factor whose value is a byte."""
    found = _over_own_axes(factor)
    decoded = found and _decode(found[0], _DEEPEST)
    if not found or not decoded:
        return None
    zero, scale = (rewrite_loads(part, _uniform) for part in (decoded.zero, decoded.scale))
    return dataclasses.replace(decoded, zero=zero, scale=scale, axes=found[1], at=found[2])


def halved(factor: Expr) -> Decoded | None:
    """A factor whose value is a float16 or a bfloat16."""
    found = _over_own_axes(factor)
    decoded = found and _decode(found[0], _DEEPEST, dtypes.HALVES)
    if not found or not decoded or decoded.scale is not _ONE or decoded.zero is not _NO_ZERO:
        return None
    return dataclasses.replace(decoded, axes=found[1], at=found[2])


def exactly(factor: Expr, dtype: str) -> Decoded | None:
    """A constant factor that a narrower type holds without loss, as weights that were widened."""
    found = padded(factor)
    source = found and found.value.source
    if not isinstance(source, Constant):
        return None
    return found if narrowed_exactly(source, dtype) else None


def padded(factor: Expr) -> Decoded | None:
    """Any factor that is a read, with its padding taken apart."""
    found = _over_own_axes(factor)
    if not found or not isinstance(read := found[0], Load):
        return None
    zero, source, inside = scalar.const(0, read.dtype), read.source, index.TRUE
    if isinstance(source, Compute) and is_padding(source.body) and source.body.children[2] is zero:
        test, inner = substitute_all(source.body.children[:2], dict(zip(source.axes, read.indices)))
        if isinstance(inner, Load):
            return Decoded(inner, zero, _ONE, test, found[1], found[2])
    return Decoded(read, zero, _ONE, inside, found[1], found[2])


def _uniform(load: Load) -> Expr | None:
    array = load.source.array if isinstance(load.source, Constant) else None
    if array is None or not array.size or (array != array.flat[0]).any():
        return None
    return scalar.const(array.flat[0].item(), load.dtype)


def _decode(expr: Expr, depth: int, narrow: tuple[str, ...] = BYTES) -> Decoded | None:
    if not depth or expr.dtype not in (*narrow, "int32", "float32"):
        return None
    if isinstance(expr, Load):
        source = expr.source
        if any(position.reads for position in expr.indices):
            return None
        if expr.dtype in narrow:
            return Decoded(expr, _NO_ZERO)
        if not isinstance(source, Compute) or is_recurrent(source.body) or reductions(source.body):
            return None
        return _decode(element(source.axes, source.body, expr.indices), depth - 1, narrow)
    if (
        is_op(expr, "cast")
        and expr.dtype not in narrow
        and (
            dtypes.is_integer(expr.children[0].dtype)
            if narrow is BYTES
            else expr.dtype == "float32"
        )
    ):
        return _decode(expr.children[0], depth - 1, narrow)
    if is_op(expr, "where") and not expr.children[0].reads:
        test, yes, no = expr.children
        inner = _decode(yes, depth - 1, narrow) if isinstance(no, Const) and no.value == 0 else None
        if inner is None or inner.zero.axes or inner.scale.axes:
            return None  # they could not be read outside the test
        return dataclasses.replace(inner, inside=scalar.all_of([test, inner.inside]))
    if is_op(expr, "sub") and expr.dtype not in BYTES:
        inner = _decode(expr.children[0], depth - 1, narrow)
        is_bare = inner and inner == Decoded(inner.value, _NO_ZERO)
        return dataclasses.replace(inner, zero=expr.children[1]) if inner and is_bare else None
    if is_op(expr, "mul") and expr.dtype == "float32":
        for value, scale in (expr.children, expr.children[::-1]):
            if (inner := _decode(value, depth - 1, narrow)) and inner.inside is index.TRUE:
                return dataclasses.replace(inner, scale=scalar.op("mul", inner.scale, scale))
    return None
