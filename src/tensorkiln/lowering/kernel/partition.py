"""Loop partitioning: separates the interior, where no index needs a test, from the border."""

import dataclasses
from collections.abc import Collection, Sequence

from tensorkiln.ir import bounds, index, scalar
from tensorkiln.ir.dtypes import INDEX
from tensorkiln.ir.expr import SPATIAL, Axis, Const, Expr, Reduce, is_op
from tensorkiln.ir.loops import (
    NOTHING,
    SERIAL,
    For,
    If,
    Statement,
    block,
    expressions,
    find,
    map_expressions,
    map_inner,
    when,
)
from tensorkiln.ir.rewrite import nodes, rewrite_all, substitute

_SHORTEST_SPLIT = 8


def partition(body: Statement, unlikely: Collection[Expr], threads: Collection[Axis]) -> Statement:
    """A branch between the body and a version of it for the interior.

    There no clamp takes effect, and every test of an index passes but for the `unlikely` ones.
    The branch goes the same way for all values of `threads`.
    """
    every = nodes(*expressions(body))
    loops = find(body, For)
    inner = {*threads, *(loop.axis for loop in loops)}
    inner.update(axis for node in every if isinstance(node, Reduce) for axis in node.over)
    loop_ends = set(nodes(*(x for loop in loops for x in (loop.start, loop.extent))))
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
        if (
            not isinstance(test, Const)
            and not test.reads
            and test.lanes == 1
            and bounds.is_informative(test)
        ):
            settled[node], tests[test] = outcome, None
    if not settled:
        return body
    interior = map_expressions(body, lambda expr: rewrite_all([expr], None, settled)[0])
    return when(scalar.all_of(tests), interior, body)


def tightened_range(variable: Axis, conditions: Sequence[Expr]) -> tuple[Expr, Expr, list[Expr]]:
    """A loop's start and end, tightened by the conditions that bound it, and the other ones."""
    start, extent, others = index.of(0), variable.extent, []
    for condition in conditions:
        slack = condition.children[0] if is_op(condition, "nonnegative") else index.ZERO
        step = index.stride(slack, variable)
        if step is None or step.low <= 0 <= step.high:
            others.append(condition)
            continue
        room = substitute(slack, {variable: index.ZERO})
        if step.high < 0:
            extent = index.minimum(extent, index.add(index.floordiv(room, index.mul(step, -1)), 1))
        else:
            start = index.maximum(start, index.ceildiv(index.mul(room, -1), step))
    return start, extent, others


def split_range(loop: For) -> Statement:
    """Give the interior of a long partitioned loop a loop of its own, with no test in it.

    The border before it and the border after it are two steps of one loop, so they share code.
    A test that is the same at every step moves out of the loop instead.
    """
    choice = loop.body
    if loop.kind != SERIAL or not isinstance(choice, If) or choice.otherwise is NOTHING:
        return loop
    low, high, others = tightened_range(loop.axis, scalar.conjuncts(choice.condition))
    if any(loop.axis in test.axes for test in others) or loop.axis.extent.high < _SHORTEST_SPLIT:
        return loop
    if loop.axis not in choice.condition.axes:
        return map_inner(choice, lambda arm: dataclasses.replace(loop, body=arm))
    end = index.maximum(loop.extent, loop.start)
    low = index.minimum(index.maximum(low, loop.start), end)
    high = scalar.op(
        "select", scalar.all_of(others), index.maximum(index.minimum(high, end), low), low
    )
    turn = Axis("side", index.of(2), SPATIAL)
    is_before = index.less(turn, 1)
    ends = [scalar.op("select", is_before, a, b) for a, b in ((loop.start, high), (low, end))]
    border = For(loop.axis, ends[1], SERIAL, choice.otherwise, ends[0])
    interior = when(is_before, For(loop.axis, high, SERIAL, choice.then, low))
    return For(turn, turn.extent, SERIAL, block([border, interior]))
