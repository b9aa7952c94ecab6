"""Rounds a float32 to a narrow integer in few operations: quantised epilogues are bound by them."""

from tensorkiln.ir import dtypes, scalar
from tensorkiln.ir.expr import Const, Expr, is_op

# Adding this leaves a float32's nearest integer in its low bits.
ROUNDER = 1.5 * 2**23


def saturated(steps: Expr, zero: Expr, dtype: str) -> Expr:
    """`rint(steps) + zero`, held within a type of up to 16 bits. NaN gives the lowest value."""
    bits = scalar.op("bitcast", _shifted(steps, zero, dtype), dtype="int32")
    return scalar.cast(scalar.op("add", bits, zero), dtype)


def _shifted(steps: Expr, zero: Expr, dtype: str) -> Expr:
    low, high = (
        scalar.cast(scalar.op("sub", scalar.const(end, "int32"), zero), "float32")
        for end in dtypes.integer_range(dtype)
    )
    above = scalar.op("select", scalar.op("lt", low, steps), steps, low)
    within = scalar.op("select", scalar.op("lt", above, high), above, high)
    return scalar.op("add", within, scalar.const(ROUNDER, "float32"))


def without_round_trip(node: Expr) -> Expr | None:
    """`float32(saturated(steps, zero) - zero)`, by a way that never leaves float32."""
    if not is_op(node, "cast") or node.dtype != "float32":
        return None
    wide = node.children[0]
    zero: Expr = scalar.const(0, "int32")
    if is_op(wide, "sub"):
        wide, zero = wide.children
    if not isinstance(zero, Const) or wide.dtype != "int32" or not is_op(wide, "cast"):
        return None
    narrow = inner = wide.children[0]
    if narrow.dtype not in ("uint8", "int8"):
        return None
    for name, operand in (
        ("cast", 0),
        ("add", 0),
        ("bitcast", 0),
        ("add", 0),
        ("select", 1),
        ("select", 1),
    ):
        inner = inner.children[operand] if is_op(inner, name) else inner
    if inner.dtype != "float32" or saturated(inner, zero, narrow.dtype) is not narrow:
        return None
    return scalar.op("sub", _shifted(inner, zero, narrow.dtype), scalar.const(ROUNDER, "float32"))
