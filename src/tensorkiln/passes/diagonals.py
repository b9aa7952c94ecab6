"""Stores what depends only on the difference of two positions once for each difference.

So a bias by relative position takes time and memory in proportion to the length, not its square.
"""

import itertools
from collections.abc import Mapping, Sequence

from tensorkiln.ir import dtypes, index, scalar
from tensorkiln.ir.expr import SPATIAL, Axis, Expr, Load, Op, Reduce, ScalarCall, Storage, is_op
from tensorkiln.ir.node import post_order
from tensorkiln.ir.patterns import non_unit
from tensorkiln.ir.rewrite import certain_children, element, nodes, rewrite_loads, substitute
from tensorkiln.ir.tensor import Compute, Constant, Tensor
from tensorkiln.passes.fusion import Fused
from tensorkiln.passes.normalize import is_large, part_of


def store_diagonals(
    fused: Mapping[Compute, Fused], outputs: Sequence[Tensor]
) -> dict[Compute, Fused]:
    """A stage that becomes a mere read of its diagonals is inlined."""
    result: dict[Compute, Fused] = {}
    views: dict[Storage, Expr] = {}
    tables: set[Storage] = set()

    def see_through(load: Load) -> Expr | None:
        if isinstance(load.source, Compute) and load.source in views:
            return element(load.source.axes, views[load.source], load.indices)
        return None

    for tensor, stage in fused.items():
        body = rewrite_loads(stage.body, see_through) if views else stage.body
        for part, row, column in _by_difference(tensor, body, tables) if is_large(tensor) else ():
            table, read = _tabulated(tensor, part, row, column)
            result[table], body = Fused(table.body, stage.origins), substitute(body, {part: read})
            tables.add(table)
        if isinstance(body, Load) and body.source in tables and tensor not in outputs:
            views[tensor] = body
        else:
            result[tensor] = Fused(body, stage.origins)
    return result


def _by_difference(
    tensor: Compute, body: Expr, tables: set[Storage]
) -> list[tuple[Expr, Axis, Axis]]:
    """The largest parts of a body that stay the same where two of its axes step together."""
    from_data: set[Expr] = set()
    for node in nodes(body):
        if isinstance(node, Load):
            is_data = not (isinstance(node.source, Constant) or node.source in tables)
        else:
            is_data = isinstance(node, Reduce | ScalarCall)
        if is_data or not from_data.isdisjoint(node.children):
            from_data.add(node)
    found: list[tuple[Expr, Axis, Axis]] = []

    def search(node: Expr) -> Sequence[Expr]:
        if len(node.axes) < 2 or node.dtype == dtypes.INDEX:
            return ()
        if node not in from_data:
            if not any(map(_is_costly, nodes(node))):
                return ()
            used = [axis for axis in non_unit(tensor.axes) if axis in node.axes]
            for pair in itertools.combinations(used, 2):
                if substitute(node, {x: index.add(x, 1) for x in pair}) is node:
                    found.append((node, pair[0], pair[1]))
                    return ()
        return certain_children(node)

    post_order([body], search)
    return sorted(found, key=lambda x: -x[0].serial)  # one may lie inside a later one


def _is_costly(node: Expr) -> bool:
    """More than tests of positions, which make a mask faster than it could be read."""
    if isinstance(node, Load):
        return any(index.stride(x, axis) is None for x in node.indices for axis in x.axes)
    is_choice = is_op(node, "select", "where") or node.dtype in (dtypes.BOOL, dtypes.INDEX)
    return isinstance(node, Op) and len(node.axes) > 1 and not is_choice


def _tabulated(like: Compute, part: Expr, row: Axis, column: Axis) -> tuple[Compute, Expr]:
    """The tensor of a part's diagonals, and the read of it that stands for the part."""
    last = index.sub(row.extent, 1)
    any_element = index.minimum(index.minimum(row.extent, column.extent), 1)
    count = index.mul(index.maximum(index.add(last, column.extent), 0), any_element)
    diagonal = Axis("diagonal", count, SPATIAL)
    others = [x for x in like.axes if x in part.axes and x not in (row, column)]
    body = substitute(part, {row: last, column: diagonal})
    table = part_of(like, "diagonals", [*others, diagonal], body)
    return table, scalar.load(table, [*others, index.add(index.sub(column, row), last)])
