"""Asks an x86-64 CPU for its features."""

import ctypes

from tensorkiln.runtime.os import features
from tensorkiln.runtime.os.current import system

# Takes the address of eax, ebx, ecx and edx, which it reads and writes. The address is both its
# first and its fourth argument, so that it is in rcx under either calling convention.
#   push rbx; mov r8, rcx; load eax and ecx from [r8]; cpuid; store all four; pop rbx; ret
CPUID = bytes.fromhex("53 4989c8 418b00 418b4808 0fa2 418900 41895804 41894808 4189500c 5b c3")
#   xor ecx, ecx; xgetbv; ret
XGETBV = bytes.fromhex("31c9 0f01d0 c3")

_EAX, _ECX = 0, 2
_Cpuid = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4)


def feature_words() -> dict[str, int]:
    code = system.map_code(CPUID + XGETBV)

    def ask(leaf: int, subleaf: int = 0) -> list[int]:
        registers = (ctypes.c_uint32 * 4)(leaf, 0, subleaf, 0)
        _Cpuid(code.address)(registers, None, None, registers)
        return list(registers)

    words = {features.LEAF_1_ECX: ask(1)[_ECX], features.EXTENDED_ECX: ask(0x80000001)[_ECX]}
    if ask(0)[_EAX] >= 7:
        last_subleaf, ebx, ecx, edx = ask(7)
        words |= {features.LEAF_7_EBX: ebx, features.LEAF_7_ECX: ecx, features.LEAF_7_EDX: edx}
        if last_subleaf >= 1:
            words[features.LEAF_7_1_EAX] = ask(7, 1)[_EAX]
    if words[features.LEAF_1_ECX] >> features.OSXSAVE_BIT & 1:
        words[features.XCR0] = ctypes.CFUNCTYPE(ctypes.c_uint32)(code.address + len(CPUID))()
    return words
