"""Whole models: `kiln.compile`. The compiler itself is imported only if the cache has nothing."""

from __future__ import annotations

import contextlib
import contextvars
import copy
import dataclasses
import functools
import os
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tensorkiln.cache import cached
from tensorkiln.errors import InputError, ModelError, UnsupportedError, quoted
from tensorkiln.errors.internal import compiler_pass
from tensorkiln.frontend.onnx.source import Source, require_onnx
from tensorkiln.graph.pinning import NeedsSpecialization
from tensorkiln.options import Options, resolve_options
from tensorkiln.options.tuning_log import Log
from tensorkiln.pipeline.progress import Progress, quietly
from tensorkiln.runtime.artifact import DATA_DEPENDENT, GPU_TARGETS, Array, Artifact, TensorInfo
from tensorkiln.runtime.delegates.interface import Delegate, is_built_in, resolve_delegate
from tensorkiln.runtime.executable import Executable, GuardFailure
from tensorkiln.runtime.model import KernelTime, Model, executable_class, thread_count
from tensorkiln.runtime.os import host
from tensorkiln.runtime.ranks import RANKS, at_their_ranks
from tensorkiln.specialize.specializing import SpecializingModel
from tensorkiln.target.machines import Target, resolve_variants

if TYPE_CHECKING:
    from tensorkiln.graph.graph import Graph
    from tensorkiln.pipeline.compilation import Compilation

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
    delegate: str | Delegate | None = None,
    tuning: Log | Sequence[Log] | None = None,
) -> Model:
    """Compile an ONNX model (a path, bytes or an `onnx.ModelProto`) or a torch `ExportedProgram`.

    `shapes` pins sizes of inputs, and `constants` pins their values. Other sizes stay symbolic.
    `target` defaults to this machine, and `threads` to the CPUs that the process may use.
    With `precision="bfloat16"`, products with constant weights round their operands to that type.
    A `delegate`, such as "neuron", runs what it can on an accelerator.
    `tuning` is a log that `kiln.tune` wrote, or a list of them.
    """
    targets, count = resolve_variants(target), thread_count(threads)
    chosen = None if delegate is None else resolve_delegate(delegate)
    options = resolve_options(targets, precision, tuning, count, chosen)
    return Recipe(as_source(source), constants, targets, options).model(shapes, count, quietly)


def as_source(model: Any) -> Source:
    if (exports := sys.modules.get("torch.export")) and isinstance(model, exports.ExportedProgram):
        from tensorkiln.frontend.torch.exported import to_onnx

        model = to_onnx(model)
    return Source(model)


@dataclasses.dataclass(frozen=True)
class Recipe:
    """All that decides a compilation, but for the shapes."""

    source: Source
    constants: Mapping[str, Any] | None
    targets: Sequence[Target]
    options: Options = dataclasses.field(default_factory=Options)
    guesses_about_data: bool = True

    def artifact(self, shapes: Shapes | None, progress: Progress) -> Artifact:
        def compile_anew() -> Artifact:
            progress("reading", 0, 1)
            require_onnx()
            from tensorkiln.graph.ops.sizes import guessing_about_data

            guessing_about_data.set(self.guesses_about_data)
            artifact = self.compilation(shapes, progress).run().artifact
            self.source.check_mapped_files()
            return dataclasses.replace(artifact, origin=self.source.origin)

        delegate = self.options.delegate
        if delegate and (name := self.targets[-1].name) in GPU_TARGETS:
            raise UnsupportedError(
                f"a delegate works beside the CPU, not with target {quoted(name)}; leave out one"
                " of the two"
            )
        if delegate and any(target.name in host.runnable() for target in self.targets):
            delegate.connect()
        # The code of somebody else's delegate is no part of a key, so it gives none.
        known = repr(delegate) if delegate and is_built_in(delegate) else delegate
        settings = repr((self.targets, dataclasses.replace(self.options, delegate=None)))
        options = [shapes, self.constants, settings, self.guesses_about_data, known]
        in_own_context = functools.partial(contextvars.copy_context().run, compile_anew)
        with compiler_pass("compilation"):
            return cached(self.source, options, in_own_context).using(delegate)

    def graph(self, shapes: Shapes | None) -> Graph:
        from tensorkiln.frontend.onnx.importer import import_onnx

        return import_onnx(self.source, shapes, self.constants, self.options.delegate is not None)

    def compilation(self, shapes: Shapes | None, progress: Progress = quietly) -> Compilation:
        from tensorkiln.pipeline.driver import from_graph

        frontend = functools.partial(self.graph, shapes)
        return from_graph(frontend, self.targets, self.options, progress)

    def model(self, shapes: Shapes | None, threads: int, progress: Progress) -> Model:
        try:
            return self._compiled_model(shapes, threads, progress)
        except NeedsSpecialization as need:
            compiler = functools.partial(self._kept()._pinned_model, copy.deepcopy(shapes), threads)
            usable = [target.name for target in self.targets if target.name in host.runnable()]
            best = (usable or [self.targets[-1].name])[-1]
            return SpecializingModel(need.with_traceback(None), compiler, threads, best)

    def _kept(self) -> Recipe:
        return dataclasses.replace(self, constants=copy.deepcopy(self.constants))

    def _compiled_model(self, shapes: Shapes | None, threads: int, progress: Progress) -> Model:
        artifact = self.artifact(shapes, progress)
        is_fixed = all(isinstance(size, int) for x in artifact.inputs for size in x.shape)
        if is_fixed and not any(site.kind == DATA_DEPENDENT for site in artifact.variants[0].sites):
            return Model(artifact, threads)
        return Model(artifact, threads, _Variants(self._kept(), artifact.inputs, threads))

    def _pinned_model(
        self, shapes: Shapes | None, threads: int, constants: Mapping[str, Array], sizes: Shapes
    ) -> Model:
        merged = dict(shapes or {})
        for name, pinned in sizes.items():
            given = merged.get(name, pinned)
            merged[name] = [
                a if b is None or isinstance(a, int) else b for a, b in zip(given, pinned)
            ]
        recipe = dataclasses.replace(self, constants={**(self.constants or {}), **constants})
        return recipe._compiled_model(merged, threads, quietly)


def _answer(executable: Executable, call: Callable[[Executable], Any]) -> Any:
    results = call(executable)
    has_ranks = executable.artifact.outputs[-1].name == RANKS
    is_profile = any(isinstance(x, KernelTime) for x in results)
    return at_their_ranks(results) if has_ranks and not is_profile else results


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
        self, arrays: Sequence[Array], broken: GuardFailure, call: Callable[[Executable], Any]
    ) -> Any:
        exact = tuple(array.shape for array in arrays)
        # Ever fewer guesses: about equal names, about any of the inputs' sizes, and about data.
        relabelled = self._relabelled(arrays)
        attempts = [(relabelled, True), (exact, True), (exact, False)]
        if broken.is_about_data:
            attempts = [(relabelled, False), (exact, False)]
        start = max((n for n, x in enumerate(attempts) if n and x in self._compiled), default=0)
        try:
            for attempt in attempts[start:-1]:
                with contextlib.suppress(GuardFailure, ModelError):
                    return _answer(self._executable(attempt, exact), call)
            return _answer(self._executable(attempts[-1], exact), call)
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

    def _executable(self, key: tuple[Sequence[Any], bool], exact: Sequence[Any]) -> Executable:
        names, (shapes, guesses) = [tensor.name for tensor in self._inputs], key
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            if key not in self._compiled:
                # Sizes that the model itself rules out are found here, before any compiling.
                self._recipe.graph(dict(zip(names, exact)))
                recipe = dataclasses.replace(self._recipe, guesses_about_data=guesses)
                artifact = recipe.artifact(dict(zip(names, shapes)), quietly)
                self._compiled[key] = executable_class(artifact)(artifact, self._threads)
            executable = self._compiled[key] = self._compiled.pop(key)
            if len(self._compiled) > _KEPT_VARIANTS:
                del self._compiled[next(iter(self._compiled))]
            return executable
