"""Tensors that are made from sizes and positions."""

from tensorkiln import te
from tensorkiln.ir import dtypes
from tensorkiln.ops.registry import operator, require
from tensorkiln.ops.sizes import Shape, ceildiv, larger, normalize_axis, require_sizes, simplest
from tensorkiln.te import Expr, Tensor
from tensorkiln.te.expr import Size
from tensorkiln.te.functions import select


@operator
def full(value: Tensor, *, shape: Shape) -> Tensor:
    require_sizes(shape)
    return te.compute(shape, lambda *at: value(), "full")


@operator
def arange(*, start: Expr, limit: Expr, step: Expr) -> Tensor:
    require(step != 0, "the step of a range must not be 0")
    if dtypes.is_float(start.dtype):
        steps = te.ceil((limit - start).astype("float64") / step.astype("float64"))
        require(steps < 2.0**48, "the range has no end, or is too long")
        count = simplest(te.maximum(steps, 0).astype("int64"))
    else:
        first, last, stride = map(simplest, (start, limit, step))
        rising, falling = ceildiv(last - first, stride), ceildiv(first - last, -stride)
        count = simplest(select(stride > 0, rising, falling))
    return te.compute([larger(count, 0)], lambda i: start + i.astype(start.dtype) * step, "range")


@operator
def eye(*, shape: Shape, diagonal: int, dtype: str) -> Tensor:
    return te.compute(
        shape, lambda i, j: ((j - i).astype("int64") == diagonal).astype(dtype), "eye"
    )


@operator
def one_hot(indices: Tensor, values: Tensor, *, depth: Size, axis: int) -> Tensor:
    """`values` holds the cold value and the hot one. An index out of range makes nothing hot."""
    require_sizes([depth])
    axis = normalize_axis(axis, indices.ndim + 1)

    def pick(*at: Expr) -> Expr:
        wanted = indices(*at[:axis], *at[axis + 1 :]).astype("int64")
        return select((wanted == at[axis]) | (wanted == at[axis] - depth), values[1], values[0])

    return te.compute((*indices.shape[:axis], depth, *indices.shape[axis:]), pick, "one_hot")
