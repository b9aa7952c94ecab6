"""Linux."""

from __future__ import annotations

import contextlib
import ctypes
import math
import mmap
import os
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

from tensorkiln.runtime.os import features
from tensorkiln.runtime.os.interface import TRUNCATED, MappedCode
from tensorkiln.runtime.os.posix import DlInfo, Posix

_CPU_FIELDS = ("model name", "cpu family", "model", "CPU implementer", "CPU part")
_PF_FORKNOEXEC, _MADV_HUGEPAGE = 0x40, 14
_DESCRIPTORS = "/proc/self/fd"
# Of a 64-bit ELF header: the magic, and the offset, entry size and count of the section headers.
_ELF = struct.Struct("5s35xQ10xHH")
_RTLD_DL_SYMENT, _STT_OBJECT = 1, 1


class _SymbolEntry(ctypes.Structure):
    """The start of `Elf64_Sym`."""

    _fields_ = (("name", ctypes.c_uint32), ("info", ctypes.c_uint8))


class Linux(Posix):
    """`root` is where `proc` and `sys` are."""

    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root

    def _text(self, path: str | Path) -> str:
        return os.fsdecode((self._root / path).read_bytes())

    def capability_words(self) -> dict[str, int]:
        keys = features.AUXILIARY_KEYS.items()
        return {word: self.process.getauxval(ctypes.c_ulong(key)) for word, key in keys}

    def cpu_model(self) -> str:
        # A virtual machine may give several generations one name, so their numbers are part of it.
        found: dict[str, str] = {}
        for line in self._text("proc/cpuinfo").splitlines():
            name, _, value = line.partition(":")
            found.setdefault(name.strip(), value.strip())
        return " / ".join(found[name] for name in _CPU_FIELDS if name in found)

    def allowed_cpus(self) -> int:
        return len(os.sched_getaffinity(0))

    def cpu_quota(self) -> float:
        """The least that the process's control group and those above it allow."""
        groups = [("", "/"), ("cpu", "/")]
        with contextlib.suppress(OSError, ValueError):
            for line in self._text("proc/self/cgroup").splitlines():
                _, controllers, group = line.split(":", 2)
                if not controllers or "cpu" in controllers.split(","):
                    groups.append(("cpu" if controllers else "", group))
        return min(
            self._quota_of(Path("sys/fs/cgroup", mount, folder))
            for mount, group in groups
            for folder in (Path(group.lstrip("/")), *Path(group.lstrip("/")).parents)
        )

    def _quota_of(self, group: Path) -> float:
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            try:
                quota, period = map(int, " ".join(self._text(group / x) for x in files).split())
            except (OSError, ValueError):
                continue
            if quota > 0 and period > 0:
                return quota / period
        return math.inf

    def cache_bytes(self, level: int) -> int | None:
        try:
            text = self._text(f"sys/devices/system/cpu/cpu0/cache/index{level}/size")
            return 1024 * int(text.strip().removesuffix("K"))
        except (OSError, ValueError):
            return None

    def is_forked(self) -> bool:
        try:
            flags = int(self._text("proc/self/stat").rpartition(")")[2].split()[6])
        except OSError:
            return True
        return bool(flags & _PF_FORKNOEXEC)

    def _map_code(self, content: bytes) -> MappedCode:
        code = super()._map_code(content)
        if self.architecture() == "aarch64":
            # glibc exports no such function. Without libgcc, it is enough that the kernel flushes
            # the instruction cache for a page that first becomes executable.
            with contextlib.suppress(OSError):
                clear_cache = ctypes.CDLL("libgcc_s.so.1")["__clear_cache"]
                clear_cache(*map(ctypes.c_void_p, (code.address, code.address + len(content))))
        return code

    def advise_huge_pages(self, address: int, size: int) -> None:
        start = ctypes.c_void_p(address - address % mmap.PAGESIZE)
        self.process.madvise(start, ctypes.c_size_t(size), _MADV_HUGEPAGE)

    def create_unnamed(self, folder: Path, mode: int) -> int | None:
        if os.path.isdir(_DESCRIPTORS):
            with contextlib.suppress(OSError):
                return os.open(folder, os.O_WRONLY | os.O_TMPFILE, mode)
        return None

    def give_name(self, descriptor: int, path: Path) -> None:
        # Python follows the descriptor's symbolic link only with a `src_dir_fd`, which is not used.
        os.link(f"{_DESCRIPTORS}/{descriptor}", path, src_dir_fd=descriptor)

    def lock_domain(self) -> str:
        return self._text("proc/sys/kernel/random/boot_id")[:8]

    def cache_home(self) -> Path:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")

    def c_libraries(self) -> Sequence[ctypes.CDLL]:
        has_libm = hasattr(self.process, "sinf")
        return [self.process] if has_libm else [self.process, ctypes.CDLL("libm.so.6")]

    def library_fault(self, file: BinaryIO, size: int) -> str | None:
        magic, start, entry, count = _ELF.unpack(file.read(_ELF.size).ljust(_ELF.size, b"\0"))
        if magic != b"\x7fELF\x02":
            return "it is not a 64-bit shared library; build it with cc -shared -fPIC"
        return TRUNCATED if start + entry * count > size else None

    def file_of_function(self, address: int) -> str | None:
        if hasattr(self.process, "dladdr1"):
            place, symbol = ctypes.byref(DlInfo()), ctypes.POINTER(_SymbolEntry)()
            at = ctypes.c_void_p(address)
            self.process.dladdr1(at, place, ctypes.byref(symbol), _RTLD_DL_SYMENT)
            if symbol and symbol.contents.info & 15 == _STT_OBJECT:
                return None
        return super().file_of_function(address)
