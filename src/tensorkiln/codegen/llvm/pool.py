"""The thread pool, as LLVM IR.

A launch cuts a loop into tasks and gives each thread a range of them, in a cache line of its own:
`threads << 32 | end << 16 | next`. A thread takes its own from the front, so that its cache holds
the same data in one kernel after another, and then steals from the backs of the others. The job is
read only after a task is claimed, and the caller waits for finished tasks, never for workers, so a
late, sleeping or missing worker delays nobody.

A pool of all zeros is valid, and starts its workers when it first needs them. So the child of a
fork only has to clear it.
"""

from tensorkiln.codegen.llvm.float_mode import float_mode
from tensorkiln.runtime import abi
from tensorkiln.target.machines import Target

_TASKS_PER_THREAD = 32
# A worker spins this long, a fraction of a millisecond, before it sleeps.
_SPINS = 8192
_SPINS_PER_YIELD = 64

# Each has a cache line. All zeros is a valid mutex and condition.
_FIELDS = ("busy", "epoch", "sleepers", "pending", "job", "mutex", "condition", "workers")


def pool_source(target: Target) -> str:
    fields = "\n  ".join(
        f"%{name} = getelementptr i8, ptr %pool, i64 {line * abi.CACHE_LINE}"
        for line, name in enumerate(_FIELDS)
    )
    fields += f"""
  %job.closure = getelementptr i64, ptr %job, i64 1
  %job.count = getelementptr i64, ptr %job, i64 2
  %job.tasks = getelementptr i64, ptr %job, i64 3
  %ranges = getelementptr i8, ptr %pool, i64 {abi.POOL_HEADER_LINES * abi.CACHE_LINE}"""
    line = f"[{abi.CACHE_LINE} x i8]"
    if target.architecture == "x86_64":
        pause_declaration = pause = "@llvm.x86.sse2.pause()"
    else:
        pause_declaration, pause = "@llvm.aarch64.isb(i32)", "@llvm.aarch64.isb(i32 15)"
    return f"""
target triple = "{target.triple}"
declare void {pause_declaration}
declare i32 @sched_yield()
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_broadcast(ptr)
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i64 @llvm.smin.i64(i64, i64)
{float_mode(target)}

define internal void @relax(i64 %spins) nounwind {{
  call void {pause}
  %phase = urem i64 %spins, {_SPINS_PER_YIELD}
  %due = icmp eq i64 %phase, {_SPINS_PER_YIELD - 1}
  br i1 %due, label %yield, label %done
yield:
  call i32 @sched_yield()
  br label %done
done:
  ret void
}}

define internal void @drain(ptr %pool, i64 %me) nounwind {{
entry:
  {fields}
  %mine = getelementptr {line}, ptr %ranges, i64 %me
  %first = load atomic i64, ptr %mine monotonic, align 8
  %team = lshr i64 %first, 32
  br label %visit
visit:
  %turn = phi i64 [0, %entry], [%turn.next, %move]
  %done.before = phi i64 [0, %entry], [%done, %move]
  %more = icmp ult i64 %turn, %team
  br i1 %more, label %choose, label %report
choose:
  %ahead = add i64 %me, %turn
  %owner = urem i64 %ahead, %team
  %range = getelementptr {line}, ptr %ranges, i64 %owner
  br label %look
look:
  %done = phi i64 [%done.before, %choose], [%done, %claim], [%done.next, %run]
  %word = load atomic i64, ptr %range monotonic, align 8
  %next = and i64 %word, 65535
  %upper = lshr i64 %word, 16
  %end = and i64 %upper, 65535
  %threads = lshr i64 %word, 32
  %left = icmp ult i64 %next, %end
  %in.team = icmp ult i64 %me, %threads
  %open = and i1 %left, %in.team
  br i1 %open, label %claim, label %move
claim:
  %own = icmp eq i64 %turn, 0
  %change = select i1 %own, i64 1, i64 -65536
  %taken = add i64 %word, %change
  %swap = cmpxchg ptr %range, i64 %word, i64 %taken acquire monotonic
  %won = extractvalue {{i64, i1}} %swap, 1
  br i1 %won, label %run, label %look
run:
  %last = sub i64 %end, 1
  %task = select i1 %own, i64 %next, i64 %last
  %function = load ptr, ptr %job
  %closure = load ptr, ptr %job.closure
  %count = load i64, ptr %job.count
  %tasks = load i64, ptr %job.tasks
  %low = mul i64 %task, %count
  %high = add i64 %low, %count
  %start = udiv i64 %low, %tasks
  %stop = udiv i64 %high, %tasks
  call void %function(ptr %closure, i64 %start, i64 %stop, i64 %me)
  %done.next = add i64 %done, 1
  br label %look
move:
  %turn.next = add i64 %turn, 1
  br label %visit
report:
  %idle = icmp eq i64 %done.before, 0
  br i1 %idle, label %exit, label %count.down
count.down:
  atomicrmw sub ptr %pending, i64 %done.before release
  br label %exit
exit:
  ret void
}}

define void @{abi.POOL_LAUNCH}(ptr %pool, ptr %function, ptr %closure,
                               i64 %count, i64 %allowed) nounwind {{
entry:
  {fields}
  %handle = alloca i64
  %team = call i64 @llvm.smin.i64(i64 %count, i64 %allowed)
  %alone = icmp sle i64 %team, 1
  br i1 %alone, label %serial, label %enter
enter:
  %swap = cmpxchg ptr %busy, i64 0, i64 1 acquire monotonic
  %entered = extractvalue {{i64, i1}} %swap, 1
  br i1 %entered, label %check.workers, label %serial
check.workers:
  %started = load i64, ptr %workers
  %number = add i64 %started, 1
  %short = icmp slt i64 %number, %team
  br i1 %short, label %spawn, label %publish
spawn:
  store i64 %number, ptr %workers
  %slot = getelementptr {line}, ptr %ranges, i64 %number
  %number.at = getelementptr i64, ptr %slot, i64 1
  store i64 %number, ptr %number.at
  call i32 @pthread_create(ptr %handle, ptr null, ptr @worker, ptr %slot)
  br label %check.workers
serial:
  call void %function(ptr %closure, i64 0, i64 %count, i64 0)
  ret void
publish:
  %most = mul i64 %team, {_TASKS_PER_THREAD}
  %tasks = call i64 @llvm.smin.i64(i64 %count, i64 %most)
  store ptr %function, ptr %job
  store ptr %closure, ptr %job.closure
  store i64 %count, ptr %job.count
  store i64 %tasks, ptr %job.tasks
  store atomic i64 %tasks, ptr %pending monotonic, align 8
  %team.bits = shl i64 %team, 32
  br label %distribute
distribute:
  %thread = phi i64 [0, %publish], [%thread.next, %distribute]
  %next = phi i64 [0, %publish], [%end, %distribute]
  %thread.next = add i64 %thread, 1
  %scaled = mul i64 %thread.next, %tasks
  %end = udiv i64 %scaled, %team
  %end.bits = shl i64 %end, 16
  %bounds = or i64 %end.bits, %next
  %word = or i64 %team.bits, %bounds
  %range = getelementptr {line}, ptr %ranges, i64 %thread
  store atomic i64 %word, ptr %range release, align 8
  %more = icmp ult i64 %thread.next, %team
  br i1 %more, label %distribute, label %announce
announce:
  atomicrmw add ptr %epoch, i64 1 seq_cst
  %asleep = load atomic i64, ptr %sleepers seq_cst, align 8
  %nobody = icmp eq i64 %asleep, 0
  br i1 %nobody, label %work, label %wake
wake:
  call i32 @pthread_mutex_lock(ptr %mutex)
  call i32 @pthread_cond_broadcast(ptr %condition)
  call i32 @pthread_mutex_unlock(ptr %mutex)
  br label %work
work:
  call void @drain(ptr %pool, i64 0)
  br label %wait
wait:
  %spins = phi i64 [0, %work], [%spins.next, %spin]
  %unfinished = load atomic i64, ptr %pending acquire, align 8
  %finished = icmp eq i64 %unfinished, 0
  br i1 %finished, label %leave, label %spin
spin:
  call void @relax(i64 %spins)
  %spins.next = add i64 %spins, 1
  br label %wait
leave:
  store atomic i64 0, ptr %busy release, align 8
  ret void
}}

define internal ptr @worker(ptr %own) nounwind {{
entry:
  call i64 @enter_float_mode()
  %me.at = getelementptr i64, ptr %own, i64 1
  %me = load i64, ptr %me.at
  %back = sub i64 {-abi.POOL_HEADER_LINES}, %me
  %pool = getelementptr {line}, ptr %own, i64 %back
  {fields}
  br label %work
work:
  %seen = load atomic i64, ptr %epoch acquire, align 8
  call void @drain(ptr %pool, i64 %me)
  br label %watch
watch:
  %spins = phi i64 [0, %work], [%spins.next, %spin]
  %now = load atomic i64, ptr %epoch monotonic, align 8
  %quiet = icmp eq i64 %now, %seen
  br i1 %quiet, label %spin, label %work
spin:
  call void @relax(i64 %spins)
  %spins.next = add i64 %spins, 1
  %keep.spinning = icmp ult i64 %spins.next, {_SPINS}
  br i1 %keep.spinning, label %watch, label %lock
lock:
  call i32 @pthread_mutex_lock(ptr %mutex)
  atomicrmw add ptr %sleepers, i64 1 seq_cst
  br label %recheck
recheck:
  %latest = load atomic i64, ptr %epoch seq_cst, align 8
  %still = icmp eq i64 %latest, %seen
  br i1 %still, label %sleep, label %unlock
sleep:
  call i32 @pthread_cond_wait(ptr %condition, ptr %mutex)
  br label %recheck
unlock:
  atomicrmw sub ptr %sleepers, i64 1 seq_cst
  call i32 @pthread_mutex_unlock(ptr %mutex)
  br label %work
}}
"""
