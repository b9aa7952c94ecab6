"""Descriptions of the machines that code is generated for."""

import dataclasses
from pathlib import Path

from tensorkiln.errors import UnsupportedError, quoted
from tensorkiln.ir import dtypes
from tensorkiln.runtime import host

_KIB = 1024


@dataclasses.dataclass(frozen=True)
class Target:
    name: str
    triple: str
    cpu: str
    vector_bytes: int
    registers: int
    fused_multiply_add: bool
    cheap_masks: bool
    l2_bytes: int

    def lanes(self, dtype: str) -> int:
        return self.vector_bytes // dtypes.itemsize(dtype)


_X86, _ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"

# Only these names reach LLVM, which ends the process on one that it does not know.
TARGETS = {
    target.name: target
    for target in (
        Target("x86-64-v2", _X86, "x86-64-v2", 16, 16, False, False, 256 * _KIB),
        Target("x86-64-v3", _X86, "x86-64-v3", 32, 16, True, False, 512 * _KIB),
        Target("x86-64-v4", _X86, "x86-64-v4", 64, 32, True, True, 1024 * _KIB),
        Target("aarch64", _ARM, "generic", 16, 32, True, False, 512 * _KIB),
    )
}


def _host_l2_bytes() -> int | None:
    try:
        text = Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text()
        return int(text.strip().removesuffix("K")) * _KIB
    except (OSError, ValueError):
        return None


def resolve(target: str | None) -> Target:
    """The target of a name, or the best one that this machine runs."""
    if target is None:
        levels = host.levels()
        if not levels:
            raise UnsupportedError(
                f"this machine ({host.describe()}) is none of the targets, which are Linux on"
                f" {', '.join(TARGETS)}"
            )
        best = TARGETS[levels[-1]]
        return dataclasses.replace(best, l2_bytes=_host_l2_bytes() or best.l2_bytes)
    if not isinstance(target, str) or target not in TARGETS:
        raise UnsupportedError(f"unknown target {quoted(target)}; use one of {', '.join(TARGETS)}")
    return TARGETS[target]
