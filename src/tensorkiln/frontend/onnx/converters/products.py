"""Matrix products."""

from tensorkiln.errors import ModelError
from tensorkiln.frontend.onnx.registry import OnnxNode, converts
from tensorkiln.graph.graph import Value
from tensorkiln.graph.ops.einsum import einsum
from tensorkiln.graph.ops.matmul import gemm, grouped_matmul, matmul


@converts("MatMul")
def _matmul(node: OnnxNode, a: Value, b: Value) -> Value:
    return node.call(matmul, a, b)


@converts("Einsum")
def _einsum(node: OnnxNode, *inputs: Value, equation: str) -> Value:
    return node.call(einsum, *inputs, equation=equation)


@converts("Gemm")
def _gemm(
    node: OnnxNode,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    if a.ndim != 2 and node.opset < 29:
        raise ModelError(f"the left operand must have 2 axes, but has {a.ndim}")
    return node.call(
        gemm, a, b, c, alpha=alpha, beta=beta, transpose_a=bool(transA), transpose_b=bool(transB)
    )


# ONNX's body copies a matrix for each row, and counts a negative index from the end.
@converts("GroupedMatMul", since=29)
def _grouped_matmul(
    node: OnnxNode,
    x: Value,
    weights: Value,
    groups: Value,
    bias: Value | None = None,
    *,
    transB: int = 0,
) -> Value:
    return node.call(grouped_matmul, x, weights, groups, bias, transposed=bool(transB))
