"""Stores one element for each diagonal of a tensor that depends only on a difference of positions.

So a bias by relative position takes time and memory in proportion to the length, not its square.
"""

import itertools
from collections.abc import Sequence

from tensorkiln.ir import index, scalar
from tensorkiln.ir.expr import SPATIAL, Axis, Expr, Load, Storage
from tensorkiln.ir.patterns import non_unit
from tensorkiln.ir.rewrite import (
    element,
    map_tensors,
    reductions,
    rewrite_loads,
    substitute,
    with_body,
)
from tensorkiln.ir.tensor import Compute, Constant, Tensor, is_recurrent
from tensorkiln.passes.normalize import is_large, is_view, part_of


def store_diagonals(outputs: Sequence[Tensor]) -> list[Tensor]:
    # The tensors that positions and constants alone decide. A view's body reads no other view.
    positional: dict[Storage, Expr] = {}

    def see_through(load: Load) -> Expr | None:
        if isinstance(load.source, Compute) and is_view(body := positional[load.source]):
            return element(load.source.axes, body, load.indices)
        return None

    def change(tensor: Tensor) -> Tensor:
        is_positional = all(isinstance(x, Constant) or x in positional for x in tensor.inputs)
        if not isinstance(tensor, Compute) or not is_positional:
            return tensor
        if reductions(tensor.body) or is_recurrent(tensor.body):
            return tensor
        body = rewrite_loads(tensor.body, see_through)
        if is_large(tensor) and not is_view(body) and (view := _by_diagonals(tensor, body)):
            tensor, body = with_body(tensor, view), view
        positional[tensor] = body
        return tensor

    new = map_tensors(outputs, change)
    return [new[output] for output in outputs]


def _by_diagonals(tensor: Compute, body: Expr) -> Expr | None:
    """The body as a read of its diagonals, if it stays the same where two axes step together."""
    used = [axis for axis in non_unit(tensor.axes) if axis in body.axes]
    for row, column in itertools.combinations(used, 2):
        if substitute(body, {x: index.add(x, 1) for x in (row, column)}) is not body:
            continue
        last = index.sub(row.extent, 1)
        any_element = index.minimum(index.minimum(row.extent, column.extent), 1)
        count = index.mul(index.maximum(index.add(last, column.extent), 0), any_element)
        diagonal, others = (
            Axis("diagonal", count, SPATIAL),
            [x for x in used if x not in (row, column)],
        )
        own = substitute(body, {row: last, column: diagonal})
        diagonals = part_of(tensor, "diagonals", [*others, diagonal], own)
        return scalar.load(diagonals, [*others, index.add(index.sub(column, row), last)])
    return None
