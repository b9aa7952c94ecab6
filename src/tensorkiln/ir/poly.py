"""Polynomials over index atoms as dictionaries, and their canonical nodes."""

import dataclasses
from collections.abc import Iterable

from tensorkiln.ir.dtypes import INDEX
from tensorkiln.ir.expr import Const, Expr, Monomial, Poly
from tensorkiln.ir.memo import memoized

# The constant term is under the empty monomial.
Terms = dict[Monomial, int]


def terms_of(expr: Expr) -> Terms:
    if isinstance(expr, Poly):
        terms = dict(expr.terms)
        if expr.offset:
            terms[()] = expr.offset
        return terms
    if isinstance(expr, Const):
        return {(): expr.value} if expr.value else {}
    return {(expr,): 1}


@dataclasses.dataclass(frozen=True)
class _TieBreak:
    """Digests collide, as -1 and -2 hash alike. Text decides, since ages vary between processes."""

    atom: Expr

    def __lt__(self, other: "_TieBreak") -> bool:
        return (repr(self.atom), self.atom.serial) < (repr(other.atom), other.atom.serial)


@memoized
def atom_order(atom: Expr) -> tuple[object, ...]:
    """Sizes first, then by the youngest axis used: outer loops come before inner ones."""
    return sorted([axis.serial for axis in atom.axes], reverse=True), atom.digest, _TieBreak(atom)


@memoized
def _term_order(term: tuple[Monomial, int]) -> list[tuple[object, ...]]:
    return [atom_order(atom) for atom in reversed(term[0])]


def from_terms(terms: Terms) -> Expr:
    offset = terms.get((), 0)
    products = [term for term in terms.items() if term[0] and term[1]]
    if not products:
        return Const(offset, INDEX)
    if len(products) > 1:
        products.sort(key=_term_order)
    elif offset == 0 and products[0][1] == 1 and len(products[0][0]) == 1:
        return products[0][0][0]
    return Poly(tuple(products), offset)


def accumulate(total: Terms, terms: Terms, scale: int = 1) -> Terms:
    """Add `scale * terms` to `total`, in place."""
    for monomial, coefficient in terms.items():
        if value := total.get(monomial, 0) + coefficient * scale:
            total[monomial] = value
        else:
            total.pop(monomial, None)
    return total


@memoized
def _product(a: Monomial, b: Monomial) -> Monomial:
    return tuple(sorted(a + b, key=atom_order))


def multiply(left: Terms, right: Terms) -> Terms:
    product: Terms = {}
    for a, x in left.items():
        for b, y in right.items():
            monomial = _product(a, b) if a and b else a or b
            product[monomial] = product.get(monomial, 0) + x * y
    return {monomial: value for monomial, value in product.items() if value}


def without(monomial: Monomial, factors: Iterable[Expr]) -> Monomial | None:
    """The monomial divided by the factors, if it has them all."""
    rest = list(monomial)
    for factor in factors:
        if factor not in rest:
            return None
        rest.remove(factor)
    return tuple(rest)


def divide(dividend: Terms, divisor: Terms) -> tuple[Terms, Terms]:
    """Long division: `q` and `r` with `dividend = q * divisor + r`."""
    lead, scale = max(divisor.items(), key=lambda term: (len(term[0]), _term_order(term)))
    quotient: Terms = {}
    remainder = dict(dividend)
    while True:
        for monomial, coefficient in remainder.items():
            rest = without(monomial, lead) if coefficient % scale == 0 else None
            if rest is not None:
                step = {rest: coefficient // scale}
                accumulate(quotient, step)
                accumulate(remainder, multiply(step, divisor), -1)
                break
        else:
            return quotient, remainder
