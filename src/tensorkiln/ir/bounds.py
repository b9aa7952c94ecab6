"""Symbolic interval arithmetic over indices."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Collection

from tensorkiln.ir import index
from tensorkiln.ir.dtypes import INDEX
from tensorkiln.ir.expr import MAX_SIZE, THREADS, Axis, Const, Expr, Op, Poly, Var, is_op
from tensorkiln.ir.node import post_order
from tensorkiln.ir.poly import accumulate, from_terms, multiply, terms_of, without

_PROOF_DEPTH = 4
_SAMPLED: dict[str, Callable[[int, int], int]] = {
    "min": min,
    "max": max,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
}

# What a size is taken to be where a cost must be put on it.
TYPICAL_SIZE = 128


def lower_bound(expr: Expr, axes: Collection[Axis]) -> Expr:
    """An expression free of the axes that is at most `expr`, wherever they stand."""
    return _bound(expr, axes, upper=False)


def upper_bound(expr: Expr, axes: Collection[Axis]) -> Expr:
    return _bound(expr, axes, upper=True)


def _bound(expr: Expr, axes: Collection[Axis], upper: bool) -> Expr:
    if expr.axes.isdisjoint(axes):
        return expr
    parts = []
    for monomial, coefficient in terms_of(expr).items():
        if all(factor.axes.isdisjoint(axes) for factor in monomial):
            parts.append(from_terms({monomial: coefficient}))
        elif len(monomial) == 1 or all(factor.low >= 0 for factor in monomial):
            ends = [_atom_bound(f, axes, upper == (coefficient > 0)) for f in monomial]
            if len(ends) > 1 and upper != (coefficient > 0):
                ends = [index.maximum(end, 0) for end in ends]
            parts.append(index.mul(coefficient, *ends))
        else:
            term = from_terms({monomial: coefficient})
            parts.append(index.of(term.high if upper else term.low))
    return index.add(*parts)


def _atom_bound(atom: Expr, axes: Collection[Axis], upper: bool) -> Expr:
    if atom.axes.isdisjoint(axes):
        return atom
    if isinstance(atom, Axis) and upper:
        return _bound(index.sub(atom.extent, 1), axes, upper)
    if isinstance(atom, Op) and len(atom.args) == 2:
        a, b = atom.args
        if atom.name in ("min", "max"):
            pick = index.minimum if atom.name == "min" else index.maximum
            return pick(_bound(a, axes, upper), _bound(b, axes, upper))
        if b.low >= 0 and b.axes.isdisjoint(axes):
            if atom.name == "floordiv":
                return index.floordiv(_bound(a, axes, upper), b)
            if atom.name == "mod" and upper and not isinstance(b, Const):
                return index.sub(b, 1)
    return Const(atom.high if upper else atom.low, INDEX)


def is_informative(bound: Expr) -> bool:
    """False for a bound that fell back on the range of a type. Code must not compute such a one."""
    parts = post_order([bound], lambda node: node.children)
    numbers = [
        n for part in parts if isinstance(part, Const | Poly) for n in terms_of(part).values()
    ]
    return all(abs(number) < MAX_SIZE // 2 for number in numbers)


def is_nonnegative(expr: Expr) -> bool:
    """Whether `expr >= 0` can be proved. False means unknown."""
    if expr.low >= 0 or expr.high < 0:
        return expr.low >= 0
    known: bool | None = expr.__dict__.get("nonnegative")
    if known is None:
        # Most claims are false, and a counterexample is far cheaper than a failed proof.
        if min(_samples(expr), default=0) < 0:
            return False
        expr.__dict__["nonnegative"] = False  # a proof may not lean on itself
        known = expr.__dict__["nonnegative"] = _prove(expr, _PROOF_DEPTH)
    return known


def _samples(expr: Expr) -> tuple[int, ...]:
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
        extent = _samples(expr.extent)
        return (0, extent[1] - 1) if extent and min(extent) > 0 else ()
    is_plain = isinstance(expr, Poly) or (isinstance(expr, Op) and expr.name in _SAMPLED)
    if not is_plain or not all(map(_samples, expr.children)):
        return ()
    if isinstance(expr, Poly):
        return tuple(
            expr.offset + sum(c * math.prod(_samples(f)[n] for f in m) for m, c in expr.terms)
            for n in range(2)
        )
    assert isinstance(expr, Op)
    a, b = map(_samples, expr.args)
    return (
        () if 0 in b and expr.name in ("floordiv", "mod") else tuple(map(_SAMPLED[expr.name], a, b))
    )


def _prove(expr: Expr, depth: int) -> bool:
    if expr.low >= 0 or expr.high < 0:
        return expr.low >= 0
    if expr.axes and _prove(lower_bound(expr, expr.axes), depth):
        return True
    if depth == 0:
        return False
    terms = terms_of(expr)
    for monomial, coefficient in terms.items():
        for atom in monomial:
            if not is_op(atom, "min", "max", "floordiv"):
                continue
            others = without(monomial, [atom]) or ()
            a, b = atom.children
            if any(factor.low < 0 for factor in others):
                continue
            rest = accumulate(dict(terms), {monomial: coefficient}, -1)
            weight = {others: coefficient}
            if not is_op(atom, "floordiv"):
                cases = (
                    _prove(from_terms(accumulate(multiply(weight, terms_of(x)), rest)), depth - 1)
                    for x in (a, b)
                )
                return any(cases) if is_op(atom, "max") == (coefficient > 0) else all(cases)
            if isinstance(b, Const) and not atom.axes:
                # b * (a // b) lies in (a - b, a], and b * expr > -b is as good as expr >= 0.
                nearest = accumulate(terms_of(a), {(): 1 - b.value if coefficient > 0 else 0})
                scaled = accumulate(multiply(weight, nearest), rest, b.value)
                return _prove(from_terms(accumulate(scaled, {(): b.value - 1})), depth - 1)
    return False


def estimate(size: Expr) -> int:
    """A plausible value for a size, at least 1, for cost models only."""
    if isinstance(size, Const):
        return max(int(size.value), 1)
    total = 0
    for monomial, coefficient in terms_of(size).items():
        for atom in monomial:
            coefficient *= _estimate_atom(atom)
        total += coefficient
    return max(total, 1)


def _estimate_atom(atom: Expr) -> int:
    if isinstance(atom, Op) and atom.name in ("min", "max", "floordiv"):
        a, b = map(estimate, atom.args)
        return {"min": min(a, b), "max": max(a, b), "floordiv": a // max(b, 1)}[atom.name]
    return 1 if atom is THREADS else min(TYPICAL_SIZE, atom.high)


def middle(expr: Expr) -> int:
    """An index's value with typical sizes and every axis halfway, to tell interior from border."""
    if isinstance(expr, Axis):
        return (estimate(expr.extent) - 1) // 2
    if isinstance(expr, Poly):
        return expr.offset + sum(c * math.prod(map(middle, m)) for m, c in expr.terms)
    if isinstance(expr, Op) and expr.name in _SAMPLED:
        a, b = map(middle, expr.args)
        return _SAMPLED[expr.name](a, b or int(expr.name in ("floordiv", "mod")))
    return expr.low if isinstance(expr, Const) else min(TYPICAL_SIZE, expr.high)
