"""A model with its inputs, checked as far as they can be before any compiling."""

import dataclasses
import time
from collections.abc import Mapping, Sequence

import onnx

from tensorkiln.cli import arguments, hub
from tensorkiln.cli.made_up import Shape, choose_shapes, make_up
from tensorkiln.cli.terminal import counted, progress_bar, say, show_table
from tensorkiln.compiling import compile_model
from tensorkiln.errors import ArtifactError, InputError, quoted
from tensorkiln.frontend import signature
from tensorkiln.frontend.source import Source
from tensorkiln.runtime import feeds, host
from tensorkiln.runtime.artifact import Array, TensorInfo
from tensorkiln.runtime.model import Model, thread_count
from tensorkiln.target import resolve


@dataclasses.dataclass(frozen=True)
class Job:
    """`origins` says where each input's values come from."""

    source: str | onnx.ModelProto
    feed: dict[str, Array]
    origins: dict[str, str]
    chosen_sizes: dict[str, int]
    output_names: tuple[str, ...]
    target: str | None
    threads: int | None

    def compile(self) -> tuple[Model, float]:
        """The model for exactly these shapes, and the seconds that it took."""
        shapes = {name: array.shape for name, array in self.feed.items()}
        start = time.perf_counter()
        with progress_bar() as progress:
            model = compile_model(self.source, shapes, None, self.target, self.threads, progress)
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
    say(f"Compiled in {seconds:.2f} s for {model.target}, {counted(model.threads, 'thread')}.")


def check_machine(target: str | None, threads: int | None) -> None:
    thread_count(threads)
    if (name := resolve(target).name) not in host.levels():
        raise ArtifactError(
            f"this machine ({host.describe()}) cannot run {name} code; leave --target out"
        )


def prepare(
    address: str,
    input_arguments: Sequence[str],
    shape_arguments: Sequence[str],
    seed: int,
    target: str | None,
    threads: int | None,
) -> Job:
    check_machine(target, threads)
    path = hub.fetch(address) if address.startswith(hub.SCHEME) else address
    graph = Source(path).parse().proto.graph
    weights = {t.name for t in (*graph.initializer, *(s.values for s in graph.sparse_initializer))}
    declared = {str(info.name): info for info in graph.input if info.name not in weights}
    given = arguments.given_arrays(input_arguments, list(declared))
    known = arguments.given_shapes(shape_arguments, list(declared))
    for name, array in given.items():
        if known.setdefault(name, array.shape) != array.shape:
            raise InputError(
                f"input {quoted(name)} has shape {list(array.shape)}, but --shape gives"
                f" {list(known[name])}"
            )
    inputs = [
        _describe(info, known.get(name), "its file" if name in given else "--shape")
        for name, info in declared.items()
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
    outputs = tuple(dict.fromkeys(str(info.name) for info in graph.output))
    return Job(path, feed, origins, chosen, outputs, target, threads)


def _describe(info: onnx.ValueInfoProto, known: Shape | None, origin: str) -> TensorInfo:
    """An input as the model declares it, once the user's shape is seen to fit."""
    dtype, declared = signature.declared_type(info), signature.declared_shape(info)
    if declared is None and known is None:
        raise InputError(
            f"input {quoted(info.name)} has no shape in the model; give --input or --shape for it"
        )
    fitted = signature.input_shape(info, known, origin)
    return TensorInfo(str(info.name), dtype, tuple(fitted if declared is None else declared))
