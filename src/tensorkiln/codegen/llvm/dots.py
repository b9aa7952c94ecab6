"""The instructions for dot products of words."""

from tensorkiln.codegen.llvm.text import Writer, value_type, vector_type
from tensorkiln.ir import dots
from tensorkiln.ir.dots import Dot
from tensorkiln.target.machines import Target

# Multiplies 16-bit lanes and adds neighbours. Unlike the one for bytes, it cannot saturate here.
_PAIRS = {
    4: "llvm.x86.sse2.pmadd.wd",
    8: "llvm.x86.avx2.pmadd.wd",
    16: "llvm.x86.avx512.pmaddw.d.512",
}


def has_instructions(dot: Dot, lanes: int, target: Target) -> bool:
    is_vector = lanes in _PAIRS and lanes <= target.lanes(dots.WORD)
    is_x86 = target.architecture == "x86_64"
    return is_vector and (dot.name in target.dots or (is_x86 and dot is dots.MIXED_BYTES))


def add_dot(out: Writer, dot: Dot, lanes: int, total: str, a: str, b: str) -> str:
    """`total + dot(a, b)`"""
    if dot.name not in out.module.target.dots:
        return _by_pairs(out, lanes, total, a, b)
    sums, words = value_type(dot.result, lanes), value_type(dots.WORD, lanes)
    narrow = vector_type("bfloat" if dot is dots.BFLOAT16 else "i8", lanes * dot.count)
    name = {
        dots.MIXED_BYTES: f"llvm.x86.avx512.vpdpbusd.{lanes * 32}",
        dots.BFLOAT16: f"llvm.x86.avx512bf16.dpbf16ps.{lanes * 32}",
        dots.SIGNED_BYTES: f"llvm.aarch64.neon.sdot.v{lanes}i32.v{4 * lanes}i8",
    }[dot]
    operands = [(narrow, out.emit(f"bitcast {words} {x} to {narrow}")) for x in (a, b)]
    return out.call(name, sums, (sums, total), *operands)


def _by_pairs(out: Writer, lanes: int, total: str, a: str, b: str) -> str:
    """Emulates VNNI: the even bytes and then the odd ones, each widened to 16 bits."""
    words, halves = vector_type("i32", lanes), vector_type("i16", 2 * lanes)
    a, b = (out.emit(f"bitcast {words} {x} to {halves}") for x in (a, b))

    def shifted(name: str, value: str) -> str:
        return out.emit(f"{name} {halves} {value}, splat (i16 8)")

    for x, y in ((shifted("shl", a), shifted("shl", b)), (a, b)):
        pair = (halves, shifted("lshr", x)), (halves, shifted("ashr", y))
        total = out.emit(f"add {words} {total}, {out.call(_PAIRS[lanes], words, *pair)}")
    return total
