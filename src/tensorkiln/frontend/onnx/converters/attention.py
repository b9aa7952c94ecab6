"""Attention and RotaryEmbedding."""

from tensorkiln.errors import ModelError
from tensorkiln.frontend.onnx.converters.normalization import at_least
from tensorkiln.frontend.onnx.registry import OnnxNode, choose, converts
from tensorkiln.graph.graph import Value
from tensorkiln.graph.ops import attention as ops
from tensorkiln.graph.ops.activations import soft_cap
from tensorkiln.graph.ops.assemble import concat
from tensorkiln.graph.ops.elementwise import cast
from tensorkiln.graph.ops.gather import gather
from tensorkiln.graph.ops.sizes import same
from tensorkiln.graph.ops.views import strided_slice


def _by_heads(node: OnnxNode, x: Value, heads: int) -> Value:
    if x.ndim == 3:
        return node.call(ops.split_heads, x, heads=heads)
    if x.ndim != 4:
        raise ModelError(f"an input with heads must have 3 or 4 axes, but has {x.ndim}")
    if heads and isinstance(x.shape[1], int) and x.shape[1] != heads:
        raise ModelError(f"an attribute says {heads} heads, but the input has {x.shape[1]}")
    return x


def _window(size: int) -> int | None:
    if size < -1:
        raise ModelError(f"a window's size must be -1 for none, or more, but is {size}")
    return None if size == -1 else size


@converts("Attention", since=23)
def _attention(
    node: OnnxNode,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    key_counts: Value | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
) -> tuple[Value, ...]:
    if bool(past_key) != bool(past_value) or (past_key and key_counts):
        raise ModelError("past_key and past_value go together, and exclude nonpad_kv_seqlen")
    queries = _by_heads(node, q, q_num_heads)
    keys, values = (_by_heads(node, x, kv_num_heads) for x in (k, v))
    if past_key:
        keys = node.call(concat, past_key, keys, axis=2)
        values = node.call(concat, past_value, values, axis=2)
    scores = node.call(ops.attention_scores, queries, keys, scale=scale)
    capped = node.call(soft_cap, scores, limit=softcap) if softcap > 0 else scores
    ahead = _window(right_window_size)
    masked = node.call(
        ops.mask_scores,
        capped,
        mask,
        key_counts,
        pad_mask=node.opset > 23 or not (mask and mask.ndim and same(mask.shape[-1], 1)),
        past=past_key.shape[2] if past_key else 0,
        behind=_window(left_window_size),
        ahead=0 if is_causal else ahead,
    )
    precision = q.dtype
    if softmax_precision is not None:
        precision = at_least(q.dtype, softmax_precision, "softmax_precision")
    weights = node.call(ops.attention_weights, masked, precision=precision)
    result = node.call(ops.attend, weights, node.call(cast, values, dtype=q.dtype))
    steps = dict(enumerate([scores, capped, masked, weights]))
    shown = choose("qk_matmul_output_mode", qk_matmul_output_mode, steps)
    return node.call(ops.merge_heads, result) if q.ndim == 3 else result, keys, values, shown


@converts("RotaryEmbedding", since=23)
def _rotary_embedding(
    node: OnnxNode,
    x: Value,
    cos: Value,
    sin: Value,
    positions: Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    if positions:
        cos, sin = (node.call(gather, table, positions, axis=0) for table in (cos, sin))
    if rotary_embedding_dim > 0:
        # Wider tables give their first columns, as in the operator's function body.
        bounds = {"starts": (0,), "ends": (rotary_embedding_dim // 2,), "axes": (-1,)}
        cos, sin = (node.call(strided_slice, table, **bounds, steps=(1,)) for table in (cos, sin))
    result = node.call(
        ops.rotate,
        _by_heads(node, x, num_heads),
        cos,
        sin,
        features=rotary_embedding_dim,
        interleaved=bool(interleaved),
    )
    return node.call(ops.merge_heads, result) if x.ndim == 3 else result
