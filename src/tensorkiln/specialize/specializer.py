"""The one specialiser: it compiles programs as calls need them, over one store of weights.

A call tries the first program, whose guards may assume the usual about sizes, and then the general
one. Only where an input decides a rank or an axis is a program compiled for that input.
"""

from __future__ import annotations

import copy
import dataclasses
import hashlib
import itertools
import warnings
import weakref
from collections.abc import Hashable, Iterable, Mapping, MutableMapping, Sequence
from typing import TYPE_CHECKING, Any

from tensorkiln.errors import InputError, ModelError, UnsupportedError, quoted
from tensorkiln.frontend.onnx.pinned_file import SourceError
from tensorkiln.graph.pinning import NeedsSpecialization, Pins
from tensorkiln.pipeline.progress import Progress, quietly
from tensorkiln.runtime import buffers
from tensorkiln.runtime.artifact import Array, Artifact, Origin
from tensorkiln.runtime.delegates.interface import Placement
from tensorkiln.runtime.executable import Executable, GuardFailure
from tensorkiln.runtime.loading import with_boundary
from tensorkiln.runtime.model import (
    Call,
    Model,
    Pickled,
    Watch,
    executable_class,
    reader_for,
)
from tensorkiln.runtime.os import host
from tensorkiln.specialize.recipe import Recipe, check_pinned_sizes, on_host, with_enough_pins
from tensorkiln.specialize.table import REFUSALS, ProgramTable
from tensorkiln.specialize.weights import WeightStore

if TYPE_CHECKING:
    from tensorkiln.graph.graph import Graph
    from tensorkiln.specialize.screen import Screen

# A larger value stands in a key by its hash.
_LARGEST_KEY_BYTES = 2**12
_NO_PINS = Pins()


class Specializer:
    """Several may have one `store`, where their models have weights in common."""

    def __init__(self, recipe: Recipe, threads: int, store: WeightStore | None = None) -> None:
        self.recipe, self.threads, self.store = recipe, threads, store or WeightStore()
        self._table = ProgramTable()
        self._screens: MutableMapping[Recipe, Screen] = weakref.WeakKeyDictionary()
        # The importer stops at the first input that it needs, so more may be learnt at a call.
        self.pins = _NO_PINS

    def __reduce__(self) -> tuple[Any, ...]:
        return Specializer, (self.recipe, self.threads), {"pins": self.pins}

    def open(self, progress: Progress = quietly) -> Model:
        """The model, with its first program compiled if that needs no inputs."""
        return with_boundary(self.open_on_tensors(progress))

    def open_on_tensors(self, progress: Progress = quietly) -> Model:
        """The same, but it takes and gives the tensors of its programs."""
        try:
            artifact = self.store.add(self.recipe.artifact(self.threads, progress))
        except NeedsSpecialization as need:
            self.recipe, self.pins = _snapshot(self.recipe), need.pins
            return DeferredModel(copy.copy(need), self)
        if not artifact.assumes:  # so the source can go
            return Model(artifact, self.threads)
        self.recipe = _snapshot(self.recipe)
        return CompiledModel(artifact, self.threads, self, self.recipe)

    def pinned(self, arrays: Mapping[str, Array], replaced: tuple[str, ...] = ()) -> Model:
        """The model for what these inputs decide, and for the initializers that are `replaced`."""

        def for_pins(pins: Pins) -> Model:
            def compile() -> tuple[Model, int]:
                recipe = self.recipe.pinned(pins, arrays).with_options(relocatable=True)
                artifact = self.store.add(recipe.artifact(self.threads))
                # A strong reference would make a cycle, and a dropped model would linger.
                model = CompiledModel(artifact, self.threads, weakref.proxy(self), recipe)
                return model, artifact.bytes_held()

            model = self._table.get(_key(pins, arrays), compile)
            if pins is not known and not replaced:
                self.pins = pins
            return model

        known = self.pins
        try:
            return with_enough_pins(known | Pins(replaced) if replaced else known, arrays, for_pins)
        except SourceError as error:
            raise InputError(str(error)) from None
        except ModelError as error:
            raise InputError(f"these inputs do not fit the model: {error}") from None

    def general(
        self, recipe: Recipe, arrays: Sequence[Array] | None = None, progress: Progress = quietly
    ) -> Artifact:
        """The program that assumes nothing, for a recipe of this model.

        If it is wanted for some `arrays` whose shapes the model rules out, this raises `InputError`
        and compiles nothing. Only the first such request reads the model.
        """

        def screen() -> None:
            if arrays is not None and recipe in self._screens:
                self._screens[recipe](arrays)

        def check(graph: Graph) -> None:
            from tensorkiln.specialize.screen import Screen

            if arrays is not None and recipe not in self._screens:
                self._screens[recipe] = Screen(graph)
                screen()

        def compile() -> tuple[Artifact, int]:
            screen()  # it may have been made while this thread waited
            artifact = self.store.add(recipe.general().artifact(self.threads, progress, check))
            return artifact, artifact.bytes_held()

        screen()
        return self._table.get(recipe, compile)

    def exact(self, recipe: Recipe, arrays: Mapping[str, Array]) -> Executable:
        """The program for the very shapes of some inputs."""

        def compile() -> tuple[Executable, int]:
            artifact = self.store.add(recipe.exact(arrays).artifact(self.threads))
            return executable_class(artifact)(artifact, self.threads), artifact.bytes_held()

        return self._table.get((recipe, *(array.shape for array in arrays.values())), compile)

    def with_general(
        self, artifact: Artifact, recipe: Recipe, progress: Progress = quietly
    ) -> Artifact:
        """A first program as it is saved: with the general one, if it needs and can have it."""
        if not artifact.assumes or artifact.general:
            return artifact
        try:
            return dataclasses.replace(artifact, general=self.general(recipe, None, progress))
        except SourceError:
            raise
        except REFUSALS as refusal:
            warnings.warn(
                "the saved model refuses inputs that break the compiler's assumptions about sizes,"
                f" as no program can take them all: {refusal}",
                stacklevel=4,
            )
            return artifact


def complete_artifact(recipe: Recipe, progress: Progress) -> Artifact:
    """All of a model's programs, for a file or a library."""
    specializer = Specializer(recipe, host.usable_cpus())
    first = specializer.store.add(recipe.artifact(specializer.threads, progress))
    return specializer.with_general(first, recipe, progress)


def _snapshot(recipe: Recipe) -> Recipe:
    """The caller may change its arguments later. The compiler has checked them by now."""
    recipe.source.detach()
    constants, shapes = (copy.deepcopy(dict(x or {})) for x in (recipe.constants, recipe.shapes))
    return dataclasses.replace(recipe, constants=constants, shapes=shapes)


def _key(pins: Pins, arrays: Mapping[str, Array]) -> Hashable:
    def value(array: Array) -> Hashable:
        content = on_host(array).tobytes()
        is_large = len(content) > _LARGEST_KEY_BYTES
        return array.shape, hashlib.sha256(content).digest() if is_large else content

    values = tuple(value(arrays[name]) for name in pins.values)
    ranks = tuple(arrays[name].ndim for name in pins.ranks)
    # An input of any rank may lack an axis that was pinned for another.
    sizes = tuple(arrays[name].shape[axis : axis + 1] for name, axis in pins.axes)
    return pins, values, ranks, sizes


class CompiledModel(Model):
    """A model that can still compile. It lets go of its source once its programs take all."""

    def __init__(
        self, artifact: Artifact, threads: int, specializer: Specializer, recipe: Recipe
    ) -> None:
        super().__init__(artifact, threads)
        self._compiler: tuple[Specializer, Recipe] | None = specializer, recipe

    def _adopt(self, general: Artifact | None) -> None:
        self._artifact = dataclasses.replace(self._artifact, general=general)
        if general and not general.assumes:
            self._compiler = None

    def _to_save(self, name: str) -> Artifact:
        if compiler := self._compiler:
            specializer, recipe = compiler
            self._adopt(specializer.with_general(self._artifact, recipe).general)
        return self._artifact

    def _with_threads(self, threads: int) -> Model:
        if compiler := self._compiler:
            return CompiledModel(self._artifact, threads, *compiler)
        return Model(self._artifact, threads)

    def __reduce__(self) -> tuple[Any, ...]:
        """Its source goes along only if the programs cannot take every input."""
        if compiler := self._compiler:
            self._try_general(*compiler, None)
        if (compiler := self._compiler) is None:
            return super().__reduce__()
        return _unpickle, (Pickled.of(self._artifact), self._threads, *compiler)

    def _try_general(
        self, specializer: Specializer, recipe: Recipe, arrays: Sequence[Array] | None
    ) -> None:
        try:
            if self._artifact.general is None:
                self._adopt(specializer.general(recipe, arrays))
        except SourceError:
            raise
        except REFUSALS:
            pass  # programs for exact shapes take its place

    def _fall_back(self, arrays: Sequence[Array], call: Call) -> Any:
        if (compiler := self._compiler) is None:
            return super()._fall_back(arrays, call)
        specializer, recipe = compiler
        try:
            self._try_general(specializer, recipe, arrays)
        except SourceError as error:
            raise InputError(str(error)) from None
        try:
            return super()._fall_back(arrays, call)
        except GuardFailure:
            named = {tensor.name: array for tensor, array in zip(self._artifact.inputs, arrays)}
        try:
            executable = specializer.exact(recipe, named)
        except ModelError as error:
            raise InputError(str(error)) from None
        return call(executable)


def _unpickle(pickled: Pickled, threads: int, specializer: Specializer, recipe: Recipe) -> Model:
    return CompiledModel(specializer.store.add(pickled.artifact()), threads, specializer, recipe)


def _check_declared(declared: Origin | None, found: Origin | None) -> None:
    """Outputs are converted by what the file declares, as no program could say otherwise."""
    boundaries = [x.boundary if x else None for x in (declared, found)]
    claimed, actual = ((x.outputs, x.keys) if x else ((), {}) for x in boundaries)
    if claimed != actual:
        wrong = [x for x in (*actual[0], *claimed[0]) if (x in claimed[0]) != (x in actual[0])]
        name = wrong[0].name if wrong else next(iter(actual[1]))
        raise UnsupportedError(
            f"the file does not declare the true type of output {quoted(name)}; correct that, or"
            " pin the inputs on which the model specialises"
        )


class DeferredModel(Model):
    """A model in which an input decides a rank or an axis. It has no program until it is called."""

    def __init__(self, need: NeedsSpecialization, specializer: Specializer) -> None:
        self._need, self._specializer, self._threads = need, specializer, specializer.threads
        self._inputs, self._outputs = need.inputs, need.outputs  # as the file declares them
        self._reader = reader_for(need.inputs, self.target)
        self._last: Model | None = None

    @property
    def metadata(self) -> dict[str, str]:
        return dict(self._need.metadata)

    @property
    def origin(self) -> Origin | None:
        return self._need.origin

    @property
    def target(self) -> str:
        names = [target.name for target in self._specializer.recipe.targets]
        return next((name for name in reversed(names) if name in host.runnable()), names[-1])

    @property
    def placements(self) -> tuple[Placement, ...]:
        """Those of the program that ran last."""
        return self._last.placements if self._last else ()

    def _aliases(self) -> set[tuple[str, str]]:
        return set()

    def _to_save(self, name: str) -> Artifact:
        raise UnsupportedError(
            f"cannot save {name}: {self._need.what} is known only when the"
            f" model runs; {self._specializer.pins.advice()}"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return DeferredModel, (self._need, self._specializer)

    def _run(
        self,
        feed: Mapping[str, Any],
        outputs: Iterable[str] | None,
        out: Mapping[str, Any] | None,
        seed: int | None,
        watch: Watch | None,
    ) -> dict[str, Any]:
        values = self._reader.in_order(feed)
        model, rest = self.specialized(values)
        if isinstance(out, Mapping):
            # Only the caller's own arrays show an overlap, and the model never sees the pinned.
            given = dict(zip((x.name for x in self.inputs), self._reader.views(values)))
            rest = {name: given.pop(name) for name in rest}
            for (pinned, array), (name, buffer) in itertools.product(given.items(), out.items()):
                if buffers.shares_memory(array, self._reader.buffer(buffer, name)):
                    raise buffers.overlapping(name, pinned)
        return model._run(rest, outputs, out, seed, watch)

    def __call__(self, *values: Any) -> Any:
        model, rest = self.specialized(values)
        return model(*rest.values())

    def specialized(self, values: Sequence[Any]) -> tuple[Model, dict[str, Array]]:
        """The model for these inputs, and those that it still takes."""
        arrays = self._named_arrays(values)
        check_pinned_sizes(self._need.what, self._specializer.pins, arrays)
        model = self._last = self._specializer.pinned(arrays)
        _check_declared(self.origin, model.origin)
        return model, {tensor.name: arrays[tensor.name] for tensor in model.inputs}

    def _named_arrays(self, values: Sequence[Any]) -> dict[str, Array]:
        if not (ranks := self._need.pins.ranks) or len(values) != len(self.inputs):
            return super()._named_arrays(values)
        arrays = {}
        for array, x in zip(self._reader.views(values), self.inputs):
            wanted = dataclasses.replace(x, shape=array.shape) if x.name in ranks else x
            arrays[x.name] = self._reader.fit(array, wanted)
        return arrays
