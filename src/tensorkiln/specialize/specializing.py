"""Models in which an input decides a rank or an axis. They compile when they see that input."""

from __future__ import annotations

import dataclasses
import itertools
import os
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tensorkiln.errors import InputError, ModelError, UnsupportedError, quoted
from tensorkiln.graph.pinning import NeedsSpecialization, Pins
from tensorkiln.runtime import buffers
from tensorkiln.runtime.artifact import Array, Origin, TensorInfo
from tensorkiln.runtime.delegates.interface import Placement
from tensorkiln.runtime.model import KernelTime, Model, reader_for

# Each holds its own packed weights, so the oldest are dropped beyond this many, or these bytes.
_KEPT_MODELS, _KEPT_BYTES = 64, 2**31
_LARGEST_PINNED_INPUT = 4096

# Compiles with more constants, and with some sizes pinned: None leaves a size as it is.
Compiler = Callable[[Mapping[str, Array], Mapping[str, Sequence[int | None]]], Model]


class SpecializingModel(Model):
    def __init__(
        self, need: NeedsSpecialization, compiler: Compiler, threads: int, target: str
    ) -> None:
        self._reader = reader_for(need.inputs, target)
        self._need, self._compiler, self._threads, self._target = need, compiler, threads, target
        self._pins = need.pins
        self._models: dict[Hashable, Model] = {}
        # A forked child may have inherited a lock that is held, so each process has its own.
        self._locks: dict[int, threading.Lock] = {}

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        return self._need.inputs

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        """As the file declares them."""
        return self._need.outputs

    @property
    def metadata(self) -> dict[str, str]:
        return dict(self._need.metadata)

    @property
    def origin(self) -> Origin | None:
        return self._need.origin

    @property
    def target(self) -> str:
        return self._target

    @property
    def placements(self) -> tuple[Placement, ...]:
        """Those of the model that was compiled last."""
        return next((model.placements for model in reversed(self._models.values())), ())

    def save(self, path: str | os.PathLike[str]) -> None:
        raise UnsupportedError(
            f"cannot save {quoted(os.fsdecode(path))}: {self._need.what} is known only when the"
            f" model runs; {self._pins.advice()}"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return SpecializingModel, (self._need, self._compiler, self._threads, self._target)

    def run(
        self,
        feed: Mapping[str, Any],
        outputs: Iterable[str] | None = None,
        out: Mapping[str, Any] | None = None,
        seed: int | None = None,
    ) -> dict[str, Any]:
        values = self._reader.in_order(feed)
        model, rest = self.specialized(values)
        if isinstance(out, Mapping):
            # Only the caller's own arrays show an overlap, and the model never sees the pinned.
            given = dict(zip((x.name for x in self.inputs), self._reader.views(values)))
            rest = {name: given.pop(name) for name in rest}
            for (pinned, array), (name, buffer) in itertools.product(given.items(), out.items()):
                if buffers.shares_memory(array, self._reader.buffer(buffer, name)):
                    raise buffers.overlapping(name, f"input {quoted(pinned)}")
        return model.run(rest, outputs, out, seed)

    def _run_until(self, terminate: int | None, feed: Mapping[str, Any]) -> dict[str, Any]:
        model, rest = self.specialized(self._reader.in_order(feed))
        return model._run_until(terminate, rest)

    def __call__(self, *values: Any) -> Any:
        model, rest = self.specialized(values)
        return model(*rest.values())

    def profile(self, feed: Mapping[str, Any]) -> list[KernelTime]:
        model, rest = self.specialized(self._reader.in_order(feed))
        return model.profile(rest)

    def specialized(self, values: Sequence[Any]) -> tuple[Model, dict[str, Array]]:
        """The model for these inputs, and those that it still takes."""
        arrays = self._arrays(values)
        model = self._models.get(_key(self._pins, arrays))
        if model is None:
            with self._locks.setdefault(os.getpid(), threading.Lock()):
                model = self._models.get(_key(self._pins, arrays)) or self._compile(arrays)
        return model, {tensor.name: arrays[tensor.name] for tensor in model.inputs}

    def _arrays(self, values: Sequence[Any]) -> dict[str, Array]:
        if not (ranks := self._pins.ranks) or len(values) != len(self.inputs):
            return {x.name: array for x, array in zip(self.inputs, self._reader.arrays(values))}
        arrays = {}
        for array, x in zip(self._reader.views(values), self.inputs):
            wanted = dataclasses.replace(x, shape=array.shape) if x.name in ranks else x
            arrays[x.name] = self._reader.fit(array, wanted)
        return arrays

    def _compile(self, arrays: Mapping[str, Array]) -> Model:
        while True:
            pins = self._pins
            constants = {name: _on_host(arrays[name]) for name in pins.values}
            for name, array in constants.items():
                if array.size > _LARGEST_PINNED_INPUT:
                    raise InputError(
                        f"input {quoted(name)} decides {self._need.what}, so it may have at most"
                        f" {_LARGEST_PINNED_INPUT} elements; pin it with `constants`"
                    )
            shapes = {
                name: [
                    n if (name, a) in pins.axes else None for a, n in enumerate(arrays[name].shape)
                ]
                for name in (*pins.ranks, *dict(pins.axes))
            }
            try:
                model = self._compiler(constants, shapes)
            except NeedsSpecialization as need:
                self._pins = pins | need.pins
                if self._pins == pins:
                    raise
            except ModelError as error:
                raise InputError(f"these inputs do not fit the model: {error}") from None
            else:
                self._keep(_key(pins, arrays), model)
                return model

    def _keep(self, key: Hashable, model: Model) -> None:
        kept = self._models | {key: model}
        while len(kept) > _KEPT_MODELS or (
            len(kept) > 2 and sum(x._artifact.bytes_held() for x in kept.values()) > _KEPT_BYTES
        ):
            del kept[next(iter(kept))]
        self._models = kept


def _on_host(array: Any) -> Array:
    found: Array = array if isinstance(array, np.ndarray) else array.numpy()
    return found


def _key(pins: Pins, arrays: Mapping[str, Array]) -> Hashable:
    values = tuple((arrays[name].shape, _on_host(arrays[name]).tobytes()) for name in pins.values)
    ranks = tuple(arrays[name].ndim for name in pins.ranks)
    # An input of any rank may lack an axis that was pinned for another.
    sizes = tuple(arrays[name].shape[axis : axis + 1] for name, axis in pins.axes)
    return pins, values, ranks, sizes
