"""Tensors that are made from sizes and positions."""

from tensorkiln import te
from tensorkiln.graph.ops.registry import operator, require
from tensorkiln.graph.ops.sizes import (
    Shape,
    ceildiv,
    is_raw,
    larger,
    normalize_axis,
    require_sizes,
    simplest,
)
from tensorkiln.ir import dtypes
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
    elif is_raw(start, limit, step):
        # Data may be any two integers, whose distance fits only an unsigned type.
        a, b, c = (x.astype("int64").astype("uint64") for x in (start, limit, step))
        distance, pace = select(step > 0, b - a, a - b), select(step > 0, c, -c)
        is_empty = select(step > 0, limit <= start, limit >= start)
        require(is_empty | (distance < 2**62), "the range is too long")
        span, stride = simplest(select(is_empty, 0, distance)), simplest(te.minimum(pace, 2**62))
        count = ceildiv(span, larger(stride, 1))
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
def one_hot(indices: Tensor, values: Tensor, *, depth: Size, axis: int, from_end: bool) -> Tensor:
    """`values` holds the cold value and the hot one. An index out of range makes nothing hot.

    A negative index is out of range unless `from_end`.
    """
    from_end = from_end and indices.dtype not in dtypes.UNSIGNED
    require_sizes([depth])
    axis = normalize_axis(axis, indices.ndim + 1)

    def pick(*at: Expr) -> Expr:
        wanted = indices(*at[:axis], *at[axis + 1 :]).astype("int64")
        is_hot = (wanted == at[axis]) | ((wanted == at[axis] - depth) & from_end)
        return select(is_hot, values[1], values[0])

    return te.compute((*indices.shape[:axis], depth, *indices.shape[axis:]), pick, "one_hot")
