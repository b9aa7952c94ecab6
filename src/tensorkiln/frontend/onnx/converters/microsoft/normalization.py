"""Layer normalisation, with the sum or the embeddings before it."""

from collections.abc import Callable

from tensorkiln.frontend.onnx.converters.microsoft.contrib import (
    AnyFloat,
    Integers,
    check_rank,
    contrib_op,
    together,
)
from tensorkiln.frontend.onnx.converters.microsoft.fused import biased
from tensorkiln.frontend.onnx.converters.microsoft.positions import positions_from
from tensorkiln.frontend.onnx.converters.normalization import stashed
from tensorkiln.frontend.onnx.registry import STANDARD, Flag, OnnxNode
from tensorkiln.frontend.onnx.tensors import element_type
from tensorkiln.graph.graph import Value
from tensorkiln.graph.ops.elementwise import add, cast
from tensorkiln.graph.ops.normalization import inverse_rms, layer_norm, rms_norm
from tensorkiln.graph.ops.sizes import stretched
from tensorkiln.graph.ops.transformer import count_ones, table_rows


def _plus(node: OnnxNode, x: Value, other: Value, what: str) -> Value:
    """A sum in which only `other` may broadcast."""
    node.builder.requiring(lambda: stretched(other.tensor, x.shape, what))
    return node.call(add, x, other)


def _skipped(node: OnnxNode, x: Value, skip: Value, bias: Value | None) -> Value:
    check_rank(x, "input", 2, 3)
    check_rank(skip, "skip", 2, 3)
    return _plus(node, biased(node, x, bias), skip, "input skip")


@contrib_op("SkipLayerNormalization", statistics=(1, 2))
def _skip_layer_norm(
    node: OnnxNode,
    x: Value,
    skip: Value,
    gamma: Value,
    beta: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Value, ...]:
    total = _skipped(node, x, skip, bias)
    node.check_shapes(x.shape[-1:], gamma=gamma, beta=beta)
    return *node.builder.call_many(layer_norm, total, gamma, beta, axis=-1, epsilon=epsilon), total


@contrib_op("SkipSimplifiedLayerNormalization", statistics=(1, 2))
def _skip_rms_norm(
    node: OnnxNode,
    x: Value,
    skip: Value,
    gamma: Value,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Value, ...]:
    total = _skipped(node, x, skip, bias)
    node.check_shapes(x.shape[-1:], gamma=gamma)
    inverse = node.call(inverse_rms, total, axis=-1, epsilon=epsilon)
    mean = node.full(inverse.shape, 0, x.dtype)
    return node.call(rms_norm, total, gamma, axis=-1, epsilon=epsilon), mean, inverse, total


@contrib_op("SimplifiedLayerNormalization", statistics=(1,))
@contrib_op("SimplifiedLayerNormalization", STANDARD, statistics=(1,))
def _rms_norm(
    node: OnnxNode,
    x: AnyFloat,
    scale: Value,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Value, Value]:
    wide = stashed(node, x, stash_type)
    result = node.call(rms_norm, wide, scale, axis=axis, epsilon=epsilon)
    inverse = node.call(inverse_rms, wide, axis=axis, epsilon=epsilon)
    return result, node.call(cast, inverse, dtype=element_type(stash_type, "attribute stash_type"))


def embedded(
    node: OnnxNode,
    rows: Callable[[int, Value], Value],
    ids: tuple[Value, Value | None, Value | None],
    gamma: Value,
    beta: Value,
    mask: Value | None,
    epsilon: float,
) -> tuple[Value, Value, Value]:
    """`rows` looks `ids` up in table 0, 1 or 2: that of words, of positions or of segments."""
    input_ids, position_ids, segment_ids = ids
    check_rank(input_ids, "input_ids", 2)
    node.check_shapes(input_ids.shape, segment_ids=segment_ids, mask=mask)
    batch, length = input_ids.shape
    positions = position_ids or positions_from(node, node.constant(0, "int64"), length)
    check_rank(positions, "position_ids", 2)
    total = rows(0, input_ids)
    for table, wanted in ((1, positions), (2, segment_ids)):
        if wanted:
            found = rows(table, wanted)
            node.check_shapes((wanted.shape[0], length, total.shape[2]), embeddings=found)
            total = _plus(node, total, found, "input position_ids")
    node.check_shapes(total.shape[-1:], gamma=gamma, beta=beta)
    result, _, _ = node.builder.call_many(layer_norm, total, gamma, beta, axis=-1, epsilon=epsilon)
    if mask:
        return result, node.call(cast, node.call(count_ones, mask), dtype="int32"), total
    return result, node.full((batch,), 0, "int32"), total


@contrib_op("EmbedLayerNormalization")
def _embed_layer_norm(
    node: OnnxNode,
    input_ids: Integers,
    segment_ids: Integers | None,
    word_embedding: Value,
    position_embedding: Value,
    segment_embedding: Value | None,
    gamma: Value,
    beta: Value,
    mask: Integers | None = None,
    position_ids: Integers | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: Flag = 1,
) -> tuple[Value, Value, Value]:
    """`mask_index_type` only tells shape inference whether the second output is there."""
    tables = (word_embedding, position_embedding, segment_embedding)

    def rows(table: int, ids: Value) -> Value:
        return node.call(table_rows, tables[table], ids)

    together(segment_ids=segment_ids, segment_embedding=segment_embedding)
    return embedded(node, rows, (input_ids, position_ids, segment_ids), gamma, beta, mask, epsilon)
