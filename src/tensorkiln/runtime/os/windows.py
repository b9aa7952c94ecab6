"""Windows on x86-64."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import math
import os
import re
import stat
import struct
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from ctypes import byref
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from tensorkiln.runtime.os import win32, windows_security
from tensorkiln.runtime.os.interface import TRUNCATED, MappedCode, OperatingSystem
from tensorkiln.runtime.os.win32 import check, kernel32

assert sys.platform == "win32" or not TYPE_CHECKING  # mypy checks this with --platform win32
if sys.platform == "win32":
    import msvcrt
    import winreg

_CPU_KEY = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"
_ALL_GROUPS = 0xFFFF
# From this build on, a process's threads spread over all groups of 64 processors.
_SPANS_GROUPS = 20348
_JOB_CPU_RATE, _HARD_CAP, _WHOLE_MACHINE = 15, 0x1 | 0x4, 10_000
# Of SYSTEM_LOGICAL_PROCESSOR_INFORMATION: its kind, and a cache's level and size.
_PROCESSOR_RECORD, _RELATION_CACHE = struct.Struct("8xI4xB3xI8x"), 2

_READ, _WRITE, _SHARE_ALL = 0x80000000, 0x40000000, 0x7
_CREATE_NEW, _OPEN_EXISTING, _OPEN_ALWAYS = 1, 3, 4
_FILE_BASIC_INFO, _TICKS_BEFORE_1970 = 0, 116_444_736_000_000_000
_FAIL_IMMEDIATELY, _EXCLUSIVE, _ERROR_LOCK_VIOLATION = 0x1, 0x2, 33
# A lock keeps others from reading its bytes, so ours is on one that no file has.
_LOCKED_BYTE = 2**62
# Only a file can be locked, so this one stands for its folder.
_FOLDER_LOCK = ".tensorkiln.lock"
_PAUSES = (0, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5)
_MOST_DESCRIPTORS, _LONGEST_PATH = 8192, 2**15

_MEM_COMMIT, _MEM_RESERVE, _MEM_RELEASE = 0x1000, 0x2000, 0x8000
_PAGE_READWRITE, _PAGE_EXECUTE_READ = 0x04, 0x20
# Of MEMORY_BASIC_INFORMATION: the start of the allocation, and the pages' protection.
_MEMORY_RECORD, _ANY_EXECUTE = struct.Struct("8xQ20xI8x"), 0xF0
# Of a PE file: where its header is; the header's start; and where a section is.
_DOS, _PE, _SECTION = (struct.Struct(x) for x in ("<2s58xI", "<4sHH12xH2x", "<16xII16x"))
_AMD64 = 0x8664


class _Pages:
    def __init__(self, size: int) -> None:
        self.address = kernel32.VirtualAlloc(
            None, size, _MEM_RESERVE | _MEM_COMMIT, _PAGE_READWRITE
        )
        check(self.address)
        # Other threads may still be running code in them when the interpreter exits.
        weakref.finalize(self, kernel32.VirtualFree, self.address, 0, _MEM_RELEASE).atexit = False


def _open(path: str | Path, access: int, disposition: int) -> int:
    """Python's own `open` would keep everyone from renaming or deleting the file."""
    if "\0" in os.fspath(path):
        raise ValueError("embedded null character")
    handle = kernel32.CreateFileW(os.fspath(path), access, _SHARE_ALL, None, disposition, 0, None)
    check(handle != win32.INVALID_HANDLE)
    return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)


def _replace_open_file(new: Path, old: Path, spare: Path) -> None:
    """A file that is open or mapped cannot be replaced, but one from `_open` can be renamed."""
    old.replace(spare)
    try:
        new.rename(old)
    except BaseException:
        with contextlib.suppress(FileExistsError):  # another writer has taken the name
            spare.rename(old)
        raise
    finally:
        if old.exists():
            with contextlib.suppress(OSError):  # a later sweep removes it
                spare.unlink()


class Windows(OperatingSystem):
    def __init__(self) -> None:
        self._seeking = threading.Lock()

    def architecture(self) -> str:
        # `platform` would tell the hardware's, even where this process is emulated.
        built_for = re.findall(r"\((AMD64|ARM64)\)", sys.version) or ["x86"]
        return {"AMD64": "x86_64", "ARM64": "aarch64"}.get(built_for[0], built_for[0])

    def cpu_model(self) -> str:
        with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, _CPU_KEY) as key:
            names = ("ProcessorNameString", "Identifier")
            return " / ".join(winreg.QueryValueEx(key, name)[0].strip() for name in names)

    def allowed_cpus(self) -> int:
        own, group = ctypes.c_uint64(), ctypes.c_uint64()
        kernel32.GetProcessAffinityMask(kernel32.GetCurrentProcess(), byref(own), byref(group))
        is_free = own.value == group.value and sys.getwindowsversion().build >= _SPANS_GROUPS
        if is_free or not own.value:
            return int(kernel32.GetActiveProcessorCount(_ALL_GROUPS))
        return own.value.bit_count()

    def cpu_quota(self) -> float:
        """That of the process's job, as a container has."""
        control = (ctypes.c_uint32 * 2)()
        kernel32.QueryInformationJobObject(None, _JOB_CPU_RATE, control, 8, None)
        flags, rate = control
        if flags & _HARD_CAP != _HARD_CAP:
            return math.inf
        # The rate is rounded down, and so would the count be.
        return float(kernel32.GetActiveProcessorCount(_ALL_GROUPS) * (rate + 1) / _WHOLE_MACHINE)

    def cache_bytes(self, level: int) -> int | None:
        size = ctypes.c_uint32()
        kernel32.GetLogicalProcessorInformation(None, byref(size))
        records = ctypes.create_string_buffer(size.value)
        kernel32.GetLogicalProcessorInformation(records, byref(size))
        for kind, own_level, capacity in _PROCESSOR_RECORD.iter_unpack(records.raw):
            if (kind, own_level) == (_RELATION_CACHE, level):
                return int(capacity)
        return None

    def at_fork(
        self,
        before: Callable[[], object] | None = None,
        after_in_parent: Callable[[], object] | None = None,
        after_in_child: Callable[[], object] | None = None,
    ) -> None:
        pass

    def is_forked(self) -> bool:
        return False

    def child_options(self, handles: Sequence[int], is_detached: bool = False) -> dict[str, Any]:
        import subprocess

        for handle in handles:
            os.set_handle_inheritable(handle, True)
        return {
            "startupinfo": subprocess.STARTUPINFO(lpAttributeList={"handle_list": [*handles]}),
            "creationflags": subprocess.CREATE_NEW_PROCESS_GROUP if is_detached else 0,
        }

    def connection(self, handle: int) -> Any:
        from multiprocessing.connection import PipeConnection

        return PipeConnection(handle)

    def describe_exit(self, status: int) -> str:
        return f"exception {status:#x}" if status >= 2**31 else f"exit status {status}"

    def quote(self, argument: str) -> str:
        if re.fullmatch(r"[\w.:/\\+-]+", argument):
            return argument
        # Both shells take double quotes. A backslash before one would escape it.
        doubled = re.sub(r'(\\+)(?="|$)', r"\1\1", argument)
        return '"' + doubled.replace('"', '""') + '"'

    def _map_code(self, content: bytes) -> MappedCode:
        pages, previous = _Pages(size := len(content)), ctypes.c_uint32()
        ctypes.memmove(pages.address, content, size)
        check(kernel32.VirtualProtect(pages.address, size, _PAGE_EXECUTE_READ, byref(previous)))
        kernel32.FlushInstructionCache(kernel32.GetCurrentProcess(), pages.address, size)
        return MappedCode(pages.address, pages)

    def release(self, address: int | None) -> None:
        win32.ucrtbase._aligned_free(address)

    def open_to_read(self, path: str | Path) -> BinaryIO:
        return open(_open(path, _READ, _OPEN_EXISTING), "rb")

    def read_at(self, descriptor: int, size: int, offset: int) -> bytes:
        with self._seeking:
            os.lseek(descriptor, offset, os.SEEK_SET)
            return os.read(descriptor, size)

    def changed_at(self, descriptor: int) -> int:
        # Python's `st_ctime` is the time of creation here.
        times, handle = (ctypes.c_int64 * 5)(), msvcrt.get_osfhandle(descriptor)
        check(kernel32.GetFileInformationByHandleEx(handle, _FILE_BASIC_INFO, times, 40))
        _, _, written, changed, _ = times
        return int(100 * (max(written, changed) - _TICKS_BEFORE_1970))

    def descriptor_limit(self) -> int:
        return _MOST_DESCRIPTORS

    def create(self, path: Path, mode: int) -> int:
        return _open(path, _WRITE, _CREATE_NEW)

    def set_mode(self, descriptor: int, mode: int) -> None:
        """A file has its folder's permissions."""

    def replace(self, new: Path, old: Path, spare: Path) -> None:
        with contextlib.suppress(FileNotFoundError):
            if old.stat().st_file_attributes & stat.FILE_ATTRIBUTE_READONLY:
                raise PermissionError(errno.EACCES, "it is read-only")
        # A virus scanner, or another writer, may be in the way for a moment.
        for pause in _PAUSES:
            time.sleep(pause)
            with contextlib.suppress(PermissionError):
                new.replace(old)
                return
            with contextlib.suppress(PermissionError, FileExistsError, FileNotFoundError):
                _replace_open_file(new, old, spare)
                return
        raise PermissionError(
            errno.EACCES, "a program has it open; close that, or use another name"
        )

    def open_to_lock(self, path: Path) -> int:
        status = path.lstat()
        if status.st_reparse_tag in (stat.IO_REPARSE_TAG_SYMLINK, stat.IO_REPARSE_TAG_MOUNT_POINT):
            raise OSError(errno.ELOOP, "it is a link")
        if stat.S_ISDIR(status.st_mode):
            return _open(path / _FOLDER_LOCK, _READ, _OPEN_ALWAYS)
        return _open(path, _READ, _OPEN_EXISTING)

    def lock(self, descriptor: int, is_shared: bool = False, waits: bool = True) -> None:
        flags = (0 if is_shared else _EXCLUSIVE) | (0 if waits else _FAIL_IMMEDIATELY)
        overlapped = (ctypes.c_uint64 * 4)(0, 0, _LOCKED_BYTE, 0)
        if not kernel32.LockFileEx(msvcrt.get_osfhandle(descriptor), flags, 0, 1, 0, overlapped):
            error = win32.last_error()
            is_held = error.winerror == _ERROR_LOCK_VIOLATION
            raise BlockingIOError(errno.EAGAIN, "it is locked") if is_held else error

    def lock_domain(self) -> str:
        """One for all machines, since a file server enforces the locks."""
        return "01"

    def cache_home(self) -> Path:
        return Path(os.environ.get("LOCALAPPDATA") or Path.home() / "AppData" / "Local")

    def private_folder(self, parent: Path) -> Path | None:
        folder = parent / f"user-{windows_security.user_sid().rpartition('-')[2]}"
        windows_security.make_private(folder)
        is_link = folder.lstat().st_reparse_tag
        return folder if not is_link and windows_security.is_private(folder) else None

    def c_libraries(self) -> Sequence[ctypes.CDLL]:
        return win32.ucrtbase, kernel32, win32.ntdll

    def library_fault(self, file: BinaryIO, size: int) -> str | None:
        magic, start = _DOS.unpack(file.read(_DOS.size).ljust(_DOS.size, b"\0"))
        other = "it is not a DLL for x86-64; build it as one, with cl /LD or cc -shared"
        if magic != b"MZ":
            return other
        try:
            file.seek(start)
            signature, machine, sections, optional = _PE.unpack(file.read(_PE.size))
            if (signature, machine) != (b"PE\0\0", _AMD64):
                return other
            file.seek(optional, os.SEEK_CUR)
            ends = [sum(_SECTION.unpack(file.read(_SECTION.size))) for _ in range(sections)]
        except struct.error:
            return TRUNCATED
        return TRUNCATED if max(ends, default=0) > size else None

    def open_library(self, path: str) -> ctypes.CDLL:
        return ctypes.CDLL(path)

    def publish_library(self, path: str) -> None:
        """A DLL names the library of each symbol that it needs."""

    def close_library(self, library: ctypes.CDLL) -> None:
        kernel32.FreeLibrary(library._handle)

    def file_of_function(self, address: int) -> str | None:
        record = ctypes.create_string_buffer(_MEMORY_RECORD.size)
        kernel32.VirtualQuery(address, record, len(record))
        module, protection = _MEMORY_RECORD.unpack(record.raw)
        path = ctypes.create_unicode_buffer(_LONGEST_PATH)
        if protection & _ANY_EXECUTE and kernel32.GetModuleFileNameW(module, path, len(path)):
            return path.value
        return None
