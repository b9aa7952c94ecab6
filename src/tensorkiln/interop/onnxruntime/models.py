"""The models behind a session: its own, and those for initializers that a caller has replaced."""

from __future__ import annotations

import dataclasses
import hashlib
import os
import threading
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from tensorkiln.errors import DeviceError, InputError, UnsupportedError, quoted
from tensorkiln.interop.onnxruntime.options import CPU_PROVIDER, GPU_PROVIDERS
from tensorkiln.pipeline.progress import quietly
from tensorkiln.runtime import container, feeds
from tensorkiln.runtime.artifact import Array, TensorInfo
from tensorkiln.runtime.model import Model, from_bytes, load

# Each holds its own packed weights.
_KEPT_MODELS = 4


class Saved:
    def __init__(self, model: Model, pinned: Mapping[str, int]) -> None:
        self.model = model
        if labels := [size for x in model.inputs for size in x.shape if size in pinned]:
            raise UnsupportedError(
                f"size {quoted(labels[0])} cannot be pinned in a .kiln file, which is compiled"
                " already; compile it with `shapes`"
            )

    def replacing(self, values: Mapping[TensorInfo, Any]) -> Model:
        raise InputError(
            f"initializer {quoted(next(iter(values)).name)} is compiled into the .kiln file, so it"
            " cannot be fed; open the ONNX file instead, or compile it with `constants`"
        )


class Compiled:
    def __init__(
        self, content: object, pinned: Mapping[str, int], threads: int, target: str | None
    ) -> None:
        from tensorkiln.api.models import Recipe
        from tensorkiln.frontend.onnx.source import Source
        from tensorkiln.target.machines import resolve_variants

        # ONNX Runtime needs no file once a session is open, so its users delete theirs.
        source = Source(content, holds_files=True)
        self._recipe, self._threads = Recipe(source, None, resolve_variants(target)), threads
        self._shapes = None
        if pinned:
            from tensorkiln.frontend.onnx.origin import origin_of

            self._shapes = {
                x.name: [pinned.get(size) if isinstance(size, str) else size for size in x.shape]
                for x in origin_of(source.parse().proto).inputs
                if x.shape
            }
        self.model = self._recipe.model(self._shapes, threads, quietly)
        self._models: dict[Hashable, Model] = {}
        # A forked child may have inherited a lock that is held, so each process has its own.
        self._locks: dict[int, threading.Lock] = {}

    def replacing(self, values: Mapping[TensorInfo, Any]) -> Model:
        constants = {tensor.name: _constant(value, tensor) for tensor, value in values.items()}
        key = tuple(
            (n, x.shape, hashlib.sha256(x.tobytes()).digest()) for n, x in constants.items()
        )
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            if (model := self._models.pop(key, None)) is None:
                recipe = dataclasses.replace(self._recipe, constants=constants)
                model = recipe.model(self._shapes, self._threads, quietly)
            self._models[key] = model
            if len(self._models) > _KEPT_MODELS:
                del self._models[next(iter(self._models))]
            return model


def _constant(value: Any, tensor: TensorInfo) -> Array:
    return feeds.as_array(value, tensor) if tensor.shape else feeds.of_any_rank(value, tensor)


def open_models(
    source: object,
    pinned: Mapping[str, int],
    threads: int,
    providers: Sequence[str],
    reasons: dict[str, str],
) -> Saved | Compiled:
    """Compiles for the first provider that works. `reasons` gets why those before it do not."""
    if isinstance(source, str | os.PathLike) and container.is_container(os.fsdecode(source)):
        return Saved(load(source, threads), pinned)
    if isinstance(source, bytes | bytearray) and source.startswith(container.MAGIC):
        return Saved(from_bytes(bytes(source), "the .kiln file in memory", threads), pinned)
    known = [name for name in providers if name in (*GPU_PROVIDERS, CPU_PROVIDER)]
    for number, name in enumerate(known):
        if name == CPU_PROVIDER:
            break
        from tensorkiln.runtime.gpu.drivers import open_device

        try:
            open_device(GPU_PROVIDERS[name])
            return Compiled(source, pinned, threads, GPU_PROVIDERS[name])
        except (DeviceError, UnsupportedError) as error:
            if number == len(known) - 1:
                raise
            reasons[name] = str(error)
    return Compiled(source, pinned, threads, None)
