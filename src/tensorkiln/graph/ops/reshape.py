"""Views that keep the order of the elements and change only the axes."""

from collections.abc import Sequence

from tensorkiln import te
from tensorkiln.errors import ModelError
from tensorkiln.graph.ops.procedure import LoopBuilder
from tensorkiln.graph.ops.registry import operator, require
from tensorkiln.graph.ops.sizes import (
    Shape,
    derived,
    flatten,
    larger,
    may_assume,
    normalize_axes,
    product,
    require_sizes,
    same,
    simplest,
    unflatten,
)
from tensorkiln.ir import index
from tensorkiln.te import Expr, Tensor
from tensorkiln.te.expr import Size, to_index
from tensorkiln.te.functions import select

# Axes of the input and axes of the output that hold the same elements.
Group = tuple[list[int], list[int]]


def _leading_groups(old: Shape, new: Shape, sources: list[int], targets: list[int]) -> list[Group]:
    """Take from both lists the shortest runs of axes that can be seen to have equal products."""
    groups: list[Group] = []
    while True:
        runs = (
            (i, j)
            for i in range(1, len(sources) + 1)
            for j in range(1, len(targets) + 1)
            if same(product(old[a] for a in sources[:i]), product(new[a] for a in targets[:j]))
        )
        if (run := next(runs, None)) is None:
            return groups
        groups.append((sorted(sources[: run[0]]), sorted(targets[: run[1]])))
        del sources[: run[0]], targets[: run[1]]


def _reinterpreted(x: Tensor, shape: Shape) -> Tensor:
    """A copy of the bytes. As a view, it would divide by dynamic sizes at every element read."""
    [copy] = LoopBuilder("reshape", [x], [(shape, x.dtype)], updates=[(0, 0)]).finish()
    return copy


def _in_whole_blocks(shape: Shape, other: Shape) -> Shape:
    """A shape with `k * (size // k)` for each size that the other shape cuts into blocks of `k`."""
    whole = to_index(product(other), "a size")
    blocks = [k for k in other if isinstance(k, int) and k > 1]

    def rounded(size: Size) -> Size:
        if isinstance(size, int) or index.divides(size.node, whole):
            return size
        return next(
            (k * (size // k) for k in blocks if index.divides((size // k).node, whole)), size
        )

    return tuple(map(rounded, shape))


def regroup(x: Tensor, shape: Sequence[Size]) -> Tensor:
    """`x` in another shape. The caller has checked that it holds as many elements."""
    old, new = x.shape, tuple(map(simplest, shape))
    if len(old) == len(new) and all(map(same, old, new)):
        return x
    if not same(product(old), product(new)):
        # Rounded down, the sizes hold as many elements only if they are whole blocks already.
        # Indices simplify where that shows.
        if same(product(cut := _in_whole_blocks(old, new)), product(new)):
            return regroup(te.compute(cut, x, x.name), new)
        if same(product(old), product(cut := _in_whole_blocks(new, old))):
            return te.compute(new, regroup(x, cut), "reshape")
    sources, targets = ([a for a, size in enumerate(s) if not same(size, 1)] for s in (old, new))
    groups = _leading_groups(old, new, sources, targets)
    sources.reverse()
    targets.reverse()
    trailing = _leading_groups(old, new, sources, targets)
    if len(sources) > 1 and not trailing and not may_assume(*old, *new):
        return _reinterpreted(x, new)
    groups += trailing
    groups.append((sorted(sources), sorted(targets)))

    def read(*at: Expr) -> Expr:
        found: dict[int, Expr] = {}
        for inner, outer in groups:
            offset = flatten([at[a] for a in outer], [new[a] for a in outer])
            found.update(zip(inner, unflatten(offset, [old[a] for a in inner])))
        return x(*(found.get(axis, 0) for axis in range(x.ndim)))

    return te.compute(new, read, "reshape")


def _remaining_size(have: Shape, given: Sequence[Size]) -> Size:
    """What -1 stands for. Equal sizes cancel first, so it has a value even if they are zero."""
    left, divisors = list(have), []
    for size in given:
        match = next((i for i, other in enumerate(left) if same(size, other)), None)
        if match is None:
            divisors.append(size)
        else:
            del left[match]
    whole, part = (to_index(product(sizes), "a size") for sizes in (left, divisors))
    quotient = simplest(Expr(index.floordiv(whole, part)))
    if index.divides(part, whole) or part.low > 0:
        return quotient
    if may_assume(*divisors):
        require(Expr(part) > 0, "cannot work out the size -1 beside a size of 0", retry=True)
        return quotient
    # Each 0 among the divisors cancels a 0 of the input. Any that is left over is the result.
    zeros = [sum(simplest(select(x == 0, 1, 0)) for x in sizes) for sizes in (left, divisors)]
    above, below = (product(larger(x, 1) for x in sizes) for sizes in (left, divisors))
    return derived(select(zeros[0] > zeros[1], 0, above // below), usual=quotient)


def _resolve_zero(x: Tensor, axis: int, size: Size) -> Size:
    if axis >= x.ndim:
        require(
            size != 0, f"entry {axis} of the shape is 0, but the input has no such axis to copy"
        )
    elif same(size, 0):
        return x.shape[axis]
    elif not same(size, x.shape[axis]):
        if not may_assume(size):
            # A multiple of the entry is 0 whenever the entry is, so copying it changes nothing.
            is_moot = index.divides(*(to_index(n, "a size") for n in (size, x.shape[axis])))
            return size if is_moot else derived(select(size == 0, x.shape[axis], size), size)
        message = f"entry {axis} of the shape was assumed not to be 0"
        require((size != 0) | (x.shape[axis] == 0), message, retry=True)
    return size


def settled_shape(x: Tensor, shape: Shape, copy_zeros: bool) -> Shape:
    """Resolves the entries 0 and -1 of a data-dependent shape, with no assumption."""
    sizes = list(shape)
    for axis, size in enumerate(shape):
        if copy_zeros and axis < x.ndim:
            sizes[axis] = simplest(select(size == 0, x.shape[axis], size))
        elif copy_zeros:
            require(size != 0, f"entry {axis} of the shape is 0, but there is no axis to copy")
    for size in sizes:
        require(size >= -1, "a size must not be negative, but is {0}", size)
    require(sum(simplest(select(size < 0, 1, 0)) for size in sizes) <= 1, "only one size may be -1")
    given, whole = product(larger(size, -size) for size in sizes), product(x.shape)
    rest = select(given > 0, whole // larger(given, 1), -1)
    settled = tuple(simplest(select(size < 0, rest, size)) for size in sizes)
    if may_assume(*settled):
        return settled
    require_sizes(settled)
    usual_rest = whole // product(size for size in shape if not same(size, -1))
    return tuple(
        derived(size, usual_rest if same(entry, -1) else entry)
        for size, entry in zip(settled, shape)
    )


@operator
def reshape(x: Tensor, *, shape: Shape, copy_zeros: bool = False) -> Tensor:
    """One size may be -1, for what is left. With `copy_zeros`, 0 is the input's size there."""
    sizes = [_resolve_zero(x, *entry) for entry in enumerate(shape)] if copy_zeros else list(shape)
    unknown = [axis for axis, size in enumerate(sizes) if same(size, -1)]
    if len(unknown) > 1:
        raise ModelError(f"only one size may be -1, but the shape is {list(shape)}")
    given = [size for axis, size in enumerate(sizes) if axis not in unknown]
    for size in given:
        retry = size == -1 if may_assume(size) else False
        require(size >= 0, "a size must not be negative, but is {0}", size, retry=retry)
    for axis in unknown:
        sizes[axis] = _remaining_size(x.shape, given)
    require_sizes(sizes)
    old, new = (
        ", ".join(f"{{{first + n}}}" for n in range(count))
        for first, count in ((0, x.ndim), (x.ndim, len(shape)))
    )
    message = f"cannot reshape ({old}) to ({new})"
    require(product(sizes) == product(x.shape), message, *x.shape, *shape)
    return regroup(x, sizes)


@operator
def squeeze(x: Tensor, *, axes: tuple[int, ...] | None, kept: tuple[int, ...] = ()) -> Tensor:
    """Without `axes`, a dynamic size is assumed not to be 1. Those in `kept` were tested."""
    if axes is None:
        axes = tuple(axis for axis, size in enumerate(x.shape) if same(size, 1))
        for axis, size in enumerate(x.shape):
            if axis not in (*axes, *kept):
                require(size != 1, f"axis {axis} was assumed not to have size 1", retry=True)
    axes = normalize_axes(axes, x.ndim)
    for axis in axes:
        require(x.shape[axis] == 1, f"cannot squeeze axis {axis} of size {{0}}", x.shape[axis])
    left = [axis for axis in range(x.ndim) if axis not in axes]
    return te.compute(
        [x.shape[axis] for axis in left],
        lambda *at: x(*(at[left.index(axis)] if axis in left else 0 for axis in range(x.ndim))),
        "squeeze",
    )


@operator
def unsqueeze(x: Tensor, *, axes: tuple[int, ...]) -> Tensor:
    shape = list(x.shape)
    for axis in sorted(normalize_axes(axes, x.ndim + len(axes))):
        shape.insert(axis, 1)
    return regroup(x, shape)
