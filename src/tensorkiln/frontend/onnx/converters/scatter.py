"""Operators that write, or pick, at positions that data decides."""

from collections.abc import Sequence
from typing import Any, Literal

from tensorkiln.errors import ModelError
from tensorkiln.frontend.onnx.registry import OnnxNode, check_choice, converts, converts_directly
from tensorkiln.graph.graph import Value
from tensorkiln.graph.ops import scatter, selection, views
from tensorkiln.graph.ops.elementwise import cast
from tensorkiln.graph.ops.gather import gather
from tensorkiln.graph.ops.registry import Operator
from tensorkiln.graph.ops.reshape import reshape
from tensorkiln.graph.ops.sizes import product, replaced, require_rank, same, simplest, smaller
from tensorkiln.graph.ops.windows import for_each_axis, transposed_windows
from tensorkiln.te.expr import Size

converts_directly(
    "ReverseSequence", selection.reverse_sequences, keeps_types=True, batch_axis=1, time_axis=0
)


def _scatter(node: OnnxNode, op: Operator, inputs: Sequence[Value], **attributes: Any) -> Value:
    """16-bit floats are combined in float32, but just moved as they are."""
    check_choice("reduction", attributes["reduction"], scatter.REDUCTIONS)
    operands = inputs if attributes["reduction"] == "none" else map(node.widened, inputs)
    return node.builder.declared(node.call(op, *operands, **attributes), inputs[0].dtype)


def _require_room(node: OnnxNode, x: Value, axis: int, count: Size) -> None:
    """A test of sizes, since an empty result is folded away with the loops that test indices.

    It is no part of the operators, as graphs that were saved without this guard must load.
    """
    message = f"every index is out of range for axis {axis} of size 0"
    node.require(smaller(count, 1) <= x.shape[axis], message)


@converts("ScatterND", keeps_types=True)
def _scatter_nd(node: OnnxNode, *inputs: Value, reduction: str = "none") -> Value:
    result = _scatter(node, scatter.scatter_nd, inputs, reduction=reduction)
    x, indices, updates = inputs
    for axis in range(x.ndim + indices.ndim - 1 - updates.ndim):
        _require_room(node, x, axis, product(indices.shape[:-1]))
    return result


@converts("Scatter", keeps_types=True)
@converts("ScatterElements", keeps_types=True)
def _scatter_elements(
    node: OnnxNode, *inputs: Value, axis: int = 0, reduction: str = "none"
) -> Value:
    result = _scatter(node, scatter.scatter_elements, inputs, axis=axis, reduction=reduction)
    x, indices, updates = inputs
    axis %= x.ndim
    _require_room(node, x, axis, product(indices.shape))
    if reduction != "mean" and (narrow := _before_expansion(x, indices, axis)):
        slices = (x, narrow, updates)
        return _scatter(node, scatter.scatter_slices, slices, axis=axis, reduction=reduction)
    return result


def _before_expansion(x: Value, indices: Value, axis: int) -> Value | None:
    """The indices of whole slices of `x`, if they were expanded along the axes after `axis`.

    Graph networks gather their messages so.
    """
    if indices.call is None or indices.call.op is not views.expand:
        return None
    [narrow], later = indices.call.inputs, x.ndim - axis - 1
    if narrow is None or narrow.ndim != x.ndim:
        return None
    is_repeated = all(map(same, narrow.shape, (*indices.shape[: axis + 1], *[1] * later)))
    is_whole = all(map(same, replaced(indices.shape, axis, 1), replaced(x.shape, axis, 1)))
    return narrow if is_repeated and is_whole else None


@converts("TensorScatter", keeps_types=True)
def _tensor_scatter(
    node: OnnxNode,
    cache: Value,
    update: Value,
    starts: Value | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Value:
    circular = mode == "circular"
    update = node.builder.rounded(update)  # so that the cache stays narrow, and in place
    return node.call(scatter.write_cache, cache, update, starts, axis=axis, circular=circular)


@converts("MaxUnpool", keeps_types=True)
def _max_unpool(
    node: OnnxNode,
    x: Value,
    indices: Value,
    output_shape: Value | None = None,
    *,
    kernel_shape: tuple[int, ...],
    pads: tuple[int, ...] = (),
    strides: tuple[int, ...] = (),
) -> Value:
    require_rank(x.tensor, "the input", 3)
    if not kernel_shape:
        raise ModelError(f"kernel_shape must have {x.ndim - 2} entries, but has 0")
    kernel = for_each_axis(kernel_shape, x.ndim - 2, 1, "kernel_shape")
    spatial = (simplest(w.size) for w in transposed_windows(x.shape[2:], kernel, strides, (), pads))
    shape = node.sizes(output_shape, "output_shape") if output_shape else (*x.shape[:2], *spatial)
    if len(shape) != x.ndim:
        raise ModelError(f"input output_shape must have {x.ndim} entries, but has {len(shape)}")
    return node.call(scatter.unpool, x, indices, shape=node.builder.named_shape(shape))


@converts("NonZero")
def _non_zero(node: OnnxNode, x: Value) -> Value:
    flags = node.call(cast, x, dtype="bool")
    count = node.size(node.call(selection.count_true, flags), "the number of non-zero elements")
    if x.ndim == 0:
        return node.full((0, count), 0, "int64")
    return node.call(selection.true_positions, flags, count=count)


@converts("Compress", keeps_types=True)
def _compress(node: OnnxNode, x: Value, condition: Value, *, axis: int | None = None) -> Value:
    require_rank(condition.tensor, "input condition", 1, 1)
    if axis is None:
        x, axis = node.call(reshape, x, shape=(product(x.shape),)), 0
    positions = node.call(views.row, _non_zero(node, condition), axis=0, position=0)
    return node.call(gather, x, positions, axis=axis)
