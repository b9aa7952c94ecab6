"""GGUF's block formats. Each is a function from a block and a position in it to that value."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np

from tensorkiln import te
from tensorkiln.errors import ModelError
from tensorkiln.graph.ops.elementwise import from_bits
from tensorkiln.graph.ops.registry import operator
from tensorkiln.graph.ops.reshape import regroup
from tensorkiln.graph.ops.sizes import require_shape, require_sizes
from tensorkiln.te import Expr, Tensor
from tensorkiln.te.expr import Size, to_node
from tensorkiln.te.functions import select

_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
# Twice the values of a 4-bit float. The scales that go with them are halved.
_DOUBLED_FP4 = tuple(sign * size for sign in (1, -1) for size in (0, 1, 2, 3, 4, 6, 8, 12))
_HALVED_E8M0 = tuple(2.0 ** (code - 128) for code in range(256))


def _halved_e4m3(code: int) -> float:
    """Half the magnitude of an 8-bit float. Code 127 is NaN, and counts as 0."""
    exponent, mantissa = code // 8 % 16, code % 8
    if code == 127:
        return 0.0
    return (mantissa + 8) * 2.0 ** (exponent - 11) if exponent else mantissa * 2.0**-10


_HALVED_E4M3 = tuple(map(_halved_e4m3, range(256)))


@dataclasses.dataclass(frozen=True)
class QuantizationBlock:
    """Reads little-endian fields at offsets from the start of one block."""

    data: Tensor
    start: Expr

    def byte(self, at: Size) -> Expr:
        return self.data[self.start + at].astype("int32")

    def signed(self, at: Size) -> Expr:
        return self.data[self.start + at].astype("int8").astype("int32")

    def half(self, at: Size) -> Expr:
        bits = (self.byte(at) | self.byte(at + 1) << 8).astype("uint16")
        return from_bits(bits, "float16").astype("float32")

    def single(self, at: Size) -> Expr:
        low, high = (self.byte(at + n) | self.byte(at + n + 1) << 8 for n in (0, 2))
        return from_bits(low | high << 16, "float32")

    def code(self, at: Size, bits: int, run: int, j: Size) -> Expr:
        """Code `j` of a field in which each `run` of bytes gives its low bits first, and so on."""
        per_byte = 8 // bits
        shift = Expr(to_node(j // run % per_byte * bits)).astype("int32")
        return self.byte(at + j // (run * per_byte) * run + j % run) >> shift & ((1 << bits) - 1)


def _look_up(table: tuple[float, ...], code: Expr) -> Expr:
    return te.constant(np.array(table, np.float32), "codes")[code]


def _five_bits(b: QuantizationBlock, at: int, j: Expr) -> Expr:
    return b.code(at + 4, 4, 16, j) | b.code(at, 1, 1, j) << 4


def _q2_k(b: QuantizationBlock, j: Expr) -> Expr:
    both = b.byte(j // 16)
    return b.half(80) * (both & 15) * b.code(16, 2, 32, j) - b.half(82) * (both >> 4)


def _q3_k(b: QuantizationBlock, j: Expr) -> Expr:
    scale = (b.code(96, 4, 8, j // 16) | b.code(104, 2, 4, j // 16) << 4) - 32
    return b.half(108) * scale * ((b.code(32, 2, 32, j) | b.code(0, 1, 32, j) << 2) - 4)


def _with_six_bit_scales(b: QuantizationBlock, j: Expr, code: Expr) -> Expr:
    """The last four groups keep their top bits above those of the first four."""
    group = j // 32

    def six_bits(at: int, nibble: int) -> Expr:
        own = b.byte(at + group % 4)
        return select(group < 4, own & 63, b.byte(12 + group % 4) >> nibble & 15 | own >> 6 << 4)

    return b.half(0) * six_bits(4, 0) * code - b.half(2) * six_bits(8, 4)


def _q6_k(b: QuantizationBlock, j: Expr) -> Expr:
    code = b.code(0, 4, 64, j) | b.code(128, 2, 32, j) << 4
    return b.half(208) * b.signed(192 + j // 16) * (code - 32)


def _iq4_xs(b: QuantizationBlock, j: Expr) -> Expr:
    scale = (b.code(4, 4, 1, j // 32) | b.code(2, 2, 1, j // 32) << 4) - 32
    return b.half(0) * scale * _look_up(_NONLINEAR, b.code(8, 4, 16, j))


def _tq1_0(b: QuantizationBlock, j: Expr) -> Expr:
    """A byte is a fraction of 256, and its digits in base 3 are the codes."""
    at = select(j < 160, j % 32, select(j < 240, 32 + j % 16, 48 + j % 4))
    digit = select(j < 160, j // 32, select(j < 240, j // 16 % 5, j // 4 % 4))
    power = te.constant(3 ** np.arange(8, dtype=np.int32), "powers")[digit]
    return b.half(52) * (((b.byte(at) * power & 255) * 3 >> 8) - 1)


def _mxfp4(b: QuantizationBlock, j: Expr) -> Expr:
    return _look_up(_HALVED_E8M0, b.byte(0)) * _look_up(_DOUBLED_FP4, b.code(1, 4, 16, j))


def _nvfp4(b: QuantizationBlock, j: Expr) -> Expr:
    return _look_up(_HALVED_E4M3, b.byte(j // 16)) * _look_up(_DOUBLED_FP4, b.code(4, 4, 8, j))


# The values and the bytes in a block, and how to read one value.
FORMATS: dict[str, tuple[int, int, Callable[[QuantizationBlock, Expr], Expr]]] = {
    "gguf:q1_0": (128, 18, lambda b, j: b.half(0) * (2 * b.code(2, 1, 1, j) - 1)),
    "gguf:q2_0": (64, 18, lambda b, j: b.half(0) * (b.code(2, 2, 1, j) - 1)),
    "gguf:q4_0": (32, 18, lambda b, j: b.half(0) * (b.code(2, 4, 16, j) - 8)),
    "gguf:q4_1": (32, 20, lambda b, j: b.half(0) * b.code(4, 4, 16, j) + b.half(2)),
    "gguf:q5_0": (32, 22, lambda b, j: b.half(0) * (_five_bits(b, 2, j) - 16)),
    "gguf:q5_1": (32, 24, lambda b, j: b.half(0) * _five_bits(b, 4, j) + b.half(2)),
    "gguf:q8_0": (32, 34, lambda b, j: b.half(0) * b.signed(2 + j)),
    "gguf:q8_1": (32, 36, lambda b, j: b.half(0) * b.signed(4 + j)),
    "gguf:q2_k": (256, 84, _q2_k),
    "gguf:q3_k": (256, 110, _q3_k),
    "gguf:q4_k": (256, 144, lambda b, j: _with_six_bit_scales(b, j, b.code(16, 4, 32, j))),
    "gguf:q5_k": (
        256,
        176,
        lambda b, j: _with_six_bit_scales(b, j, b.code(48, 4, 32, j) | b.code(16, 1, 32, j) << 4),
    ),
    "gguf:q6_k": (256, 210, _q6_k),
    "gguf:q8_k": (256, 292, lambda b, j: b.single(0) * b.signed(4 + j)),
    "gguf:iq4_nl": (32, 18, lambda b, j: b.half(0) * _look_up(_NONLINEAR, b.code(2, 4, 16, j))),
    "gguf:iq4_xs": (256, 136, _iq4_xs),
    "gguf:tq1_0": (256, 54, _tq1_0),
    "gguf:tq2_0": (256, 66, lambda b, j: b.half(64) * (b.code(0, 2, 32, j) - 1)),
    "gguf:mxfp4": (32, 17, _mxfp4),
    "gguf:nvfp4": (64, 36, _nvfp4),
}


@operator
def dequantize_packed(data: Tensor, *, layout: str, shape: tuple[int, ...]) -> Tensor:
    values, size, decode = FORMATS[layout]
    require_sizes(shape)
    if not shape or shape[-1] % values:
        raise ModelError(f"the shape {list(shape)} must end in a multiple of {values}")
    count = math.prod(shape) // values
    require_shape(data, [count * size], "the packed bytes")
    blocks = te.compute(
        (count, values), lambda n, j: decode(QuantizationBlock(data, n * size), j), "unpacked"
    )
    return regroup(blocks, shape)
