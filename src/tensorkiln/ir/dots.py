"""Dot products of the narrow elements in two 32-bit words, each declared by the loop it computes.

A contraction over words is scheduled like any other. A target that has the instruction uses it,
and every other one runs the loop.
"""

import dataclasses
import functools
from collections.abc import Sequence

from tensorkiln.ir import dtypes, index, scalar
from tensorkiln.ir.expr import Expr, Load, is_op
from tensorkiln.ir.tensor import Compute, Tensor

WORD = "uint32"


@dataclasses.dataclass(frozen=True)
class Dot:
    """`sum(result(a[n]) * result(b[n]) for n in range(count))`"""

    name: str
    left: str
    right: str
    result: str

    @property
    def count(self) -> int:
        return per_word(self.left)

    def __call__(self, a: Expr, b: Expr) -> Expr:
        return scalar.op(self.name, a, b, dtype=self.result)

    def loop(self, a: Expr, b: Expr) -> Expr:
        terms = (
            scalar.op("mul", self._element(a, n, self.left), self._element(b, n, self.right))
            for n in range(self.count)
        )
        return functools.reduce(lambda x, y: scalar.op("add", x, y), terms)

    def _element(self, word: Expr, number: int, dtype: str) -> Expr:
        bits = dtypes.bits(dtype)
        field = scalar.cast(
            scalar.op("shr", word, scalar.const(number * bits, WORD)), f"uint{bits}"
        )
        return scalar.cast(scalar.op("bitcast", field, dtype=dtype), self.result)


MIXED_BYTES = Dot("dot_u8_s8", "uint8", "int8", "int32")
SIGNED_BYTES = Dot("dot_s8_s8", "int8", "int8", "int32")
BFLOAT16 = Dot("dot_bf16", "bfloat16", "bfloat16", "float32")
FLOAT16 = Dot("dot_f16", "float16", "float16", "float32")
DOTS = {dot.name: dot for dot in (MIXED_BYTES, SIGNED_BYTES, BFLOAT16, FLOAT16)}
OF_HALVES = {dot.left: dot for dot in (BFLOAT16, FLOAT16)}

# A tensor core does these dot products for a tile at once, by the threads of a warp:
#
#     for g, t in lanes(8, 4):
#       for k in range(8):
#         for i, j in unrolled(2, 2):
#           sums[g, i, t, j] += dot(a[g, i, k], b[t, j, k])
TILE_GROUPS, TILE_QUAD, TILE_WORDS = 8, 4, 8
WARP = TILE_GROUPS * TILE_QUAD
TENSOR_CORES = {
    BFLOAT16.name: "m16n8k16.row.col.f32.bf16.bf16.f32",
    FLOAT16.name: "m16n8k16.row.col.f32.f16.f16.f32",
    MIXED_BYTES.name: "m16n8k32.row.col.s32.u8.s8.s32",
}


def per_word(dtype: str) -> int:
    return dtypes.itemsize(WORD) // dtypes.itemsize(dtype)


def word(elements: Sequence[Expr]) -> Expr:
    """Packs narrow elements into a word, the first in the lowest bits."""
    return scalar.op("word", *elements, dtype=WORD)


def shifted_together(elements: Sequence[Expr]) -> Expr:
    """The expansion of `word` into shifts and ors."""
    bits = dtypes.bits(elements[0].dtype)
    fields = (
        scalar.op(
            "shl",
            scalar.cast(scalar.op("bitcast", x, dtype=f"uint{bits}"), WORD),
            scalar.const(number * bits, WORD),
        )
        for number, x in enumerate(elements)
    )
    return functools.reduce(lambda x, y: scalar.op("or", x, y), fields)


def same_bytes(tensor: Compute, body: Expr) -> tuple[Tensor, int] | None:
    """The tensor that a packed view may alias, and its dimension that must then be innermost."""
    if not is_op(body, "word") or not all(isinstance(x, Load) for x in body.children):
        return None
    first, count = body.children[0], len(body.children)
    assert isinstance(first, Load) and isinstance(first.source, Tensor)
    own = [index.ZERO if axis.extent is index.ONE else axis for axis in tensor.axes]
    for n in range(len(own)):
        shape = (*tensor.shape[:n], index.mul(tensor.shape[n], count), *tensor.shape[n + 1 :])
        if shape == first.source.shape and all(
            x
            is Load(first.source, (*own[:n], index.add(index.mul(own[n], count), k), *own[n + 1 :]))
            for k, x in enumerate(body.children)
        ):
            return first.source, n
    return None
