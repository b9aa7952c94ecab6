"""Constructors for operations on values. They fold only what is exact for floats too."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tensorkiln.ir import dtypes, index, primitives
from tensorkiln.ir.dtypes import BOOL, INDEX
from tensorkiln.ir.expr import Check, Const, Expr, Load, Op, Storage, is_op
from tensorkiln.ir.index import FALSE, TRUE
from tensorkiln.ir.memo import memoized
from tensorkiln.ir.poly import terms_of
from tensorkiln.ir.tensor import Constant

# A larger int64 literal may be meant to wrap, so it does not join index arithmetic.
LARGEST_INDEX_LITERAL = 2**31


def _truncdiv(a: Expr, b: Expr) -> Expr | None:
    return index.floordiv(a, b) if a.low >= 0 and b.low >= 0 else None


_INDEX_RULES: dict[str, Callable[..., Expr | None]] = {
    "add": index.add,
    "sub": index.sub,
    "mul": index.mul,
    "neg": lambda a: index.mul(a, -1),
    "abs": lambda a: index.maximum(a, index.mul(a, -1)),
    "min": index.minimum,
    "max": index.maximum,
    "floordiv": index.floordiv,
    "mod": index.mod,
    "truncdiv": _truncdiv,
    "fmod": lambda a, b: index.mod(a, b) if a.low >= 0 and b.low >= 0 else None,
    "nonnegative": index.nonnegative,
    "lt": index.less,
    "le": index.less_equal,
    "eq": index.equal,
    "ne": lambda a, b: op("not", index.equal(a, b)),
}


def const(value: Any, dtype: str) -> Const:
    if dtype == INDEX:
        return Const(int(value), dtype)
    if dtype == "float32" or dtype in dtypes.HALVES:
        return _rounded(Const(float(value), "float64"), dtype)
    convert = {"float64": float, BOOL: bool}.get(dtype, int)
    return Const(convert(value), dtype)


@memoized
def _rounded(wide: Const, dtype: str) -> Const:
    with np.errstate(over="ignore"):
        return Const(float(np.dtype(dtype).type(wide.value)), dtype)


def op(name: str, *args: Expr, dtype: str | None = None) -> Expr:
    """A primitive on operands of one type. Only casts need a `dtype`."""
    if name == "cast":
        return cast(args[0], dtype or args[0].dtype)
    if name in ("select", "where"):
        return _choose(name, *args)
    operands = args[0].dtype
    dtype = dtype or (BOOL if name in primitives.COMPARISONS else operands)
    if operands in dtypes.HALVES and name not in ("bitcast", "word"):
        return cast(op(name, *(cast(arg, "float32") for arg in args)), dtype)
    if operands == INDEX:
        if name in _INDEX_RULES and (result := _INDEX_RULES[name](*args)) is not None:
            return result
        wide = tuple(cast(arg, "int64") for arg in args)
        return cast(_fold(name, wide, dtypes.stored(dtype)), dtype)
    if operands == "int64" and (result := _as_index_arithmetic(name, args)) is not None:
        return cast(result, dtype)
    if operands == BOOL and (result := _logic(name, args)) is not None:
        return result
    if name in ("mul", "div") and isinstance(args[1], Const) and args[1].value == 1:
        return args[0]
    if name == "mul" and isinstance(args[0], Const) and args[0].value == 1:
        return args[1]
    return _fold(name, args, dtype)


def _fold(name: str, args: tuple[Expr, ...], dtype: str) -> Expr:
    for arg in args:
        if not isinstance(arg, Const):
            return Op(name, args, dtype)
    return _fold_constants(name, args, dtype)


@memoized
def _fold_constants(name: str, args: tuple[Expr, ...], dtype: str) -> Expr:
    if name.startswith("dot_"):
        return Op(name, args, dtype)
    values = [np.asarray(a.value, dtypes.stored(a.dtype)) for a in args if isinstance(a, Const)]
    if name in primitives.DIVISIONS and dtypes.is_integer(dtype) and values[1] == 0:
        return Op(name, args, dtype)
    return const(primitives.apply(name, values, dtype).item(), dtype)


def _as_index(value: Expr) -> Expr | None:
    if is_op(value, "cast") and value.children[0].dtype == INDEX:
        return value.children[0]
    if isinstance(value, Const) and abs(value.value) <= LARGEST_INDEX_LITERAL:
        return index.of(value.value)
    return None


def _as_index_arithmetic(name: str, args: tuple[Expr, ...]) -> Expr | None:
    """Keeps int64 values that were computed from sizes and positions symbolic."""
    indices = [found for arg in args if (found := _as_index(arg)) is not None]
    if name not in _INDEX_RULES or len(indices) < len(args):
        return None
    if name in primitives.DIVISIONS and (indices[1] is index.ZERO or indices[1].axes):
        return None
    result = _INDEX_RULES[name](*indices)
    if result is not None and isinstance(result, Const) and abs(result.value) >= 2**63:
        return None
    return result


def _logic(name: str, args: tuple[Expr, ...]) -> Expr | None:
    if name == "not":
        [a] = args
        if is_op(a, "nonnegative"):
            return index.less(a.children[0], 0)
        return a.children[0] if is_op(a, "not") else None
    if name in ("and", "or"):
        a, b = args
        decisive, neutral = (FALSE, TRUE) if name == "and" else (TRUE, FALSE)
        if decisive in args:
            return decisive
        if a is b or neutral in args:
            return b if a is neutral else a
    return None


def _choose(name: str, condition: Expr, yes: Expr, no: Expr) -> Expr:
    if condition is TRUE or yes is no:
        return yes
    if condition is FALSE:
        return no
    if yes.dtype == "int64":
        a, b = _as_index(yes), _as_index(no)
        if a is not None and b is not None:
            return cast(_choose(name, condition, a, b), "int64")
    guards = name == "where" and (yes.reads or no.reads)
    return Op("where" if guards else "select", (condition, yes, no), yes.dtype)


def cast(value: Expr, dtype: str) -> Expr:
    if value.dtype == dtype:
        return value
    if value.dtype in dtypes.HALVES and dtype != "float32":
        return cast(cast(value, "float32"), dtype)
    if dtype in dtypes.HALVES:
        if is_op(value, "cast") and value.dtype == "float32" and value.children[0].dtype == dtype:
            return value.children[0]
        if not dtypes.is_float(value.dtype):
            value = cast(value, "float32" if dtypes.bits(value.dtype) <= 16 else "float64")
    if is_op(value, "cast") and dtype == INDEX and value.dtype in dtypes.SIGNED:
        inner = value.children[0]
        low, high = dtypes.integer_range(value.dtype)
        fits = value.dtype == "int64" or (low <= inner.low and inner.high <= high)
        if inner.dtype == INDEX and fits:
            return inner
    if is_op(value, "cast") and value.dtype == "int64" and value.children[0].dtype == INDEX:
        return cast(value.children[0], dtype)
    if isinstance(value, Const) and value.dtype == INDEX:
        value = Const((value.value + 2**63) % 2**64 - 2**63, "int64")
    return _fold("cast", (value,), dtype)


def where(condition: Expr, yes: Expr, no: Expr) -> Expr:
    return _choose("where", condition, yes, no)


def reduce(name: str, values: Iterable[Expr]) -> Expr:
    """A binary primitive over one or more values, from the left."""
    return functools.reduce(functools.partial(op, name), values)


def all_of(conditions: Iterable[Expr]) -> Expr:
    return reduce("and", [TRUE, *conditions])


def in_range(position: Expr, size: Expr) -> Expr:
    return all_of([index.nonnegative(position), index.less(position, size)])


def conjuncts(condition: Expr) -> list[Expr]:
    """The conditions that must all hold for this one to."""
    found, pending = [], [condition]
    while pending:
        part = pending.pop()
        if is_op(part, "and") and part.dtype == BOOL:
            pending.extend(reversed(part.children))
        elif part is not TRUE:
            found.append(part)
    return found


def approximately(size: Expr) -> Expr:
    """An index in float64, where its products cannot wrap."""
    terms = (
        reduce("mul", [const(coefficient, "float64"), *(cast(x, "float64") for x in monomial)])
        for monomial, coefficient in terms_of(size).items()
    )
    return reduce("add", [const(0, "float64"), *terms])


def check(condition: Expr, value: Expr, message: str, details: Sequence[Expr] = ()) -> Expr:
    return value if condition is TRUE else Check(condition, value, message, tuple(details))


def load(source: Storage, indices: Iterable[Expr]) -> Expr:
    indices = tuple(indices)
    if isinstance(source, Constant) and all(isinstance(i, Const) for i in indices):
        at = tuple(i.low for i in indices)
        if all(0 <= i < size for i, size in zip(at, source.array.shape)):
            return const(source.array[at].item(), source.dtype)
    return Load(source, indices)
