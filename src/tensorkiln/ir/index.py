"""Arithmetic on sizes and positions. Every function returns a simplified node.

A divisor that cannot be negative is taken to be positive: code that divides by an empty size is
in a loop that does not run.

The simplifier asks `is_nonnegative`, whose proofs build simplified bounds, so both are here.
"""

import math
from collections.abc import Collection, Iterable, Sequence

from tensorkiln.ir.dtypes import BOOL, INDEX
from tensorkiln.ir.expr import Axis, Const, Expr, Monomial, Op, Poly, is_op
from tensorkiln.ir.memo import memoized
from tensorkiln.ir.poly import (
    Terms,
    accumulate,
    atom_order,
    divide,
    from_terms,
    multiply,
    terms_of,
    without,
)
from tensorkiln.ir.samples import samples

Index = Expr | int

ZERO, ONE = Const(0, INDEX), Const(1, INDEX)
TRUE, FALSE = Const(True, BOOL), Const(False, BOOL)
_PROOF_DEPTH = 4
_DIVISIONS = ("floordiv", "mod")


@memoized
def of(value: Index) -> Expr:
    return value if isinstance(value, Expr) else Const(int(value), INDEX)


def constant(expr: Expr) -> int | None:
    return int(expr.value) if isinstance(expr, Const) else None


@memoized
def add(*values: Index) -> Expr:
    total: Terms = {}
    for value in values:
        accumulate(total, terms_of(of(value)))
    return polynomial(total)


@memoized
def sub(a: Index, b: Index) -> Expr:
    return polynomial(accumulate(terms_of(of(a)), terms_of(of(b)), -1))


def slack(a: Expr, b: Expr) -> Expr:
    """`b - 1 - a`, which is not negative if `a < b`."""
    return polynomial(accumulate(accumulate(terms_of(b), {(): -1}), terms_of(a), -1))


@memoized
def mul(*values: Index) -> Expr:
    total: Terms = terms_of(of(values[0])) if values else {(): 1}
    for value in values[1:]:
        total = multiply(total, terms_of(of(value)))
    return from_terms(total)


def polynomial(terms: Terms) -> Expr:
    """The node for some terms, with `a % b` and `a // b` recombined where they make up `a`."""
    divisions = [
        f.name for monomial in terms for f in monomial if isinstance(f, Op) and f.name in _DIVISIONS
    ]
    if "mod" not in divisions or len(divisions) < 2:
        return from_terms(terms)
    joined = _joined(tuple([term for term in terms.items() if term[0]]))
    return from_terms(accumulate({(): terms.get((), 0)}, joined))


@memoized
def _joined(products: tuple[tuple[Monomial, int], ...]) -> Terms:
    """The constant plays no part, so the steps of an unrolled loop share the answer."""
    terms = dict(products)
    while len(terms) > 1 and (joined := _join_digits(terms)) is not None:
        terms = joined
    return terms


def _join_digits(terms: Terms) -> Terms | None:
    """Apply `a % b + b * (a // b) = a` or `a % b + b * (a // b % c) = a % (b * c)` once."""
    digits = [f for monomial in terms for f in monomial if is_op(f, *_DIVISIONS)]
    if len(digits) < 2:
        return None
    for monomial, coefficient in terms.items():
        for low in monomial:
            if not is_op(low, "mod"):
                continue
            a, b = low.children
            weight = {without(monomial, [low]) or (): coefficient}
            rest = floordiv(a, b)
            choices = [(rest, a)]
            for other in digits:
                if other is not low and is_op(other, "mod") and min(b.low, other.low) >= 0:
                    c = other.children[1]
                    if c.low >= 0 and other.axes <= low.axes and mod(rest, c) is other:
                        choices.append((other, mod(a, mul(b, c))))
            for high, whole in choices:
                upper = multiply(multiply(weight, terms_of(b)), terms_of(high))
                needed = [m for m in upper if any(is_op(f, *_DIVISIONS) for f in m)]
                if needed and all(terms.get(m) == upper[m] for m in needed):
                    joined = accumulate(dict(terms), upper, -1)
                    accumulate(joined, {monomial: coefficient}, -1)
                    return accumulate(joined, multiply(weight, terms_of(whole)))
    return None


@memoized
def _split_multiples(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """`q` and `r` with `a = q * b + r`, where `r` is as simple as can be seen."""
    divisor = terms_of(b)
    quotient, remainder = divide(terms_of(a), divisor)
    if isinstance(b, Const):
        carry, remainder[()] = divmod(remainder.get((), 0), b.value)
        accumulate(quotient, {(): carry})
    elif len(divisor) > 1 and len(remainder) > len(terms_of(a)):
        return ZERO, a
    return from_terms(quotient), from_terms(remainder)


@memoized
def _known_quotient(r: Expr, b: Expr) -> int | None:
    if r is ZERO:
        return 0
    if isinstance(b, Const):
        return int(r.low // b.value) if r.low // b.value == r.high // b.value else None
    if b.low < 0:
        return None
    if r.low == r.high == -1:
        return -1
    if is_nonnegative(r) and is_nonnegative(slack(r, b)):
        return 0
    if r.low < 0 and _is_at_most(r, -1) and is_nonnegative(add(b, r)):
        return -1
    return None


def _common_scale(r: Expr, b: Expr) -> tuple[Expr, Expr, Expr] | None:
    """`g`, `x` and `y` with `r = g * x + y` and `0 <= y < g`, where `g` divides `b`."""
    divisor = terms_of(b)
    if len(divisor) != 1 or b.low < 0 or not isinstance(r, Poly):
        return None
    [(sizes, scale)] = divisor.items()
    candidates = dict.fromkeys(
        (tuple(f for f in dict.fromkeys(sizes) if f in monomial), math.gcd(coefficient, scale))
        for monomial, coefficient in r.terms
    )
    for shared, factor in sorted(candidates, key=lambda g: (-len(g[0]), -g[1])):
        g = from_terms({shared: factor})
        if g is not ONE and g is not b:
            x, y = _split_multiples(r, g)
            if (carry := _known_quotient(y, g)) is not None:
                return g, add(x, carry), sub(y, mul(g, carry))
    return None


@memoized
def floordiv(dividend: Index, divisor: Index) -> Expr:
    a, b = of(dividend), of(divisor)
    if b is ONE:
        return a
    if b is ZERO:
        return ZERO
    if b.high < 0:
        return floordiv(mul(a, -1), mul(b, -1))
    q, r = _split_multiples(a, b)
    if (known := _known_quotient(r, b)) is not None:
        return add(q, known)
    if scaled := _common_scale(r, b):
        return add(q, floordiv(scaled[1], floordiv(b, scaled[0])))
    if b.low >= 0:
        if is_op(r, "mod") and r.children[1].low >= 0 and divides(b, r.children[1]):
            whole, period = r.children
            return add(q, mod(floordiv(whole, b), floordiv(period, b)))
        terms = terms_of(r)
        shift = terms.pop((), 0)
        inner = from_terms(terms)
        if is_op(inner, "floordiv") and inner.children[1].low >= 0:
            x, c = inner.children
            return add(q, floordiv(add(x, mul(c, shift)), mul(b, c)))
    return add(q, Op("floordiv", (r, b), INDEX))


@memoized
def mod(dividend: Index, divisor: Index) -> Expr:
    a, b = of(dividend), of(divisor)
    if b is ONE or b is ZERO:
        return ZERO
    if b.high < 0:
        return mul(mod(mul(a, -1), mul(b, -1)), -1)
    _, r = _split_multiples(a, b)
    if (known := _known_quotient(r, b)) is not None:
        return sub(r, mul(b, known))
    if scaled := _common_scale(r, b):
        g, x, y = scaled
        return add(mul(g, mod(x, floordiv(b, g))), y)
    if is_op(r, "mod") and divides(b, r.children[1]):
        return mod(r.children[0], b)
    return Op("mod", (r, b), INDEX)


@memoized
def divides(divisor: Expr, dividend: Expr) -> bool:
    """Whether the dividend can be seen to be a multiple."""
    return divisor is not ZERO and not divide(terms_of(dividend), terms_of(divisor))[1]


def ceildiv(a: Index, b: Index) -> Expr:
    return add(floordiv(sub(a, 1), b), 1)


@memoized
def _extreme(name: str, a: Expr, b: Expr) -> Expr:
    gap = sub(a, b) if name == "max" else sub(b, a)
    if is_nonnegative(gap):
        return a
    if _is_at_most(gap, 0):
        return b
    return Op(name, tuple(sorted((a, b), key=atom_order, reverse=True)), INDEX)


def minimum(a: Index, b: Index) -> Expr:
    return _extreme("min", of(a), of(b))


def maximum(a: Index, b: Index) -> Expr:
    return _extreme("max", of(a), of(b))


@memoized
def nonnegative(value: Expr) -> Expr:
    """The condition `value >= 0`: the one form of every ordering of indices."""
    if is_nonnegative(value):
        return TRUE
    if _is_at_most(value, -1):
        return FALSE
    if isinstance(value, Poly):
        # Dividing by the common factor also makes a test uniform where whole vectors pass or fail.
        uniform = [c for monomial, c in value.terms if all(f.lanes == 1 for f in monomial)]
        scale = math.gcd(*uniform)
        if scale > 1 and (smaller := floordiv(value, scale)).lanes == 1:
            value = smaller
    return Op("nonnegative", (value,), BOOL)


@memoized
def less(a: Index, b: Index) -> Expr:
    return nonnegative(slack(of(a), of(b)))


def less_equal(a: Index, b: Index) -> Expr:
    return nonnegative(sub(b, a))


@memoized
def equal(a: Index, b: Index) -> Expr:
    gap = sub(a, b)
    if gap is ZERO:
        return TRUE
    if is_nonnegative(sub(gap, 1)) or _is_at_most(gap, -1):
        return FALSE
    # To be equal to an end of its range, a value has only to reach it.
    for side in (gap, mul(gap, -1)):
        if is_nonnegative(side):
            return nonnegative(mul(side, -1))
    return Op("eq", tuple(sorted((of(a), of(b)), key=atom_order, reverse=True)), BOOL)


def flatten(indices: Iterable[Expr], shape: Sequence[Expr]) -> Expr:
    """The row-major offset of an element."""
    return _flatten(tuple(indices), tuple(shape))


@memoized
def _flatten(indices: tuple[Expr, ...], shape: tuple[Expr, ...]) -> Expr:
    offset: Terms = {}
    for position, size in zip(indices, shape):
        offset = accumulate(multiply(offset, terms_of(size)), terms_of(position))
    return polynomial(offset)


def unflatten(offset: Expr, shape: Sequence[Expr]) -> list[Expr]:
    """The indices of the element at a row-major offset."""
    indices = []
    for size in reversed(shape[1:]):
        indices.append(mod(offset, size))
        offset = floordiv(offset, size)
    return [offset, *reversed(indices)] if shape else []


@memoized
def stride(expr: Expr, axis: Axis) -> Expr | None:
    """How far the value moves for one step of the axis, or None if that varies with the axis."""
    step: Terms = {}
    for monomial, coefficient in terms_of(expr).items():
        users = [factor for factor in monomial if axis in factor.axes]
        if users == [axis]:
            step[without(monomial, users) or ()] = coefficient
        elif users:
            return None
    return from_terms(step)


def bound(expr: Expr, axes: Collection[Axis], upper: bool) -> Expr:
    """An upper or lower bound that is free of the axes, by symbolic interval arithmetic."""
    return expr if expr.axes.isdisjoint(axes) else _bound(expr, frozenset(axes), upper)


@memoized
def _bound(expr: Expr, axes: frozenset[Axis], upper: bool) -> Expr:
    parts = []
    for monomial, coefficient in terms_of(expr).items():
        if all(factor.axes.isdisjoint(axes) for factor in monomial):
            parts.append(from_terms({monomial: coefficient}))
        elif len(monomial) == 1 or all(factor.low >= 0 for factor in monomial):
            ends = [_atom_bound(f, axes, upper == (coefficient > 0)) for f in monomial]
            if len(ends) > 1 and upper != (coefficient > 0):
                ends = [maximum(end, 0) for end in ends]
            parts.append(mul(coefficient, *ends))
        else:
            term = from_terms({monomial: coefficient})
            parts.append(of(term.high if upper else term.low))
    return add(*parts)


@memoized
def _atom_bound(atom: Expr, axes: frozenset[Axis], upper: bool) -> Expr:
    if atom.axes.isdisjoint(axes):
        return atom
    if isinstance(atom, Axis) and upper:
        return bound(sub(atom.extent, 1), axes, upper)
    if isinstance(atom, Op) and len(atom.args) == 2:
        a, b = atom.args
        if atom.name in ("min", "max"):
            pick = minimum if atom.name == "min" else maximum
            return pick(bound(a, axes, upper), bound(b, axes, upper))
        if b.low >= 0 and b.axes.isdisjoint(axes):
            if atom.name == "floordiv":
                return floordiv(bound(a, axes, upper), b)
            if atom.name == "mod" and upper and not isinstance(b, Const):
                return sub(b, 1)
    return Const(atom.high if upper else atom.low, INDEX)


def is_nonnegative(expr: Expr) -> bool:
    """Whether `expr >= 0` can be proved. False means unknown."""
    if expr.low >= 0 or expr.high < 0:
        return expr.low >= 0
    known: bool | None = expr.__dict__.get("nonnegative")
    if known is None:
        expr.__dict__["nonnegative"] = False  # a proof may not assume itself
        known = expr.__dict__["nonnegative"] = _prove(expr, _PROOF_DEPTH)
    return known


def _is_at_most(expr: Expr, limit: int) -> bool:
    """Looks for a counterexample before it makes a node for the claim."""
    return all(value <= limit for value in samples(expr)) and is_nonnegative(sub(limit, expr))


@memoized
def _prove(expr: Expr, depth: int) -> bool:
    if expr.low >= 0 or expr.high < 0:
        return expr.low >= 0
    # Most claims are false, and a counterexample is far cheaper than a failed proof.
    if any(value < 0 for value in samples(expr)):
        return False
    if expr.axes and _prove(bound(expr, expr.axes, upper=False), depth):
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
