"""The values of an index at two sample points, which refute most false claims cheaply."""

import math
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
    is_plain = isinstance(expr, Poly) or (isinstance(expr, Op) and expr.name in INTEGER_OPS)
    if not is_plain or not all(map(samples, expr.children)):
        return ()
    if isinstance(expr, Poly):
        return tuple(
            expr.offset + sum(c * math.prod(samples(f)[n] for f in m) for m, c in expr.terms)
            for n in range(2)
        )
    assert isinstance(expr, Op)
    a, b = map(samples, expr.args)
    return (
        ()
        if 0 in b and expr.name in ("floordiv", "mod")
        else tuple(map(INTEGER_OPS[expr.name], a, b))
    )
