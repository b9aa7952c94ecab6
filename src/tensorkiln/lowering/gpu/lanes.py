"""Unrolls vector loops. Where it can, it makes one store of all lanes, for a vector access."""

from tensorkiln.ir import index, scalar
from tensorkiln.ir.expr import Axis, Expr, Load, is_op
from tensorkiln.ir.loops import (
    NOTHING,
    VECTOR,
    Block,
    Combine,
    For,
    If,
    Prefetch,
    Statement,
    Store,
    block,
    expressions,
    find,
    map_inner,
    when,
)
from tensorkiln.ir.rewrite import substitute, substitute_all
from tensorkiln.ir.tensor import loads
from tensorkiln.lowering.kernel.passes import substituted


def without_vectors(statement: Statement) -> Statement:
    if isinstance(statement, For) and statement.kind == VECTOR:
        return _as_vector(statement.body, statement.axis)
    return NOTHING if isinstance(statement, Prefetch) else map_inner(statement, without_vectors)


def _as_vector(statement: Statement, lane: Axis) -> Statement:
    match statement:
        case Block(statements):
            return block(_as_vector(inner, lane) for inner in statements)
        case If(condition, then, otherwise) if lane not in condition.axes:
            return If(condition, _as_vector(then, lane), _as_vector(otherwise, lane))
        case If(condition, then) if _is_plain(then) and _can_be_wide(expressions(then), lane):
            whole = _in_every_lane(condition, lane)
            return when(whole, _as_vector(then, lane), _lane_by_lane(statement, lane))
        case Store() if _is_plain(statement):
            return _one_store(statement, lane)
    return _lane_by_lane(statement, lane)


def _is_plain(statement: Statement) -> bool:
    return not find(statement, Combine)


def _lane_by_lane(statement: Statement, lane: Axis) -> Statement:
    return without_vectors(block(substituted(statement, {lane: n}) for n in range(lane.lanes)))


def _one_store(store: Store, lane: Axis) -> Statement:
    steps = [
        substitute_all((*store.targets, *store.values), {lane: index.of(n)})
        for n in range(lane.lanes)
    ]
    count = len(store.targets)
    targets = tuple(x for step in steps for x in step[:count])
    joined = Store(targets, tuple(x for step in steps for x in step[count:]))
    if count > 1 or not is_op(store.values[0], "where"):
        return joined
    # A guard that holds in every lane is tested once, so the reads behind it can be one.
    condition, yes, no = store.values[0].children
    if condition.reads or not _can_be_wide([yes], lane):
        return joined
    rest = joined if lane in condition.axes else _one_store(Store(store.targets, (no,)), lane)
    return when(
        _in_every_lane(condition, lane), _one_store(Store(store.targets, (yes,)), lane), rest
    )


def _can_be_wide(exprs: list[Expr], lane: Axis) -> bool:
    def is_wide(load: Load) -> bool:
        return index.mod(index.sub(load.indices[0], lane), 2) is index.ZERO

    return any(
        index.stride(load.indices[0], lane) is index.ONE and is_wide(load) for load in loads(*exprs)
    )


def _in_every_lane(condition: Expr, lane: Axis) -> Expr:
    tests: list[Expr] = []
    for part in scalar.conjuncts(condition):
        step = index.stride(part.children[0], lane) if is_op(part, "nonnegative") else None
        steps = range(lane.lanes)
        if step is not None and (step.low >= 0 or step.high <= 0):
            steps = steps[:1] if step.low >= 0 else steps[-1:]
        tests += [substitute(part, {lane: index.of(n)}) for n in steps]
    return scalar.all_of(dict.fromkeys(tests))
