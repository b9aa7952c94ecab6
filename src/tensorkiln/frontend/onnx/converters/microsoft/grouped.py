"""GroupQueryAttention: decoders' attention, on a KV cache that grows or is preallocated."""

from typing import Literal

from tensorkiln.errors import ModelError
from tensorkiln.frontend.onnx.converters.microsoft.attention import valid_prefix, with_mask
from tensorkiln.frontend.onnx.converters.microsoft.contrib import (
    Cache,
    Integers,
    Refused,
    check_rank,
    contrib_op,
    together,
)
from tensorkiln.frontend.onnx.converters.microsoft.positions import rotated
from tensorkiln.frontend.onnx.registry import Flag, OnnxNode, Positive, choose
from tensorkiln.graph.graph import Value
from tensorkiln.graph.ops import attention as ops
from tensorkiln.graph.ops.activations import soft_cap
from tensorkiln.graph.ops.cache import append_tokens, cached_lengths, token_positions, visible_keys
from tensorkiln.graph.ops.elementwise import cast
from tensorkiln.graph.ops.normalization import rms_norm
from tensorkiln.graph.ops.reshape import reshape
from tensorkiln.graph.ops.sizes import replaced
from tensorkiln.graph.ops.transformer import visible_scores, weights_with_sink
from tensorkiln.graph.ops.views import split
from tensorkiln.te.expr import Size


def _by_heads(
    node: OnnxNode, query: Value, key: Value | None, value: Value | None, heads: int, shared: int
) -> list[Value]:
    """Queries, keys and values; the first input holds all three if the others are left out."""
    together(key=key, value=value)
    check_rank(query, "query", 3)
    counts = (heads, shared, shared)
    if key and value:
        node.check_shapes((*query.shape[:2], query.shape[2] // heads * shared), key=key)
        node.check_shapes(key.shape, value=value)
        parts: tuple[Value, ...] = (query, key, value)
    else:
        sizes = tuple(query.shape[2] // sum(counts) * count for count in counts)
        parts = node.builder.call_many(split, query, axis=2, sizes=sizes)
    return [node.call(ops.split_heads, x, heads=n) for x, n in zip(parts, counts)]


def _normalized(node: OnnxNode, x: Value, weight: Value, epsilon: float) -> Value:
    node.check_shapes(x.shape[3:], norm_weight=weight)
    return node.call(rms_norm, x, weight, axis=-1, epsilon=epsilon)


def _written(node: OnnxNode, cache: Value | None, new: Value, starts: Value, total: Size) -> Value:
    if cache is None:
        cache = node.full(replaced(new.shape, 2, 0), 0, new.dtype)
    new = node.call(cast, new, dtype=cache.dtype)
    return node.call(append_tokens, cache, new, starts, total=total, grows=True)


def _window(window: int, causal: bool) -> int | None:
    if window == -1:
        return None
    if window < 1 or not causal:
        raise ModelError(
            f"local_window_size must be -1, or positive if attention is causal, but is {window}"
        )
    return window


@contrib_op("GroupQueryAttention")
def _group_query_attention(
    node: OnnxNode,
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Cache | None,
    past_value: Cache | None,
    seqlens_k: Integers,
    total_sequence_length: Integers,
    cos_cache: Value | None = None,
    sin_cache: Value | None = None,
    position_ids: Integers | None = None,
    attention_bias: Value | None = None,
    head_sink: Value | None = None,
    k_scale: Refused | None = None,
    v_scale: Refused | None = None,
    q_norm_weight: Value | None = None,
    k_norm_weight: Value | None = None,
    query_seqlens: Refused | None = None,
    *,
    kv_num_heads: Positive,
    num_heads: Positive,
    causal: Flag = 1,
    do_rotary: Flag = 0,
    k_norm_epsilon: float | None = None,
    k_quant_type: Literal["NONE"] = "NONE",
    kv_cache_bit_width: Literal[0] = 0,
    local_window_size: int = -1,
    q_norm_epsilon: float | None = None,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: Literal[0] = 0,
    smooth_softmax: Literal[-1, 0, 1] = -1,
    softcap: float = 0.0,
    v_quant_type: Literal["NONE"] = "NONE",
) -> tuple[Value | None, ...]:
    together(past_key=past_key, past_value=past_value)
    together(q_norm_weight=q_norm_weight, k_norm_weight=k_norm_weight)
    q, k, v = _by_heads(node, query, key, value, num_heads, kv_num_heads)
    batch, _, new, _ = q.shape
    if past_key:
        check_rank(past_key, "past_key", 4)
        node.check_shapes(past_key.shape, past_value=past_value)
    node.check_shapes((batch, 1) if seqlens_k.ndim == 2 else (batch,), seqlens_k=seqlens_k)
    last = node.call(reshape, seqlens_k, shape=(batch,))
    total = node.size(total_sequence_length, "total_sequence_length")
    room = past_key.shape[2] if past_key else 0
    starts = node.call(cached_lengths, last, new=new, total=total, room=room)

    if q_norm_weight and k_norm_weight:
        q = _normalized(node, q, q_norm_weight, q_norm_epsilon or qk_norm_epsilon)
        k = _normalized(node, k, k_norm_weight, k_norm_epsilon or qk_norm_epsilon)
    if do_rotary:
        if not (cos_cache and sin_cache):
            raise ModelError("do_rotary needs inputs cos_cache and sin_cache")
        positions = node.call(token_positions, starts, position_ids, new=new, total=total)
        pairing = choose("rotary_interleaved", rotary_interleaved, {0: False, 1: True})
        q, k = (rotated(node, x, cos_cache, sin_cache, positions, pairing) for x in (q, k))
    keys = _written(node, past_key, k, starts, total)
    values = _written(node, past_value, v, starts, total)

    scores = node.call(
        ops.attention_scores, q, valid_prefix(node, keys, total), scale=scale or None
    )
    if softcap > 0:
        scores = node.call(soft_cap, scores, limit=softcap)
    scores = with_mask(node, scores, attention_bias)
    window = _window(local_window_size, bool(causal))
    mask = node.call(
        visible_keys, starts, last, new=new, total=total, causal=bool(causal), window=window
    )
    masked = with_mask(node, scores, mask)
    node.check_shapes([num_heads], head_sink=head_sink)
    if smooth_softmax == 1 or head_sink:
        sink = head_sink or node.constant(0, q.dtype)
        weights = node.call(weights_with_sink, masked, sink)
    else:
        weights = node.call(ops.attention_weights, masked, precision=q.dtype)
    result = node.call(ops.attend, weights, valid_prefix(node, values, total))
    visible = node.call(visible_scores, scores, masked)
    shown = choose("qk_output", qk_output, {0: None, 1: visible, 2: weights})
    return node.call(ops.merge_heads, result), keys, values, shown
