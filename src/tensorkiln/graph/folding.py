"""Works out a call's result when compiling: as an array, or as expressions of variables."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from tensorkiln.ir import expr as ir
from tensorkiln.ir import index, interpret
from tensorkiln.ir.combiners import combine
from tensorkiln.ir.dtypes import Array
from tensorkiln.ir.rewrite import element, rewrite, substitute_all
from tensorkiln.ir.tensor import Compute, Constant, Tensor

# A tensor of up to this many elements is followed element by element, as expressions of sizes.
SYMBOLIC_ELEMENTS = 64


def is_small(tensor: Tensor) -> bool:
    return _points(tensor.shape) is not None


def symbolic_elements(
    tensors: Sequence[Tensor], given: Mapping[Tensor, list[ir.Expr]]
) -> list[ir.Expr] | None:
    """The elements of the last tensor, from those of the ones that are not computed."""
    known: dict[Any, list[ir.Expr]] = dict(given)
    for tensor in tensors:
        if isinstance(tensor, Compute):
            if (found := _symbolic_elements(tensor, known)) is None:
                return None
            known[tensor] = found
    return known.get(tensors[-1])


def evaluate(tensors: list[Tensor]) -> Array | None:
    """The value of the last tensor, unless it depends on sizes or is too much work."""
    held = sum(tensor.array.size for tensor in tensors if isinstance(tensor, Constant))
    arrays: dict[Any, Array] = {t: t.array for t in tensors if isinstance(t, Constant)}
    for tensor in tensors:
        if isinstance(tensor, Compute):
            if not interpret.is_foldable(tensor, held):
                return None
            arrays[tensor] = interpret.evaluate(tensor, arrays)
    return arrays[tensors[-1]]


def _points(extents: Sequence[ir.Expr]) -> list[tuple[ir.Expr, ...]] | None:
    if not all(isinstance(extent, ir.Const) for extent in extents):
        return None
    if math.prod(extent.low for extent in extents) > SYMBOLIC_ELEMENTS:
        return None
    return list(itertools.product(*(map(index.of, range(extent.low)) for extent in extents)))


def _symbolic_elements(tensor: Compute, known: dict[Any, list[ir.Expr]]) -> list[ir.Expr] | None:
    def resolve(node: ir.Expr) -> ir.Expr | None:
        if isinstance(node, ir.Load) and node.source in known and isinstance(node.source, Tensor):
            offset = index.constant(index.flatten(node.indices, node.source.shape))
            if offset is not None and 0 <= offset < len(known[node.source]):
                return known[node.source][offset]
        if isinstance(node, ir.Reduce):
            points = _points([axis.extent for axis in node.over])
            if points is not None:
                total: Sequence[ir.Expr] = node.combiner.identities
                for number, point in enumerate(points):
                    values = substitute_all(node.values, dict(zip(node.over, point)))
                    values = [rewrite(value, resolve) for value in values]
                    total = combine(node.combiner, total, values) if number else values
                return total[node.pick]
        return None

    points = _points(tensor.shape)
    if points is None:
        return None
    found = [rewrite(element(tensor.axes, tensor.body, point), resolve) for point in points]
    return None if any(value.reads for value in found) else found
