"""Which cache lines each thread touches in a loop nest, and how much work it does there.

The loops are not run: their offsets are evaluated with numpy, for all of their steps at once. A
read at an index that comes from data is left out, and a test of data counts as passed.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorkiln.ir import dtypes, index, loops, primitives, scalar
from tensorkiln.ir.expr import Axis, Const, Expr, Load, Op, Poly, by_age, is_op
from tensorkiln.ir.loops import Buffer, For, Statement
from tensorkiln.ir.node import post_order
from tensorkiln.runtime.abi import CACHE_LINE
from tensorkiln.runtime.artifact import Array


class _Range(NamedTuple):
    axis: Axis
    start: Expr
    stop: Expr

    @property
    def limits(self) -> frozenset[Axis]:
        return self.start.axes | self.stop.axes


Values = Mapping[Expr, Any]
# The loops and the conditions around a statement.
Context = tuple[tuple[_Range, ...], tuple[Expr, ...]]
# Line `n` of thread `t` has the number `t * THREAD_STRIDE + n`.
THREAD_STRIDE = 2**40


def evaluate(expr: Expr, values: Values) -> Any:
    known = dict(values)
    for node in post_order([expr], lambda x: () if x in values else x.children):
        if isinstance(node, Const):
            known[node] = np.asarray(node.value, dtypes.stored(node.dtype))
        elif isinstance(node, Poly):
            terms = (math.prod((known[x] for x in factors), start=c) for factors, c in node.terms)
            known[node] = sum(terms, node.offset)
        elif isinstance(node, Op):
            operands = [np.asarray(known[x]) for x in node.args]
            known[node] = primitives.apply(node.name, operands, node.dtype)
    return known[expr]


@dataclasses.dataclass
class Footprint:
    """For each buffer, the starts and ends of runs of lines. `work` counts each thread's stores."""

    reads: dict[Buffer, tuple[Array, Array]]
    writes: dict[Buffer, tuple[Array, Array]]
    work: Array


def footprint(
    nest: For, values: Values, buffers: Collection[Buffer], owners: Array, threads: int
) -> Footprint:
    """`owners` has the thread of each step of the nest's outermost loop."""
    work = np.zeros(threads)
    runs: dict[tuple[bool, Buffer], list[tuple[Array, Array]]] = defaultdict(list)
    by_context: dict[Context, list[loops.Store]] = defaultdict(list)
    for context, store in _stores(nest, (), ()):
        by_context[context].append(store)
    first = evaluate(nest.start, values)
    for context, stores in by_context.items():
        steps, repeats = _repeats(context, values)
        work += np.bincount(owners[steps - first], repeats * len(stores), threads)
        for (is_write, buffer, base), shifts in _accesses(stores, buffers).items():
            steps, starts, ends = _byte_runs(context, values, base, shifts, buffer)
            thread = owners[steps - first] * THREAD_STRIDE
            lines = thread + starts // CACHE_LINE, thread - -ends // CACHE_LINE
            runs[is_write, buffer].append(_merged(*lines))
    found = {key: _merged(*map(np.concatenate, zip(*parts))) for key, parts in runs.items()}
    reads, writes = ({b: x for (w, b), x in found.items() if w == kind} for kind in (False, True))
    return Footprint(reads, writes, work)


def expanded(starts: Array, ends: Array) -> Array:
    """Every number in some runs."""
    lengths = ends - starts
    return np.arange(lengths.sum()) + np.repeat(ends - lengths.cumsum(), lengths)


def _merged(starts: Array, ends: Array) -> tuple[Array, Array]:
    order = np.argsort(starts, kind="stable")
    starts, ends = starts[order], np.maximum.accumulate(ends[order])
    gaps = np.flatnonzero(starts[1:] > ends[:-1])
    return np.concatenate([starts[:1], starts[gaps + 1]]), np.concatenate([ends[gaps], ends[-1:]])


def _stores(
    statement: Statement, around: tuple[_Range, ...], conditions: tuple[Expr, ...]
) -> Iterator[tuple[Context, loops.Store]]:
    match statement:
        case loops.Store():
            yield (around, conditions), statement
        case For(axis, extent, _, body, start):
            ends = (index.ZERO, axis.extent) if extent.reads or start.reads else (start, extent)
            if not ends[1].reads:
                yield from _stores(body, (*around, _Range(axis, *ends)), conditions)
        case loops.If(condition, then, otherwise):
            known = [x for x in scalar.conjuncts(condition) if not x.reads and x.lanes == 1]
            yield from _stores(then, around, (*conditions, *known))
            if not condition.reads:
                yield from _stores(otherwise, around, (*conditions, scalar.op("not", condition)))
        case _:
            for inner in loops.inner_statements(statement):
                yield from _stores(inner, around, conditions)


def _accesses(
    stores: Sequence[loops.Store], buffers: Collection[Buffer]
) -> dict[tuple[bool, Buffer, Expr], set[int]]:
    """Offsets that differ by a constant share their base."""

    def expected(node: Expr) -> Sequence[Expr]:
        is_rare = is_op(node, "where") and node.children[0].reads
        return [x for x in node.children[: 2 if is_rare else None] if x.reads]

    read = post_order((x for store in stores for x in store.values), expected)
    written = [x for store in stores for x in store.targets]
    found = defaultdict(set)
    for is_write, elements in ((False, read), (True, written)):
        for x in elements:
            if isinstance(x, Load) and x.source in buffers and not x.indices[0].reads:
                assert isinstance(x.source, Buffer)
                shift = x.indices[0].offset if isinstance(x.indices[0], Poly) else 0
                found[is_write, x.source, index.sub(x.indices[0], shift)].add(shift)
    return found


def _points(context: Context, values: Values, wanted: set[Axis]) -> dict[Expr, Array]:
    """The values of some axes, and of those that bound them, at each step that runs."""
    (around, conditions), wanted = context, set(wanted)
    for loop in reversed(around):
        wanted |= loop.limits if loop.axis in wanted else set()
    points: dict[Expr, Array] = {}
    size = 1
    for loop in around:
        if loop.axis in wanted:
            ends = (evaluate(x, {**values, **points}) for x in (loop.start, loop.stop))
            start, stop = (np.broadcast_to(x, size) for x in ends)
            stop = np.maximum(start, stop)
            points = {axis: np.repeat(x, stop - start) for axis, x in points.items()}
            points[loop.axis] = expanded(start, stop)
            size = len(points[loop.axis])
    for test in (*conditions, *(index.less(x.start, x.stop) for x in around)):
        if all(x in points or x in values for x in test.axes):
            passed = np.broadcast_to(evaluate(test, {**values, **points}), size)
            points, size = {axis: x[passed] for axis, x in points.items()}, int(passed.sum())
    return points


def _bounding(context: Context) -> set[Axis]:
    """The axes that a loop's range or a condition depends on."""
    return set[Axis]().union(*(x.limits for x in context[0]), *(x.axes for x in context[1]))


def _repeats(context: Context, values: Values) -> tuple[Array, Array]:
    """Steps of the outermost loop, and how often a statement runs in each."""
    task = context[0][0].axis
    points = _points(context, values, {task, *_bounding(context)})
    rest = (x for x in context[0] if x.axis not in points and x.axis.lanes == 1)
    counts = (evaluate(index.sub(x.stop, x.start), {**values, **points}) for x in rest)
    return points[task], math.prod(counts, start=np.ones(len(points[task])))


def _byte_runs(
    context: Context, values: Values, base: Expr, shifts: set[int], buffer: Buffer
) -> tuple[Array, Array, Array]:
    """The runs of bytes that some accesses touch, each with its step of the outermost loop."""
    # A reduction inside an expression has axes that no loop stands for.
    reduced = by_age(base.axes.difference(values, (x.axis for x in context[0])))
    context = (*context[0], *(_Range(x, index.ZERO, x.extent) for x in reduced)), context[1]
    (task, *inner), itemsize = context[0], dtypes.itemsize(buffer.dtype)
    strides, free = {}, base.axes - _bounding(context)
    for loop in inner:
        stride = index.stride(base, loop.axis)
        is_plain = loop.axis in free and loop.start is index.ZERO and not loop.limits
        if is_plain and stride and not stride.axes:
            strides[loop] = int(evaluate(stride, values))
    # Loops that walk through neighbouring lines make one run, and need not be listed.
    low, reach, dense = min(shifts), 1, set[Axis]()
    is_solid = np.diff(sorted(shifts), prepend=low).max() * itemsize <= CACHE_LINE
    if is_solid:
        shifts, reach = {low}, max(shifts) - low + 1
    for loop, step in sorted(strides.items(), key=lambda item: item[1]):
        if 0 < step <= max(reach, CACHE_LINE // itemsize):
            reach += step * (int(evaluate(loop.stop, values)) - 1)
            dense.add(loop.axis)
    points = _points(context, values, {task.axis, *base.axes - dense})
    offsets = evaluate(base, {**values, **points, **dict.fromkeys(dense, 0)})
    steps = points[task.axis]
    starts = np.add.outer(sorted(shifts), np.broadcast_to(offsets, steps.shape)).ravel()
    size = int(evaluate(buffer.size, values))
    starts, ends = np.clip(starts, 0, size), np.clip(starts + reach, 0, size)
    is_real = starts < ends
    return (
        np.tile(steps, len(shifts))[is_real],
        starts[is_real] * itemsize,
        ends[is_real] * itemsize,
    )
