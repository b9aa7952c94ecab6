"""Whole models: `kiln.compile`. The compiler itself is imported only if the cache has nothing."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tensorkiln.cache import cached
from tensorkiln.errors import InputError, ModelError, UnsupportedError, quoted
from tensorkiln.frontend.source import Source, require_onnx
from tensorkiln.progress import Progress, quietly
from tensorkiln.runtime.artifact import Array, Artifact, TensorInfo
from tensorkiln.runtime.executable import Executable, WrongGuess
from tensorkiln.runtime.model import Model, thread_count
from tensorkiln.target import Target, resolve_levels

if TYPE_CHECKING:
    from tensorkiln.graph.graph import Graph

Shapes = Mapping[str, Sequence[int | str | None]]

# Each variant holds its own packed weights, so only the latest few are kept.
_KEPT_VARIANTS = 4


def compile(
    source: Any,
    shapes: Shapes | None = None,
    constants: Mapping[str, Any] | None = None,
    target: str | Sequence[str] | None = None,
    precision: str = "float32",
    threads: int | None = None,
) -> Model:
    """Compile an ONNX model, given as a path, as bytes or as an `onnx.ModelProto`.

    `shapes` pins sizes of inputs, and `constants` pins their values. Other sizes stay symbolic.
    `target` defaults to this machine, and `threads` to the CPUs that the process may use.
    """
    if precision != "float32":
        raise UnsupportedError(f'precision {quoted(precision)} is not supported; use "float32"')
    targets, count = resolve_levels(target), thread_count(threads)
    return Recipe(Source(source), constants, targets).model(shapes, count, quietly)


@dataclasses.dataclass(frozen=True)
class Recipe:
    """All that decides a compilation, but for the shapes."""

    source: Source
    constants: Mapping[str, Any] | None
    targets: Sequence[Target]

    def artifact(self, shapes: Shapes | None, progress: Progress) -> Artifact:
        def compile_anew() -> Artifact:
            progress("reading", 0, 1)
            require_onnx()
            from tensorkiln.graph_pipeline import compile_graph

            return compile_graph(self.graph(shapes), self.targets, progress)

        return cached(self.source, [shapes, self.constants, repr(self.targets)], compile_anew)

    def graph(self, shapes: Shapes | None) -> Graph:
        from tensorkiln.frontend.importer import import_onnx

        return import_onnx(self.source, shapes, self.constants)

    def model(self, shapes: Shapes | None, threads: int, progress: Progress) -> Model:
        artifact = self.artifact(shapes, progress)
        if not any(isinstance(size, str) for tensor in artifact.inputs for size in tensor.shape):
            return Model(artifact, threads)
        kept = dataclasses.replace(self, constants=copy.deepcopy(self.constants))
        return Model(artifact, threads, _Variants(kept, artifact.inputs, threads))


class _Variants:
    """Compiles a model again for sizes that break a guess, such as that equal names are equal."""

    def __init__(self, recipe: Recipe, inputs: Sequence[TensorInfo], threads: int) -> None:
        self._recipe, self._inputs, self._threads = recipe, inputs, threads
        self._compiled: dict[Any, Executable] = {}
        # A forked child may have inherited a lock that is held, so each process has its own.
        self._locks: dict[int, threading.Lock] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Variants, (self._recipe, self._inputs, self._threads)

    def __call__(
        self, arrays: Sequence[Array], broken: str, call: Callable[[Executable], Any]
    ) -> Any:
        exact = tuple(array.shape for array in arrays)
        try:
            if exact not in self._compiled:
                with contextlib.suppress(WrongGuess):
                    return call(self._executable(self._relabelled(arrays), exact))
            return call(self._executable(exact, exact))
        except (ModelError, InputError) as error:
            raise InputError(f"{broken}: {error}") from None

    def _relabelled(self, arrays: Sequence[Array]) -> tuple[tuple[int | str, ...], ...]:
        """Shapes that serve more calls than these: 0 and 1 are pinned, and unequal sizes part."""
        labels: dict[tuple[str, int], str] = {}
        return tuple(
            tuple(
                labels.setdefault((label, size), f"size{len(labels)}")
                if isinstance(label, str) and size > 1
                else size
                for label, size in zip(tensor.shape, array.shape)
            )
            for tensor, array in zip(self._inputs, arrays)
        )

    def _executable(self, shapes: Sequence[Any], exact: Sequence[Any]) -> Executable:
        names = [tensor.name for tensor in self._inputs]
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            if shapes not in self._compiled:
                # Sizes that the model itself rules out are found here, before any compiling.
                self._recipe.graph(dict(zip(names, exact)))
                artifact = self._recipe.artifact(dict(zip(names, shapes)), quietly)
                self._compiled[shapes] = Executable(artifact, self._threads)
            executable = self._compiled[shapes] = self._compiled.pop(shapes)
            if len(self._compiled) > _KEPT_VARIANTS:
                del self._compiled[next(iter(self._compiled))]
            return executable
