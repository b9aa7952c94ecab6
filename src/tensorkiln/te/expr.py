"""The expressions that users hold: Python's operators build nodes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeAlias

import numpy as np

from tensorkiln.errors import ModelError
from tensorkiln.ir import dtypes, index, scalar
from tensorkiln.ir import expr as ir
from tensorkiln.ir.dtypes import BOOL, INDEX

Operand: TypeAlias = "Expr | int | float | bool | np.generic"
Size: TypeAlias = "Expr | int"

DEFAULT_FLOAT = "float32"
_LONGEST_POWER = 16


def to_node(value: Any, like: str | None = None) -> ir.Expr:
    """The node for an operand. A Python number takes the type `like`, if it is of that kind."""
    if isinstance(value, Expr):
        return value.node
    if type(value) is int and like in (None, INDEX) and abs(value) <= scalar.LARGEST_INDEX_LITERAL:
        return index.of(value)
    if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and value.ndim == 0):
        if isinstance(value, float) or (like == INDEX and value.dtype.kind in "iu"):
            return to_node(value.item(), like)
        return scalar.const(value.item(), dtypes.parse(value.dtype))
    if not isinstance(value, int | float):
        hint = "; index it first" if hasattr(value, "shape") else ""
        raise ModelError(f"a {type(value).__name__} cannot stand in an expression{hint}")
    if like is not None and dtypes.is_float(like):
        return scalar.const(value, like)
    if isinstance(value, float):
        return scalar.const(value, DEFAULT_FLOAT)
    if like in (None, BOOL) and isinstance(value, bool):
        return scalar.const(value, BOOL)
    if like is None or like in (BOOL, INDEX):
        like = INDEX if abs(value) <= scalar.LARGEST_INDEX_LITERAL else "int64"
    low, high = dtypes.integer_range(like)
    if not low <= value <= high:
        raise ModelError(f"{value} does not fit in {like}; widen the other operand with astype")
    return scalar.const(value, like)


def to_index(value: Any, what: str) -> ir.Expr:
    node = to_node(value, INDEX)
    if node.dtype == INDEX:
        return node
    if not dtypes.is_integer(node.dtype):
        raise ModelError(f"{what} must be an integer, not {node.dtype}; convert it with astype")
    return scalar.cast(node, INDEX)


def to_size(node: ir.Expr) -> Size:
    return int(node.value) if isinstance(node, ir.Const) else Expr(node)


def _common_type(a: ir.Expr, b: ir.Expr) -> str:
    floats = [node.dtype for node in (a, b) if dtypes.is_float(node.dtype)]
    if floats:
        return floats[0] if len(floats) == 1 else max(map(dtypes.computed, floats), key=dtypes.bits)
    if INDEX in (a.dtype, b.dtype):
        other = b if a.dtype == INDEX else a
        if dtypes.bits(other.dtype) < 64 and not other.reads:
            return INDEX
        return "uint64" if other.dtype == "uint64" else "int64"
    common = np.promote_types(a.dtype, b.dtype)
    if common.kind == "f":
        raise ModelError(f"no integer type holds both {a.dtype} and {b.dtype}; use astype")
    return common.name


def unify(a: Any, b: Any) -> tuple[ir.Expr, ir.Expr]:
    """Two operands as nodes of one type."""
    if isinstance(a, Expr):
        left, right = a.node, to_node(b, a.node.dtype)
    elif isinstance(b, Expr):
        left, right = to_node(a, b.node.dtype), b.node
    else:
        left, right = to_node(a), to_node(b)
    if left.dtype == right.dtype:
        return left, right
    dtype = _common_type(left, right)
    return scalar.cast(left, dtype), scalar.cast(right, dtype)


def as_float(node: ir.Expr) -> ir.Expr:
    return node if dtypes.is_float(node.dtype) else scalar.cast(node, DEFAULT_FLOAT)


def as_number(node: ir.Expr) -> ir.Expr:
    return scalar.cast(node, "int64") if node.dtype == BOOL else node


def arithmetic(name: str, a: Any, b: Any) -> Expr:
    """A binary operation on numbers, or a comparison. A condition counts as 0 or 1."""
    left, right = unify(a, b)
    if left.dtype == BOOL:
        left, right = as_number(left), as_number(right)
    if left.dtype == INDEX and name in ("floordiv", "mod") and right is index.ZERO:
        raise ModelError("an integer is divided by zero")
    return Expr(scalar.op(name, left, right))


def _bitwise(name: str, *operands: Any) -> Expr:
    args: Sequence[ir.Expr] = unify(*operands) if len(operands) == 2 else [operands[0].node]
    if dtypes.is_float(args[0].dtype):
        raise ModelError("&, |, ^, ~, << and >> take integers or conditions; bracket comparisons")
    return Expr(scalar.op(name, *(map(as_number, args) if name in ("shl", "shr") else args)))


def _divide(a: Any, b: Any) -> Expr:
    return Expr(scalar.op("div", *map(as_float, unify(a, b))))


def power(base: Operand, exponent: Operand) -> Expr:
    """`base ** exponent`. A negative power of an integer is truncated toward zero."""
    x, n = (Expr(as_number(node)) for node in unify(base, exponent))
    is_float = dtypes.is_float(x.dtype)
    one = Expr(scalar.const(1, x.node.dtype))
    result = one
    if isinstance(n.node, ir.Const) and n.node.value in range(_LONGEST_POWER + 1):
        for digit in f"{int(n.node.value):b}":
            result = result * result * (x if digit == "1" else one)
        return result
    if is_float:
        return Expr(scalar.op("power", x.node, n.node))
    x, n = x.astype(x.dtype), n.astype(n.dtype)
    result, square = one.astype(x.dtype), x
    for bit in range(dtypes.bits(x.dtype)):
        is_set = (n >> bit) & 1 != 0
        result = Expr(scalar.op("select", is_set.node, (result * square).node, result.node))
        square = square * square
    vanishes = (n < 0) & (abs(x) != 1)
    return Expr(scalar.op("select", vanishes.node, scalar.const(0, x.dtype), result.node))


_Method: TypeAlias = "Callable[[Expr, Operand], Expr]"


def _methods(operation: Callable[[Any, Any], Expr]) -> tuple[_Method, _Method]:
    """The method of a binary operator, and the reflected one."""
    return lambda self, other: operation(self, other), lambda self, other: operation(other, self)


class Expr:
    """A value in a tensor expression."""

    __slots__ = ("node",)
    __array_ufunc__ = None  # numpy's scalars then leave `np.float32(2) * x` to us

    def __init__(self, node: ir.Expr) -> None:
        self.node = node

    @property
    def dtype(self) -> str:
        return dtypes.stored(self.node.dtype)

    def astype(self, dtype: Any) -> Expr:
        """The value in another type. Floats truncate toward zero, and integers wrap."""
        return Expr(scalar.cast(self.node, dtypes.parse(dtype)))

    def __repr__(self) -> str:
        return repr(self.node)

    def __hash__(self) -> int:
        return hash(self.node)

    def __bool__(self) -> NoReturn:
        raise ModelError(
            f"`{self}` has no truth value until the kernel runs: use te.where for `if`,"
            " &, | and ~ for `and`, `or` and `not`, and te.maximum for `max`"
        )

    __add__, __radd__ = _methods(functools.partial(arithmetic, "add"))
    __sub__, __rsub__ = _methods(functools.partial(arithmetic, "sub"))
    __mul__, __rmul__ = _methods(functools.partial(arithmetic, "mul"))
    __floordiv__, __rfloordiv__ = _methods(functools.partial(arithmetic, "floordiv"))
    __mod__, __rmod__ = _methods(functools.partial(arithmetic, "mod"))
    __truediv__, __rtruediv__ = _methods(_divide)
    __pow__, __rpow__ = _methods(power)
    __and__, __rand__ = _methods(functools.partial(_bitwise, "and"))
    __or__, __ror__ = _methods(functools.partial(_bitwise, "or"))
    __xor__, __rxor__ = _methods(functools.partial(_bitwise, "xor"))
    __lshift__, __rlshift__ = _methods(functools.partial(_bitwise, "shl"))
    __rshift__, __rrshift__ = _methods(functools.partial(_bitwise, "shr"))
    __lt__, __gt__ = _methods(functools.partial(arithmetic, "lt"))
    __le__, __ge__ = _methods(functools.partial(arithmetic, "le"))

    def __eq__(self, other: Operand) -> Expr:  # type: ignore[override]
        return arithmetic("eq", self, other)

    def __ne__(self, other: Operand) -> Expr:  # type: ignore[override]
        return arithmetic("ne", self, other)

    def __neg__(self) -> Expr:
        return Expr(scalar.op("neg", as_number(self.node)))

    def __pos__(self) -> Expr:
        return self

    def __abs__(self) -> Expr:
        return Expr(scalar.op("abs", as_number(self.node)))

    def __invert__(self) -> Expr:
        return _bitwise("not", self)
