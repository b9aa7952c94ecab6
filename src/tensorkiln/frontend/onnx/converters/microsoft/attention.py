"""Attention, which projects its input, and MultiHeadAttention, which gets it projected."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorkiln.errors import ModelError
from tensorkiln.frontend.onnx.converters.microsoft.contrib import (
    Cache,
    Integers,
    Refused,
    check_rank,
    contrib_op,
    together,
)
from tensorkiln.frontend.onnx.converters.microsoft.fused import biased
from tensorkiln.frontend.onnx.registry import Flag, Ints, OnnxNode, Positive, forwards_attributes
from tensorkiln.graph.graph import Value
from tensorkiln.graph.ops import attention as ops
from tensorkiln.graph.ops.assemble import concat
from tensorkiln.graph.ops.cache import append_tokens
from tensorkiln.graph.ops.creation import full
from tensorkiln.graph.ops.elementwise import cast
from tensorkiln.graph.ops.matmul import matmul
from tensorkiln.graph.ops.normalization import softmax
from tensorkiln.graph.ops.reshape import reshape
from tensorkiln.graph.ops.sizes import replaced
from tensorkiln.graph.ops.transformer import hide_future, padding_bias, rotary_angles
from tensorkiln.graph.ops.views import resized, row, split
from tensorkiln.te.expr import Size


def with_mask(node: OnnxNode, scores: Value, bias: Value | None) -> Value:
    """The scores plus a bias, or without those that a mask of booleans hides."""
    if bias is None:
        return scores
    check_rank(bias, "attention_bias", 4)
    return node.call(
        ops.mask_scores, scores, bias, None, pad_mask=False, past=0, behind=None, ahead=None
    )


def valid_prefix(node: OnnxNode, cache: Value, length: Size) -> Value:
    """The first `length` positions of a KV cache, widened for arithmetic."""
    shape = replaced(cache.shape, cache.ndim - 2, length)
    return node.widened(node.call(resized, cache, shape=shape))


def attended(
    node: OnnxNode,
    heads: tuple[Value, Value, Value],
    mask: Value | None,
    bias: Value | None,
    past: Size,
    *,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: Flag = 0,
) -> tuple[Value, Value]:
    """The result for queries, keys and values, and the scores that the softmax gets."""
    queries, keys, values = heads
    scores = node.call(ops.attention_scores, queries, keys, scale=scale or None)
    scores = with_mask(node, scores, bias)
    if mask:
        fill = mask_filter_value
        padding = node.call(
            padding_bias, mask, scores=scores.shape, past=past, fill=fill, dtype=scores.dtype
        )
        scores = with_mask(node, scores, padding)
    if unidirectional:
        scores = node.call(hide_future, scores, past=past)
    weights = node.call(softmax, scores, axes=(3,))
    return node.call(ops.merge_heads, node.call(ops.attend, weights, values)), scores


def _extended(node: OnnxNode, cache: Value, new: Value, used: Size | None) -> tuple[Value, Value]:
    """The cache with new tokens at its end or after those `used`, and the part that is in use."""
    new = node.call(cast, new, dtype=cache.dtype)
    if used is None:
        present = node.call(concat, cache, new, axis=-2)
        return present, node.widened(present)
    total, room = used + new.shape[-2], cache.shape[-2]
    message = "the cache has room for {0} tokens, but needs it for {1}"
    node.require(total <= room, message, room, total)
    starts = node.call(full, node.from_sizes([used], ()), shape=new.shape[-4:-3])
    present = node.call(append_tokens, cache, new, starts, total=total, grows=False)
    return present, valid_prefix(node, present, total)


def with_heads(
    node: OnnxNode, parts: Sequence[Value], bias: Value | None, heads: int
) -> list[Value]:
    """Each part gets its share of the bias. One that has heads already has had its bias too."""
    sizes = tuple(x.shape[-1] * (heads if x.ndim == 4 else 1) for x in parts)
    node.check_shapes([sum(sizes)], bias=bias)
    shares = node.builder.call_many(split, bias, axis=0, sizes=sizes) if bias else [None] * 3
    return [
        x if x.ndim == 4 else node.call(ops.split_heads, biased(node, x, share), heads=heads)
        for x, share in zip(parts, shares)
    ]


def with_past(
    node: OnnxNode, k: Value, v: Value, past: Value | None, used: Size | None
) -> tuple[Value | None, Value, Value]:
    """The `present` output, if it is needed, and the keys and values with the past ones first."""
    if not past and not node.wants(1):
        return None, k, v
    present = node.stack((k, v), 0)
    if past:
        present, valid = _extended(node, past, present, used)
        k, v = (node.call(row, valid, axis=0, position=n) for n in range(2))
    return present, k, v


@contrib_op("Attention")
@forwards_attributes(attended)
def _attention(
    node: OnnxNode,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask_index: Integers | None = None,
    past: Cache | None = None,
    attention_bias: Value | None = None,
    past_sequence_length: Integers | None = None,
    *,
    num_heads: Positive,
    do_rotary: Flag = 0,
    past_present_share_buffer: Flag = 0,
    qkv_hidden_sizes: Ints = (),
    rotary_embedding_dim: int = 0,
    **scoring: Any,
) -> tuple[Value, Value | None]:
    check_rank(x, "input", 3)
    check_rank(weights, "weights", 2)
    check_rank(past, "past", 5)
    sizes = qkv_hidden_sizes or (weights.shape[1] // 3,) * 3
    if len(sizes) != 3:
        raise ModelError(f"attribute qkv_hidden_sizes must have 3 entries, but has {len(sizes)}")
    matrices = node.builder.call_many(split, weights, axis=1, sizes=sizes)
    q, k, v = with_heads(node, [node.call(matmul, x, w) for w in matrices], bias, num_heads)
    used = None
    before = past.shape[3] if past else 0
    if past_present_share_buffer and past:
        if past_sequence_length is None:
            raise ModelError("past_present_share_buffer needs input past_sequence_length")
        used = before = node.size(past_sequence_length, "past_sequence_length")
    if do_rotary:
        pairs = (rotary_embedding_dim or q.shape[3]) // 2
        angles = node.builder.call_many(
            rotary_angles, first=before, length=x.shape[1], pairs=pairs, dtype=x.dtype
        )
        q, k = (
            node.call(ops.rotate, y, *angles, features=rotary_embedding_dim, interleaved=False)
            for y in (q, k)
        )
    present, k, v = with_past(node, k, v, past, used)
    result, _ = attended(node, (q, k, v), mask_index, attention_bias, before, **scoring)
    return result, present


def _unpacked(node: OnnxNode, packed: Value, name: str, heads: int, count: int) -> list[Value]:
    """From (batch, position, head, part, feature), each part by (batch, position, features)."""
    check_rank(packed, name, 5)
    batch, length, _, _, width = packed.shape
    node.check_shapes((batch, length, heads, count, width), **{name: packed})
    parts = (node.call(row, packed, axis=3, position=n) for n in range(count))
    return [node.call(reshape, x, shape=(batch, length, heads * width)) for x in parts]


@contrib_op("MultiHeadAttention")
@forwards_attributes(attended)
def _multi_head_attention(
    node: OnnxNode,
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    key_padding_mask: Integers | None = None,
    attention_bias: Value | None = None,
    past_key: Cache | None = None,
    past_value: Cache | None = None,
    past_sequence_length: Integers | None = None,
    cache_indirection: Refused | None = None,
    *,
    num_heads: Positive,
    **scoring: Any,
) -> tuple[Value, ...]:
    together(past_key=past_key, past_value=past_value)
    if key and value:
        parts = [query, key, value]
        for name, x in (("key", key), ("value", value)):
            check_rank(x, name, 3, 4)
            if x.ndim == 4:
                node.check_shapes(replaced(x.shape, 1, num_heads), **{name: x})
    elif value:
        raise ModelError("input value needs input key")
    elif key:
        parts = [query, *_unpacked(node, key, "key", num_heads, 2)]
    else:
        parts = _unpacked(node, query, "query", num_heads, 3)
    check_rank(parts[0], "query", 3)
    q, k, v = with_heads(node, parts, bias, num_heads)
    before: Size = 0
    present_key, present_value = k, v
    if past_key and past_value:
        check_rank(past_key, "past_key", 4)
        check_rank(past_value, "past_value", 4)
        used = None
        if past_sequence_length:
            used = node.size(past_sequence_length, "past_sequence_length")
        before = past_key.shape[2] if used is None else used
        present_key, k = _extended(node, past_key, k, used)
        present_value, v = _extended(node, past_value, v, used)
    result, scores = attended(node, (q, k, v), key_padding_mask, attention_bias, before, **scoring)
    return result, present_key, present_value, scores
