"""Where a model comes from, in a form that can be read again later.

Only parsing imports onnx, so a model that is found in the cache never does.
"""

from __future__ import annotations

import contextlib
import importlib.util
import io
import mmap
import os
import stat
import sys
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensorkiln.errors import InputError, ModelError, UnsupportedError, quoted
from tensorkiln.frontend.onnx.formats import other_format
from tensorkiln.frontend.onnx.locations import is_in_folder

if TYPE_CHECKING:
    from tensorkiln.frontend.onnx.wire import ParsedModel
    from tensorkiln.runtime.artifact import Origin

# An ONNX file starts with its IR version, which is field 1.
_FIRST_BYTE = b"\x08"
# Truncating a mapped file kills its reader, so only those are mapped that are costly to copy.
_SMALLEST_MAPPED = 2**28
# A model may have a file for each tensor, and descriptors are scarce.
_MOST_HELD = 16


def require_onnx() -> None:
    if importlib.util.find_spec("onnx") is None:
        raise UnsupportedError(
            "compiling needs the onnx package, and this install can only load saved models;"
            " install tensorkiln with its dependencies"
        )


class Source:
    """A path, bytes or an `onnx.ModelProto`. Each read gives the same model, or an error.

    With `holds_files`, they stay open, so they can be read after they are deleted or replaced.
    With `keeps_parse`, all callers of `parse` share one result. After `release_parse`, that lasts
    only while a caller holds it.
    """

    def __init__(
        self, source: object, holds_files: bool = False, keeps_parse: bool = False
    ) -> None:
        self._keeps_parse = keeps_parse
        self._kept: ParsedModel | None = None
        self._shared: weakref.ref[ParsedModel] | None = None
        self.origin: Origin | None = None
        self._holds_files = holds_files and os.path.isdir("/proc/self/fd")
        self._held: dict[Path, Path] = {}
        self._mapped: weakref.WeakValueDictionary[Path, mmap.mmap] = weakref.WeakValueDictionary()
        self._ever_mapped: dict[Path, str] = {}
        self.content: Path | bytes
        self._stamps: dict[Path, tuple[int, int, int]] = {}
        self.external_files: dict[str, None] = {}
        self.is_cacheable = True
        if isinstance(source, str | os.PathLike):
            self.name = os.fsdecode(source)
            self.content = Path(self.name).absolute()
            self._read_file(self.content, quoted(self.name), 0, 0)
        elif isinstance(source, bytes | bytearray | memoryview):
            self.name, self.content = "<bytes>", bytes(source)
        elif (onnx := sys.modules.get("onnx")) and isinstance(source, onnx.ModelProto):
            from google.protobuf.message import EncodeError

            self.name = "<ModelProto>"
            try:
                self.content = source.SerializeToString()
            except (ValueError, EncodeError) as error:
                raise ModelError(
                    f"cannot serialise the ModelProto ({error}); if it is over 2 GB, save it with"
                    " external data and pass the path"
                ) from None
        else:
            raise InputError(
                f"a model must be a path, bytes or an onnx.ModelProto, not {type(source).__name__}"
            )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {
            "_held": {},
            "_mapped": None,
            "_keeps_parse": False,
            "_kept": None,
            "_shared": None,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _mapped=weakref.WeakValueDictionary())

    def parse(self) -> ParsedModel:
        parsed = (self._shared() if self._shared else None) or self._parse_anew()
        if self._keeps_parse:
            self._kept, self._shared = parsed, weakref.ref(parsed)
        return parsed

    def release_parse(self) -> None:
        """A parse holds the file's bytes, which are a second copy of a compiled model's weights."""
        self._keeps_parse, self._kept = False, None

    def _parse_anew(self) -> ParsedModel:
        from google.protobuf.message import DecodeError

        from tensorkiln.frontend.onnx.wire import MalformedError, ParsedModel, TruncatedError

        name, data = quoted(self.name), self.content
        if isinstance(data, Path):
            data = self._read_file(data, name, 0, None)
        problem = "not an ONNX model, or is damaged; export or download it again"
        try:
            model = ParsedModel(data)
            if model.proto.HasField("graph"):
                return model
            if data.startswith(_FIRST_BYTE):
                problem = (
                    "truncated or no ONNX model, as it has no graph; export or download it again"
                )
        except TruncatedError:
            if data.startswith(_FIRST_BYTE):
                problem = f"truncated after {len(data)} bytes; download or copy it again"
        except (MalformedError, DecodeError):
            pass
        raise ModelError(f"{name} is {other_format(data) or problem}")

    def external_data(self, location: str, offset: int, length: int) -> bytes | memoryview:
        """A stretch of a file in the model's folder."""
        path = self.external_path(location)
        self.external_files[location] = None
        what = f"external data file {quoted(location)}"
        with self.open(path, what) as file:
            size = os.fstat(file.fileno()).st_size
            if size >= _SMALLEST_MAPPED and offset + length <= size:
                with contextlib.suppress(OSError):  # some file systems cannot map
                    return self._mapping(path, what, file)[offset : offset + length]
        return self._read_file(path, what, offset, length)

    def _mapping(self, path: Path, what: str, file: io.BufferedReader) -> memoryview:
        """One for all the tensors in a file. It ends with the last of them."""
        if (mapping := self._mapped.get(path)) is None:
            mapping = self._mapped[path] = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
            self._ever_mapped[path] = what
        return memoryview(mapping)

    def check_mapped_files(self) -> None:
        """A mapped file is read long after it is opened, so it is checked again at the end."""
        for path, what in list(self._ever_mapped.items()):
            with self.open(path, what):
                pass

    def external_path(self, location: str) -> Path:
        what = f"external data file {quoted(location)}"
        if not isinstance(self.content, Path):
            raise ModelError(
                f"{what} cannot be found from a model in memory; pass the model's path"
            )
        if not is_in_folder(self.content, location):
            raise ModelError(f"{what} is outside the model's folder; put it beside the model")
        return self.content.parent / location

    def _read_file(self, path: Path, what: str, offset: int, length: int | None) -> bytes:
        with self.open(path, what) as file:
            size = os.fstat(file.fileno()).st_size
            if offset + (length or 0) > size:
                problem = other_format(file.read(256)) or "truncated; download or copy it again"
                raise ModelError(f"{what} is {problem}")
            file.seek(offset)
            return file.read(size if length is None else length)

    @contextlib.contextmanager
    def open(self, path: Path, what: str) -> Iterator[io.BufferedReader]:
        """One of the model's files, which must be as it was when it was first opened."""
        try:
            place = self._held.get(path, path)
            status = place.stat()
            if stat.S_ISDIR(status.st_mode):
                raise ModelError(f"{what} is a directory; name the .onnx file in it")
            if not stat.S_ISREG(status.st_mode):
                raise ModelError(f"{what} is not a regular file; read it and pass the bytes")
            with place.open("rb") as file:
                self._check_unchanged(path, what, os.fstat(file.fileno()))
                if self._holds_files and place is path and len(self._held) < _MOST_HELD:
                    descriptor = os.dup(file.fileno())
                    weakref.finalize(self, os.close, descriptor).atexit = False
                    self._held[path] = Path(f"/proc/self/fd/{descriptor}")
                yield file
                self._check_unchanged(path, what, os.fstat(file.fileno()))
        except FileNotFoundError:
            if path in self._stamps:
                raise ModelError(f"{what} is gone since it was first read; put it back") from None
            raise ModelError(f"{what} does not exist; check the path {quoted(path)}") from None
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", error)
            raise ModelError(
                f"cannot read {what}: {reason}; check its path and permissions"
            ) from None

    def _check_unchanged(self, path: Path, what: str, status: os.stat_result) -> None:
        stamp = (status.st_size, status.st_mtime_ns, status.st_ino)
        if self._stamps.setdefault(path, stamp) != stamp:
            raise ModelError(f"{what} has changed since it was first read; compile the model again")
