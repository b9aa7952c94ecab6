"""Keeps quantised weights of a float product in 4 or 8 bits, and unpacks them in registers.

A product with few rows waits for memory, so it gains as much as its weights shrink.
"""

import numpy as np

from tensorkiln.ir import index, interpret, scalar
from tensorkiln.ir.dtypes import Array
from tensorkiln.ir.expr import REDUCED, Axis, Const, Expr, Load, Reduce
from tensorkiln.ir.patterns import non_unit
from tensorkiln.ir.rewrite import positions, substitute
from tensorkiln.ir.tensor import Compute, Constant
from tensorkiln.passes.normalize import part_of
from tensorkiln.passes.operands import Decoded

_BLOCKS = (256, 128, 64, 32, 16)
_FEWEST_WEIGHTS, _FEW_ROWS = 2**12, 8
_WORD_BITS = 32


def unpacking(like: Compute, reduction: Reduce, rows: Expr, weights: Decoded) -> Expr | None:
    """The sum of `rows` times constant weights, which have a scale for each block of its axis."""
    columns = [x for x in weights.at if isinstance(x, Axis) and x in like.axes]
    if len(reduction.over) != 1 or len(weights.at) != 2 or len(columns) != 1:
        return None
    [k], [column] = reduction.over, columns
    value, zero, scale = map(weights.read, (weights.value, weights.zero, weights.scale))
    is_plain = weights.dimension(k) is not None and weights.inside is index.TRUE
    if not is_plain or not isinstance(column.extent, Const) or column in rows.axes:
        return None
    is_blocked = k in zero.axes | scale.axes
    fewest_rows = index.mul(*(x.extent for x in like.axes if x is not column)).low
    if k.extent.low * column.extent.low < _FEWEST_WEIGHTS or (
        not is_blocked and fewest_rows > _FEW_ROWS
    ):
        return None
    for size in (size for size in _BLOCKS if k.extent.low % size == 0):
        block = Axis("block", index.of(k.extent.low // size), REDUCED)
        within = Axis("within", index.of(size), REDUCED)
        position = {k: index.add(index.mul(*positions([block]), size), within)}
        parts = [substitute(x, position) for x in (value, zero, scale)]
        if within not in parts[1].axes | parts[2].axes:
            axes = [block, within, column]
            arrays = [interpret.evaluate(part_of(like, "values", axes, x)) for x in parts]
            term, over = _unpacked(arrays[0], arrays[1][:, :1], arrays[2][:, 0], block, column)
            step = index.flatten(positions(over), [axis.extent for axis in over])
            product = scalar.op("mul", substitute(rows, {k: step}), term)
            return Reduce(reduction.combiner, (product,), tuple(non_unit(over)), 0)
    return None


def _unpacked(
    values: Array, zeros: Array, scales: Array, block: Axis, column: Axis
) -> tuple[Expr, list[Axis]]:
    """A weight, over the block, the word in it and the field in that. Fields are signed."""
    steps, zeros = values.astype("int16"), zeros.astype("float32")
    is_whole = bool((zeros == np.rint(zeros).clip(-255, 255)).all())
    centred = steps - zeros.astype("int16") if is_whole else None
    for bits in (4, 8):
        half = 1 << (bits - 1)
        if centred is not None and -half <= centred.min() and centred.max() < half:
            steps, offsets = centred, None
            break
        if steps.max() - steps.min() < 2 * half:
            shift = int(steps.min()) + half
            steps, offsets = steps - shift, zeros[:, 0] - shift
            break
    count = _WORD_BITS // bits
    fields = steps.reshape(len(steps), -1, count, steps.shape[-1])
    words = np.zeros_like(fields[:, :, 0], "uint32")
    for number in range(count):
        words |= (fields[:, :, number] & (2 * half - 1)).astype("uint32") << number * bits
    word, field = (
        Axis(x, index.of(n), REDUCED) for x, n in (("word", words.shape[1]), ("field", count))
    )

    def read(name: str, array: Array, *axes: Axis) -> Expr:
        return Load(Constant.of(name, array), (*positions(axes),))

    above = scalar.cast(index.mul(index.sub(count - 1, field), bits), "int32")
    topmost = scalar.op("shl", read("weights", words.view("int32"), block, word, column), above)
    weight = scalar.cast(
        scalar.op("shr", topmost, scalar.const(_WORD_BITS - bits, "int32")), "float32"
    )
    if offsets is not None:
        weight = scalar.op("sub", weight, read("zeros", offsets, block, column))
    return scalar.op("mul", weight, read("scales", scales, block, column)), [block, word, field]
