"""Operators that write, or pick, at positions that data decides."""

import numpy as np

from tensorkiln.errors import ModelError
from tensorkiln.frontend.onnx.registry import OnnxNode, choose, converts
from tensorkiln.graph.graph import Value
from tensorkiln.graph.ops import creation, scatter, selection, views
from tensorkiln.graph.ops.elementwise import cast
from tensorkiln.graph.ops.gather import gather
from tensorkiln.graph.ops.registry import Operator
from tensorkiln.graph.ops.reshape import reshape
from tensorkiln.graph.ops.sizes import product, require_rank, simplest

_REDUCTIONS = {name: name for name in scatter.REDUCTIONS}


def _scattered(
    node: OnnxNode,
    op: Operator,
    x: Value,
    indices: Value,
    updates: Value,
    reduction: str,
    **more: int,
) -> Value:
    """16-bit floats are combined in float32, but just moved as they are."""
    how, dtype = choose("reduction", reduction, _REDUCTIONS), x.dtype
    if how != "none":
        x, updates = node.widened(x), node.widened(updates)
    return node.builder.declared(node.call(op, x, indices, updates, reduction=how, **more), dtype)


@converts("ScatterND", keeps_types=True)
def _scatter_nd(
    node: OnnxNode, x: Value, indices: Value, updates: Value, *, reduction: str = "none"
) -> Value:
    return _scattered(node, scatter.scatter_nd, x, indices, updates, reduction)


@converts("Scatter", keeps_types=True)
@converts("ScatterElements", keeps_types=True)
def _scatter_elements(
    node: OnnxNode,
    x: Value,
    indices: Value,
    updates: Value,
    *,
    axis: int = 0,
    reduction: str = "none",
) -> Value:
    return _scattered(node, scatter.scatter_elements, x, indices, updates, reduction, axis=axis)


@converts("TensorScatter", keeps_types=True)
def _tensor_scatter(
    node: OnnxNode,
    cache: Value,
    update: Value,
    starts: Value | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Value:
    circular = choose("mode", mode, {"linear": False, "circular": True})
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
    rank = x.ndim - 2
    pads, strides = pads or (0,) * 2 * rank, strides or (1,) * rank
    if (len(kernel_shape), len(strides), len(pads)) != (rank, rank, 2 * rank):
        raise ModelError(f"kernel_shape and strides must have {rank} entries, and pads {2 * rank}")
    if min(*kernel_shape, *strides) < 1 or min(pads) < 0:
        raise ModelError("kernel_shape and strides must be positive, and pads not negative")
    walks = zip(x.shape[2:], strides, kernel_shape, pads, pads[rank:])
    spatial = (simplest((n - 1) * step + size - low - high) for n, step, size, low, high in walks)
    shape = node.sizes(output_shape, "output_shape") if output_shape else (*x.shape[:2], *spatial)
    if len(shape) != x.ndim:
        raise ModelError(f"input output_shape must have {x.ndim} entries, but has {len(shape)}")
    return node.call(scatter.unpool, x, indices, shape=node.builder.named_shape(shape))


@converts("NonZero")
def _non_zero(node: OnnxNode, x: Value) -> Value:
    flags = node.call(cast, x, dtype="bool")
    count = node.size(node.call(selection.count_true, flags), "the number of non-zero elements")
    if x.ndim == 0:
        zero = node.builder.constant(np.array(0, np.int64))
        return node.call(creation.full, zero, shape=(0, count))
    return node.call(selection.true_positions, flags, count=count)


@converts("Compress", keeps_types=True)
def _compress(node: OnnxNode, x: Value, condition: Value, *, axis: int | None = None) -> Value:
    require_rank(condition.tensor, "input condition", 1, 1)
    if axis is None:
        x, axis = node.call(reshape, x, shape=(product(x.shape),)), 0
    positions = node.call(views.row, _non_zero(node, condition), axis=0, position=0)
    return node.call(gather, x, positions, axis=axis)


@converts("ReverseSequence", keeps_types=True)
def _reverse_sequence(
    node: OnnxNode, x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0
) -> Value:
    return node.call(
        selection.reverse_sequences, x, lengths, batch_axis=batch_axis, time_axis=time_axis
    )
