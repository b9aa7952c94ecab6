"""Finds the shards of an input, and reads any range of their rows in little memory."""

import abc
import bisect
import contextlib
import dataclasses
import glob
import itertools
import math
import os
import zipfile
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tensorkiln.errors import Error, InputError, quoted
from tensorkiln.runtime.artifact import Array
from tensorkiln.runtime.os import files
from tensorkiln.tools.distributed import arrow
from tensorkiln.tools.distributed.predictor import DEFAULT_ID, row_count

_SUFFIXES = (".parquet", ".parq", ".pq", ".npy", ".npz")
READ_BYTES = 2**20


@dataclasses.dataclass(frozen=True)
class Shard:
    """One file, or several .npy files. `columns` has a name for each .npy file."""

    name: str
    paths: tuple[str, ...]
    columns: tuple[str, ...] = ()

    def stamp(self) -> list[int]:
        return [n for s in map(os.stat, self.paths) for n in (s.st_size, s.st_mtime_ns)]

    def open(self) -> "ShardReader":
        is_numpy = self.paths[0].endswith((".npy", ".npz"))
        return _NumpyReader(self) if is_numpy else _ParquetReader(self.paths[0])

    @contextlib.contextmanager
    def naming_errors(self) -> Iterator[None]:
        """Turns any failure into an InputError that names this shard."""
        try:
            yield
        except MemoryError:
            raise
        except Exception as error:
            # Damage comes out of Arrow, numpy and zipfile as a dozen unrelated types.
            reason = error if isinstance(error, Error) else f"cannot read it: {files.reason(error)}"
            raise InputError(f"shard {quoted(self.name)}: {reason}") from None


def find_shards(
    pattern: str, output: Path, columns: Collection[str], ids: Collection[str]
) -> list[Shard]:
    """The shards of a file, a folder or a glob, sorted. The model reads `columns`."""
    if "://" in pattern:
        raise InputError(f"{quoted(pattern)} is a URL; mount it, and give the path")
    root = Path(pattern).absolute()
    matches = [root]
    if not root.exists():
        matches = [Path(match).absolute() for match in glob.glob(pattern, recursive=True)]
        root = Path(*itertools.takewhile(lambda part: glob.escape(part) == part, root.parts))
        matches = list(filter(_may_hold_shards, matches))
    elif not root.is_dir():
        root = root.parent
    found = {path for match in matches for path in _files_in(match, output)}
    if not found:
        raise InputError(f"there is no Parquet, .npy or .npz file at {quoted(pattern)}")
    # A .npy file that is named for a column is that column, of a shard that is its folder.
    named = {*columns, *(ids or [DEFAULT_ID])}
    groups: dict[Path, list[Path]] = {}
    for path in sorted(found):
        is_column = path.suffix == ".npy" and path.stem in named
        groups.setdefault(path.parent if is_column else path, []).append(path)
    shards = []
    for place, paths in groups.items():
        names = [path.stem for path in paths if path.suffix == ".npy"]
        if names and place in paths and len(set(columns)) == 1:
            names = list(set(columns))
        place = paths[0] if len(paths) == 1 else place
        name = root.name if place == root else str(place.relative_to(root))
        shards.append(Shard(name, tuple(map(os.path.abspath, paths)), tuple(names)))
    return shards


def _may_hold_shards(path: Path) -> bool:
    if path.is_dir() or path.suffix in _SUFFIXES:
        return True
    # Hive and Athena write Parquet with no suffix.
    if path.suffix or path.name.startswith(("_", ".")) or not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"


def _files_in(path: Path, output: Path) -> Iterator[Path]:
    if not path.is_dir():
        if path.parent.resolve() != output.resolve():
            yield path
        return
    for entry in path.iterdir():
        if not entry.name.startswith(("_", ".")) and _may_hold_shards(entry):
            yield from _files_in(entry, output)


class ShardReader(abc.ABC):
    """Reading forwards is cheap. Going back may start a row group or a member again."""

    names: list[str]

    def __init__(self) -> None:
        self._files = contextlib.ExitStack()

    def close(self) -> None:
        self._files.close()

    @abc.abstractmethod
    def count(self, columns: Sequence[str]) -> int:
        """The number of rows."""

    @abc.abstractmethod
    def read(
        self, columns: Sequence[str], ids: Sequence[str], start: int, stop: int
    ) -> tuple[dict[str, Array], dict[str, Any]]:
        """The `columns` for numpy, and the `ids` for Arrow. Each call must name the same."""


class _ParquetReader(ShardReader):
    def __init__(self, path: str) -> None:
        super().__init__()
        # By default Arrow would hold a whole row group, however large.
        file = pq.ParquetFile(path, buffer_size=READ_BYTES, pre_buffer=False)
        self._file, self.names = self._files.enter_context(file), file.schema_arrow.names
        sizes = (file.metadata.row_group(n).num_rows for n in range(file.num_row_groups))
        self._starts = [0, *itertools.accumulate(sizes)]
        self._batches: Iterator[Any] | None = None
        self._held: Any = ()
        self._position = 0  # of the first row that is held

    def count(self, columns: Sequence[str]) -> int:
        return self._starts[-1]

    def read(
        self, columns: Sequence[str], ids: Sequence[str], start: int, stop: int
    ) -> tuple[dict[str, Array], dict[str, Any]]:
        group = bisect.bisect_right(self._starts, start) - 1
        if self._batches is None or not self._starts[group] <= self._position <= start:
            self._batches = _stream(self._file, list(dict.fromkeys((*columns, *ids))), group)
            self._held, self._position = (), self._starts[group]
        parts = []
        while True:
            if self._position + len(self._held) > start and len(self._held):
                skipped = max(start - self._position, 0)
                parts.append(self._held[skipped : stop - self._position])
            if self._position + len(self._held) >= stop:
                break
            self._position += len(self._held)
            self._held = next(self._batches)
        table = pa.Table.from_batches(parts)
        arrays = {x: arrow.to_numpy(table[x].combine_chunks(), table.field(x)) for x in columns}
        return arrays, {name: table[name] for name in ids}


def _stream(file: Any, columns: list[str], first: int) -> Iterator[Any]:
    """Not a method: a reference cycle with the reader would delay freeing Arrow's buffers."""
    for number in range(first, file.num_row_groups):
        group = file.metadata.row_group(number)
        # Values are counted, since their bytes in the file may be compressed to nothing.
        values = sum(group.column(n).num_values for n in range(group.num_columns))
        size = max(group.num_rows * READ_BYTES // (4 * values or 1), 1)
        yield from file.iter_batches(size, [number], columns, use_threads=False)


class _NumpyReader(ShardReader):
    def __init__(self, shard: Shard) -> None:
        super().__init__()
        self._archive = None
        if shard.columns:
            self._members = dict(zip(shard.columns, shard.paths))
        else:
            self._archive = self._files.enter_context(zipfile.ZipFile(shard.paths[0]))
            self._members = {x.removesuffix(".npy"): x for x in self._archive.namelist()}
        self.names = list(self._members)
        self._arrays: dict[str, _StoredArray] = {}

    def _array(self, name: str) -> "_StoredArray":
        if name not in self._arrays:
            member = self._members[name]
            opened = self._archive.open(member) if self._archive else Path(member).open("rb")  # noqa: SIM115
            stream = self._files.enter_context(opened)
            self._arrays[name] = _StoredArray(stream, name)
        return self._arrays[name]

    def count(self, columns: Sequence[str]) -> int:
        return row_count({name: self._array(name) for name in columns})

    def read(
        self, columns: Sequence[str], ids: Sequence[str], start: int, stop: int
    ) -> tuple[dict[str, Array], dict[str, Any]]:
        arrays = {name: self._array(name).rows(start, stop) for name in {*columns, *ids}}
        carried = {x: arrow.from_numpy(arrays[x], arrays[x].shape[1:]) for x in ids}
        return {name: arrays[name] for name in columns}, carried


class _StoredArray:
    """An array in .npy form. It is not mapped: .npz members cannot be, and pages pile up."""

    def __init__(self, stream: IO[bytes], name: str) -> None:
        form, self._what = np.lib.format, f"column {quoted(name)}"
        is_old = form.read_magic(stream) == (1, 0)
        header = (form.read_array_header_1_0 if is_old else form.read_array_header_2_0)(stream)
        self._shape, self._is_fortran, self._dtype = header
        self._stream, self._offset = stream, stream.tell()
        if self._dtype.hasobject:
            raise InputError(f"{self._what} holds pickled Python objects; save plain arrays")
        if not self._shape:
            raise InputError(f"{self._what} is one value, and has no rows")
        self._whole: Array | None = None

    def __len__(self) -> int:
        return self._shape[0]

    def rows(self, start: int, stop: int) -> Array:
        inner = self._shape[1:]
        width = math.prod(inner)
        if not self._is_fortran:
            return self._values(start * width, (stop - start) * width).reshape(stop - start, *inner)
        # What pandas gives is often stored by columns. An archive cannot jump between them.
        if isinstance(self._stream, zipfile.ZipExtFile):
            if self._whole is None:
                self._whole = self._values(0, len(self) * width).reshape(self._shape, order="F")
            return self._whole[start:stop]
        strips = [self._values(n * len(self) + start, stop - start) for n in range(width)]
        return np.concatenate(strips).reshape((stop - start, *inner), order="F")

    def _values(self, first: int, count: int) -> Array:
        size = self._dtype.itemsize
        self._stream.seek(self._offset + first * size)
        content = self._stream.read(count * size)
        if len(content) < count * size:
            raise InputError(f"{self._what} is truncated")
        return np.frombuffer(content, self._dtype)
