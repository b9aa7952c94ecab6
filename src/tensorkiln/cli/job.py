"""A model with its inputs, checked as far as they can be before any compiling."""

import dataclasses
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tensorkiln.cli import arguments, hub
from tensorkiln.cli.made_up import Shape, choose_shapes, make_up
from tensorkiln.cli.terminal import counted, progress_bar, say, show_table
from tensorkiln.compiling import Recipe
from tensorkiln.errors import ArtifactError, InputError, quoted
from tensorkiln.frontend.source import Source
from tensorkiln.runtime import container, feeds, host
from tensorkiln.runtime.artifact import Array, TensorInfo
from tensorkiln.runtime.model import Model, load, thread_count
from tensorkiln.target import resolve

if TYPE_CHECKING:
    from tensorkiln.cli.onnx_inputs import Declared


@dataclasses.dataclass(frozen=True)
class Job:
    """`source` is a loaded model or one to compile. `origins` says where each input comes from."""

    source: Any
    feed: dict[str, Array]
    origins: dict[str, str]
    chosen_sizes: dict[str, int]
    output_names: tuple[str, ...]
    target: str | None
    threads: int | None

    def compile(self) -> tuple[Model, float]:
        """The model, ready for these shapes, and the seconds that it took to compile."""
        if isinstance(self.source, Model):
            return self.source, 0.0
        shapes = {name: array.shape for name, array in self.feed.items()}
        start = time.perf_counter()
        recipe = Recipe(Source(self.source), None, (resolve(self.target),))
        with progress_bar() as progress:
            model = recipe.model(shapes, thread_count(self.threads), progress)
        return model, time.perf_counter() - start

    def show_inputs(self) -> None:
        if self.feed:
            show_arrays("input", self.feed, self.origins)
        if self.chosen_sizes:
            sizes = ", ".join(f"{label}={size}" for label, size in self.chosen_sizes.items())
            say(f"Default sizes: {sizes}. Set others with --shape.")
        say()


def show_arrays(title: str, arrays: Mapping[str, Array], notes: Mapping[str, str]) -> None:
    rows = [(name, a.dtype.name, str(list(a.shape)), notes[name]) for name, a in arrays.items()]
    show_table((title, "type", "shape", "values"), rows, "<<<<")


def show_compiled(model: Model, seconds: float) -> None:
    origin = f"Compiled in {seconds:.2f} s" if seconds else "Loaded"
    say(f"{origin} for {model.target}, {counted(model.threads, 'thread')}.")


def check_machine(target: str | None, threads: int | None) -> None:
    thread_count(threads)
    if (name := resolve(target).name) not in host.levels():
        raise ArtifactError(
            f"this machine ({host.describe()}) cannot run {name} code; leave --target out"
        )


def locate(address: str) -> str:
    return hub.fetch(address) if address.startswith(hub.SCHEME) else address


def refuse_options(path: str, options: Mapping[str, object]) -> None:
    for option, value in options.items():
        if value:
            raise InputError(f"{quoted(path)} is compiled already, so {option} cannot apply to it")


class _Saved:
    """What `onnx_inputs.Declared` says of an ONNX file, for a saved model."""

    def __init__(self, model: Model) -> None:
        self._inputs = {tensor.name: tensor for tensor in model.inputs}
        self.input_names = list(self._inputs)
        self.output_names = tuple(tensor.name for tensor in model.outputs)

    def describe(self, name: str, known: Shape | None, origin: str) -> TensorInfo:
        tensor = self._inputs[name]
        if known is not None and len(known) != len(tensor.shape):
            raise InputError(
                f"{origin} gives {list(known)}, which does not fit {feeds.describe(tensor)}"
            )
        return tensor


def prepare(
    address: str,
    input_arguments: Sequence[str],
    shape_arguments: Sequence[str],
    seed: int,
    target: str | None,
    threads: int | None,
    verify: bool = False,
) -> Job:
    check_machine(target, threads)
    path = locate(address)
    source: str | Model = path
    if container.is_container(path):
        refuse_options(path, {"--target": target})
        source = load(path, threads, verify=verify)
        declared: _Saved | Declared = _Saved(source)
    elif verify:
        raise InputError(f"--verify checks a .kiln file's weights, but {quoted(path)} is none")
    else:
        from tensorkiln.cli import onnx_inputs

        declared = onnx_inputs.Declared(path)
    given = arguments.given_arrays(input_arguments, declared.input_names)
    known = arguments.given_shapes(shape_arguments, declared.input_names)
    for name, array in given.items():
        if known.setdefault(name, array.shape) != array.shape:
            raise InputError(
                f"input {quoted(name)} has shape {list(array.shape)}, but --shape gives"
                f" {list(known[name])}"
            )
    inputs = [
        declared.describe(name, known.get(name), "its file" if name in given else "--shape")
        for name in declared.input_names
    ]
    shapes, chosen = choose_shapes(inputs, known)
    feed, origins = {}, {}
    for position, tensor in enumerate(inputs):
        name = tensor.name
        if name in given:
            feed[name], origins[name] = feeds.as_array(given[name], tensor), "given"
        else:
            sized = dataclasses.replace(tensor, shape=shapes[name])
            feed[name], values = make_up(sized, (seed, position))
            origins[name] = f"{values}, seed {seed}" if "random" in values else values
    return Job(source, feed, origins, chosen, declared.output_names, target, threads)
