"""The values of an index at a few sample points, which refute most false claims cheaply."""

import operator
from collections.abc import Callable, Iterator

from tensorkiln.ir.dtypes import BOOL, INDEX
from tensorkiln.ir.expr import Axis, Const, Expr, Op, Poly, Var

INTEGER_OPS: dict[str, Callable[[int, int], int]] = {
    "min": min,
    "max": max,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
}
_OPS: dict[str, Callable[..., int]] = {
    **INTEGER_OPS,
    "select": lambda condition, yes, no: yes if condition else no,
    "nonnegative": lambda value: value >= 0,
    "eq": operator.eq,
    "and": operator.and_,
}
# Arbitrary sizes with every axis at its end, then at its start; and sizes of 1, which a tile
# overhangs the most. A node keeps its value at each under that name.
_POINTS = _AT_END, _AT_START, _WHEN_SMALL = "sample_at_end", "sample_at_start", "sample_when_small"


def samples(expr: Expr) -> Iterator[int]:
    """The value at each point that is valid. There are none but for plain indices."""
    for point in _POINTS:
        if (value := _sample(expr, point)) is not None:
            yield value


def _sample(expr: Expr, point: str) -> int | None:
    known: dict[str, int | None] = expr.__dict__
    if point not in known:
        known[point] = _evaluate(expr, point)
    return known[point]


def _evaluate(expr: Expr, point: str) -> int | None:
    match expr:
        case Poly():
            total = expr.offset
            for monomial, product in expr.terms:
                for factor in monomial:
                    if (value := _sample(factor, point)) is None:
                        return None
                    product *= value
                total += product
            return total
        case Op() if expr.name in _OPS and expr.dtype in (INDEX, BOOL):
            args = [_sample(arg, point) for arg in expr.args]
            is_undefined = None in args or (expr.name in ("floordiv", "mod") and args[1] == 0)
            return None if is_undefined else _OPS[expr.name](*args)
        case Axis():
            if (extent := _sample(expr.extent, point)) is None or extent <= 0:
                return None
            return 0 if point == _AT_START else extent - 1
        case Const() | Var() if expr.dtype == INDEX:
            wanted = 1 if point == _WHEN_SMALL else 300 + expr.digest % 199
            return min(max(wanted, expr.low), expr.high)
    return None
