"""The built-in reductions."""

import functools
from collections.abc import Sequence

from tensorkiln.ir import dtypes
from tensorkiln.ir.expr import Combiner, Expr, Var
from tensorkiln.ir.rewrite import substitute_all
from tensorkiln.ir.scalar import const, op


@functools.cache
def plain(name: str, dtype: str) -> Combiner:
    """The combiner called sum, prod, max or min."""
    operation, identity = {
        "sum": ("add", 0),
        "prod": ("mul", 1),
        "max": ("or" if dtype == dtypes.BOOL else "max", dtypes.lowest(dtype)),
        "min": ("and" if dtype == dtypes.BOOL else "min", dtypes.highest(dtype)),
    }[name]
    a, b = Var("%a", dtype, False), Var("%b", dtype, False)
    return Combiner(name, (a,), (b,), (op(operation, a, b),), (const(identity, dtype),))


@functools.cache
def locating(name: str, dtype: str) -> Combiner:
    """The combiner called argmax or argmin, over a value and its position.

    As in numpy, a NaN beats every number, and the first of equals wins.
    """
    a, b = Var("%a", dtype, False), Var("%b", dtype, False)
    i, j = Var("%i", "int64", False), Var("%j", "int64", False)
    beats = op("lt", b, a) if name == "argmax" else op("lt", a, b)
    ties = op("eq", a, b)
    if dtypes.is_float(dtype):
        a_nan, b_nan = op("ne", a, a), op("ne", b, b)
        beats = op("or", beats, op("and", a_nan, op("not", b_nan)))
        ties = op("or", ties, op("and", a_nan, b_nan))
    wins = op("or", beats, op("and", ties, op("lt", i, j)))
    worst = dtypes.lowest(dtype) if name == "argmax" else dtypes.highest(dtype)
    results = (op("select", wins, a, b), op("select", wins, i, j))
    identities = (const(worst, dtype), const(dtypes.highest("int64"), "int64"))
    return Combiner(name, (a, i), (b, j), results, identities)


def combine(combiner: Combiner, left: Sequence[Expr], right: Sequence[Expr]) -> list[Expr]:
    mapping = dict(zip((*combiner.left, *combiner.right), (*left, *right)))
    return substitute_all(combiner.results, mapping)


# What makes each built-in combiner from its name and a type.
MAKERS = dict.fromkeys(("sum", "prod", "max", "min"), plain)
MAKERS |= dict.fromkeys(("argmax", "argmin"), locating)
