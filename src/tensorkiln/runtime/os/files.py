"""Writes files so that they appear whole or not at all."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from tensorkiln.runtime.os import temporaries

_DESCRIPTORS = "/proc/self/fd"


def why_unwritable(path: str | os.PathLike[str]) -> str | None:
    real = Path(os.path.realpath(path))
    if real.exists() and not real.is_file():
        return "it is a directory" if real.is_dir() else "it is not a regular file"
    if not real.parent.is_dir():
        return "its folder does not exist"
    return None if os.access(real.parent, os.W_OK | os.X_OK) else "its folder is not writable"


@contextlib.contextmanager
def replacing(
    path: str | os.PathLike[str], mode: int = 0o666, durable: bool = True
) -> Iterator[BinaryIO]:
    """A new file, which takes the place of `path` if the block ends well.

    Whoever has the old file open or mapped keeps it. A `durable` file also survives a power cut.
    """
    real = Path(os.path.realpath(path))
    if problem := why_unwritable(path):
        raise OSError(errno.EINVAL, problem)
    temporaries.sweep(real.parent)
    temporary, descriptor = _create(real.parent, mode)
    try:
        with contextlib.suppress(FileNotFoundError):
            os.fchmod(descriptor, stat.S_IMODE(real.stat().st_mode) & (mode | 0o111))
        # Closing reports a failed write, so a copy is closed first, while the lock stays.
        with open(os.dup(descriptor), "wb") as file:
            yield file
        if durable:
            os.fsync(descriptor)
        if temporary is None:
            # A link cannot replace a file, so the new one has a hidden name for a moment. Python
            # follows the descriptor's symbolic link only with a `src_dir_fd`, which is not used.
            temporary = temporaries.fresh_path(real.parent)
            os.link(f"{_DESCRIPTORS}/{descriptor}", temporary, src_dir_fd=descriptor)
        temporary.replace(real)
    finally:
        if temporary is not None:
            with contextlib.suppress(OSError):
                temporary.unlink()
        os.close(descriptor)


def _create(folder: Path, mode: int) -> tuple[Path | None, int]:
    """A locked file. Where the file system allows, it has no name, and so ends with the process."""
    if os.path.isdir(_DESCRIPTORS):
        with contextlib.suppress(OSError):
            descriptor = os.open(folder, os.O_WRONLY | os.O_TMPFILE, mode)
            temporaries.lock(descriptor)
            return None, descriptor
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    return temporaries.create(folder, lambda path: os.open(path, flags, mode))


def reason(error: Exception) -> str:
    return str(getattr(error, "strerror", None) or error)
