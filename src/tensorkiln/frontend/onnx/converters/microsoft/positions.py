"""Positions of tokens, and RotaryEmbedding."""

from tensorkiln.errors import ModelError
from tensorkiln.frontend.onnx.converters.microsoft.contrib import Integers, check_rank, contrib_op
from tensorkiln.frontend.onnx.registry import Flag, OnnxNode, check_choice, check_positive
from tensorkiln.graph.graph import Value
from tensorkiln.graph.ops.attention import merge_heads, rotate, split_heads
from tensorkiln.graph.ops.reshape import reshape
from tensorkiln.graph.ops.transformer import count_from, table_rows
from tensorkiln.graph.ops.views import resized
from tensorkiln.te.expr import Size


def positions_from(node: OnnxNode, first: Value, length: Size) -> Value:
    """Consecutive positions that the whole batch shares, by (1, token)."""
    return node.call(count_from, node.call(reshape, first, shape=(1,)), length=length)


def rotated(
    node: OnnxNode, x: Value, cos: Value, sin: Value, positions: Value, interleaved: bool
) -> Value:
    """Rotates as many pairs of each head's features as the tables have columns."""
    check_rank(cos, "cos_cache", 2)
    node.check_shapes(cos.shape, sin_cache=sin)
    angles = (node.call(table_rows, table, positions) for table in (cos, sin))
    return node.call(rotate, x, *angles, features=2 * _pairs(node, cos), interleaved=interleaved)


def _pairs(node: OnnxNode, cos: Value) -> int:
    pairs = node.static_size(cos.shape[1], "the width of input cos_cache")
    if not pairs:
        raise ModelError("input cos_cache has no columns")
    return pairs


def _recut(node: OnnxNode, table: Value, pairs: int) -> Value:
    """ONNX Runtime reads a wider table as if it were dense rows of `pairs`, not by its columns."""
    rows, columns = table.shape
    flat = node.call(reshape, table, shape=(rows * columns,))
    return node.call(reshape, node.call(resized, flat, shape=(rows * pairs,)), shape=(rows, pairs))


@contrib_op("RotaryEmbedding")
def _rotary_embedding(
    node: OnnxNode,
    x: Value,
    position_ids: Integers,
    cos_cache: Value,
    sin_cache: Value,
    *,
    interleaved: Flag = 0,
    is_packed_batching: Flag = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    """`is_packed_batching` only allows more tokens than the tables have rows, as we always do."""
    check_choice("scale", scale, [1.0])
    check_rank(x, "input", 3, 4)
    check_rank(cos_cache, "cos_cache", 2)
    check_rank(position_ids, "position_ids", 0, 1, 2)
    covered = 2 * _pairs(node, cos_cache)
    if not 0 <= rotary_embedding_dim <= covered or rotary_embedding_dim % 2:
        raise ModelError(
            f"rotary_embedding_dim must be even and at most {covered}, which the tables are for,"
            f" but is {rotary_embedding_dim}"
        )
    by_heads = x
    if x.ndim == 3:
        if not num_heads and not rotary_embedding_dim:
            num_heads = node.static_size(x.shape[2], "the input's last size") // covered
        check_positive("num_heads", num_heads)
        by_heads = node.call(split_heads, x, heads=num_heads)
    batch, heads, length, width = by_heads.shape
    # The tables are for the features that rotate, or else for a whole head.
    features = width if rotary_embedding_dim == covered else covered
    node.check_shapes((batch, num_heads or heads, length, features), heads=by_heads)
    if 0 < rotary_embedding_dim < covered:
        node.check_shapes(cos_cache.shape, sin_cache=sin_cache)
        pairs = rotary_embedding_dim // 2
        cos_cache, sin_cache = (_recut(node, table, pairs) for table in (cos_cache, sin_cache))
    if position_ids.ndim < 2:
        position_ids = positions_from(node, node.scalar(position_ids, "position_ids"), length)
    node.check_shapes((position_ids.shape[0], length), position_ids=position_ids)
    result = rotated(node, by_heads, cos_cache, sin_cache, position_ids, bool(interleaved))
    return node.call(merge_heads, result) if x.ndim == 3 else result
