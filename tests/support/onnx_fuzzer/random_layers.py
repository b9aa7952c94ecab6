"""Steps of a random graph that are layers of networks, as chains and Winograd need them."""

import numpy as np

from tests.support.onnx_fuzzer.random_arithmetic import (
    FLOATS,
    batch_norm,
    binary,
    dense,
    floats,
    scale_for,
    unary,
)
from tests.support.onnx_fuzzer.random_builder import is_fixed, need, pair


def _image(g):
    fitting = [x for x in g.pool if x.is_float and x.ndim in (3, 4) and is_fixed(x.shape[1])]
    fitting = [x for x in fitting if x.is_filled and min(map(min, x.shape[2:])) >= 3]
    if fitting and g.chance(0.85):
        return fitting[-1]
    least = 12 if g.is_large else 3
    sides = [g.sample(range(least, least * 3), 2) for _ in range(g.choice((1, 2, 2, 2, 2)))]
    sides = [(a, b if g.symbols else a) for a, b in sides]
    channels = g.choice((16, 32, 48) if g.is_large else (1, 3, 4, 8, 16, 18))
    return g.input([g.choice((1, 1, 2)), channels, *sides], g.choice(FLOATS[:6]))


def _windows(g, rank):
    kernel = g.choice(([3] * rank, [3] * rank, [1] * rank, [g.randint(1, 4) for _ in range(rank)]))
    pads = [g.randrange(k) for k in kernel * 2] if g.chance(0.4) else [k // 2 for k in kernel * 2]
    strides = [g.randint(1, 3) for _ in kernel] if g.chance(0.3) else [1] * rank
    return {"kernel_shape": kernel, "pads": pads, "strides": strides}


def convolution(g):
    x = _image(g)
    for _ in range(g.choice((1, 1, 2, 3))):
        channels, given = x.shape[1][0], _windows(g, x.ndim - 2)
        groups = g.choice((1, 1, 1, channels, 2 - channels % 2))
        filters = g.choice((16, 32, 40, 64) if g.is_large else (1, 3, 8, 16, 20))
        filters = filters if groups == 1 else groups * g.choice((1, 1, 2))
        shape = [filters, channels // groups, *given["kernel_shape"]]
        op, dilation = "Conv", g.choice((1, 1, 1, 1, 2))
        if groups == 1 and x.size * filters < 5000 and x.is_finite and g.chance(0.2):
            op, shape, dilation = "ConvTranspose", [channels, filters, *shape[2:]], 1
        for axis, k in enumerate(shape[2:]):
            need(
                min(x.shape[2 + axis]) + sum(given["pads"][axis :: x.ndim - 2]) > (k - 1) * dilation
            )
        w = g.weight(shape, x.dtype, scale_for(*map(pair, shape[1:])))
        # The reference multiplies the holes of a dilated filter, and those between groups, by 0.
        need(w.is_finite and (x.is_finite or (dilation, groups) == (1, 1)))
        bias = [g.weight([filters], x.dtype)] * g.chance(0.6)
        x = g.add(op, x, w, *bias, group=groups, dilations=[dilation] * (x.ndim - 2), **given)
        need(x.is_filled)
        x = batch_norm(g, x) if g.chance(0.25) else x
        x = g.add("Relu", x) if g.chance(0.5) else x
    return x


def pool(g):
    x = _image(g)
    op = g.choice(("MaxPool", "MaxPool", "AveragePool", "GlobalAveragePool"))
    counts = {"count_include_pad": g.randint(0, 1)} if op == "AveragePool" else {}
    return g.add(op, x, **({} if "Global" in op else _windows(g, x.ndim - 2)), **counts)


def attention(g):
    if g.is_large:
        length = tuple(g.sample(range(40, 200), 2)) if g.symbols else g.randrange(40, 200)
        g.pool.append(g.input([g.randint(1, 2), length, 32], "float32"))
    x = floats(g, 3, lambda x: x.ndim == 3 and x.is_filled)
    heads, width = g.randint(1, 4), g.choice((2, 8, 16, 20))
    split = g.constant([0, 0, heads, width])
    q, k, v = (
        g.add("Transpose", g.add("Reshape", dense(g, x, pair(heads * width)), split), perm=order)
        for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
    )
    with g.aside():
        scores = g.add("Mul", g.add("MatMul", q, k), g.constant(1 / width, x.dtype))
        if g.chance(0.4):
            mask = g.add("Trilu", g.input(scores.shape[2:], "bool"), upper=0)
            scores = g.add("Where", mask, scores, g.constant(g.choice((-np.inf, -9)), x.dtype))
        elif g.chance(0.5):
            scores = g.add("Add", scores, g.input([x.shape[0], 1, 1, x.shape[1]], x.dtype))
        mixed = g.add("MatMul", g.add("Softmax", scores, axis=-1), v)
        y = g.add("Reshape", g.add("Transpose", mixed, perm=[0, 2, 1, 3]), g.constant([0, 0, -1]))
    return g.add("Add", x, dense(g, y, x.shape[2]))


def feed_forward(g):
    x = floats(g, 2)
    hidden = unary(g, dense(g, x, pair(g.choice((64, 192)) if g.is_large else 24)))
    return g.add("Add", x, dense(g, hidden, x.shape[-1]))


def _convolved(g, x, filters, side, groups=1):
    shape = [filters, x.shape[1][0] // groups, side, side]
    w = g.constant(g.values(shape, x.dtype, scale_for(*map(pair, shape[1:]))))
    pads = [side // 2] * 4 if g.chance(0.8) else [g.randint(0, side // 2) for _ in range(4)]
    y = g.add("Conv", x, w, g.weight([filters], x.dtype), group=groups, pads=pads)
    return g.choice((unary, binary, batch_norm))(g, y) if g.chance(0.7) else y


def image_block(g):
    """Wide 3 x 3 convolutions, or expand-depthwise-project, and perhaps a pool."""
    sides = [g.sample(range(9, 34), 2) for _ in range(2)]
    sides = [(a, b if g.symbols else a) for a, b in sides]
    channels = g.choice((32, 48, 64, 72))
    x = g.input([g.choice((1, 1, 2)), channels, *sides], "float32")
    x = g.choice((unary, binary))(g, x) if g.chance(0.5) else x
    if x.is_finite and g.chance(0.35):
        wide = _convolved(g, x, 3 * channels, 1)
        x = _convolved(g, _convolved(g, wide, 3 * channels, 3, 3 * channels), channels, 1)
    else:
        for _ in range(g.randint(1, 2)):
            x = _convolved(g, x, g.choice((channels, 64, 50)), 3)
    for _ in range(g.choice((0, 0, 1, 2))):
        x = pool(g)
    return x


STEPS = {convolution: 4, pool: 2, attention: 1, feed_forward: 1}
LARGE_STEPS = {image_block: 35, convolution: 12, pool: 8, attention: 14, feed_forward: 8}
