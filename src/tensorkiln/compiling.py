"""Whole models: `kiln.compile`."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tensorkiln import pipeline
from tensorkiln.errors import InputError, ModelError, UnsupportedError, quoted
from tensorkiln.frontend.importer import import_onnx
from tensorkiln.frontend.source import Source
from tensorkiln.graph.expand import expand_graph
from tensorkiln.graph.graph import Graph
from tensorkiln.graph.passes import optimize
from tensorkiln.lowering.assemble import Interface
from tensorkiln.lowering.signature import Input
from tensorkiln.runtime.artifact import Array, Artifact, TensorInfo
from tensorkiln.runtime.executable import Executable, WrongGuess
from tensorkiln.runtime.model import Model, thread_count
from tensorkiln.target import Target, resolve

Shapes = Mapping[str, Sequence[int | str | None]]

# Each variant holds its own packed weights, so only the latest few are kept.
_KEPT_VARIANTS = 4


def compile(
    source: Any,
    shapes: Shapes | None = None,
    constants: Mapping[str, Any] | None = None,
    target: str | None = None,
    precision: str = "float32",
    threads: int | None = None,
) -> Model:
    """Compile an ONNX model, given as a path, as bytes or as an `onnx.ModelProto`.

    `shapes` pins sizes of inputs, and `constants` pins their values. Other sizes stay symbolic.
    `target` defaults to this machine, and `threads` to the CPUs that the process may use.
    """
    if precision != "float32":
        raise UnsupportedError(f'precision {quoted(precision)} is not supported; use "float32"')
    return compile_model(source, shapes, constants, target, threads, pipeline.quietly)


def compile_model(
    source: Any,
    shapes: Shapes | None,
    constants: Mapping[str, Any] | None,
    target: str | None,
    threads: int | None,
    progress: pipeline.Progress,
) -> Model:
    machine, count = resolve(target), thread_count(threads)
    kept = Source(source)
    progress("reading", 0, 1)
    graph = import_onnx(kept, shapes, constants)
    sizes = [pipeline.describe(name, value.tensor.node) for name, value in graph.inputs.items()]
    variants = None
    if any(isinstance(size, str) for tensor in sizes for size in tensor.shape):
        variants = _Variants(kept, copy.deepcopy(constants), sizes, machine, count)
    return Model(_compile_graph(graph, machine, progress), count, variants=variants)


def _compile_graph(graph: Graph, target: Target, progress: pipeline.Progress) -> Artifact:
    graph = optimize(graph)
    outputs = [tensor.node for tensor in expand_graph(graph).values()]
    inputs = [Input(name, value.tensor.node) for name, value in graph.inputs.items()]
    interface = Interface(inputs, outputs, graph.guards, labels_are_guesses=True)
    interface, calls = pipeline.lower_automatically(interface, target, progress)
    artifact = pipeline.make_artifact(interface, calls, list(graph.outputs), target, progress)

    def labelled(tensor: TensorInfo) -> TensorInfo:
        """A size that varies goes by the file's name for it, if there is one."""
        labels = graph.labels.get(tensor.name, ())
        if len(labels) != len(tensor.shape):
            return tensor
        shape = tuple(
            label if isinstance(size, str) and isinstance(label, str) and label else size
            for size, label in zip(tensor.shape, labels)
        )
        return dataclasses.replace(tensor, shape=shape)

    return dataclasses.replace(
        artifact,
        inputs=tuple(map(labelled, artifact.inputs)),
        outputs=tuple(map(labelled, artifact.outputs)),
        metadata=dict(graph.metadata),
    )


@dataclasses.dataclass
class _Variants:
    """Compiles a model again for sizes that break a guess, such as that equal names are equal."""

    source: Source
    constants: Mapping[str, Any] | None
    inputs: Sequence[TensorInfo]
    target: Target
    threads: int
    compiled: dict[Any, Executable] = dataclasses.field(default_factory=dict)
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)

    def __call__(
        self, arrays: Sequence[Array], guess: WrongGuess, call: Callable[[Executable], Any]
    ) -> Any:
        exact = tuple(array.shape for array in arrays)
        try:
            if exact not in self.compiled:
                with contextlib.suppress(WrongGuess):
                    return call(self._executable(self._relabelled(arrays), exact))
            return call(self._executable(exact, exact))
        except (ModelError, InputError) as error:
            raise InputError(f"{guess}: {error}") from None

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
            for tensor, array in zip(self.inputs, arrays)
        )

    def _executable(
        self, shapes: Sequence[Sequence[int | str]], exact: Sequence[Sequence[int]]
    ) -> Executable:
        with self.lock:
            if shapes not in self.compiled:
                # Sizes that the model itself rules out are found here, before any compiling.
                graph = self._import(exact)
                graph = graph if shapes == exact else self._import(shapes)
                artifact = _compile_graph(graph, self.target, pipeline.quietly)
                self.compiled[shapes] = Executable(artifact, self.threads)
            executable = self.compiled[shapes] = self.compiled.pop(shapes)
            if len(self.compiled) > _KEPT_VARIANTS:
                del self.compiled[next(iter(self.compiled))]
            return executable

    def _import(self, shapes: Sequence[Sequence[int | str]]) -> Graph:
        named = {tensor.name: shape for tensor, shape in zip(self.inputs, shapes)}
        return import_onnx(self.source, named, self.constants)
