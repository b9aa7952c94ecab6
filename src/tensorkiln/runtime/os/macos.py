"""macOS on arm64."""

from __future__ import annotations

import ctypes
import mmap
import os
import struct
from pathlib import Path
from typing import BinaryIO

from tensorkiln.runtime.os import features
from tensorkiln.runtime.os.interface import TRUNCATED, MappedCode
from tensorkiln.runtime.os.posix import Posix, address_of_pages

MAP_JIT = 0x800
_LONGEST_VALUE, _F_FULLFSYNC = 256, 51
# The magic and the number of load commands; a command's kind and length; a segment's place.
_HEADER, _COMMAND, _SEGMENT = (struct.Struct(x) for x in ("<4s12xI12x", "<II", "<32xQQ"))
_MACH_O, _UNIVERSAL, _LC_SEGMENT_64 = b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe", 0x19


class MacOs(Posix):
    def _sysctl(self, name: str) -> bytes:
        """Empty if this version of the system lacks the name."""
        value, size = ctypes.create_string_buffer(_LONGEST_VALUE), ctypes.c_size_t(_LONGEST_VALUE)
        failed = self.process.sysctlbyname(
            name.encode(), value, ctypes.pointer(size), None, ctypes.c_size_t(0)
        )
        return b"" if failed else value.raw[: size.value]

    def _number(self, name: str) -> int:
        return int.from_bytes(self._sysctl(name), "little")

    def _text(self, name: str) -> str:
        return self._sysctl(name).rstrip(b"\0").decode(errors="replace")

    def capability_words(self) -> dict[str, int]:
        names = features.SYSCTL_NAMES
        return features.masks(feature for feature in names if self._number(names[feature]))

    def cpu_model(self) -> str:
        return self._text("machdep.cpu.brand_string")

    def allowed_cpus(self) -> int:
        return self._number(features.PERFORMANCE_CORES) or self._number(features.ALL_CORES)

    def cache_bytes(self, level: int) -> int | None:
        # A cluster of cores shares its level 2, and the cache behind that has no name.
        sharers = self._number("hw.perflevel0.cpusperl2")
        if level != 2 or not sharers:
            return None
        return self._number("hw.perflevel0.l2cachesize") // sharers or None

    def is_forked(self) -> bool:
        return True

    def _map_code(self, content: bytes) -> MappedCode:
        code = self._in_jit_pages(content) or super()._map_code(content)
        start, size = ctypes.c_void_p(code.address), ctypes.c_size_t(len(content))
        self.process.sys_icache_invalidate(start, size)
        return code

    def _in_jit_pages(self, content: bytes) -> MappedCode | None:
        """Each thread sees these as either writable or executable, and switches for itself.

        The hardened runtime refuses them to a program without the `allow-jit` entitlement. One that
        has `allow-unsigned-executable-memory` instead may change the protection of plain pages.
        """
        if not self.process.pthread_jit_write_protect_supported_np():
            return None
        protection = mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC
        try:
            pages = mmap.mmap(-1, len(content), mmap.MAP_PRIVATE | MAP_JIT, protection)
        except OSError:
            return None
        try:
            self.process.pthread_jit_write_protect_np(0)
            pages.write(content)
        finally:
            self.process.pthread_jit_write_protect_np(1)
        return MappedCode(address_of_pages(pages), pages)

    def write_through(self, descriptor: int) -> None:
        import fcntl

        # Here `fsync` leaves the data in the drive's cache. Not every file system offers more.
        try:
            fcntl.fcntl(descriptor, _F_FULLFSYNC)
        except OSError:
            super().write_through(descriptor)

    def lock_domain(self) -> str:
        if not (boot := self._text("kern.bootsessionuuid")):
            raise OSError("this boot has no identifier")
        return boot[:8].lower()

    def cache_home(self) -> Path:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / "Library" / "Caches")

    def library_fault(self, file: BinaryIO, size: int) -> str | None:
        magic, commands = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size, b"\0"))
        if magic == _UNIVERSAL:  # the dynamic linker checks the length of each slice
            return None
        if magic != _MACH_O:
            return "it is not a 64-bit shared library; build it with cc -dynamiclib"
        try:
            for _ in range(commands):
                kind, length = _COMMAND.unpack(file.read(_COMMAND.size))
                body = file.read(min(max(length - _COMMAND.size, 0), size))
                if kind == _LC_SEGMENT_64 and sum(_SEGMENT.unpack_from(body)) > size:
                    return TRUNCATED
        except struct.error:
            return TRUNCATED
        return None
