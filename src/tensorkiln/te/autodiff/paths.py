"""The conditions under which a part of an expression is evaluated, outermost first."""

import itertools
from collections.abc import Sequence

from tensorkiln.ir import scalar
from tensorkiln.ir.expr import Check, Expr, is_op

Path = tuple[Expr, ...]


def guarded(path: Sequence[Expr], value: Expr) -> Expr:
    """The value where the path is taken, and zero elsewhere. A test may read under those before."""
    zero = scalar.const(0, value.dtype)
    for reads, tests in itertools.groupby(reversed(path), lambda test: test.reads):
        for test in tests if reads else [scalar.all_of(reversed(list(tests)))]:
            value = scalar.where(test, value, zero)
    return value


def branches(node: Expr) -> list[tuple[Expr, Path]]:
    """A node's children, each with what more must hold for it to count."""
    if is_op(node, "where", "select"):
        test, yes, no = node.children
        return [(test, ()), (yes, (test,)), (no, (scalar.op("not", test),))]
    if isinstance(node, Check):
        return [(node.condition, ()), (node.value, (node.condition,))]
    return [(child, ()) for child in node.children]


def shared_start(paths: Sequence[Path]) -> Path:
    alike = itertools.takewhile(lambda tests: len(set(tests)) == 1, zip(*paths))
    return tuple(tests[0] for tests in alike)


def either(paths: Sequence[Path]) -> Path:
    """The path that is taken where any of these is."""
    start = shared_start(paths)
    rests = dict.fromkeys(path[len(start) :] for path in paths)
    if () in rests or any(len(x) == 1 and (scalar.op("not", x[0]),) in rests for x in rests):
        return start
    tests = (guarded(rest[:-1], rest[-1]) for rest in rests)
    return (*start, scalar.reduce("or", tests))
