"""Writes files so that they appear whole or not at all."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

TEMPORARY_PREFIX = ".tensorkiln-"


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
    """A file under a temporary name, which takes the place of `path` if the block ends well.

    Whoever has the old file open or mapped keeps it. A `durable` file also survives a power cut.
    """
    real = Path(os.path.realpath(path))
    if problem := why_unwritable(path):
        raise OSError(errno.EINVAL, problem)
    temporary = real.with_name(f"{TEMPORARY_PREFIX}{os.urandom(8).hex()}.tmp")
    try:
        with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            with contextlib.suppress(FileNotFoundError):
                os.fchmod(file.fileno(), stat.S_IMODE(real.stat().st_mode) & (mode | 0o111))
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        temporary.replace(real)
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def reason(error: Exception) -> str:
    return str(getattr(error, "strerror", None) or error)
