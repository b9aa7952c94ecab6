"""Symbolic folding: the elements of a small tensor, as expressions of dynamic sizes."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from tensorkiln.ir import expr as ir
from tensorkiln.ir import index
from tensorkiln.ir.combiners import combine
from tensorkiln.ir.rewrite import element, rewrite_all, substitute_all
from tensorkiln.ir.tensor import Compute, Tensor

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


def _points(extents: Sequence[ir.Expr]) -> list[tuple[ir.Expr, ...]] | None:
    if not all(isinstance(extent, ir.Const) for extent in extents):
        return None
    if math.prod(extent.low for extent in extents) > SYMBOLIC_ELEMENTS:
        return None
    return list(itertools.product(*(map(index.of, range(extent.low)) for extent in extents)))


def _resolved(node: ir.Expr, known: Mapping[Any, list[ir.Expr]]) -> ir.Expr | None:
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
                values = rewrite_all(values, lambda x: _resolved(x, known))
                total = combine(node.combiner, total, values) if number else values
            return total[node.pick]
    return None


def _symbolic_elements(tensor: Compute, known: dict[Any, list[ir.Expr]]) -> list[ir.Expr] | None:
    points = _points(tensor.shape)
    if points is None:
        return None
    elements = [element(tensor.axes, tensor.body, point) for point in points]
    found = rewrite_all(elements, lambda x: _resolved(x, known))
    return None if any(value.reads for value in found) else found
