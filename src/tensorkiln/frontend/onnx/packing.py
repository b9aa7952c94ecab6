"""Sequences whose length is dynamic: packs their parts, and reads, cuts and joins them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from tensorkiln.frontend.onnx.items import Listed, Packed, Part, SharedShape, Single
from tensorkiln.graph.builder import Builder
from tensorkiln.graph.control import RanksDiffer
from tensorkiln.graph.graph import Value
from tensorkiln.graph.ops import assemble, sequences, views
from tensorkiln.graph.ops.reduction import reduce
from tensorkiln.graph.ops.registry import require
from tensorkiln.graph.ops.reshape import reshape
from tensorkiln.graph.ops.sizes import Shape, normalize_axis, product, replaced, same, simplest
from tensorkiln.ir import dtypes
from tensorkiln.te.expr import Expr, Size, to_index


def require_one_rank(shapes: Iterable[SharedShape]) -> None:
    """A sequence with a packed part holds tensors of one rank."""
    ranks = sorted(set(map(len, shapes)))
    if len(ranks) > 1:
        raise RanksDiffer(f"a sequence holds tensors of {ranks[0]} and {ranks[1]} axes")


def shared_shape(shapes: Iterable[SharedShape]) -> SharedShape:
    """What holds for tensors of any of these shapes. There must be one at least."""
    first, *others = shapes
    require_one_rank([first, *others])
    return tuple(
        size if size is not None and all(_is_same(size, x[axis]) for x in others) else None
        for axis, size in enumerate(first)
    )


def _is_same(size: Size, other: Size | None) -> bool:
    return other is not None and same(size, other)


def outside_shape(part: Part, is_local: Callable[[Size], bool]) -> SharedShape:
    """What is known of a part's tensors outside the body that made it."""
    return tuple(None if size is None or is_local(size) else size for size in part.shape)


def pieces(builder: Builder, parts: Sequence[Part], offset: Size) -> list[tuple[Value, Value]]:
    """Each part's elements, in any shape, and its rows of a table that starts at `offset`."""
    found = []
    for part in parts:
        if isinstance(part, Single):
            data = builder.widened(part.value_in(builder))
            row = [Expr(to_index(size, "a size")) for size in (offset, *data.shape)]
            table = builder.symbolic(row, (1, len(row)), "int64")
        else:
            data, table = part.values_in(builder)
            if not same(offset, 0):
                table = builder.call(
                    sequences.moved_table, table, first=0, count=part.count, shift=offset
                )
        found.append((data, table))
        offset = simplest(offset + product(data.shape))
    return found


def pack(builder: Builder, sequence: Listed, shape: SharedShape | None = None) -> Packed:
    """A whole sequence as one part. `shape` must hold for its tensors; an empty one needs it."""
    if shape is None:
        shape = shared_shape(part.shape for part in sequence.parts)
    if not sequence.parts:
        data = builder.constant(np.empty(0, dtypes.computed(sequence.element_type)))
        table = builder.constant(np.empty((0, 1 + len(shape)), np.int64))
        return Packed(builder, data, table, shape)
    elements, rows = zip(*pieces(builder, sequence.parts, 0))
    vectors = [builder.call(reshape, x, shape=(product(x.shape),)) for x in elements]
    data, table = (builder.call(assemble.concat, *x, axis=0) for x in (vectors, rows))
    return Packed(builder, data, table, shape)


def pack_rows(builder: Builder, stack: Value, shape: Shape) -> Packed:
    """The slices along a tensor's first axis, each in a shape that holds as many elements."""
    data = builder.call(reshape, builder.widened(stack), shape=(product(stack.shape),))
    table = builder.call(sequences.regular_table, count=stack.shape[0], shape=shape)
    return Packed(builder, data, table, shape)


def _sizes(builder: Builder, value: Value) -> Shape:
    return builder.named_shape([builder.as_size(x) for x in builder.read(value)])


def _fixed_shape(part: Packed) -> Shape | None:
    known = tuple(size for size in part.shape if size is not None)
    return known if len(known) == len(part.shape) else None


def _filled(shape: SharedShape, found: Sequence[Size]) -> Shape:
    return tuple(b if a is None else a for a, b in zip(shape, found))


def packed_item(builder: Builder, part: Packed, position: Size, dtype: str) -> Value:
    """The tensor at a position that is known to exist."""
    data, table = part.values_in(builder)
    if (shape := _fixed_shape(part)) is not None:
        offset = simplest(position * product(shape))
    else:
        offset, *found = _sizes(builder, builder.call(views.row, table, axis=0, position=position))
        shape = _filled(part.shape, found)
    item = builder.call(sequences.packed_tensor, data, offset=offset, shape=shape)
    return builder.declared(item, dtype)


def cut(builder: Builder, sequence: Listed, start: Size, stop: Size) -> tuple[Part, ...]:
    """The tensors from one position to before another. Both are known to be in range."""
    if same(start, stop):
        return ()
    boundaries: list[Size] = [0]
    for part in sequence.parts:
        boundaries.append(boundaries[-1] + part.count)
    first, last = ([n for n, x in enumerate(boundaries) if same(x, end)] for end in (start, stop))
    if first and last:
        return sequence.parts[first[0] : last[-1]]
    whole = pack(builder, sequence)
    low, high = (_offset(builder, whole, position) for position in (start, stop))
    count, length = builder.named_shape([simplest(stop - start), simplest(high - low)])
    data = builder.call(sequences.packed_tensor, whole.data, offset=low, shape=(length,))
    table = builder.call(sequences.moved_table, whole.table, first=start, count=count, shift=-low)
    return (Packed(builder, data, table, whole.shape),)


def _offset(builder: Builder, part: Packed, position: Size) -> Size:
    if (shape := _fixed_shape(part)) is not None:
        return simplest(position * product(shape))
    end = part.data.shape[0]
    found = builder.call(sequences.packed_offset, part.table, position=position, end=end)
    return _sizes(builder, found)[0]


def _over_all(builder: Builder, part: Packed, kind: str) -> Shape:
    """The "min", "max" or "sum" of the tensors' sizes along each axis."""
    columns = builder.call(reduce, part.table, kind=kind, axes=(0,), keepdims=False)
    return tuple(map(builder.as_size, builder.read(columns)[1:]))


def _agreed_size(builder: Builder, part: Packed, axis: int) -> Size:
    if (known := part.shape[axis]) is not None:
        return known
    least, most = (_over_all(builder, part, kind)[axis] for kind in ("min", "max"))
    message = f"the sizes of axis {axis} must be equal, but are {{0}} and {{1}}"
    builder.requiring(functools.partial(require, least == most, message, least, most))
    return builder.named_shape([most])[0]


def stacked(builder: Builder, part: Packed, axis: int) -> Value:
    """The tensors along a new axis. There must be one at least."""
    shape = [_agreed_size(builder, part, n) for n in range(len(part.shape))]
    stack = builder.call(sequences.packed_tensor, part.data, offset=0, shape=(part.count, *shape))
    order = list(range(1, stack.ndim))
    order.insert(normalize_axis(axis, stack.ndim), 0)
    return builder.call(views.transpose, stack, order=tuple(order))


def concatenated(builder: Builder, part: Packed, axis: int) -> Value:
    """The tensors along an axis that they have. There must be one at least."""
    rank = len(part.shape)
    axis = normalize_axis(axis, rank)
    others = [0 if n == axis else _agreed_size(builder, part, n) for n in range(rank)]
    if (each := part.shape[axis]) is not None:
        shape = replaced(others, axis, part.count * each)
        return builder.call(reshape, stacked(builder, part, axis), shape=shape)
    shape = builder.named_shape(replaced(others, axis, _over_all(builder, part, "sum")[axis]))
    if same(product(shape[:axis]), 1):
        return builder.call(sequences.packed_tensor, part.data, offset=0, shape=shape)
    return builder.call(sequences.packed_concat, part.data, part.table, axis=axis, shape=shape)
