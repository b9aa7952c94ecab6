"""The hints that `prefetch` asks for, placed in a stage's innermost loop."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from tensorkiln.ir import dtypes, index, scalar
from tensorkiln.ir.expr import Axis, Expr, Load, Storage
from tensorkiln.ir.loops import SERIAL, UNROLLED, VECTOR, Prefetch, Statement, at, block, when
from tensorkiln.ir.relations import ancestors
from tensorkiln.ir.rewrite import substitute
from tensorkiln.ir.tensor import loads
from tensorkiln.lowering.kernel.domain import Domain, Loop
from tensorkiln.lowering.kernel.partition import tightened_range
from tensorkiln.lowering.kernel.placement import BufferLayout
from tensorkiln.runtime.abi import CACHE_LINE

_MOST_LINES = 2

# Puts an expression in terms of the loop variables.
Lower = Callable[[Expr], Expr]


def hints(
    domain: Domain, placements: Mapping[Storage, BufferLayout], lower: Lower
) -> list[Statement]:
    found: list[Statement] = []
    for tensor, axis in domain.stage.prefetched:
        moving = [
            loop
            for loop in domain.loops
            if loop.kind != VECTOR and axis in ancestors(domain.relations, [loop.axis])
        ]
        if not moving:
            continue
        for load in loads(domain.stage.definition):
            # Where an index comes from data, looking ahead would be a read of its own.
            if load.source is tensor and not any(position.reads for position in load.indices):
                element = placements[tensor].element(load.indices)
                found.append(_hint(domain, placements[tensor], element, axis, moving[-1], lower))
    return found


def _hint(
    domain: Domain, placement: BufferLayout, element: Load, axis: Axis, stepping: Loop, lower: Lower
) -> Statement:
    stride, offset = index.stride(element.indices[0], axis), lower(element.indices[0])
    inside = domain.loops[domain.loops.index(stepping) + 1 :]
    loops = domain.outside | {loop.variable for loop in domain.loops if loop.kind != VECTOR}
    offset = substitute(offset, dict.fromkeys(offset.axes - loops, index.ZERO))
    if stride is None or stride.axes or stride.low <= 0:
        ahead = substitute(offset, {stepping.variable: index.add(stepping.variable, 1)})
        return Prefetch(at(placement.buffer, ahead))
    start = index.add(substitute(offset, {x.variable: index.ZERO for x in inside}), stride)
    lines = [
        Prefetch(at(placement.buffer, index.add(start, x)))
        for x in _spread(domain, inside, stride, element.dtype)
    ]
    first = [index.equal(loop.value, 0) for loop in inside if loop.kind == UNROLLED]
    return when(scalar.all_of(first), block(lines))


def _spread(domain: Domain, inside: Sequence[Loop], stride: Expr, dtype: str) -> list[Expr]:
    """Offsets that spread the prefetches of `stride` elements over the serial inner loops."""
    plain = [loop for loop in inside if loop.kind == SERIAL]
    counted, conditions = {loop.variable for loop in inside}, [x.condition for x in domain.limits]
    extents = [
        tightened_range(x.variable, [c for c in conditions if c.axes & counted == {x.variable}])[1]
        for x in plain
    ]
    line = CACHE_LINE // dtypes.itemsize(dtype)
    pace = index.ceildiv(stride, index.maximum(index.mul(*extents), 1))
    count = min(-(-pace.high // line), _MOST_LINES)
    steps = index.flatten([loop.value for loop in plain], extents)
    progress = index.mul(steps, index.minimum(pace, count * line))
    return [index.add(progress, n * line) for n in range(count)]
