"""Parts the interior of a loop, where no index needs a test, from its border."""

from collections.abc import Collection

from tensorkiln.ir import bounds, index, scalar
from tensorkiln.ir.dtypes import INDEX
from tensorkiln.ir.expr import Axis, Const, Expr, Reduce, is_op
from tensorkiln.ir.loops import For, Statement, expressions, map_expressions, walk, when
from tensorkiln.ir.rewrite import nodes, rewrite_all


def partition(body: Statement, unlikely: Collection[Expr]) -> Statement:
    """A choice between the body and a copy for the interior.

    There no clamp takes effect, and every test of an index passes but for the `unlikely` ones.
    """
    every = nodes(*expressions(body))
    inner: set[Axis] = {statement.axis for statement in walk(body) if isinstance(statement, For)}
    inner.update(axis for node in every if isinstance(node, Reduce) for axis in node.over)
    loop_ends = set(
        nodes(
            *(x for loop in walk(body) if isinstance(loop, For) for x in (loop.start, loop.extent))
        )
    )
    settled: dict[Expr, Expr] = {}
    tests: dict[Expr, None] = {}
    for node in every:
        if node.reads or node.axes <= inner:
            continue
        outcome: Expr
        if node in unlikely and is_op(node, "nonnegative"):
            slack, outcome = index.sub(-1, node.children[0]), index.FALSE
        elif is_op(node, "nonnegative"):
            slack, outcome = node.children[0], index.TRUE
        elif is_op(node, "min", "max") and node.dtype == INDEX and node not in loop_ends:
            outcome, end = sorted(node.children, key=lambda child: -len(child.axes))
            slack = index.sub(end, outcome) if is_op(node, "min") else index.sub(outcome, end)
            [outcome, slack] = rewrite_all([outcome, slack], None, dict(settled))
        else:
            continue
        test = index.nonnegative(bounds.lower_bound(slack, inner))
        if not isinstance(test, Const) and not test.reads and test.lanes == 1:
            settled[node], tests[test] = outcome, None
    if not settled:
        return body
    interior = map_expressions(body, lambda expr: rewrite_all([expr], None, settled)[0])
    return when(scalar.all_of(tests), interior, body)
