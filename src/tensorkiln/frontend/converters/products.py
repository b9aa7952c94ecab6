"""Matrix products."""

from tensorkiln.frontend.registry import Node, converts
from tensorkiln.graph.graph import Value
from tensorkiln.ops.matmul import gemm, matmul


@converts("MatMul")
def _matmul(node: Node, a: Value, b: Value) -> Value:
    return node.call(matmul, a, b)


@converts("Gemm")
def _gemm(
    node: Node,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    return node.call(
        gemm, a, b, c, alpha=alpha, beta=beta, transpose_a=bool(transA), transpose_b=bool(transB)
    )
