"""Operators that search or order their input."""

from collections.abc import Sequence

from tensorkiln.frontend.onnx.registry import Flag, OnnxNode, converts, converts_directly
from tensorkiln.graph.graph import Value
from tensorkiln.graph.ops import reduction, sorting, suppression, views
from tensorkiln.graph.ops.determinant import determinant
from tensorkiln.graph.ops.gather import gather
from tensorkiln.graph.ops.reshape import reshape
from tensorkiln.graph.ops.sizes import larger, normalize_axis, product, require_rank, smaller

converts_directly("Det", determinant)


@converts("TopK", keeps_types=True)
def _top_k_1(node: OnnxNode, x: Value, *, k: int, axis: int = -1) -> Sequence[Value]:
    return node.builder.call_many(sorting.top_k, x, k=k, axis=axis, largest=True)


@converts("TopK", since=10, keeps_types=True)
def _top_k(
    node: OnnxNode, x: Value, k: Value, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> Sequence[Value]:
    """The results are always sorted, since any order will do where they need not be."""
    count = node.size(k, "k")
    return node.builder.call_many(sorting.top_k, x, k=count, axis=axis, largest=bool(largest))


@converts("Unique", keeps_types=True)
def _unique(
    node: OnnxNode, x: Value, *, axis: int | None = None, sorted: int = 1
) -> Sequence[Value]:
    if axis is None:
        x, axis = node.call(reshape, x, shape=(product(x.shape),)), 0
    axis = normalize_axis(axis, x.ndim)
    count, firsts, sizes, groups = node.builder.call_many(
        sorting.distinct, x, axis=axis, in_order=bool(sorted)
    )
    shape = (node.size(count, "the number of unique elements"),)
    firsts, sizes = (node.call(views.resized, value, shape=shape) for value in (firsts, sizes))
    return node.call(gather, x, firsts, axis=axis), firsts, groups, sizes


@converts("NonMaxSuppression")
def _non_max_suppression(
    node: OnnxNode,
    boxes: Value,
    scores: Value,
    most: Value | None = None,
    iou_threshold: Value | None = None,
    score_threshold: Value | None = None,
    *,
    center_point_box: Flag = 0,
) -> Value:
    builder, what = node.builder, "max_output_boxes_per_class"
    require_rank(scores.tensor, "the scores", 3, 3)
    [wanted] = node.sizes(node.scalar(most, what), what) if most else (0,)
    [capacity] = builder.named_shape([smaller(larger(wanted, 0), scores.shape[2])])
    counts, chosen = builder.call_many(
        suppression.suppress,
        boxes,
        scores,
        node.scalar(iou_threshold or node.constant(0, "float32"), "iou_threshold"),
        score_threshold and node.scalar(score_threshold, "score_threshold"),
        most=capacity,
        centred=bool(center_point_box),
    )
    total = node.call(reduction.reduce, counts, kind="sum", axes=(0, 1), keepdims=False)
    return node.call(
        suppression.list_kept, counts, chosen, total=node.size(total, "the number of boxes")
    )
