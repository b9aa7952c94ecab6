"""Determinants, by Gaussian elimination."""

from tensorkiln import te
from tensorkiln.graph.ops.procedure import LoopBuilder
from tensorkiln.graph.ops.registry import operator
from tensorkiln.graph.ops.sizes import agree, product, require_rank
from tensorkiln.ir import scalar
from tensorkiln.te import Expr, Tensor
from tensorkiln.te.functions import select


@operator
def determinant(x: Tensor) -> Tensor:
    """Of each matrix in the last two axes. The work is in float64, with the largest pivots."""
    require_rank(x, "the input", 2)
    size = agree(x.shape[-2], x.shape[-1], "the last two sizes")
    count = product(x.shape[:-2])
    loops = LoopBuilder("determinant", [x], [(x.shape[:-2], x.dtype)])
    source, target = loops.inputs[0].viewed((count, size * size)), loops.results[0].viewed([count])
    with loops.rows(count, size * size * 4) as n:
        flat = loops.scratch([size * size], "float64")
        for i in loops.along(size * size):
            flat[i] = source[n, i]
        matrix, total = flat.viewed((size, size)), loops.variable(Expr(scalar.const(1, "float64")))
        with loops.range(size) as k:
            best, rest = loops.variable(k), size - 1 - k
            with loops.range(rest) as i:
                entry = matrix[k + 1 + i, k]
                with loops.when((abs(entry) > abs(matrix[best.value, k])) | te.isnan(entry)):
                    best.value = k + 1 + i
            with loops.when(best.value != k):
                total.value = -total.value
                with loops.range(size - k) as j:
                    upper, lower = (loops.let(matrix[row, k + j]) for row in (k, best.value))
                    matrix[k, k + j], matrix[best.value, k + j] = lower, upper
            pivot = loops.let(matrix[k, k])
            # A singular matrix gives 0, even if the pivots before have overflowed.
            total.value = select((pivot == 0) & ~te.isnan(total.value), 0, total.value * pivot)
            with loops.when(pivot != 0), loops.range(rest) as i:
                factor = loops.let(matrix[k + 1 + i, k] / pivot)
                for j in loops.along(rest):
                    matrix[k + 1 + i, k + 1 + j] -= factor * matrix[k, k + 1 + j]
        target[n] = total.value
    return loops.finish()[0]
