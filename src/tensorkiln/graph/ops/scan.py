"""Running sums and products."""

from collections.abc import Callable

from tensorkiln import te
from tensorkiln.graph.ops.registry import operator
from tensorkiln.graph.ops.sizes import Shape, normalize_axis, proved, replaced
from tensorkiln.te import Expr, Tensor
from tensorkiln.te.expr import Size

# Each element is its own reduction, so totals of blocks keep the work from being quadratic.
_BLOCK = 64
_LEVELS = 3


def _prefixes(
    read: Callable[..., Expr], shape: Shape, axis: int, product: bool, levels: int
) -> Callable[..., Expr]:
    """A function that combines the elements before a position, which may be the axis's end."""

    def combined(at: tuple[Size, ...], start: Size, count: Size) -> Expr:
        k = te.reduce_axis(count)
        return (te.prod if product else te.sum)(read(*replaced(at, axis, start + k)), k)

    if levels == 1 or proved(shape[axis] <= 2 * _BLOCK):
        return lambda *at: combined(at, 0, at[axis])
    count = shape[axis] // _BLOCK
    blocks = te.compute(
        replaced(shape, axis, count), lambda *at: combined(at, at[axis] * _BLOCK, _BLOCK), "blocks"
    )
    before = _prefixes(blocks, blocks.shape, axis, product, levels - 1)
    carried = te.compute(replaced(shape, axis, count + 1), before, "carried")

    def prefix(*at: Expr) -> Expr:
        block = at[axis] // _BLOCK
        whole = carried(*replaced(at, axis, block))
        rest = combined(at, block * _BLOCK, at[axis] % _BLOCK)
        return whole * rest if product else whole + rest

    return prefix


@operator
def cumulative(x: Tensor, *, product: bool, axis: int, exclusive: bool, reverse: bool) -> Tensor:
    axis = normalize_axis(axis, x.ndim)
    included = 0 if exclusive else 1

    def step(at: tuple[Expr, ...]) -> Expr:
        return x.shape[axis] - 1 - at[axis] if reverse else at[axis]

    prefix = _prefixes(
        lambda *at: x(*replaced(at, axis, step(at))), x.shape, axis, product, _LEVELS
    )
    return te.compute(
        x.shape, lambda *at: prefix(*replaced(at, axis, step(at) + included)), "cumulative"
    )
