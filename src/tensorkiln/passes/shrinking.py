"""Shrinks each tensor to the part of it that is read.

So the last layer of a classifier that takes one token computes only that token.
"""

import functools
from collections import defaultdict
from collections.abc import Sequence

from tensorkiln.ir import bounds, index, scalar
from tensorkiln.ir.expr import SPATIAL, Axis, Expr, Load, Storage
from tensorkiln.ir.rewrite import may_stop, nodes, positions, rewrite_loads, substitute
from tensorkiln.ir.tensor import Compute, Tensor, is_recurrent, loads, producers_first

# Trimming less would only spoil round sizes, and kernels that could be shared.
_WORTHWHILE = 0.75


def shrink_tensors(outputs: Sequence[Tensor]) -> list[Tensor]:
    computed = [tensor for tensor in producers_first(outputs) if isinstance(tensor, Compute)]
    reads: dict[Storage, list[Load]] = defaultdict(list)
    starts: dict[Storage, list[Expr]] = {}
    parts: dict[Compute, tuple[Sequence[Axis], Expr]] = {}
    kept = set(outputs)
    for tensor in reversed(computed):
        axes, body = tensor.axes, tensor.body
        spans = [
            None if tensor in kept else _span(size, [load.indices[n] for load in reads[tensor]])
            for n, size in enumerate(tensor.shape)
        ]
        if any(spans) and _can_shrink(body):
            starts[tensor] = [span[0] if span else index.ZERO for span in spans]
            axes = tuple(Axis(a.name, s[1], SPATIAL) if s else a for a, s in zip(axes, spans))
            shifted = map(index.add, starts[tensor], positions(axes))
            body = substitute(body, dict(zip(tensor.axes, shifted)))
        parts[tensor] = axes, body
        for load in loads(body):
            reads[load.source].append(load)
    new: dict[Storage, Tensor] = {}

    def relocate(load: Load) -> Expr | None:
        if load.source not in new:
            return None
        shifts = starts.get(load.source) or [index.ZERO] * len(load.indices)
        return scalar.load(new[load.source], map(index.sub, load.indices, shifts))

    for tensor in computed:
        if tensor in starts or not new.keys().isdisjoint(tensor.inputs):
            own, body = parts[tensor]
            shape, body = tuple(axis.extent for axis in own), rewrite_loads(body, relocate)
            new[tensor] = Compute(tensor.name, tensor.dtype, shape, (*own,), body, tensor.origins)
    return [new.get(output, output) for output in outputs]


def _can_shrink(body: Expr) -> bool:
    """A recurrence needs its past, and a bad index or divisor should not go unreported."""
    return not may_stop(body) and not is_recurrent(body)


def _span(size: Expr, reads: Sequence[Expr]) -> tuple[Expr, Expr] | None:
    """The start and the length of what some indices cover, if that is a small part of the size."""
    if not reads or size is index.ONE:
        return None
    if any(x.reads or (isinstance(x, Axis) and x.extent is size) for x in reads):
        return None
    lows, highs = zip(*map(bounds.extremes, dict.fromkeys(reads)))
    if any(end.axes or end.reads or not bounds.is_informative(end) for end in (*lows, *highs)):
        return None
    low, high = functools.reduce(index.minimum, lows), functools.reduce(index.maximum, highs)
    start = index.maximum(low, 0)
    length = index.maximum(index.sub(index.minimum(index.add(high, 1), size), start), 0)
    is_small = bounds.estimate(length) <= _WORTHWHILE * bounds.estimate(size)
    is_simple = length is not index.ZERO and len(nodes(length)) < 16
    return (start, length) if is_small and is_simple else None
