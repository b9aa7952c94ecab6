"""Rewrites that bring tensor expressions to the forms that fusion and scheduling expect."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from tensorkiln.ir import bounds, index, interpret, scalar
from tensorkiln.ir.expr import SPATIAL, Axis, Check, Const, Expr, Load, Op, Reduce, by_age, is_op
from tensorkiln.ir.node import post_order
from tensorkiln.ir.patterns import match_contraction
from tensorkiln.ir.rewrite import (
    certain_children,
    main_reduction,
    map_tensors,
    nodes,
    positions,
    substitute,
    with_body,
)
from tensorkiln.ir.tensor import Compute, Constant, Tensor, is_recurrent, loads
from tensorkiln.target.caches import CACHED_ELEMENTS


def each_compute(outputs: Sequence[Tensor], change: Callable[[Compute], Tensor]) -> list[Tensor]:
    new = map_tensors(outputs, lambda t: change(t) if isinstance(t, Compute) else t)
    return [new[output] for output in outputs]


def is_view(body: Expr) -> bool:
    """Whether an element is just found, not worked out: one read, or its own position."""
    if isinstance(body, Load):
        return not is_recurrent(body) and not any(position.reads for position in body.indices)
    return not body.reads and len(nodes(body)) <= 8


def is_large(tensor: Tensor) -> bool:
    return index.mul(*tensor.shape).high > CACHED_ELEMENTS


def fold_constants(outputs: Sequence[Tensor]) -> list[Tensor]:
    """Evaluate what depends on constants alone, unless the result is larger than they are."""

    def fold(tensor: Compute) -> Tensor:
        known = [source for source in tensor.inputs if isinstance(source, Constant)]
        if not known or len(known) < len(tensor.inputs) or is_recurrent(tensor.body):
            return tensor
        held = sum(source.array.size for source in known)
        if not interpret.is_foldable(tensor, held) or index.mul(*tensor.shape).high > 2 * held:
            return tensor
        return Constant(tensor.name, tensor.dtype, tensor.shape, interpret.evaluate(tensor))

    return each_compute(outputs, fold)


def _tensor_over(axes: Sequence[Axis], body: Expr, like: Compute, label: str) -> Compute:
    own = tuple(Axis(axis.name, axis.extent, SPATIAL) for axis in axes)
    body = substitute(body, dict(zip(axes, positions(own))))
    shape = tuple(axis.extent for axis in own)
    return Compute(f"{like.name}_{label}", body.dtype, shape, own, body, like.origins)


def hoist_reductions(outputs: Sequence[Tensor]) -> list[Tensor]:
    """Give a reduction a tensor of its own where it is nested, repeated or one of several.

    One under a guard stays where it is.
    """

    def hoist(tensor: Compute) -> Compute:
        def unguarded(node: Expr) -> Sequence[Expr]:
            return node.values if isinstance(node, Reduce) else certain_children(node)

        while True:
            order = post_order([tensor.body], unguarded) if tensor.body.reads else []
            main = main_reduction(tensor.body)
            if main is not None and not main.axes.issuperset(
                a for a in tensor.axes if a.extent is not index.ONE
            ):
                main = None
            movable = [
                node
                for node in order
                if isinstance(node, Reduce) and node is not main and not is_recurrent(node)
                if not any(
                    axis.extent.axes or axis.extent.reads for axis in (*node.axes, *node.over)
                )
            ]
            if not movable:
                return tensor
            axes = sorted(by_age(movable[0].axes), key=lambda axis: axis.kind != SPATIAL)
            moved = Load(
                _tensor_over(axes, movable[0], tensor, movable[0].combiner.name), tuple(axes)
            )
            tensor = with_body(tensor, substitute(tensor.body, {movable[0]: moved}))

    return each_compute(outputs, hoist)


def hoist_operands(outputs: Sequence[Tensor]) -> list[Tensor]:
    """Move padding and arithmetic on a contraction's operand out of its inner loop."""

    def hoist(tensor: Compute) -> Compute:
        reduction = main_reduction(tensor.body)
        contraction = match_contraction(tensor.axes, reduction)
        if reduction is None or contraction is None or not is_op(reduction.values[0], "mul"):
            return tensor
        moved = {}
        for factor in reduction.values[0].children:
            reads = [x for x in loads(factor) if not x.axes.isdisjoint(reduction.over)]
            is_work = isinstance(factor, Op) and not (
                is_op(factor, "cast") and factor.args[0] in reads
            )
            if is_work and len(reads) == 1 and (found := _as_tensor(factor, reads[0], tensor)):
                moved[factor] = found
        return with_body(tensor, substitute(tensor.body, moved)) if moved else tensor

    return each_compute(outputs, hoist)


def _as_tensor(factor: Expr, read: Load, like: Compute) -> Expr | None:
    """The factor as a read of a new tensor, if the indices of `read` alone decide it.

    The new tensor also fills the gaps between strided indices, so they must be safe to read.
    """
    if any(
        isinstance(node, Check) or (isinstance(node, Op) and node.may_divide_by_zero)
        for node in nodes(factor)
    ):
        return None
    own, indices = [], []
    for position in read.indices:
        if not position.axes:
            continue
        pivots = [a for a in by_age(position.axes) if index.stride(position, a) is index.ONE]
        if not pivots or any(index.stride(position, axis) is None for axis in position.axes):
            return None
        low, high = (
            end(position, position.axes) for end in (bounds.lower_bound, bounds.upper_bound)
        )
        if not (bounds.is_informative(low) and bounds.is_informative(high)):
            return None
        any_read = index.minimum(1, index.mul(*(axis.extent for axis in by_age(position.axes))))
        extent = index.add(high, 1, index.mul(low, -1))
        extent = (
            extent if len(position.axes) == 1 else index.mul(index.maximum(extent, 0), any_read)
        )
        axis = Axis(pivots[-1].name, extent, SPATIAL)
        rest = index.sub(position, pivots[-1])
        factor = substitute(factor, {pivots[-1]: index.sub(index.add(axis, low), rest)})
        own.append(axis)
        indices.append(index.sub(position, low))
    if not factor.axes <= set(own):
        return None
    return scalar.load(_tensor_over(own, factor, like, "operand"), indices)


def distinct_outputs(outputs: Sequence[Tensor], written: Collection[Tensor]) -> list[Tensor]:
    """Make each output a tensor of its own that is computed or `written`, by a copy if need be."""
    found: dict[Tensor, None] = {}
    for output in outputs:
        if not (isinstance(output, Compute) or output in written) or output in found:
            axes = tuple(Axis(f"i{n}", size, SPATIAL) for n, size in enumerate(output.shape))
            body = scalar.load(output, positions(axes))
            output = Compute(output.name, output.dtype, output.shape, axes, body, ())
        found[output] = None
    return list(found)


def is_padding(body: Expr) -> bool:
    """Whether an element is one read inside some bounds, and a literal outside them."""
    if not is_op(body, "where"):
        return False
    condition, yes, no = body.children
    return not condition.reads and isinstance(no, Const) and is_view(yes)
