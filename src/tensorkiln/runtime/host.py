"""What this machine can run. All that is specific to Linux at run time is here."""

import ctypes
import functools
import math
import os
import platform
from pathlib import Path

_X86_LEVELS = {
    "x86-64-v2": ("cx16", "popcnt", "sahf", "sse3", "ssse3", "sse4.1", "sse4.2"),
    "x86-64-v3": ("avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe", "xsave"),
    "x86-64-v4": ("avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"),
}


def describe() -> str:
    return f"{platform.system()} on {platform.machine()}"


@functools.cache
def levels() -> tuple[str, ...]:
    """The targets whose code runs here, the best one last."""
    if platform.system() != "Linux":
        return ()
    if platform.machine() != "x86_64":
        return ("aarch64",) if platform.machine() == "aarch64" else ()
    import llvmlite.binding as llvm

    features = llvm.get_host_cpu_features()
    found = []
    for level, needed in _X86_LEVELS.items():
        if not all(features.get(feature) for feature in needed):
            break
        found.append(level)
    return tuple(found)


def _quota() -> float:
    """The CPUs' worth of time that the container allows."""
    root = Path("/sys/fs/cgroup")
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = map(int, " ".join((root / f).read_text() for f in files).split())
        except (OSError, ValueError):
            continue
        if quota > 0 and period > 0:
            return quota / period
    return math.inf


def usable_cpus() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
    return math.ceil(min(allowed, _quota()))


def start_thread(function: int, argument: int) -> bool:
    """Run native code on a new thread that lives as long as the process."""
    create = ctypes.CDLL(None).pthread_create
    create.argtypes = [ctypes.c_void_p] * 4
    return bool(create(ctypes.byref(ctypes.c_uint64()), None, function, argument) == 0)
