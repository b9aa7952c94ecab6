"""Parts the interior of a loop, where no index needs a test, from its border."""

from tensorkiln.ir import bounds, index, scalar
from tensorkiln.ir.dtypes import INDEX
from tensorkiln.ir.expr import Axis, Const, Expr, Reduce, is_op
from tensorkiln.ir.loops import For, Statement, expressions, map_expressions, walk, when
from tensorkiln.ir.rewrite import nodes, rewrite_all


def partition(body: Statement) -> Statement:
    """A choice between the body and a copy in which every index test is known to pass."""
    every = nodes(*expressions(body))
    inner: set[Axis] = {statement.axis for statement in walk(body) if isinstance(statement, For)}
    inner.update(axis for node in every if isinstance(node, Reduce) for axis in node.over)
    settled: dict[Expr, Expr] = {}
    tests: dict[Expr, None] = {}
    for node in every:
        if node.reads or node.axes <= inner:
            continue
        if is_op(node, "nonnegative"):
            slack, outcome = node.children[0], index.TRUE
        elif is_op(node, "min") and node.dtype == INDEX and not node.axes.isdisjoint(inner):
            moving, end = sorted(node.children, key=lambda child: child.axes.isdisjoint(inner))
            slack, outcome = index.sub(end, moving), moving  # type: ignore[assignment]
        else:
            continue
        test = index.nonnegative(bounds.lower_bound(slack, inner))
        if not isinstance(test, Const) and not test.reads and test.lanes == 1:
            settled[node], tests[test] = outcome, None
    if not settled:
        return body
    interior = map_expressions(body, lambda expr: rewrite_all([expr], None, settled)[0])
    return when(scalar.all_of(tests), interior, body)
