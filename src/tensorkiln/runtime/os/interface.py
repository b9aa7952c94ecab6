"""All in which operating systems differ, for Python. `current.py` has this machine's."""

from __future__ import annotations

import abc
import ctypes
import math
import mmap
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from tensorkiln.errors import ArtifactError


class MappedCode(NamedTuple):
    """The code starts on a page, and is unmapped when its `owner` is dropped."""

    address: int
    owner: object


class OperatingSystem(abc.ABC):
    """A method raises OSError where the system refuses, unless it says what it gives then."""

    # The processor.

    @abc.abstractmethod
    def architecture(self) -> str:
        """That of this process, by Linux's name for it."""

    def capability_words(self) -> dict[str, int]:
        """On AArch64, the CPU's features, as words of Linux's auxiliary vector."""
        return {}

    @abc.abstractmethod
    def cpu_model(self) -> str: ...

    @abc.abstractmethod
    def allowed_cpus(self) -> int:
        """Those that the process may use. On a Mac, the performance cores."""

    def cpu_quota(self) -> float:
        """The CPUs' worth of time that the process gets."""
        return math.inf

    @abc.abstractmethod
    def cache_bytes(self, level: int) -> int | None:
        """A core's level 2, or the level 3 that it shares. None if that is not known."""

    # Processes.

    @abc.abstractmethod
    def at_fork(
        self,
        before: Callable[[], object] | None = None,
        after_in_parent: Callable[[], object] | None = None,
        after_in_child: Callable[[], object] | None = None,
    ) -> None:
        """As `os.register_at_fork`."""

    @abc.abstractmethod
    def is_forked(self) -> bool:
        """Whether the process may have been forked and run no `exec`, even before this import."""

    @abc.abstractmethod
    def child_options(self, handles: Sequence[int], is_detached: bool = False) -> dict[str, Any]:
        """For `Popen`: the child inherits these handles. A detached one does not get Ctrl-C."""

    @abc.abstractmethod
    def connection(self, handle: int) -> Any:
        """In that child: the end of a `multiprocessing.connection.Pipe` that has this handle."""

    @abc.abstractmethod
    def describe_exit(self, status: int) -> str: ...

    @abc.abstractmethod
    def quote(self, argument: str) -> str:
        """For a command that the user will paste into a shell."""

    def hold_across_forks(self, lock: Any) -> None:
        """So that no child inherits the lock from a thread that it lacks."""
        self.at_fork(lock.acquire, lock.release, lock.release)

    # Memory.

    def map_code(self, content: bytes) -> MappedCode:
        """An executable copy of some bytes. No thread can ever both write and execute it."""
        try:
            return self._map_code(content)
        except OSError as error:
            raise ArtifactError(
                f"the system gives this process no executable memory ({error}); lift the limit or"
                " the policy that forbids it, or export the model as a C library"
            ) from None

    @abc.abstractmethod
    def _map_code(self, content: bytes) -> MappedCode: ...

    @abc.abstractmethod
    def release(self, address: int | None) -> None:
        """Frees what generated code has allocated."""

    def advise_huge_pages(self, address: int, size: int) -> None:  # noqa: B027
        """Only a hint."""

    # Files.

    @abc.abstractmethod
    def open_to_read(self, path: str | Path) -> BinaryIO:
        """Others may still write, rename and delete the file."""

    @abc.abstractmethod
    def read_at(self, descriptor: int, size: int, offset: int) -> bytes:
        """Up to so many bytes. Threads and forked children may share the descriptor."""

    @abc.abstractmethod
    def changed_at(self, descriptor: int) -> int:
        """When the file's content or attributes last changed, in nanoseconds since 1970."""

    @abc.abstractmethod
    def descriptor_limit(self) -> int: ...

    def map_to_read(self, descriptor: int) -> memoryview:
        return memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ))

    @abc.abstractmethod
    def create(self, path: Path, mode: int) -> int:
        """A new file to write, which can be locked, and renamed while it is open."""

    def create_unnamed(self, folder: Path, mode: int) -> int | None:
        """A file that ends with the process unless it is given a name, if there are such."""
        return None

    def give_name(self, descriptor: int, path: Path) -> None:
        raise NotImplementedError

    def write_through(self, descriptor: int) -> None:
        """Waits until the file would survive a power cut."""
        os.fsync(descriptor)

    @abc.abstractmethod
    def set_mode(self, descriptor: int, mode: int) -> None: ...

    @abc.abstractmethod
    def replace(self, new: Path, old: Path, spare: Path) -> None:
        """Whoever has the old file open or mapped keeps it, perhaps under the `spare` name."""

    @abc.abstractmethod
    def open_to_lock(self, path: Path) -> int:
        """A file or a folder, but not through a symbolic link."""

    @abc.abstractmethod
    def lock(self, descriptor: int, is_shared: bool = False, waits: bool = True) -> None:
        """Until the descriptor is closed, or its process ends. May raise BlockingIOError."""

    @abc.abstractmethod
    def lock_domain(self) -> str:
        """In hexadecimal. Processes with the same one see each other's locks, on any disk."""

    @abc.abstractmethod
    def cache_home(self) -> Path:
        """Where the user's programs keep their caches."""

    @abc.abstractmethod
    def private_folder(self, parent: Path) -> Path | None:
        """The user's own in `parent`, made if need be. None if another user could change it."""

    # Shared libraries.

    @abc.abstractmethod
    def c_libraries(self) -> Sequence[ctypes.CDLL]:
        """Where to look for a function of the C library, of the system or of the process."""

    @abc.abstractmethod
    def library_fault(self, file: BinaryIO, size: int) -> str | None:
        """What keeps a file from being loaded, and the fix. A truncated one could crash."""

    @abc.abstractmethod
    def open_library(self, path: str) -> ctypes.CDLL:
        """Its symbols are its own until it is published."""

    @abc.abstractmethod
    def publish_library(self, path: str) -> None:
        """Lets libraries that are loaded later find the symbols of one, if they can at all."""

    @abc.abstractmethod
    def close_library(self, library: ctypes.CDLL) -> None: ...

    @abc.abstractmethod
    def file_of_function(self, address: int) -> str | None:
        """The library or program that holds it. None if it is known to be a variable."""


TRUNCATED = "it is truncated; build or copy it again"
