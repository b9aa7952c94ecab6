"""An LSTM with weights of bytes, which quantises its input once and its state at every step."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from tensorkiln.errors import ModelError
from tensorkiln.frontend.onnx.converters import recurrent as layers
from tensorkiln.frontend.onnx.converters.microsoft.checks import (
    Bytes,
    Integers,
    check_rank,
    check_shapes,
    check_type,
    contrib_op,
    flag,
)
from tensorkiln.frontend.onnx.converters.microsoft.integer_products import (
    dynamically_quantized,
    float_product,
)
from tensorkiln.frontend.onnx.converters.microsoft.qlinear import real
from tensorkiln.frontend.onnx.registry import OnnxNode, choose
from tensorkiln.graph.builder import Builder
from tensorkiln.graph.graph import Value
from tensorkiln.graph.ops.creation import full
from tensorkiln.graph.ops.elementwise import add
from tensorkiln.graph.ops.quantization import dequantize_linear
from tensorkiln.graph.ops.recurrent import Activation, checked_lengths, lstm_cell
from tensorkiln.graph.ops.views import resized, row
from tensorkiln.te.expr import Size


def _fitted(node: OnnxNode, x: Value, name: str, *shape: Size) -> Value:
    """The input in the very sizes that it must have, so that no state seems to vary."""
    check_shapes(node, shape, **{name: x})
    return node.call(resized, x, shape=shape)


def _weights(node: OnnxNode, name: str, parts: Sequence[Value], *shape: Size) -> list[Value]:
    """A scale and a zero point are for a direction, or for each of its columns."""
    matrix, scale, zero = parts
    check_type(zero, f"{name}_zero_point", matrix.dtype)
    found = [_fitted(node, matrix, name, *shape)]
    for x, what in ((scale, f"{name}_scale"), (zero, f"{name}_zero_point")):
        check_rank(x, what, 1, 2)
        found.append(_fitted(node, x, what, *shape[::2][: x.ndim]))
    return found


@contrib_op("DynamicQuantizeLSTM")
def _lstm(
    node: OnnxNode,
    x: Value,
    w: Bytes,
    r: Bytes,
    bias: Value | None,
    lengths: Integers | None,
    initial_h: Value | None,
    initial_c: Value | None,
    peepholes: Value | None,
    w_scale: Value,
    w_zero: Bytes,
    r_scale: Value,
    r_zero: Bytes,
    *,
    activations: tuple[str, ...] = (),
    activation_alpha: tuple[float, ...] = (),
    activation_beta: tuple[float, ...] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
) -> list[Value | None]:
    """Unlike LSTM's, the weights have a column for each gate's element."""
    ways, coupled = (
        choose("direction", direction, layers.DIRECTIONS),
        flag("input_forget", input_forget),
    )
    count, kind = len(ways), layers.KINDS["LSTM"]
    functions = layers.named_functions(kind, count, activations, activation_alpha, activation_beta)
    if clip is not None and not clip > 0:
        raise ModelError(f"attribute clip must be positive, but is {clip}")
    check_rank(x, "X", 3)
    check_rank(r, "R", 3)
    steps, batch, depth = x.shape
    hidden = r.shape[1] if hidden_size is None else hidden_size
    given = [
        *_weights(node, "W", (w, w_scale, w_zero), count, depth, 4 * hidden),
        *_weights(node, "R", (r, r_scale, r_zero), count, hidden, 4 * hidden),
    ]
    bias = bias and _fitted(node, bias, "B", count, 8 * hidden)
    peepholes = peepholes and _fitted(node, peepholes, "P", count, 3 * hidden)
    lengths = lengths and _fitted(node, lengths, "sequence_lens", batch)
    lengths = lengths and node.call(checked_lengths, lengths, longest=steps)
    zero, shape = node.builder.constant(np.zeros((), x.dtype)), (count, batch, hidden)
    initial = [
        _fitted(node, state, name, *shape) if state else node.call(full, zero, shape=shape)
        for state, name in zip((initial_h, initial_c), kind.states)
    ]

    def step(own: tuple[Activation, ...], inner: Builder, *values: Value) -> Sequence[Value]:
        inputs, r, r_scale, r_zero, p, h, c = values
        body = OnnxNode(inner, node.opset, ())
        weights = body.call(dequantize_linear, r, r_scale, r_zero, axis=1, block=0, dtype="float32")
        rounded = real(body, *dynamically_quantized(body, h))
        return inner.call_many(
            lstm_cell, inputs, weights, p, rounded, c, functions=own, clip=clip, coupled=coupled
        )

    def one_way(way: int) -> list[Value | None]:
        part = functools.partial(node.call, row, axis=0, position=way)
        w, w_scale, w_zero, *recurrence = map(part, given)
        inputs = float_product(node, dynamically_quantized(node, x), (w, w_scale, w_zero))
        if bias:
            inputs = node.call(add, inputs, layers.gate_biases(node, part(bias), hidden, False)[0])
        return layers.Direction(
            node.builder,
            functools.partial(step, functions[way]),
            inputs,
            [*recurrence, peepholes and part(peepholes)],
            list(map(part, initial)),
            lengths,
            ways[way],
            node.wants(0),
        ).results()

    rows, *finals = zip(*map(one_way, range(count)))
    return [
        rows[0] and layers.stack_directions(node, rows, 1),
        *(layers.stack_directions(node, s, 0) for s in finals),
    ]
