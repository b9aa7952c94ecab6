"""Quantised GEMMs with scaled results, and the quantised attention and embedding layers."""

from typing import Any, Literal

from tensorkiln.frontend.onnx.converters.microsoft.attention import attended, with_heads, with_past
from tensorkiln.frontend.onnx.converters.microsoft.contrib import (
    Accumulators,
    Bytes,
    Cache,
    Integers,
    check_rank,
    check_type,
    contrib_op,
    together,
)
from tensorkiln.frontend.onnx.converters.microsoft.fused import biased, times
from tensorkiln.frontend.onnx.converters.microsoft.normalization import embedded
from tensorkiln.frontend.onnx.converters.microsoft.qlinear import dequantized, quantized
from tensorkiln.frontend.onnx.registry import Flag, OnnxNode, Positive, forwards_attributes
from tensorkiln.graph.graph import Value
from tensorkiln.graph.ops import quantization as ops
from tensorkiln.graph.ops.elementwise import multiply
from tensorkiln.graph.ops.matmul import gemm, matmul
from tensorkiln.graph.ops.transformer import table_rows
from tensorkiln.graph.ops.views import split, transpose

# Bytes, their scale and their zero point.
Quantized = tuple[Value, Value, Value | None]


def _centred(node: OnnxNode, a: Quantized, b: Quantized) -> tuple[Value, Value]:
    """Both operands less their zero points. Only the right one may have several."""
    (left, _, left_zero), (right, _, right_zero) = a, b
    check_type(left_zero, "a_zero_point", left.dtype)
    check_type(right_zero, "b_zero_point", right.dtype)
    left = node.call(ops.centred, left, left_zero and node.scalar(left_zero, "a_zero_point"))
    return left, node.call(ops.centred, right, right_zero)


def float_product(node: OnnxNode, a: Quantized, b: Quantized) -> Value:
    sums = node.call(matmul, *_centred(node, a, b))
    return node.call(ops.rescaled, sums, node.call(multiply, a[1], b[1]))


def dynamically_quantized(node: OnnxNode, x: Value) -> Quantized:
    scale, zero = node.builder.call_many(ops.dynamic_range, x)
    return quantized(node, x, scale, zero, "uint8"), scale, zero


@contrib_op("MatMulIntegerToFloat")
def _matmul_integer_to_float(
    node: OnnxNode,
    a: Bytes,
    b: Bytes,
    a_scale: Value,
    b_scale: Value,
    a_zero: Bytes | None = None,
    b_zero: Bytes | None = None,
    bias: Value | None = None,
) -> Value:
    return biased(node, float_product(node, (a, a_scale, a_zero), (b, b_scale, b_zero)), bias)


@contrib_op("DynamicQuantizeMatMul")
def _dynamic_quantize_matmul(
    node: OnnxNode,
    a: Value,
    b: Bytes,
    b_scale: Value,
    b_zero: Bytes | None = None,
    bias: Value | None = None,
) -> Value:
    y = float_product(node, dynamically_quantized(node, a), (b, b_scale, b_zero))
    return biased(node, y, bias)


@contrib_op("QGemm")
def _gemm(
    node: OnnxNode,
    a: Bytes,
    a_scale: Value,
    a_zero: Bytes,
    b: Bytes,
    b_scale: Value,
    b_zero: Bytes,
    c: Accumulators | None = None,
    y_scale: Value | None = None,
    y_zero: Bytes | None = None,
    *,
    alpha: float = 1.0,
    transA: Flag = 0,
    transB: Flag = 0,
) -> Value:
    """`c` is in the units of the sums, so `alpha` scales it too."""
    together(y_scale=y_scale, y_zero_point=y_zero)
    check_rank(a, "A", 2)
    check_rank(b, "B", 2)
    check_rank(b_scale, "b_scale", 0, 1)
    check_rank(b_zero, "b_zero_point", 0, 1)
    a = node.call(transpose, a, order=(1, 0)) if transA else a
    b = node.call(transpose, b, order=(1, 0)) if transB else b
    operands = _centred(node, (a, a_scale, a_zero), (b, b_scale, b_zero))
    sums = node.call(gemm, *operands, c, alpha=1.0, beta=1.0, transpose_a=False, transpose_b=False)
    step = times(node, node.scalar(a_scale, "a_scale"), alpha)
    if y_scale is None or y_zero is None:
        return node.call(ops.rescaled, sums, node.call(multiply, step, b_scale))
    ratio = node.call(ops.scale_ratio, step, b_scale, node.scalar(y_scale, "y_scale"))
    return node.call(ops.requantize, sums, ratio, node.scalar(y_zero, "y_zero_point"))


@contrib_op("QAttention")
@forwards_attributes(attended)
def _attention(
    node: OnnxNode,
    x: Bytes,
    weights: Bytes,
    bias: Value,
    x_scale: Value,
    weight_scale: Value,
    mask_index: Integers | None = None,
    x_zero: Bytes | None = None,
    weight_zero: Bytes | None = None,
    past: Cache | None = None,
    *,
    num_heads: Positive,
    do_rotary: Literal[0] = 0,
    past_present_share_buffer: Literal[0] = 0,
    **scoring: Any,
) -> tuple[Value, Value | None]:
    check_rank(x, "input", 3)
    check_rank(weights, "weight", 2)
    check_rank(past, "past", 5)
    tokens = (x, node.scalar(x_scale, "input_scale"), x_zero)
    projected = float_product(node, tokens, (weights, weight_scale, weight_zero))
    parts = node.builder.call_many(split, projected, axis=2, sizes=(weights.shape[1] // 3,) * 3)
    q, k, v = with_heads(node, parts, bias, num_heads)
    present, k, v = with_past(node, k, v, past, None)
    before = past.shape[3] if past else 0
    result, _ = attended(node, (q, k, v), mask_index, None, before, **scoring)
    return result, present


@contrib_op("QEmbedLayerNormalization")
def _embed_layer_norm(
    node: OnnxNode,
    input_ids: Integers,
    segment_ids: Integers | None,
    words: Bytes,
    positions: Bytes,
    segments: Bytes | None,
    gamma: Bytes,
    beta: Bytes,
    mask: Integers | None,
    word_scale: Value,
    position_scale: Value,
    segment_scale: Value | None,
    gamma_scale: Value,
    beta_scale: Value,
    word_zero: Bytes,
    position_zero: Bytes,
    segment_zero: Bytes | None,
    gamma_zero: Bytes,
    beta_zero: Bytes,
    *,
    epsilon: float = 1e-12,
) -> tuple[Value, Value]:
    together(segment_ids=segment_ids, segment_embedding=segments, segment_scale=segment_scale)
    tables: list[tuple[Value, Value, Value | None, str]] = [
        (words, word_scale, word_zero, "word_embedding"),
        (positions, position_scale, position_zero, "position_embedding"),
    ]
    if segments and segment_scale:
        tables.append((segments, segment_scale, segment_zero, "segment_embedding"))

    def rows(table: int, ids: Value) -> Value:
        values, scale, zero, name = tables[table]
        return dequantized(node, node.call(table_rows, values, ids), scale, zero, name)

    gamma = dequantized(node, gamma, gamma_scale, gamma_zero, "gamma")
    beta = dequantized(node, beta, beta_scale, beta_zero, "beta")
    return embedded(node, rows, (input_ids, None, segment_ids), gamma, beta, mask, epsilon)[:2]
