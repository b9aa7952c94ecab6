"""Reasoning about sizes, which are ints or symbolic expressions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence

from tensorkiln.errors import ModelError
from tensorkiln.graph.ops.registry import require
from tensorkiln.ir import bounds, dtypes, index, scalar
from tensorkiln.ir import expr as ir
from tensorkiln.ir.node import post_order
from tensorkiln.ir.rewrite import definition_of, nodes, root_variables, variables
from tensorkiln.te import Tensor
from tensorkiln.te.expr import Expr, Operand, Size, to_index, to_node, to_size

Shape = tuple[Size, ...]


def proved(condition: Operand) -> bool:
    """Whether a condition simplifies to true. False means unproved."""
    return to_node(condition) is index.TRUE


def data_dependent_variables(*sizes: Size) -> list[ir.Var]:
    """The variables in some sizes that come from tensor data, not from the inputs' shapes."""
    return [x for x in root_variables(*map(to_node, sizes)) if ir.is_data_dependent(x)]


def is_raw(*sizes: Size) -> bool:
    """Whether some sizes use an element of a tensor that no guard has yet found to be a size."""
    return any(not x.is_size for x in data_dependent_variables(*sizes))


def may_assume(*sizes: Size) -> bool:
    """Whether a guard may assume something about these sizes: not in the general program."""
    return not any(isinstance(x, ir.GeneralVar) for x in variables(*map(to_node, sizes)))


def derived(size: Size, usual: Size | None = None) -> Size:
    """In the general program, a variable for a size that has several cases. Otherwise the size.

    Earlier guards must show that it is not negative. `usual` is its value in the usual case.
    """
    value = to_index(size, "a size")
    has_cases = any(ir.is_op(node, "select", "min", "max") for node in nodes(value))
    # The builder names raw sizes, once it has checked them.
    if not has_cases or may_assume(size) or is_raw(size):
        return to_size(value)
    if value.high > ir.MAX_SIZE:
        fits = Expr(scalar.approximately(value)) <= float(ir.MAX_SIZE)
        require(fits, "its result would be too large to exist")
    limits = max(value.low, 0), min(value.high, ir.MAX_SIZE)
    hint = bounds.signed_estimate(value if usual is None else to_index(usual, "a size"))
    name = f"size_{value.digest % 2**32:08x}"
    variable = ir.GeneralVar(name, dtypes.INDEX, True, limits, hint, value)
    root_variables(variable)  # remembered now, or a long chain would recurse too deeply later
    return Expr(variable)


def same(a: Size, b: Size) -> bool:
    return proved(a == b)


def simplest(size: Size) -> Size:
    """An int, if the size is one."""
    return to_size(to_index(size, "a size"))


def product(sizes: Iterable[Size]) -> Size:
    return to_size(index.mul(*(to_index(size, "a size") for size in sizes)))


def smaller(a: Size, b: Size) -> Size:
    return to_size(index.minimum(to_index(a, "a size"), to_index(b, "a size")))


def larger(a: Size, b: Size) -> Size:
    return to_size(index.maximum(to_index(a, "a size"), to_index(b, "a size")))


def _plainer(a: Size, b: Size) -> Size:
    return min(a, b, key=lambda size: len(nodes(size.node)) if isinstance(size, Expr) else 0)


def agree(a: Size, b: Size, what: str) -> Size:
    """Requires two sizes to be equal, and gives the simpler one."""
    require(a == b, f"{what} must be equal, but are {{0}} and {{1}}", a, b)
    return _plainer(a, b)


def _unless_one(a: ir.Expr, b: ir.Expr) -> ir.Expr:
    return scalar.op("select", index.equal(a, 1), b, a)


def _broadcast_from(size: ir.Expr) -> Sequence[ir.Expr]:
    """The two sizes that were broadcast to give a derived size, if that is how it came about."""
    value = definition_of(size) if isinstance(size, ir.Var) else None
    if value is None or not ir.is_op(value, "select"):
        return ()
    _, b, a = value.children
    return (a, b) if value is _unless_one(a, b) else ()


def _either_stretched(a: Size, b: Size) -> Size:
    """The broadcast of two sizes that fit. A mask that meets each layer adds a size only once."""
    first, second = sorted(_nodes([a, b]), key=lambda size: size.digest)
    for own, other in ((first, second), (second, first)):
        if own.low > 1 or other in post_order([own], _broadcast_from):
            return to_size(own)
    usual = max(a, b, key=lambda size: bounds.estimate(to_index(size, "a size")))
    return derived(Expr(_unless_one(first, second)), usual)


def _broadcast_size(a: Size, b: Size) -> Size:
    if same(a, 1) or same(b, 1):
        return b if same(a, 1) else a
    if isinstance(a, int) and isinstance(b, Expr):
        a, b = b, a
    may_be_one = (a == 1) | (b == 1)
    if not may_assume(a, b) and not same(a, b):
        require((a == b) | may_be_one, "cannot broadcast sizes {0} and {1}", a, b)
        return b if isinstance(b, int) else _either_stretched(a, b)
    # A symbolic size is assumed not to be a 1 that broadcasts, unless it cannot be anything else.
    if proved(a != b) and not proved(~Expr(to_node(may_be_one))):
        stretched, other = (a, b) if proved(b != 1) else (b, a)
        require(stretched == 1, "cannot broadcast sizes {0} and {1}", a, b, retry=may_be_one)
        return other
    require(a == b, "cannot broadcast sizes {0} and {1}", a, b, retry=may_be_one)
    return _plainer(a, b)


def broadcast_shapes(*shapes: Sequence[Size]) -> Shape:
    rank = max(map(len, shapes), default=0)
    padded = [(1,) * (rank - len(shape)) + tuple(shape) for shape in shapes]
    return tuple(functools.reduce(_broadcast_size, sizes) for sizes in zip(*padded))


def broadcast_read(x: Tensor, at: Sequence[Size], shape: Sequence[Size]) -> Expr:
    """The element of `x` that stands at a position in a shape that it was broadcast to."""

    def position(size: Size, i: Size, full: Size) -> Size:
        if same(size, 1) or proved(size != full):
            return 0
        is_whole = same(size, full) or may_assume(size, full) or proved(size != 1)
        return i if is_whole else smaller(i, size - 1)

    skipped = len(at) - x.ndim
    return x(*map(position, x.shape, at[skipped:], shape[skipped:]))


def normalize_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ModelError(f"axis {axis} is out of range for a tensor with {rank} axes")
    return axis % rank


def normalize_axes(axes: Sequence[int], rank: int) -> tuple[int, ...]:
    found = tuple(normalize_axis(axis, rank) for axis in axes)
    if len(set(found)) < len(found):
        raise ModelError(f"the axes {list(axes)} name an axis twice")
    return found


def ceildiv(a: Size, b: Size) -> Size:
    return simplest((a + b - 1) // b)


def replaced(items: Sequence[Size], axis: int, item: Size) -> Shape:
    """A shape or a position with one entry changed."""
    return (*items[:axis], item, *items[axis + 1 :])


def around(shape: Shape, axis: int) -> tuple[Size, Size, Size]:
    """A shape as three axes: all before one, itself, and all after it."""
    return product(shape[:axis]), shape[axis], product(shape[axis + 1 :])


def flatten(at: Sequence[Size], shape: Sequence[Size]) -> Expr:
    """The row-major offset of a position."""
    return Expr(index.flatten(_nodes(at), _nodes(shape)))


def unflatten(offset: Size, shape: Sequence[Size]) -> list[Expr]:
    return list(map(Expr, index.unflatten(to_index(offset, "an offset"), _nodes(shape))))


def _nodes(sizes: Sequence[Size]) -> list[ir.Expr]:
    return [to_index(size, "a size") for size in sizes]


def all_of(conditions: Iterable[Operand]) -> Expr:
    return Expr(scalar.all_of(map(to_node, conditions)))


def require_sizes(shape: Sequence[Size]) -> None:
    for size in shape:
        require(size >= 0, "a size must not be negative, but is {0}", size)


def require_rank(x: Tensor, what: str, least: int, most: int | None = None) -> None:
    if x.ndim < least or (most is not None and x.ndim > most):
        wanted = f"{least} to {most}" if most else f"at least {least}"
        raise ModelError(
            f"{what} must have {least if least == most else wanted} axes, but has {x.ndim}"
        )


def require_shape(x: Tensor, shape: Sequence[Size], what: str) -> None:
    require_rank(x, what, len(shape), len(shape))
    for axis, (size, wanted) in enumerate(zip(x.shape, shape)):
        message = f"axis {axis} of {what} must have size {{0}}, but has {{1}}"
        require(size == wanted, message, wanted, size)


def stretched(x: Tensor, shape: Sequence[Size], what: str) -> Callable[..., Expr]:
    """Reads `x` as if it had a shape that it broadcasts to."""
    require_rank(x, what, 0, len(shape))
    message = f"cannot broadcast {what} from size {{0}} to {{1}}"
    for size, full in zip(x.shape, shape[len(shape) - x.ndim :]):
        if not may_assume(size, full):
            require((size == full) | (size == 1), message, size, full)
        elif not same(size, 1):
            require(
                size == (1 if proved(size != full) else full), message, size, full, retry=size == 1
            )
    return lambda *at: broadcast_read(x, at, shape)
