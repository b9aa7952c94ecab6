"""Turns pieces of shards into files of results. Nothing here needs Ray."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tensorkiln.errors import Error, quoted
from tensorkiln.runtime.artifact import Array
from tensorkiln.runtime.model import Model
from tensorkiln.runtime.os import files
from tensorkiln.tools.distributed import arrow
from tensorkiln.tools.distributed.ledger import Piece
from tensorkiln.tools.distributed.predictor import RowSignature, ragged
from tensorkiln.tools.distributed.shards import Shard

# The columns that identify a row if there is no id column.
PLACE_COLUMNS = ("shard", "row")
# Inputs and results of about this size are in memory at a time, and make a row group.
_CHUNK_BYTES = 2**22


@dataclasses.dataclass(frozen=True)
class Task:
    """The columns that a job reads, writes and carries through."""

    rows: RowSignature
    ids: Sequence[str]


class OpenShard:
    """A shard whose columns are there, and whose first row fits the model."""

    def __init__(self, shard: Shard, task: Task) -> None:
        self.shard, self._task = shard, task
        self._columns = list(dict.fromkeys(task.rows.columns.values()))
        self._first: dict[str, Array] = {}
        with shard.naming_errors():
            self._reader = shard.open()
            try:
                task.rows.check_names(self._reader.names, task.ids)
                self.count = self._reader.count([*self._columns, *task.ids])
                if self.count:
                    self._first = self.read(0, 1)[0]
                    task.rows.feed(self._first)
            except BaseException:
                self.close()
                raise
        self.row_bytes = max(sum(array.nbytes for array in self._first.values()), 1)

    def read(self, start: int, stop: int) -> tuple[dict[str, Array], dict[str, Any]]:
        arrays, ids = self._reader.read(self._columns, self._task.ids, start, stop)
        for name, first in self._first.items():
            if arrays[name].shape[1:] != first.shape[1:]:
                raise ragged(name)
        return arrays, ids

    def close(self) -> None:
        self._reader.close()


class ShardWorker:
    def __init__(self, model: Model, task: Task) -> None:
        self._model, self._task = model, task
        # Kept between pieces, as the next may be further on in the same large row group.
        self._open: OpenShard | None = None

    def write(self, piece: Piece) -> str:
        """Writes a piece's file. Returns the message of the error that prevents it, or ""."""
        tables = self._results(piece)
        try:
            first = next(tables)
            # Dictionaries cost much time on floats, and save nothing.
            flat = [field.name for field in first.schema if pa.types.is_string(field.type)]
            with (
                files.replacing(piece.path) as file,
                pq.ParquetWriter(file, first.schema, use_dictionary=flat) as writer,
            ):
                for table in itertools.chain([first], tables):
                    writer.write_table(table)
        except OSError as error:
            return f"cannot write {quoted(piece.path)}: {files.reason(error)}"
        except Error as error:
            self.close()
            return str(error)
        return ""

    def close(self) -> None:
        if self._open:
            self._open.close()
        self._open = None

    def _results(self, piece: Piece) -> Iterator[Any]:
        if not self._open or self._open.shard != piece.shard:
            self.close()
            self._open = OpenShard(piece.shard, self._task)
        source, start, batches = self._open, piece.start, 1
        while start < piece.stop:
            stop = min(start + batches * self._task.rows.batch_size, piece.stop)
            with piece.shard.naming_errors():
                arrays, ids = source.read(start, stop)
                if not self._task.ids:
                    place = pa.repeat(piece.shard.name, stop - start), np.arange(start, stop)
                    ids = dict(zip(PLACE_COLUMNS, place))
                table = pa.table(ids | self._predict(arrays))
            yield table
            # Only now is it known how large the results are.
            used = table.nbytes + source.row_bytes * (stop - start)
            start, batches = stop, max(batches * _CHUNK_BYTES // used, 1)

    def _predict(self, arrays: Mapping[str, Array]) -> dict[str, Any]:
        rows = self._task.rows
        results = rows.predict(self._model, arrays)
        return {x.name: arrow.from_numpy(results[x.name], rows.row_shape(x)) for x in rows.outputs}
