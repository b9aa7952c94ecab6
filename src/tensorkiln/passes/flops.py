"""Counts arithmetic, for profiles."""

from collections.abc import Iterable, Sequence

from tensorkiln.ir import dtypes, index
from tensorkiln.ir.dots import DOTS
from tensorkiln.ir.expr import Expr, Op, is_op
from tensorkiln.ir.node import post_order
from tensorkiln.ir.patterns import case_axis
from tensorkiln.ir.rewrite import nodes, reductions
from tensorkiln.ir.tensor import Compute


def _expected_children(node: Expr) -> Sequence[Expr]:
    """Leaves out the second arm of a choice that data makes."""
    return node.children[:2] if is_op(node, "where") and node.children[0].reads else node.children


def count_flops(tensors: Iterable[Compute]) -> Expr:
    """The operations on floats, and in dot products, of some stages. exp counts as one."""

    def count(*exprs: Expr) -> int:
        operations = [n for n in nodes(*exprs) if isinstance(n, Op) and dtypes.is_float(n.dtype)]
        products = [DOTS[n.name] for n in nodes(*exprs) if isinstance(n, Op) and n.name in DOTS]
        more = sum(2 * dot.count - 2 * dtypes.is_float(dot.result) for dot in products)
        return more + sum(op.name not in ("cast", "select", "where") for op in operations)

    terms = []
    for tensor in tensors:
        inner, cases = reductions(tensor.body), case_axis(tensor.body)
        each = [index.of(count(tensor.body) - count(*inner))]
        for reduction in filter(post_order([tensor.body], _expected_children).__contains__, inner):
            steps = [a.extent for a in reduction.over if not (a.extent.axes or a.extent.reads)]
            each.append(
                index.mul(count(*reduction.values) + dtypes.is_float(reduction.dtype), *steps)
            )
        terms.append(
            index.mul(index.add(*each), *(a.extent for a in tensor.axes if a is not cases))
        )
    return index.add(*terms)
