"""LLVM IR with which an exported library detects the CPU's features and counts its cores."""

from collections.abc import Sequence, Set

from tensorkiln.codegen.export.constants import ConstantPool, byte_array
from tensorkiln.runtime.os import features
from tensorkiln.runtime.os.features import VARIANTS

# The words that hold the bits of a level, and those of an extension.
_LEVEL_WORDS = (features.LEAF_1_ECX, features.LEAF_7_EBX, features.EXTENDED_ECX, features.XCR0)
_EXTENSION_WORDS = (features.LEAF_7_ECX, features.LEAF_7_1_EAX)

# LLVM has no intrinsic for CPUID, and llvmlite no assembler for other machines, so these are bytes:
#   push rbx; mov eax, edi; mov ecx, edx; cpuid; store eax, ebx, ecx, edx at [rsi]; pop rbx; ret
#   xor ecx, ecx; xgetbv; ret
_CPUID = bytes.fromhex("53 89f8 89d1 0fa2 8906 895e04 894e08 89560c 5b c3")
_XGETBV = bytes.fromhex("31c9 0f01d0 c3")


def _raw_function(signature: str, code: bytes) -> str:
    # Weak, so that LLVM draws no conclusion from the empty body.
    traits = f"naked noinline prologue {byte_array(code)}"
    return f"define weak hidden {signature} {traits} {{ unreachable }}"


def _aarch64_chooser(targets: Sequence[str]) -> str:
    plain = targets.index("aarch64") if "aarch64" in targets else -1
    return f"""
declare i64 @getauxval(i64)

define internal i64 @choose_variant() {{
  %capabilities = call i64 @getauxval(i64 {features.AT_HWCAP})
  %bit = and i64 %capabilities, {features.mask({"dotprod"}, features.HWCAP)}
  %has.dot = icmp ne i64 %bit, 0
  %best = select i1 %has.dot, i64 {len(targets) - 1}, i64 {plain}
  ret i64 %best
}}
"""


def variant_chooser(architecture: str, targets: Sequence[str]) -> str:
    """Defines `i64 @choose_variant()`: the index of the best target that runs here, or -1."""
    if architecture != "x86_64":
        return _aarch64_chooser(targets)
    tests: list[str] = []
    best, usable = "-1", "true"

    def test(name: str, words: Sequence[str], added: Set[str], given: str) -> str:
        nonlocal best
        for word in words:
            mask, tag = features.mask(added, word), f"%{word}.{name}"
            tests.append(f"{tag} = and i32 %{word}, u0x{mask:08x}")
            tests.append(f"{tag}.has = icmp eq i32 {tag}, u0x{mask:08x}")
            tests.append(f"{tag}.all = and i1 {tag}.has, {given}")
            given = f"{tag}.all"
        if name in targets:
            tests.append(f"%best.{name} = select i1 {given}, i64 {targets.index(name)}, i64 {best}")
            best = f"%best.{name}"
        return given

    tested = frozenset[str]()
    for name in (name for name in VARIANTS if name.startswith("x86")):
        if name in features.LEVELS:
            usable = test(name, _LEVEL_WORDS, VARIANTS[name] - tested, usable)
            tested = VARIANTS[name]
        else:
            test(name, _EXTENSION_WORDS, VARIANTS[name] - tested, usable)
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

define internal i64 @choose_variant() {{
entry:
  %leaves = call i32 @cpuid_word(i32 0, i32 0, i64 0)
  %basic = call i32 @cpuid_word(i32 1, i32 0, i64 2)
  %seventh = call i32 @cpuid_word(i32 7, i32 0, i64 1)
  %newer = call i32 @cpuid_word(i32 7, i32 0, i64 2)
  %newest = call i32 @cpuid_word(i32 7, i32 1, i64 0)
  %has.seventh = icmp uge i32 %leaves, 7
  %extended = select i1 %has.seventh, i32 %seventh, i32 0
  %more = call i32 @cpuid_word(i32 u0x80000001, i32 0, i64 2)
  %osxsave = and i32 %basic, {1 << features.OSXSAVE_BIT}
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


def cpu_counter(constants: ConstantPool) -> str:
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
