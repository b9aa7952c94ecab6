"""Transformer blocks, on tokens of shape (batch, length, width)."""

import math

import numpy as np

from tests.support.realistic.net_layers import (
    gelu,
    layer_norm,
    linear,
    relu,
    rms_norm,
    silu,
    softmax,
    unit_length,
)

# The length of tables of positions. Longer inputs are invalid.
POSITIONS = 160


def padding_mask(net, length):
    """Ones for the tokens of each row, and then zeros. The first row is full."""

    def make(numbers, shape):
        used = numbers.integers(1, max(shape[1], 1) + 1, (shape[0], 1))
        used[:1] = shape[1]
        return (np.arange(shape[1]) < used).astype(np.int64)

    return net.input("mask", ["batch", length], make)


def _split_heads(x, heads):
    size = x.shape[-1] // heads
    return x.reshape(*x.sizes(0, 1), heads, size, inferred=x.net.pick(1, 2)).transpose(0, 2, 1, 3)


def _join_heads(x):
    x = x.transpose(0, 2, 1, 3)
    return x.reshape(*x.sizes(0, 1), x.shape[2] * x.shape[3], inferred=2)


def _projections(x, heads, shared, size):
    """Queries, keys and values, of shape (batch, head, length, size)."""
    counts, style = (heads, shared, shared), x.net.pick("apart", "apart", "split", "stacked")
    if style == "apart":
        return [_split_heads(linear(x, n * size), n) for n in counts]
    joint = linear(x, sum(counts) * size)
    if style == "stacked" and heads == shared:
        stack = joint.reshape(*x.sizes(0, 1), 3, heads, size).transpose(2, 0, 3, 1, 4)
        return [stack.take(n, 0) for n in range(3)]
    return list(map(_split_heads, joint.split(2, *(n * size for n in counts)), counts))


def _rotary(q, k, start):
    net, size, end = q.net, q.shape[-1], start + q.size(2)
    turned, is_interleaved = net.pick(size, size, size // 2), net.chance(0.25)
    rates = 10000 ** -(np.arange(0, turned, 2) / turned)
    rates = np.repeat(rates, 2) if is_interleaved else np.tile(rates, 2)
    if net.chance(0.5) or q.shape[2] > POSITIONS:
        places = net.arange(start, end).cast(np.float32).unsqueeze(1)
        angles = places @ net.constant(rates[None], np.float32)
        cos, sin = (angles.op(name).cast(net.dtype) for name in ("Cos", "Sin"))
    else:
        angles = np.arange(POSITIONS)[:, None] * rates
        cos, sin = (net.constant(f(angles)).slice(0, start, end) for f in (np.cos, np.sin))
    cos, sin = cos.unsqueeze(0, 1), sin.unsqueeze(0, 1)

    def rotated(whole):
        x = whole if turned == size else whole.slice(3, 0, turned)
        if is_interleaved:
            pair = x.slice(3, 1, step=2).op("Neg"), x.slice(3, 0, step=2)
            other = net.concat(4, *(part.unsqueeze(4) for part in pair))
            other = other.reshape(*x.sizes(0, 1, 2), turned, inferred=3)
        else:
            half = x.size(3) // 2
            other = net.concat(3, x.slice(3, half).op("Neg"), x.slice(3, 0, half))
        x = x * cos + other * sin
        return x if turned == size else net.concat(3, x, whole.slice(3, turned))

    return rotated(q), rotated(k)


def _repeated(x, heads):
    """Keys or values for each head of a group."""
    if x.shape[1] == heads:
        return x
    batch, shared, length, size = x.sizes(0, 1, 2, 3)
    x = x.unsqueeze(2).expand(batch, shared, heads // x.shape[1], length, size)
    return x.reshape(batch, heads, length, size)


def _scores(q, k):
    net, scale = q.net, 1 / math.sqrt(q.shape[-1])
    style = net.pick("after", "after", "before", "both", "einsum")
    if style == "einsum" and net.opset >= 12:
        return q.op("Einsum", k, equation="bhid,bhjd->bhij") * scale
    k = k.transpose(0, 1, 3, 2)
    if style == "both":  # as scaled_dot_product_attention is exported
        root = (1 / net.lifted(q.size(3), np.int64).cast(net.dtype).op("Sqrt")).op("Sqrt")
        return (q * root) @ (k * root)
    return (q * scale) @ k if style == "before" else q @ k / (1 / scale)


def _lowest(net):
    return net.pick(np.finfo(net.dtype).min, np.finfo(net.dtype).min, -10000, -np.inf)


def _distances(rows, columns, net):
    """How far each key lies after each query. The queries are the last of the keys."""
    return net.arange(0, columns).unsqueeze(0) - net.arange(columns - rows, columns).unsqueeze(1)


def _causal(scores, rows, columns):
    net = scores.net
    style = net.pick("range", "triangle", "buffer", "window")
    if style == "buffer" and scores.shape[3] <= POSITIONS:
        table = net.constant(np.tri(POSITIONS)[None, None], bool)
        seen = table.slice(2, columns - rows, columns).slice(3, 0, columns)
        return net.where(seen, scores, _lowest(net))
    if style == "triangle" and net.opset >= 14:
        full = net.full(net.vector([rows, columns]), _lowest(net), net.dtype)
        return scores + full.op("Trilu", net.lifted(columns - rows + 1, np.int64), upper=1)
    distances = _distances(rows, columns, net)
    seen = (distances < 1) & (distances > -24) if style == "window" else distances < 1
    return scores + net.where(seen, 0, _lowest(net)).unsqueeze(0, 1)


def _padded(scores, mask):
    net, mask = scores.net, mask.unsqueeze(1, 2)
    style, lowest = net.pick("added", "added", "filled", "expanded"), np.finfo(net.dtype).min
    if style == "added":
        return scores + (1 - mask.cast(net.dtype)) * net.pick(lowest, -10000)
    if style == "filled":
        return net.where(mask.equals(0).op("Expand", scores.op("Shape")), lowest, scores)
    inverted = 1 - mask.expand(mask.size(0), 1, scores.size(2), mask.size(3)).cast(net.dtype)
    return scores + net.where(inverted.cast(bool), lowest, inverted)


def _position_bias(net, heads, rows, columns):
    distances = _distances(rows, columns, net)
    if net.chance(0.5):  # ALiBi
        slopes = net.constant(-(0.5 ** np.arange(1, heads + 1)).reshape(heads, 1, 1))
        return slopes * distances.op("Abs").cast(net.dtype)
    buckets = net.where(distances < -8, -8, net.where(distances > 8, 8, distances)) + 8
    return net.weight(17, heads).take(buckets, 0).transpose(2, 0, 1).unsqueeze(0)


def _shifted_scores(q):
    """A Conformer scores each query against each distance, and lines those up by reshaping."""
    net, (batch, heads, length) = q.net, q.sizes(0, 1, 2)
    distances = net.arange(1 - length, length).cast(net.dtype).unsqueeze(0)
    scores = q @ (net.bias(q.shape[1], q.shape[3], 1) * distances).op("Sin") * 0.2
    scores = scores.op("Pad", net.vector([0, 0, 0, 1, 0, 0, 0, 0]), mode="constant")
    scores = scores.reshape(batch, heads, 2 * length, length).slice(2, 1)
    return scores.reshape(batch, heads, length, 2 * length - 1).slice(3, 0, length)


def _attend(q, k, v, mask, is_causal=False, bias=None):
    net, heads = q.net, q.shape[1]
    if net.opset >= 23 and not bias:
        return _join_heads(_attention_operator(q, k, v, mask, is_causal))
    scores = _scores(q, _repeated(k, heads))
    if net.chance(0.05):
        scores = (scores / 30).op("Tanh") * 30
    if bias:
        scores = scores + bias
    if is_causal:
        scores = _causal(scores, q.size(2), k.size(2))
    if mask:
        scores = _padded(scores, mask)
    is_widened = net.chance(0.15)
    weights = softmax(scores.cast(np.float32)).cast(net.dtype) if is_widened else softmax(scores)
    if net.chance(0.04):
        net.output(weights)
    return _join_heads(weights @ _repeated(v, heads))


def _attention_operator(q, k, v, mask, is_causal):
    seen = _distances(q.size(2), k.size(2), q.net) < 1 if is_causal else None
    if mask:
        kept = mask.cast(bool).unsqueeze(1, 2).expand(mask.size(0), 1, q.size(2), k.size(2))
        seen = seen & kept if seen else kept
    return q.op("Attention", k, v, seen)


def _head_shapes(net):
    """The numbers of query heads and of key heads, and their size."""
    heads, shared = net.pick((1, 1), (2, 2), (3, 3), (4, 4), (4, 4), (4, 2), (6, 2), (4, 1))
    return heads, shared, net.pick(8, 16, 16, 20, 32, 64)


def self_attention(x, mask, has_past=False):
    net = x.net
    heads, shared, size = _head_shapes(net)
    q, k, v = _projections(x, heads, shared, size)
    pasts = [net.input("past", ["batch", shared, "past", size]) for _ in range(2 * has_past)]
    positions = net.pick(*["none"] * 4, *["rotary"] * 3, "bias", "bias", "shifted")
    if positions == "rotary":
        q, k = _rotary(q, k, pasts[0].size(2) if pasts else 0)
    if pasts:
        k, v = net.concat(2, pasts[0], k), net.concat(2, pasts[1], v)
        net.output(k, v)
    bias = _position_bias(net, heads, q.size(2), k.size(2)) if positions == "bias" else None
    if positions == "shifted" and not pasts:
        bias = _shifted_scores(q)
    mixed = _attend(q, k, v, mask, has_past or net.chance(0.3), bias)
    return linear(mixed, x.shape[-1])


def cached_attention(x, mask):
    return self_attention(x, mask, has_past=True)


def cross_attention(x, mask):
    net, (heads, shared, size) = x.net, _head_shapes(x.net)
    length = net.dimension("memory", 7, 50, 77)
    memory = net.input("memory", ["batch", length, net.pick(24, 64)])
    q = _split_heads(linear(x, heads * size), heads)
    k, v = (_split_heads(linear(memory, shared * size), shared) for _ in range(2))
    own_mask = padding_mask(net, length) if net.chance(0.5) else None
    return linear(_attend(q, k, v, own_mask), x.shape[-1])


def torch_attention(x, mask):
    """nn.MultiheadAttention, which puts the length first and joins the batch to the heads."""
    net, (heads, _, size) = x.net, _head_shapes(x.net)
    x, width = x.transpose(1, 0, 2), heads * size
    length, batch = x.sizes(0, 1)
    joint = linear(x, 3 * width)
    q, k, v = (
        joint.slice(2, n * width, (n + 1) * width).reshape(length, batch * heads, size, inferred=0)
        for n in range(3)
    )
    scores = (q.transpose(1, 0, 2) / math.sqrt(size)) @ k.transpose(1, 2, 0)
    if mask:
        added = net.where(mask.equals(0), -np.inf, 0).reshape(batch, 1, 1, length)
        scores = scores + added.expand(batch, heads, 1, length).reshape(batch * heads, 1, length)
    rows = (
        (softmax(scores) @ v.transpose(1, 0, 2)).transpose(1, 0, 2).reshape(length * batch, width)
    )
    return linear(rows, x.shape[-1]).reshape(length, batch, x.shape[-1]).transpose(1, 0, 2)


def linear_attention(x, mask):
    """Keys meet values first, so the length is summed over, and no softmax is needed."""
    heads, _, size = _head_shapes(x.net)
    q, k, v = _projections(x, heads, heads, size)
    q, k = relu(q) + 0.1, relu(k) + 0.1
    if mask:
        k = k * mask.unsqueeze(1, 3).cast(x.dtype)
    total = q @ k.reduce("Sum", 2, keep=True).transpose(0, 1, 3, 2)
    return linear(_join_heads(q @ (k.transpose(0, 1, 3, 2) @ v) / total), x.shape[-1])


def channel_attention(x, mask):
    """XCiT's and Restormer's, in which features attend to features."""
    heads, _, size = _head_shapes(x.net)
    q, k, v = (part.transpose(0, 1, 3, 2) for part in _projections(x, heads, heads, size))
    mixed = softmax(unit_length(q) @ unit_length(k).transpose(0, 1, 3, 2) * 3) @ v
    return linear(_join_heads(mixed.transpose(0, 1, 3, 2)), x.shape[-1])


def _rolled(x, shift):
    for axis in (1, 2) if shift else ():
        x = x.net.concat(axis, x.slice(axis, shift), x.slice(axis, 0, shift))
    return x


def window_attention(x):
    """Swin's, on (batch, height, width, channels), padded to whole windows and perhaps shifted."""
    net, channels, side = x.net, x.shape[3], x.net.pick(4, 7)
    (batch, height, width), shift = x.sizes(0, 1, 2), net.pick(0, side // 2)
    extra = [(side - size % side) % side for size in (height, width)]
    y = _rolled(layer_norm(x).op("Pad", net.vector([0] * 5 + extra + [0]), mode="constant"), shift)
    rows, columns = y.size(1) // side, y.size(2) // side
    y = y.reshape(batch, rows, side, columns, side, channels).transpose(0, 1, 3, 2, 4, 5)
    y = self_attention(y.reshape(batch * rows * columns, side * side, channels, inferred=0), None)
    y = y.reshape(batch, rows, columns, side, side, channels, inferred=0)
    y = y.transpose(0, 1, 3, 2, 4, 5)
    y = _rolled(y.reshape(batch, rows * side, columns * side, channels), -shift)
    return x + y.slice(1, 0, height).slice(2, 0, width)


def _feed_forward(x):
    net, width = x.net, x.shape[-1]
    inner = width * net.pick(2, 3, 4)
    if net.chance(0.3):
        return linear(silu(linear(x, inner)) * linear(x, inner), width)
    return linear(net.pick(gelu, gelu, relu)(linear(x, inner)), width)


def transformer_block(x, mask, attention):
    net = x.net
    norm, is_norm_first = net.pick(layer_norm, layer_norm, rms_norm), net.chance(0.5)
    layers = [lambda x: attention(x, mask), _feed_forward]
    for layer in layers[: net.pick(1, 2)]:
        x = x + layer(norm(x)) if is_norm_first else norm(layer(x) + x)
    return x
