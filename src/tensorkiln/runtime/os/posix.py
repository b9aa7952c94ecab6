"""What Linux and macOS do alike. Modules that loading a model does not need are imported late."""

from __future__ import annotations

import _ctypes
import ctypes
import functools
import mmap
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from tensorkiln.runtime.os.interface import MappedCode, OperatingSystem

# macOS refuses to read more at once.
_LONGEST_READ = 2**31 - 1


class DlInfo(ctypes.Structure):
    _fields_ = (("file", ctypes.c_char_p), ("rest", ctypes.c_void_p * 3))


def address_of_pages(pages: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(pages))


class Posix(OperatingSystem):
    @functools.cached_property
    def process(self) -> Any:
        """The symbols of the program and of its libraries."""
        return ctypes.CDLL(None, use_errno=True)

    def architecture(self) -> str:
        machine = os.uname().machine
        # That is the kernel's, and a 32-bit Python, as on many a Raspberry Pi, cannot run its code.
        if sys.maxsize < 2**32:
            return f"32-bit {machine}"
        return "aarch64" if machine == "arm64" else machine

    def at_fork(
        self,
        before: Callable[[], object] | None = None,
        after_in_parent: Callable[[], object] | None = None,
        after_in_child: Callable[[], object] | None = None,
    ) -> None:
        hooks = before, after_in_parent, after_in_child
        times = zip(("before", "after_in_parent", "after_in_child"), hooks)
        os.register_at_fork(**{when: hook for when, hook in times if hook})

    def child_options(self, handles: Sequence[int], is_detached: bool = False) -> dict[str, Any]:
        return {"pass_fds": handles, "start_new_session": is_detached}

    def connection(self, handle: int) -> Any:
        from multiprocessing.connection import Connection

        return Connection(handle)

    def describe_exit(self, status: int) -> str:
        import signal

        return str(signal.strsignal(-status)) if status < 0 else f"exit status {status}"

    def quote(self, argument: str) -> str:
        import shlex

        return shlex.quote(argument)

    def _map_code(self, content: bytes) -> MappedCode:
        pages = mmap.mmap(-1, len(content), mmap.MAP_PRIVATE, mmap.PROT_READ | mmap.PROT_WRITE)
        pages.write(content)
        address, size = address_of_pages(pages), ctypes.c_size_t(len(content))
        if self.process.mprotect(ctypes.c_void_p(address), size, mmap.PROT_READ | mmap.PROT_EXEC):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return MappedCode(address, pages)

    def release(self, address: int | None) -> None:
        self.process.free(ctypes.c_void_p(address))

    def open_to_read(self, path: str | Path) -> BinaryIO:
        return open(path, "rb")

    def read_at(self, descriptor: int, size: int, offset: int) -> bytes:
        return os.pread(descriptor, min(size, _LONGEST_READ), offset)

    def changed_at(self, descriptor: int) -> int:
        return os.fstat(descriptor).st_ctime_ns

    def descriptor_limit(self) -> int:
        import resource

        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return 2**31 if limit == resource.RLIM_INFINITY else limit

    def create(self, path: Path, mode: int) -> int:
        return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)

    def set_mode(self, descriptor: int, mode: int) -> None:
        os.fchmod(descriptor, mode)

    def replace(self, new: Path, old: Path, spare: Path) -> None:
        new.replace(old)

    def open_to_lock(self, path: Path) -> int:
        return os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)

    def lock(self, descriptor: int, is_shared: bool = False, waits: bool = True) -> None:
        import fcntl

        kind = fcntl.LOCK_SH if is_shared else fcntl.LOCK_EX
        fcntl.flock(descriptor, kind if waits else kind | fcntl.LOCK_NB)

    def private_folder(self, parent: Path) -> Path | None:
        folder = parent / f"user-{os.getuid()}"
        folder.mkdir(0o700, exist_ok=True)
        status = folder.lstat()
        return folder if status.st_uid == os.getuid() and not status.st_mode & 0o077 else None

    def c_libraries(self) -> Sequence[ctypes.CDLL]:
        return [self.process]

    def open_library(self, path: str) -> ctypes.CDLL:
        return ctypes.CDLL(path, os.RTLD_LOCAL)

    def publish_library(self, path: str) -> None:
        ctypes.CDLL(path, os.RTLD_GLOBAL | os.RTLD_NOLOAD)

    def close_library(self, library: ctypes.CDLL) -> None:
        _ctypes.dlclose(library._handle)

    def file_of_function(self, address: int) -> str | None:
        place = DlInfo()
        is_known = self.process.dladdr(ctypes.c_void_p(address), ctypes.byref(place))
        return os.fsdecode(place.file) if is_known else None
