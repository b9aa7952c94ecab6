"""zlib's CRC-32 as LLVM IR, with which an exported library checks its weights.

It takes a block at a time, with a table for each of its bytes ("slicing-by-16"), and so needs no
instruction that some CPUs lack.
"""

import zlib

from tensorkiln.codegen.export.constants import ConstantPool

_BLOCK = 16
_ONES = 0xFFFFFFFF


def _table(following: int, constants: ConstantPool) -> str:
    """For each value of a byte, what it adds to the remainder when `following` bytes come after."""
    # zlib inverts the remainder before and after.
    entries = (zlib.crc32(bytes([byte]) + bytes(following), _ONES) ^ _ONES for byte in range(256))
    return constants.array("i32", (f"u0x{entry:08x}" for entry in entries))


def _step(size: int, constants: ConstantPool) -> str:
    """Defines `@crc32.SIZE`, which adds `size` bytes to a remainder."""
    lines = [
        f"define internal i32 @crc32.{size}(i32 %remainder, ptr %data) alwaysinline {{",
        f"%sum{size} = {'lshr i32 %remainder, 8' if size == 1 else 'add i32 0, 0'}",
    ]
    # The first four bytes wait for the last step's remainder, so they come last.
    for n in reversed(range(size)):
        lines += [
            f"%at{n} = getelementptr i8, ptr %data, i64 {n}",
            f"%byte{n} = load i8, ptr %at{n}",
            f"%high{n} = {f'lshr i32 %remainder, {8 * n}' if n < 4 else 'add i32 0, 0'}",
            f"%carry{n} = trunc i32 %high{n} to i8",
            f"%mixed{n} = xor i8 %byte{n}, %carry{n}",
            f"%index{n} = zext i8 %mixed{n} to i64",
            f"%entry{n} = getelementptr i32, ptr {_table(size - 1 - n, constants)}, i64 %index{n}",
            f"%term{n} = load i32, ptr %entry{n}",
            f"%sum{n} = xor i32 %sum{n + 1}, %term{n}",
        ]
    return "\n  ".join([*lines, "ret i32 %sum0\n}"])


def crc32(constants: ConstantPool) -> str:
    """Defines `i32 @crc32(ptr data, i64 size)`."""
    return f"""
{_step(_BLOCK, constants)}
{_step(1, constants)}

define internal i32 @crc32(ptr %data, i64 %size) noinline {{
entry:
  br label %next
next:
  %done = phi i64 [0, %entry], [%after.block, %block], [%after.byte, %byte]
  %remainder = phi i32 [-1, %entry], [%with.block, %block], [%with.byte, %byte]
  %at = getelementptr i8, ptr %data, i64 %done
  %left = sub i64 %size, %done
  %has.block = icmp uge i64 %left, {_BLOCK}
  br i1 %has.block, label %block, label %rest
block:
  %with.block = call i32 @crc32.{_BLOCK}(i32 %remainder, ptr %at)
  %after.block = add i64 %done, {_BLOCK}
  br label %next
rest:
  %has.byte = icmp ne i64 %left, 0
  br i1 %has.byte, label %byte, label %end
byte:
  %with.byte = call i32 @crc32.1(i32 %remainder, ptr %at)
  %after.byte = add i64 %done, 1
  br label %next
end:
  %result = xor i32 %remainder, -1
  ret i32 %result
}}"""
