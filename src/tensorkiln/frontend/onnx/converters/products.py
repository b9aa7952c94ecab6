"""Matrix products."""

from tensorkiln.frontend.onnx.registry import REQUIRED, OnnxNode, converts, converts_directly
from tensorkiln.graph.graph import Value
from tensorkiln.graph.ops.einsum import einsum
from tensorkiln.graph.ops.matmul import gemm, grouped_matmul, matmul
from tensorkiln.graph.ops.sizes import require_rank

converts_directly("MatMul", matmul)
converts_directly("Einsum", einsum, equation=REQUIRED)


@converts("Gemm")
def convert_gemm(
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
    if node.opset < 29:
        require_rank(a.tensor, "the left operand", 2, 2)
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
