"""The values of an index at two sample points, which refute most false claims cheaply."""

import operator
from collections.abc import Callable

from tensorkiln.ir.expr import Axis, Const, Expr, Op, Poly, Var

INTEGER_OPS: dict[str, Callable[[int, int], int]] = {
    "min": min,
    "max": max,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
}


def samples(expr: Expr) -> tuple[int, ...]:
    """The values with arbitrary sizes and every axis at its start, then at its end.

    There are none if that is no valid point, or the expression is not one of plain indices.
    """
    found: tuple[int, ...] | None = expr.__dict__.get("samples")
    if found is None:
        found = expr.__dict__["samples"] = _sample(expr)
    return found


def _sample(expr: Expr) -> tuple[int, ...]:
    if isinstance(expr, Const | Var):
        return (min(max(300 + expr.digest % 199, expr.low), expr.high),) * 2
    if isinstance(expr, Axis):
        extent = samples(expr.extent)
        return (0, extent[1] - 1) if extent and min(extent) > 0 else ()
    if isinstance(expr, Poly):
        first = last = expr.offset
        for monomial, coefficient in expr.terms:
            x = y = coefficient
            for factor in monomial:
                if not (values := samples(factor)):
                    return ()
                x, y = x * values[0], y * values[1]
            first, last = first + x, last + y
        return first, last
    if not isinstance(expr, Op) or expr.name not in INTEGER_OPS or not all(map(samples, expr.args)):
        return ()
    a, b = map(samples, expr.args)
    return (
        ()
        if 0 in b and expr.name in ("floordiv", "mod")
        else tuple(map(INTEGER_OPS[expr.name], a, b))
    )
