"""The compile cache: `.kiln` files named by a hash of all that decides their content.

Nothing here may fail a compilation. Writers rename finished files into place, so they need no
lock, and a reader checks every byte of an entry before using it.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import llvmlite
import numpy as np

from tensorkiln.errors import Error, quoted
from tensorkiln.frontend.onnx.source import Source
from tensorkiln.runtime import container
from tensorkiln.runtime.artifact import Artifact
from tensorkiln.runtime.os import files, temporaries

_OFF = ("off", "0", "false", "no", "none")
_DEFAULT_MEGABYTES = 4096
_BLOCK = 4096
# A file this fresh could change again without changing its times.
_SETTLED_SECONDS = 2


def _folder() -> Path | None:
    """The cache's folder, if there is one that only this user can change."""
    setting = os.environ.get("TENSORKILN_CACHE", "")
    if setting.lower() in _OFF:
        return None
    try:
        shared = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        top = Path(setting).expanduser() if setting else Path(shared, "tensorkiln")
        folder = top / f"user-{os.getuid()}"
        top.mkdir(0o700, parents=True, exist_ok=True)
        folder.mkdir(0o700, exist_ok=True)
        status = folder.lstat()
    except (OSError, RuntimeError):
        return None
    return folder if status.st_uid == os.getuid() and not status.st_mode & 0o077 else None


def _limit() -> float:
    try:
        return float(os.environ.get("TENSORKILN_CACHE_MB", "")) * 2**20
    except ValueError:
        return _DEFAULT_MEGABYTES * 2**20


def _hash(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode(errors="backslashreplace")).hexdigest()


@functools.cache
def _compiler_version() -> str:
    """The compiler's own text, so that no edit or upgrade can leave a stale entry."""
    digest = hashlib.sha256(llvmlite.__version__.encode())
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _frozen(option: Any) -> Any:
    """An option in a form whose `repr` says all about it. Raises TypeError if there is none."""
    if isinstance(option, Mapping):
        return sorted((repr(name), _frozen(value)) for name, value in option.items())
    if isinstance(option, list | tuple):
        return [_frozen(item) for item in option]
    if isinstance(option, np.ndarray | np.generic) and option.dtype.kind in "biuf":
        return option.dtype.str, option.shape, hashlib.sha256(option.tobytes()).hexdigest()
    if option is None or type(option) in (bool, int, float, str):
        return option
    raise TypeError


def cached(source: Source, options: Sequence[Any], compile: Callable[[], Artifact]) -> Artifact:
    """What `compile` gives, from the cache if it has given that before."""
    folder = _folder()
    if folder is None:
        return compile()
    try:
        entry = _CacheEntry(folder, source, _frozen(options))
    except (TypeError, OSError):
        return compile()
    with contextlib.suppress(Error, OSError, ValueError, TypeError):
        return entry.read()
    artifact = compile()
    if source.is_cacheable:  # what is never stored is never served stale
        with contextlib.suppress(OSError):
            entry.write(artifact)
    return artifact


class _CacheEntry:
    """Which external files a model reads is known only once it is parsed, so a note says."""

    def __init__(self, folder: Path, source: Source, options: Any) -> None:
        self.folder, self.source = folder, source
        content = source.content
        model = (
            self._digest(content)
            if isinstance(content, Path)
            else hashlib.sha256(content).hexdigest()
        )
        self.key = _hash(_compiler_version(), model, options)
        self.note = folder / f"{self.key}.json"

    def _digest(self, path: Path) -> str:
        """A file's hash, remembered for as long as the file system says that it is unchanged."""
        with self.source.open(path, quoted(path)) as file:
            s = os.fstat(file.fileno())
            stamp = _hash(
                os.path.realpath(path), s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns
            )
            memo = self.folder / f"{stamp}.sha256"
            with contextlib.suppress(OSError, ValueError):
                digest, proof = memo.read_text().split()
                if proof == _hash(stamp, digest):
                    _touch(memo)
                    return digest
            is_settled = time.time() - s.st_ctime > _SETTLED_SECONDS
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        if is_settled:
            with contextlib.suppress(OSError):
                _store(memo, [f"{digest} {_hash(stamp, digest)}".encode()])
        return digest

    def _path(self, locations: Iterable[str]) -> Path:
        digests = [(name, self._digest(self.source.external_path(name))) for name in locations]
        return self.folder / f"{_hash(self.key, digests)}.kiln"

    def read(self) -> Artifact:
        path = self._path(json.loads(self.note.read_text()))
        self.source.release_parse()
        artifact = container.load(path, verify=True)
        _touch(self.note)
        _touch(path)
        return artifact

    def write(self, artifact: Artifact) -> None:
        pieces, limit = container.encode(artifact), _limit()
        size = sum(map(len, pieces)) + 2 * _BLOCK
        _evict(self.folder, limit - size if size <= limit else limit)
        if size <= limit:
            locations = list(self.source.external_files)
            _store(self._path(locations), pieces)
            _store(self.note, [json.dumps(locations).encode()])
            _evict(self.folder, limit)  # others may have written meanwhile


def _touch(path: Path) -> None:
    with contextlib.suppress(OSError):
        os.utime(path)


def _store(path: Path, pieces: Iterable[bytes | memoryview]) -> None:
    with files.replacing(path, 0o600, durable=False) as file:
        file.writelines(pieces)


def _evict(folder: Path, room: float) -> None:
    """Remove the files used longest ago, until the rest fit."""
    found = []
    for path in folder.iterdir():
        with contextlib.suppress(OSError):
            status = path.stat()
            if not path.name.startswith(temporaries.PREFIX):
                found.append((status.st_mtime_ns, max(status.st_size, _BLOCK), path))
    for _, size, path in sorted(found, reverse=True):
        room -= size
        if room < 0:
            path.unlink(missing_ok=True)
