"""Generated code runs in the default floating-point mode, whatever its caller has set.

Otherwise a result would depend on which thread computed it, and a spare lane could trap.
"""

from tensorkiln.target.machines import Target

_ACCESS = {
    "x86_64": (
        0x1F80,
        "declare void @llvm.x86.sse.stmxcsr(ptr)\ndeclare void @llvm.x86.sse.ldmxcsr(ptr)",
        """%slot = alloca i64
  store i64 0, ptr %slot
  call void @llvm.x86.sse.stmxcsr(ptr %slot)
  %mode = load i64, ptr %slot""",
        """%slot = alloca i64
  store i64 %mode, ptr %slot
  call void @llvm.x86.sse.ldmxcsr(ptr %slot)""",
    ),
    "aarch64": (
        0,
        "declare i64 @llvm.aarch64.get.fpcr()\ndeclare void @llvm.aarch64.set.fpcr(i64)",
        "%mode = call i64 @llvm.aarch64.get.fpcr()",
        "call void @llvm.aarch64.set.fpcr(i64 %mode)",
    ),
}


def float_mode(target: Target) -> str:
    """Defines `enter_float_mode`, which gives the mode that it found, and `set_float_mode`."""
    default, declarations, read, write = _ACCESS[target.architecture]
    return f"""
{declarations}

define internal void @set_float_mode(i64 %mode) noinline nounwind {{
  {write}
  ret void
}}

define internal i64 @enter_float_mode() noinline nounwind {{
  {read}
  call void @set_float_mode(i64 {default})
  ret i64 %mode
}}
"""
