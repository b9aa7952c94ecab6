"""What this machine can run. All that is specific to Linux at run time is here."""

import contextlib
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
# What an extension of a level needs beyond it.
_EXTENSIONS: dict[str, dict[str, tuple[str, ...]]] = {
    "x86-64-v3": {"vnni": ("avxvnni",)},
    "x86-64-v4": {"vnni": ("avx512vnni",), "bf16": ("avx512vnni", "avx512bf16")},
    "aarch64": {"dotprod": ("dotprod",)},
}
# Linux's number for the vector of a CPU's capabilities, and the bit of AArch64's dot product.
HARDWARE_CAPABILITIES, DOT_PRODUCT_BIT = 16, 20

SYSTEM = "Linux"


def architecture() -> str:
    return platform.machine()


def describe() -> str:
    return f"{platform.system()} on {levels()[-1] if levels() else platform.machine()}"


@functools.cache
def levels() -> tuple[str, ...]:
    """The targets whose code runs here, the best one last."""
    if platform.system() != SYSTEM:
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


@functools.cache
def runnable() -> tuple[str, ...]:
    """The levels, each followed by those of its extensions that run here."""
    if levels() == ("aarch64",):
        capabilities = ctypes.CDLL(None).getauxval(ctypes.c_ulong(HARDWARE_CAPABILITIES))
        features = {"dotprod": capabilities >> DOT_PRODUCT_BIT & 1}
    elif levels():
        import llvmlite.binding as llvm

        features = llvm.get_host_cpu_features()
    found = []
    for level in levels():
        more = _EXTENSIONS.get(level, {}).items()
        found += [
            level,
            *(f"{level}-{name}" for name, needed in more if all(map(features.get, needed))),
        ]
    return tuple(found)


def _read_quota(folder: Path) -> float:
    for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        try:
            quota, period = map(int, " ".join((folder / f).read_text() for f in files).split())
        except (OSError, ValueError):
            continue
        if quota > 0 and period > 0:
            return quota / period
    return math.inf


def cpu_quota(root: Path = Path("/")) -> float:
    """The CPUs' worth of time that the process's control group and those above it allow."""
    groups = [("", "/"), ("cpu", "/")]
    with contextlib.suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                groups.append(("cpu" if controllers else "", group))
    return min(
        _read_quota(root / "sys/fs/cgroup" / mount / folder)
        for mount, group in groups
        for folder in (Path(group.lstrip("/")), *Path(group.lstrip("/")).parents)
    )


def usable_cpus() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
    return max(math.floor(min(allowed, cpu_quota())), 1)
