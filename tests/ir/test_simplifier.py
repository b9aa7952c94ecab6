"""The index simplifier, against Python's own integers."""

import itertools
import math
import operator
import random

import pytest

from tensorkiln.ir import bounds, index
from tensorkiln.ir.dtypes import INDEX
from tensorkiln.ir.expr import SPATIAL, Axis, Const, Poly, Var

N, M = Var("n", INDEX, True), Var("m", INDEX, True)
SHIFT = Var("shift", INDEX, False)
I, J = Axis("i", index.mul(N, M), SPATIAL), Axis("j", index.of(12), SPATIAL)  # noqa: E741
K, L = Axis("k", M, SPATIAL), Axis("l", index.of(4), SPATIAL)

MEANINGS = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "min": min,
    "max": max,
    "eq": operator.eq,
    "nonnegative": lambda a: a >= 0,
}
BUILDERS = {"min": index.minimum, "max": index.maximum}


def value(expr, at):
    if isinstance(expr, Const):
        return expr.value
    if isinstance(expr, Poly):
        terms = (scale * math.prod(value(f, at) for f in factors) for factors, scale in expr.terms)
        return expr.offset + sum(terms)
    return at[expr] if expr in at else MEANINGS[expr.name](*(value(a, at) for a in expr.args))


def random_index(choose, depth):
    """A simplified node, and a function that evaluates what was asked for."""
    if depth == 0:
        leaf = choose.choice([I, J, K, L, I, J, N, M, SHIFT, choose.randint(-9, 9)])
        return index.of(leaf), lambda at: at.get(leaf, leaf)
    name = choose.choice(
        ["add", "add", "sub", "mul", "mul", "floordiv", "floordiv", "mod", "mod", "min", "max"]
    )
    a, left = random_index(choose, depth - 1)
    b, right = random_index(choose, choose.randrange(depth))
    if name in ("mul", "floordiv", "mod") and choose.random() < 0.9:
        b = index.of(
            choose.choice([2, 3, 4, 4, 8, 12, -3, M, M, N, index.mul(M, 4), index.add(M, 1)])
        )
        right = lambda at: value(b, at)  # noqa: E731
    node = BUILDERS.get(name) or getattr(index, name)
    return node(a, b), lambda at: MEANINGS[name](left(at), right(at))


def random_point(choose):
    n, m = choose.randint(1, 6), choose.randint(1, 9)
    ends = {I: n * m, J: 12, K: m, L: 4}
    spots = {axis: choose.choice([0, end - 1, choose.randrange(end)]) for axis, end in ends.items()}
    return {N: n, M: m, SHIFT: choose.randint(-20, 20), **spots}


@pytest.mark.parametrize("seed", range(10))
def test_random_indices_keep_their_value_and_bounds(seed):
    choose, compared = random.Random(seed), 0
    for _ in range(100):
        (a, meaning), (b, other) = (random_index(choose, choose.randint(1, 4)) for _ in range(2))
        low, high = bounds.lower_bound(a, a.axes), bounds.upper_bound(a, a.axes)
        less, equal = index.less(a, b), index.equal(a, b)
        for _ in range(12):
            at = random_point(choose)
            try:
                x, y = meaning(at), other(at)
            except ZeroDivisionError:
                continue
            compared += 1
            assert value(a, at) == x, (a, at)
            assert a.low <= x <= a.high and value(low, at) <= x <= value(high, at), (a, at)
            assert (value(less, at), value(equal, at)) == (x < y, x == y), (a, b, at)
    assert compared > 900


HALF = index.add(index.floordiv(index.sub(N, 1), 2), 1)


@pytest.mark.parametrize(
    "sizes",
    [*itertools.product([N, index.of(6)], [M, index.of(4), HALF], [HALF, index.of(7)])],
    ids=str,
)
def test_reshapes_cancel(sizes):
    flat = Axis("f", index.mul(*sizes), SPATIAL)
    assert index.flatten(index.unflatten(flat, sizes), sizes) is flat
    axes = [Axis(name, size, SPATIAL) for name, size in zip("xyz", sizes)]
    assert index.unflatten(index.flatten(axes, sizes), sizes) == axes


def test_equal_polynomials_are_one_node():
    square = index.mul(index.add(N, M), index.sub(N, M))
    assert square is index.sub(index.mul(N, N), index.mul(M, M))


def test_lanes_stay_contiguous_under_division():
    position = index.add(index.mul(J, 4), L)
    assert index.floordiv(position, 8) is index.floordiv(J, 2)
    assert index.stride(index.mod(position, 8), L) is index.ONE


def test_a_number_that_may_be_negative_is_not_taken_for_a_size():
    assert index.maximum(N, 0) is N
    assert index.maximum(SHIFT, 0) is not SHIFT
