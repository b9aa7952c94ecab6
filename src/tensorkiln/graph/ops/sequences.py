"""Tensors packed end to end in a vector, with a table of each one's offset and then its shape."""

from tensorkiln import te
from tensorkiln.graph.ops.procedure import LoopBuilder
from tensorkiln.graph.ops.registry import operator
from tensorkiln.graph.ops.sizes import Shape, flatten, product, simplest
from tensorkiln.te import Expr, Tensor
from tensorkiln.te.expr import Size, to_index
from tensorkiln.te.functions import select


def _entry(size: Size) -> Expr:
    return Expr(to_index(size, "a size")).astype("int64")


@operator
def packed_tensor(data: Tensor, *, offset: Size, shape: Shape) -> Tensor:
    """The tensor that starts at an offset. The caller has checked that it fits."""
    return te.compute(shape, lambda *at: data[offset + flatten(at, shape)], "unpacked")


@operator
def regular_table(*, count: Size, shape: Shape) -> Tensor:
    """The table of `count` tensors of one shape."""

    def entry(i: Expr, column: Expr) -> Expr:
        result = _entry(i * product(shape))
        for axis, size in enumerate(shape):
            result = select(column == 1 + axis, _entry(size), result)
        return result

    return te.compute((count, 1 + len(shape)), entry, "table")


@operator
def moved_table(table: Tensor, *, first: Size, count: Size, shift: Size) -> Tensor:
    """`count` rows of a table from row `first`, with `shift` added to their offsets."""
    return te.compute(
        (count, table.shape[1]),
        lambda i, column: table[first + i, column] + select(column == 0, _entry(shift), 0),
        "table",
    )


@operator
def packed_offset(table: Tensor, *, position: Size, end: Size) -> Tensor:
    """Where the tensor at a position starts, or `end` for the position after the last."""
    is_inside = position < table.shape[0]
    return te.compute((), lambda: te.where(is_inside, table[position, 0], _entry(end)), "offset")


@operator
def packed_concat(data: Tensor, table: Tensor, *, axis: int, shape: Shape) -> Tensor:
    """The tensors concatenated along an axis. The caller has checked that this gives `shape`."""
    rows, inner = product(shape[:axis]), product(shape[axis + 1 :])
    loops = LoopBuilder("packed_concat", [data, table], [(shape, data.dtype)])
    source, entries = loops.inputs
    target = loops.results[0].viewed((rows, shape[axis] * inner))
    filled = loops.variable(0)
    with loops.range(table.shape[0]) as n:
        offset, start = loops.let(simplest(entries[n, 0])), loops.let(filled.value)
        width = loops.let(simplest(entries[n, 1 + axis]) * inner)
        with loops.range(rows) as row:
            for i in loops.along(width):
                target[row, start + i] = source[offset + row * width + i]
        filled.value = start + width
    return loops.finish()[0]
