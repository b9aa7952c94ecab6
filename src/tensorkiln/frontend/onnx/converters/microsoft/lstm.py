"""An LSTM with weights of bytes, which quantises its input once and its state at every step."""

from collections.abc import Sequence
from typing import Any

from tensorkiln.frontend.onnx.converters.microsoft.contrib import (
    Bytes,
    Integers,
    check_rank,
    check_type,
    contrib_op,
)
from tensorkiln.frontend.onnx.converters.microsoft.integer_products import (
    dynamically_quantized,
    float_product,
)
from tensorkiln.frontend.onnx.converters.microsoft.qlinear import dequantized
from tensorkiln.frontend.onnx.converters.recurrent import KINDS, RecurrentLayer, fitted
from tensorkiln.frontend.onnx.registry import Flag, OnnxNode, forwards_attributes
from tensorkiln.graph.builder import Builder
from tensorkiln.graph.graph import Value
from tensorkiln.graph.ops.quantization import dequantize_linear
from tensorkiln.te.expr import Size


class _QuantizedLayer(RecurrentLayer):
    """`weights` holds W and R, then their scales, and then their zero points.

    Unlike LSTM's, the matrices have a column for each gate's element.
    """

    hidden_axis = 1

    def fitted_weights(self, count: int, depth: Size, hidden: Size) -> list[Value]:
        w, r, w_scale, r_scale, w_zero, r_zero = self.weights
        found, node, width = [], self.node, 4 * hidden
        operands = (("W", w, depth, w_scale, w_zero), ("R", r, hidden, r_scale, r_zero))
        for name, matrix, rows, scale, zero in operands:
            check_type(zero, f"{name}_zero_point", matrix.dtype)
            found.append(fitted(node, matrix, name, count, rows, width))
            # A scale and a zero point are for a direction, or for each of its columns.
            for x, what in ((scale, f"{name}_scale"), (zero, f"{name}_zero_point")):
                check_rank(x, what, 1, 2)
                found.append(fitted(node, x, what, *(count, width)[: x.ndim]))
        return found

    def project(self, x: Value, weights: Sequence[Value]) -> tuple[Value, list[Value | None]]:
        w, w_scale, w_zero, *recurrence = weights
        tokens = dynamically_quantized(self.node, x)
        return float_product(self.node, tokens, (w, w_scale, w_zero)), list(recurrence)

    def step(self, inner: Builder, /, *values: Value, **options: Any) -> Sequence[Value]:
        inputs, r, r_scale, r_zero, peepholes, h, c = values
        body = OnnxNode(inner, self.node.opset, ())
        weights = body.call(dequantize_linear, r, r_scale, r_zero, axis=1, block=0, dtype="float32")
        rounded = dequantized(body, *dynamically_quantized(body, h))
        return super().step(inner, inputs, weights, peepholes, rounded, c, **options)


@contrib_op("DynamicQuantizeLSTM")
@forwards_attributes(RecurrentLayer.convert, without=["layout", "linear_before_reset"])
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
    input_forget: Flag = 0,
    **attributes: Any,
) -> list[Value | None]:
    layer = _QuantizedLayer(node, KINDS["LSTM"], (w, r, w_scale, r_scale, w_zero, r_zero))
    others = (bias, lengths, initial_h, initial_c, peepholes)
    return layer.convert(x, *others, input_forget=input_forget, **attributes)
