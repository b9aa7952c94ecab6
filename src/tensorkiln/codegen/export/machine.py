"""What an exported library asks of its machine, as LLVM IR: which CPU, and how many."""

from collections.abc import Sequence

from tensorkiln.codegen.export.constants import Constants
from tensorkiln.runtime.os import host

# What each level adds to the one before: bits of CPUID 1's ECX, of CPUID 7's EBX, of CPUID
# 0x80000001's ECX, and of XCR0, which says what registers the system saves.
_X86_BITS = {
    "x86-64-v2": ((0, 9, 13, 19, 20, 23), (), (0,), ()),
    "x86-64-v3": ((12, 22, 26, 27, 28, 29), (3, 5, 8), (5,), (1, 2)),
    "x86-64-v4": ((), (16, 17, 28, 30, 31), (), (5, 6, 7)),
}
_WORDS = ("%basic", "%extended", "%more", "%saved")
# What an extension adds to its level: bits of CPUID 7's ECX, and of the EAX of its next subleaf.
_X86_EXTENSIONS = {
    "x86-64-v3-vnni": ((), (4,)),
    "x86-64-v4-vnni": ((11,), ()),
    "x86-64-v4-bf16": ((11,), (5,)),
}
_EXTENSION_WORDS = ("%newer", "%newest")

# LLVM has no intrinsic for CPUID, and llvmlite no assembler for other machines, so these are bytes:
#   push rbx; mov eax, edi; mov ecx, edx; cpuid; store eax, ebx, ecx, edx at [rsi]; pop rbx; ret
#   xor ecx, ecx; xgetbv; ret
_CPUID = bytes.fromhex("53 89f8 89d1 0fa2 8906 895e04 894e08 89560c 5b c3")
_XGETBV = bytes.fromhex("31c9 0f01d0 c3")


def _raw_function(signature: str, code: bytes) -> str:
    data = "".join(f"\\{byte:02x}" for byte in code)
    # Weak, so that LLVM draws no conclusion from the empty body.
    return (
        f'define weak hidden {signature} naked noinline prologue [{len(code)} x i8] c"{data}"'
        " { unreachable }"
    )


def _aarch64_chooser(targets: Sequence[str]) -> str:
    plain = targets.index("aarch64") if "aarch64" in targets else -1
    return f"""
declare i64 @getauxval(i64)

define internal i64 @choose_level() {{
  %capabilities = call i64 @getauxval(i64 {host.HARDWARE_CAPABILITIES})
  %bit = and i64 %capabilities, {1 << host.DOT_PRODUCT_BIT}
  %has.dot = icmp ne i64 %bit, 0
  %best = select i1 %has.dot, i64 {len(targets) - 1}, i64 {plain}
  ret i64 %best
}}
"""


def level_chooser(architecture: str, targets: Sequence[str]) -> str:
    """Defines `i64 @choose_level()`: the place of the best target that runs here, or -1."""
    if architecture != "x86_64":
        return _aarch64_chooser(targets)
    tests: list[str] = []
    best, usable = "-1", "true"

    def test(name: str, words: Sequence[str], bits: Sequence[Sequence[int]], given: str) -> str:
        nonlocal best
        for word, wanted in zip(words, bits):
            mask, tag = sum(1 << bit for bit in wanted), f"{word}.{name}"
            tests.append(f"{tag} = and i32 {word}, u0x{mask:08x}")
            tests.append(f"{tag}.has = icmp eq i32 {tag}, u0x{mask:08x}")
            tests.append(f"{tag}.all = and i1 {tag}.has, {given}")
            given = f"{tag}.all"
        if name in targets:
            tests.append(f"%best.{name} = select i1 {given}, i64 {targets.index(name)}, i64 {best}")
            best = f"%best.{name}"
        return given

    for level, bits in _X86_BITS.items():
        usable = test(level, _WORDS, bits, usable)
        for name in (name for name in _X86_EXTENSIONS if name.startswith(level)):
            test(name, _EXTENSION_WORDS, _X86_EXTENSIONS[name], usable)
    lines = "\n  ".join(tests)
    return f"""
{_raw_function("void @kiln.cpuid(i32 %leaf, ptr %words, i32 %subleaf)", _CPUID)}
{_raw_function("i32 @kiln.xgetbv()", _XGETBV)}

define internal i32 @cpuid_word(i32 %leaf, i32 %subleaf, i64 %place) {{
  %words = alloca [4 x i32]
  call void @kiln.cpuid(i32 %leaf, ptr %words, i32 %subleaf)
  %word.at = getelementptr i32, ptr %words, i64 %place
  %word = load i32, ptr %word.at
  ret i32 %word
}}

define internal i64 @choose_level() {{
entry:
  %leaves = call i32 @cpuid_word(i32 0, i32 0, i64 0)
  %basic = call i32 @cpuid_word(i32 1, i32 0, i64 2)
  %seventh = call i32 @cpuid_word(i32 7, i32 0, i64 1)
  %newer = call i32 @cpuid_word(i32 7, i32 0, i64 2)
  %newest = call i32 @cpuid_word(i32 7, i32 1, i64 0)
  %has.seventh = icmp uge i32 %leaves, 7
  %extended = select i1 %has.seventh, i32 %seventh, i32 0
  %more = call i32 @cpuid_word(i32 u0x80000001, i32 0, i64 2)
  %osxsave = and i32 %basic, {1 << 27}
  %can.ask = icmp ne i32 %osxsave, 0
  br i1 %can.ask, label %ask, label %test
ask:
  %answer = call i32 @kiln.xgetbv()
  br label %test
test:
  %saved = phi i32 [0, %entry], [%answer, %ask]
  {lines}
  ret i64 {best}
}}
"""


def cpu_counter(constants: Constants) -> str:
    """Defines `i64 @usable_cpus()`: the smaller of the affinity mask and the container's quota."""
    text, cgroup = constants.string, "/sys/fs/cgroup"
    return f"""
declare i32 @sched_getaffinity(i32, i64, ptr)
declare ptr @fopen(ptr, ptr)
declare i32 @fscanf(ptr, ptr, ...)
declare i32 @fclose(ptr)

define internal void @scan(ptr %path, ptr %first, ptr %second) {{
  %file = call ptr @fopen(ptr %path, ptr {text("re")})
  %missing = icmp eq ptr %file, null
  br i1 %missing, label %done, label %read
read:
  call i32 (ptr, ptr, ...) @fscanf(ptr %file, ptr {text("%lld %lld")}, ptr %first, ptr %second)
  call i32 @fclose(ptr %file)
  br label %done
done:
  ret void
}}

define internal i64 @usable_cpus() {{
  %mask = alloca <64 x i64>
  %quota.at = alloca i64
  %period.at = alloca i64
  store <64 x i64> zeroinitializer, ptr %mask
  store i64 0, ptr %quota.at
  store i64 1, ptr %period.at
  call i32 @sched_getaffinity(i32 0, i64 512, ptr %mask)
  %words = load <64 x i64>, ptr %mask
  %counts = call <64 x i64> @llvm.ctpop.v64i64(<64 x i64> %words)
  %allowed = call i64 @llvm.vector.reduce.add.v64i64(<64 x i64> %counts)
  call void @scan(ptr {text(f"{cgroup}/cpu/cpu.cfs_quota_us")}, ptr %quota.at, ptr %mask)
  call void @scan(ptr {text(f"{cgroup}/cpu/cpu.cfs_period_us")}, ptr %period.at, ptr %mask)
  call void @scan(ptr {text(f"{cgroup}/cpu.max")}, ptr %quota.at, ptr %period.at)
  %quota = load i64, ptr %quota.at
  %period = load i64, ptr %period.at
  %divisor = call i64 @llvm.smax.i64(i64 %period, i64 1)
  %share = sdiv i64 %quota, %divisor
  %limited = icmp sgt i64 %quota, 0
  %limit = select i1 %limited, i64 %share, i64 %allowed
  %fewer = call i64 @llvm.smin.i64(i64 %allowed, i64 %limit)
  %count = call i64 @llvm.smax.i64(i64 %fewer, i64 1)
  ret i64 %count
}}
"""
