"""Runs a parallel region: several kernels in one launch, with no barrier between them.

The kernels are not compiled again for this. Each thread calls them with a context of its own, whose
`launch` runs just that thread's slice of a loop. Before that, the caller goes through them with a
`launch` that only notes the sizes of their loops. If a region does not pay at those sizes, or the
run is profiled, the kernels run one after another as usual.
"""

import ctypes
from collections.abc import Sequence

from tensorkiln.codegen.llvm.support import field
from tensorkiln.codegen.llvm.text import Writer
from tensorkiln.lowering.program.regions import SLICES_PER_THREAD
from tensorkiln.runtime import abi

# A thread's range has at most so many slices for each kernel.
_MOST_SLICES = 32
# A region's state is a context, and then these words. `kernel` counts the loops that have begun.
_WORDS = (
    *("part", "inputs", "outputs", "frame", "grains", "kernels"),
    *("longest", "team", "slices", "kernel", "start", "stop", "thread"),
)
_CONTEXT_BYTES = ctypes.sizeof(abi.Context)
_STATE_BYTES = -(-(_CONTEXT_BYTES + 8 * len(_WORDS)) // abi.CACHE_LINE) * abi.CACHE_LINE
_FIELDS = "\n  ".join(
    [
        *(
            f"%{name}.at = getelementptr i8, ptr %state, i64 {_CONTEXT_BYTES + 8 * number}"
            for number, name in enumerate(_WORDS)
        ),
        *(
            f"%{name}.at = getelementptr i8, ptr %state, i64 {abi.context_offset(name)}"
            for name in ("threads", "launch", "pool", "terminate", "poll")
        ),
    ]
)
_LAUNCH_PARAMETERS = "ptr %state, ptr %function, ptr %closure, i64 %count, i64 %allowed"
# The grain of the next kernel, and its loop's length in grains.
_NEXT_LOOP = """%kernel = load i64, ptr %kernel.at
  %following = add i64 %kernel, 1
  store i64 %following, ptr %kernel.at
  %grains = load ptr, ptr %grains.at
  %given.at = getelementptr i64, ptr %grains, i64 %kernel
  %given = load i64, ptr %given.at
  %is.free = icmp eq i64 %given, 0
  %grain = select i1 %is.free, i64 1, i64 %given
  %padding = sub i64 %grain, 1
  %padded = add i64 %count, %padding
  %length = sdiv i64 %padded, %grain
  %team = load i64, ptr %team.at"""
_CUT = "i64 %all, i64 %first, i64 %own, i64 %team, i64 %phase, i64 %length"

_SUPPORT = f"""
define internal void @call_kernels(ptr %state, ptr %launch) nounwind {{
  {_FIELDS}
  store ptr %launch, ptr %launch.at
  store ptr %state, ptr %pool.at
  store i64 0, ptr %kernel.at
  %part = load ptr, ptr %part.at
  %inputs = load ptr, ptr %inputs.at
  %outputs = load ptr, ptr %outputs.at
  %frame = load ptr, ptr %frame.at
  call void %part(ptr %state, ptr %inputs, ptr %outputs, ptr %frame)
  ret void
}}

define internal void @note_loop({_LAUNCH_PARAMETERS}) nounwind {{
  {_FIELDS}
  {_NEXT_LOOP}
  %longest = load i64, ptr %longest.at
  %longer = call i64 @llvm.smax.i64(i64 %length, i64 %longest)
  store i64 %longer, ptr %longest.at
  %own = call i64 @llvm.smin.i64(i64 %count, i64 %allowed)
  %helpers = sub i64 %own, 1
  %larger = add i64 %team, %helpers
  %needed = mul i64 %own, {SLICES_PER_THREAD}
  %is.coarse = icmp sgt i64 %grain, 1
  %is.few = icmp slt i64 %length, %needed
  %is.uneven = and i1 %is.coarse, %is.few
  %joined = select i1 %is.uneven, i64 {-(2**32)}, i64 %larger
  store i64 %joined, ptr %team.at
  ret void
}}

; Where a loop is cut at the start of a slice. Each thread has a range of `all` slices, of which
; this loop takes `own`, from the `first` on. Its steps are shifted by a `phase` of less than one.
define internal i64 @cut(i64 %slice, i64 %all, i64 %first, i64 %own, i64 %team, i64 %phase,
                         i64 %length) nounwind {{
  %range = udiv i64 %slice, %all
  %place = urem i64 %slice, %all
  %beyond = sub i64 %place, %first
  %begun = call i64 @llvm.smax.i64(i64 %beyond, i64 0)
  %inside = call i64 @llvm.smin.i64(i64 %begun, i64 %own)
  %before = mul i64 %range, %own
  %share = add i64 %before, %inside
  %scaled = mul i64 %share, %length
  %shifted = add i64 %scaled, %phase
  %shares = mul i64 %team, %own
  %cut = sdiv i64 %shifted, %shares
  ret i64 %cut
}}

; Kernels that share memory go through each slice together. The others take a part of a thread's
; range each, so that it still streams through one's weights, and their phases spread short loops.
define internal void @run_slice({_LAUNCH_PARAMETERS}) nounwind {{
  {_FIELDS}
  {_NEXT_LOOP}
  %kernels = load i64, ptr %kernels.at
  %slices = load i64, ptr %slices.at
  %all = mul i64 %slices, %kernels
  %own = select i1 %is.free, i64 %slices, i64 %all
  %turn = select i1 %is.free, i64 %kernel, i64 0
  %first = mul i64 %turn, %slices
  %spread = mul i64 %first, %team
  %phase = udiv i64 %spread, %kernels
  %start = load i64, ptr %start.at
  %stop = load i64, ptr %stop.at
  %low = call i64 @cut(i64 %start, {_CUT})
  %high = call i64 @cut(i64 %stop, {_CUT})
  %from = mul i64 %low, %grain
  %end = mul i64 %high, %grain
  %to = call i64 @llvm.smin.i64(i64 %end, i64 %count)
  %has.work = icmp slt i64 %from, %to
  br i1 %has.work, label %run, label %done
run:
  %thread = load i64, ptr %thread.at
  call void %function(ptr %closure, i64 %from, i64 %to, i64 %thread)
  br label %done
done:
  ret void
}}

define internal void @region_task(ptr %shared, i64 %start, i64 %stop, i64 %thread) nounwind {{
  %state = alloca [{_STATE_BYTES} x i8], align {abi.CACHE_LINE}
  {_FIELDS}
  %copy = load <{_STATE_BYTES // 8} x i64>, ptr %shared, align 8
  store <{_STATE_BYTES // 8} x i64> %copy, ptr %state, align 8
  store i64 %start, ptr %start.at
  store i64 %stop, ptr %stop.at
  store i64 %thread, ptr %thread.at
  call void @call_kernels(ptr %state, ptr @run_slice)
  ret void
}}

define internal void @run_region(ptr %context, ptr %inputs, ptr %outputs, ptr %frame, ptr %part,
                                 ptr %grains, i64 %kernels) noinline nounwind {{
  %state = alloca [{_STATE_BYTES} x i8], align {abi.CACHE_LINE}
  {_FIELDS}
  %copy = load <{_CONTEXT_BYTES // 8} x i64>, ptr %context, align 8
  store <{_CONTEXT_BYTES // 8} x i64> %copy, ptr %state, align 8
  %threads = load i64, ptr %threads.at
  %launch = load ptr, ptr %launch.at
  %pool = load ptr, ptr %pool.at
  %profile.at = {field("profile")}
  %profile = load ptr, ptr %profile.at
  %is.timed = icmp ne ptr %profile, null
  %is.alone = icmp eq i64 %threads, 1
  %is.plain = or i1 %is.timed, %is.alone
  br i1 %is.plain, label %in.turn, label %measure
measure:
  ; Only the caller's own context may stop a run, or call Python.
  store ptr null, ptr %terminate.at
  store ptr null, ptr %poll.at
  store ptr %part, ptr %part.at
  store ptr %inputs, ptr %inputs.at
  store ptr %outputs, ptr %outputs.at
  store ptr %frame, ptr %frame.at
  store ptr %grains, ptr %grains.at
  store i64 %kernels, ptr %kernels.at
  store i64 0, ptr %longest.at
  store i64 1, ptr %team.at
  call void @call_kernels(ptr %state, ptr @note_loop)
  %wanted = load i64, ptr %team.at
  %team = call i64 @llvm.smin.i64(i64 %wanted, i64 %threads)
  %pays = icmp sgt i64 %team, 1
  br i1 %pays, label %together, label %in.turn
together:
  %longest = load i64, ptr %longest.at
  %last = sub i64 %longest, 1
  %fewer = udiv i64 %last, %team
  %each = add i64 %fewer, 1
  %slices = call i64 @llvm.smin.i64(i64 %each, i64 {_MOST_SLICES})
  store i64 %team, ptr %team.at
  store i64 %slices, ptr %slices.at
  %range = mul i64 %slices, %kernels
  %count = mul i64 %range, %team
  call void %launch(ptr %pool, ptr @region_task, ptr %state, i64 %count, i64 %team)
  ret void
in.turn:
  call void %part(ptr %context, ptr %inputs, ptr %outputs, ptr %frame)
  ret void
}}
"""


def run_region(out: Writer, part: str, grains: Sequence[int]) -> None:
    """`part` names the function of the entry point that calls the region's kernels."""
    for name in ("llvm.smin.i64", "llvm.smax.i64"):
        out.module.declare(name, f"declare i64 @{name}(i64, i64)")
    out.module.declare("run_region", _SUPPORT)
    table = ", ".join(f"i64 {grain}" for grain in grains)
    out.module.declare(
        f"{part}.grains", f"@{part}.grains = private constant [{len(grains)} x i64] [{table}]"
    )
    arguments = f"ptr @{part}, ptr @{part}.grains, i64 {len(grains)}"
    out.do(
        f"call void @run_region(ptr %context, ptr %inputs, ptr %outputs, ptr %frame, {arguments})"
    )
