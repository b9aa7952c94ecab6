"""The user's calibration samples, as checked feeds that can be iterated several times."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any

import numpy as np
from onnx import GraphProto

from tensorkiln.errors import InputError, quoted
from tensorkiln.frontend.onnx import signature
from tensorkiln.runtime import feeds
from tensorkiln.runtime.array_files import read_arrays, with_type
from tensorkiln.runtime.artifact import Array, TensorInfo
from tensorkiln.tools.onnx_graphs import required_inputs

Feed = dict[str, Array]
_BATCH = re.compile(r".*batch.*|n|b", re.IGNORECASE)


class Samples:
    """Every sample is checked, and copied to a temporary file: an iterator gives each only once."""

    def __init__(self, given: Any, graph: GraphProto, spool: IO[bytes]) -> None:
        self._inputs, self._unranked = [], set()
        for info in required_inputs(graph):
            if (shape := signature.declared_shape(info)) is None:
                self._unranked.add(info.name)
            sizes = tuple("?" if size == "" else size for size in shape or ())
            self._inputs.append(TensorInfo(info.name, signature.declared_type(info), sizes))
        self._spool, self._labels = spool, list[str]()
        for label, item in _items(given):
            try:
                for feed in self._feeds(item):
                    for array in feed.values():
                        np.save(spool, array, allow_pickle=False)
                    self._labels.append(label)
            except InputError as error:
                raise InputError(f"{label}: {error}") from None
        if not self._labels:
            raise InputError("samples holds no calibration data; give at least one feed")

    def __len__(self) -> int:
        return len(self._labels)

    def __iter__(self) -> Iterator[tuple[str, Feed]]:
        place = 0
        for label in self._labels:
            self._spool.seek(place)  # another pass may have moved it
            feed = {x.name: with_type(np.load(self._spool), x.dtype) for x in self._inputs}
            place = self._spool.tell()
            yield label, feed

    def _feeds(self, item: Any) -> Iterator[Feed]:
        if not isinstance(item, Mapping):
            if len(self._inputs) != 1:
                raise InputError(
                    "one array is no feed for this model; give a dict or a .npz file, as"
                    f" {feeds.expected(self._inputs)}"
                )
            item = {self._inputs[0].name: item}
        if set(item) != {x.name for x in self._inputs}:
            raise feeds.mismatch(item, self._inputs)
        arrays = [with_type(feeds.view(item[x.name], x), x.dtype) for x in self._inputs]
        if arrays and not any(array.size for array in arrays):
            raise InputError("it holds no calibration data, as its arrays are empty")
        by_rows = self._is_batch(arrays)
        stacks = [self._stack(array, x, by_rows) for array, x in zip(arrays, self._inputs)]
        counts = {x.name: len(stack) for x, stack in zip(self._inputs, stacks) if len(stack) != 1}
        if len(set(counts.values())) > 1:
            listed = ", ".join(f"{count} for {quoted(name)}" for name, count in counts.items())
            raise InputError(f"its inputs hold different numbers of samples: {listed}")
        for number in range(max(counts.values(), default=1)):
            yield {
                x.name: _checked(stack[number % len(stack), ...], x)
                for x, stack in zip(self._inputs, stacks)
            }

    def _is_batch(self, arrays: list[Array]) -> bool:
        """Whether the model's labels say that each row is a sample of its own."""
        shaped = [(x.shape, array.shape) for x, array in zip(self._inputs, arrays) if array.ndim]
        return len({found[0] for _, found in shaped}) == 1 and all(
            len(shape) == len(found)
            and _BATCH.fullmatch(str(shape[0]))
            and shape[0] not in shape[1:]
            for shape, found in shaped
        )

    def _stack(self, array: Array, tensor: TensorInfo, by_rows: bool) -> Array:
        """The array with a first axis that counts feeds."""
        shape, stack = tensor.shape, array[None]
        if tensor.name in self._unranked:
            return stack
        if array.ndim == len(shape) + 1:
            stack = array
        elif array.ndim == len(shape) > 0:
            rows = 1 if by_rows else shape[0]
            if isinstance(rows, int) and rows and len(array) % rows == 0:
                stack = array.reshape(len(array) // rows, rows, *array.shape[1:])
        fits = all(isinstance(a, str) or a == b for a, b in zip(shape, stack.shape[1:]))
        if not fits or stack.ndim != len(shape) + 1 or not len(stack):
            raise InputError(
                f"an array of shape {list(array.shape)} does not fit input {feeds.describe(tensor)}"
            )
        return stack


def _checked(array: Array, tensor: TensorInfo) -> Array:
    array = feeds.of_any_rank(array, tensor)
    if "float" in tensor.dtype and not np.isfinite(array).all():
        what = "NaN" if np.isnan(array).any() else "infinity"
        raise InputError(f"input {quoted(tensor.name)} holds {what}; mend or drop that sample")
    return array


def _items(given: Any) -> Iterator[tuple[str, Any]]:
    """Pairs of a label for messages, and a dict or an array."""
    is_one = isinstance(given, str | os.PathLike | Mapping) or hasattr(given, "dtype")
    if not is_one and (isinstance(given, bytes) or not isinstance(given, Iterable)):
        raise InputError(f"samples takes feeds, arrays or paths, not {type(given).__name__}")
    for number, item in enumerate([given] if is_one else given):
        if isinstance(item, str | os.PathLike):
            for path in _files(os.fsdecode(item)):
                yield f"sample {quoted(path)}", read_arrays(path, mapped=True)
        else:
            yield "samples" if is_one else f"sample {number}", item


def _files(path: str) -> list[str]:
    if not os.path.isdir(path):
        return [path]
    names = sorted(x for x in os.listdir(path) if x.endswith((".npy", ".npz")) and x[0] != ".")
    if not names:
        raise InputError(f"folder {quoted(path)} holds no calibration data: no .npy or .npz file")
    return [os.path.join(path, name) for name in names]
