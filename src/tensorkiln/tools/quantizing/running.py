"""Runs a model on the samples with tensorkiln, straight from memory."""

import copy
from collections.abc import Iterable, Iterator, Mapping

import onnx

from tensorkiln.errors import InputError
from tensorkiln.frontend.onnx.source import Source
from tensorkiln.pipeline.progress import Progress
from tensorkiln.runtime.artifact import Array
from tensorkiln.runtime.model import Model
from tensorkiln.specialize.recipe import Recipe
from tensorkiln.specialize.specializer import Specializer
from tensorkiln.target.machines import resolve_variants
from tensorkiln.tools.onnx_graphs import prune, set_outputs
from tensorkiln.tools.quantizing.editor import ModelEditor, raw_bytes
from tensorkiln.tools.quantizing.samples import Feed, Samples


class _InMemory(Source):
    def __init__(self, proto: onnx.ModelProto, name: str, held: Mapping[str, Array]) -> None:
        super().__init__(proto)
        self.name, self._arrays = name, held
        self.is_cacheable = False  # the cache's key would miss these weights

    def external_data(self, location: str) -> memoryview:
        return raw_bytes(self._arrays[location])


def source_of(editor: ModelEditor, outputs: Iterable[str]) -> Source:
    """The model as it is now, with these tensors as its outputs."""
    proto = copy.deepcopy(editor.proto)
    del proto.graph.output[:]  # their declared types are not trusted
    set_outputs(proto.graph, dict.fromkeys(outputs))
    prune(proto.graph)
    return _InMemory(proto, editor.source.name, editor.held)


class SampleRunner:
    def __init__(
        self, editor: ModelEditor, samples: Samples, threads: int, progress: Progress
    ) -> None:
        self._editor, self._samples = editor, samples
        self._threads, self._progress = threads, progress

    def results(self, phase: str, outputs: Iterable[str]) -> Iterator[tuple[str, Feed]]:
        """Each sample's label and the values of these tensors, in the model as it is now."""
        recipe = Recipe(source_of(self._editor, outputs), None, resolve_variants(None))
        return self._run(phase, Specializer(recipe, self._threads).open(self._progress))

    def _run(self, phase: str, model: Model) -> Iterator[tuple[str, Feed]]:
        for number, (label, feed) in enumerate(self._samples):
            self._progress(phase, number, len(self._samples))
            try:
                results = model.run(feed)
            except InputError as error:
                raise InputError(f"{label}: {error}") from None
            yield label, results
