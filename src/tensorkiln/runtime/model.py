"""The compiled model that users call."""

from __future__ import annotations

import dataclasses
import functools
import numbers
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tensorkiln.errors import InputError, quoted
from tensorkiln.runtime import abi, container, feeds, seeds
from tensorkiln.runtime.artifact import GPU_TARGETS, Array, Artifact, Origin, TensorInfo
from tensorkiln.runtime.buffers import BufferChecker, Buffers, no_output
from tensorkiln.runtime.executable import Executable, FailedUpdate, GuardFailure
from tensorkiln.runtime.os import host
from tensorkiln.runtime.ranks import without_ranks

# Importing what delegates need would slow the loading of every model.
if TYPE_CHECKING:
    from tensorkiln.runtime.delegates.interface import Delegate, Placement

# Makes a caller's call, with its arguments, on some program.
Call = Callable[[Executable], Any]


@dataclasses.dataclass(frozen=True)
class KernelTime:
    """One kernel call of a profiled run."""

    kernel: str
    nodes: tuple[str, ...]
    seconds: float
    flops: int


def thread_count(threads: int | None) -> int:
    if threads is None:
        return min(host.usable_cpus(), abi.MAX_THREADS)
    is_count = isinstance(threads, numbers.Integral) and not isinstance(threads, bool)
    if not is_count or not 1 <= threads <= abi.MAX_THREADS:
        raise InputError(f"threads must be from 1 to {abi.MAX_THREADS}, or None; not {threads!r}")
    return int(threads)


def reader_for(
    inputs: Sequence[TensorInfo], target: str, caches: Collection[int] = ()
) -> feeds.FeedReader:
    if target not in GPU_TARGETS:
        return feeds.FeedReader(inputs, caches)
    from tensorkiln.runtime.gpu.feeds import DeviceReader

    return DeviceReader(inputs, target)


class Watch(NamedTuple):
    """How a run is followed from outside.

    `terminate` is the address of a byte that another thread may set, to stop it. Its kernels' times
    are added to `times`.
    """

    terminate: int | None = None
    times: list[KernelTime] | None = None

    def call(
        self,
        executable: Executable,
        arrays: Sequence[Array],
        buffers: Buffers | None = None,
        seed: int | None = None,
    ) -> list[Array]:
        if self.times is None:
            return executable(arrays, buffers, seed, None, self.terminate)
        executable.open()  # a device chooses its variant
        steps = executable.variant.steps
        records = np.zeros((len(steps) + 1, 2), np.int64)
        results = executable(arrays, buffers, seed, records, self.terminate)
        clocks = records[:, 0]
        spans = (np.diff(clocks) if executable.artifact.version == 1 else clocks[1:]).tolist()
        self.times.extend(
            KernelTime(step.kernel, step.nodes, span * 1e-9, flops)
            for step, span, flops in zip(steps, spans, records[1:, 1].tolist())
        )
        return results


def selected(
    names: Iterable[str], known: Collection[str], outputs: Sequence[TensorInfo]
) -> list[str]:
    if type(names) is not list and (isinstance(names, str) or not isinstance(names, Iterable)):
        raise InputError(f"outputs must be a list of names, not {names!r}")
    names = list(names)
    for name in names:
        if not isinstance(name, str) or name not in known:
            raise no_output(name, outputs)
    return names


def no_state(given: object, state: Sequence[TensorInfo]) -> InputError:
    if not isinstance(given, Mapping):
        return InputError(f"set_state takes a dict by name, not {type(given).__name__}")
    names = [tensor.name for tensor in state]
    unknown = next(name for name in given if name not in names)
    known = ", ".join(map(quoted, names)) or "none"
    return InputError(f"there is no state {quoted(unknown)}; the model has {known}")


def executable_class(artifact: Artifact) -> type[Executable]:
    if artifact.variants[-1].device is None:
        return Executable
    from tensorkiln.runtime.gpu.executable import DeviceExecutable

    return DeviceExecutable


class Model:
    """Made by `kiln.compile`, `kiln.build` and `kiln.load`. Many threads may call one at once."""

    def __init__(self, artifact: Artifact, threads: int) -> None:
        self._artifact, self._threads = artifact, threads
        self._inputs, self._outputs = artifact.inputs, artifact.listed_outputs()
        self._general: Executable | None = None
        self._given_outputs = without_ranks(artifact)
        self._output_names = [tensor.name for tensor in self._given_outputs]
        self._known_outputs = set(self._output_names)
        order = artifact.output_order()
        self._repeating = order if len(order) > len(self._output_names) else None
        caches = {link.input for group in artifact.caches for link in group}
        self._reader = reader_for(artifact.inputs, artifact.variants[-1].target, caches)
        self._kind = executable_class(artifact)
        # Code for another machine can be compiled and saved here; running it says why it cannot.
        self._executable = self._kind(artifact, threads) if artifact.variant_for_host() else None
        if self._executable and (parts := self._executable.parts):
            self._artifact = dataclasses.replace(artifact, delegation=parts.finished())

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        return self._inputs

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        return self._outputs

    @property
    def metadata(self) -> dict[str, str]:
        return dict(self._artifact.metadata)

    @property
    def origin(self) -> Origin | None:
        """What the source declares, if that was kept."""
        return self._artifact.origin

    @property
    def threads(self) -> int:
        return self._threads

    @property
    def target(self) -> str:
        """The ISA variant that runs here, or else the best one."""
        return (self._artifact.variant_for_host() or self._artifact.variants[-1]).target

    @property
    def placements(self) -> tuple[Placement, ...]:
        """Where each node runs, if the model has a delegate."""
        if self._executable and self._executable.parts:
            return self._executable.parts.placements()
        return self._artifact.delegation.placements if self._artifact.delegation else ()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file for `kiln.load`. It replaces an old one only once it is complete."""
        container.save(self._to_save(container.check_path(path)), path)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (Pickled.of(self._artifact), self._threads)

    def _to_save(self, name: str) -> Artifact:
        """For the file of a `name`: with its general program, if it needs and can have one."""
        return self._artifact

    def _aliases(self) -> set[tuple[str, str]]:
        """The names of each input and output that may be one buffer."""
        inputs, outputs = self._artifact.inputs, self._artifact.outputs
        return {(inputs[old].name, outputs[new].name) for old, new in self._artifact.in_place}

    @property
    def state(self) -> tuple[TensorInfo, ...]:
        """The buffers that each call of an exported program changes for the next."""
        return ()

    def get_state(self) -> dict[str, Array]:
        """A copy of the state, by name."""
        return {}

    def set_state(self, values: Mapping[str, Any]) -> None:
        """Replace some of the state by copies of these arrays."""
        if not isinstance(values, Mapping) or values:
            raise no_state(values, ())

    def reset_state(self) -> None:
        """Go back to the state with which the program was exported."""

    def _with_threads(self, threads: int) -> Model:
        """The same model on another number of threads, if its kind can change that."""
        return Model(self._artifact, threads) if type(self) is Model else self

    def run(
        self,
        feed: Mapping[str, Any],
        outputs: Iterable[str] | None = None,
        out: Mapping[str, Any] | None = None,
        seed: int | None = None,
    ) -> dict[str, Any]:
        """The outputs by name: all in their order, or those that `outputs` lists.

        They are new arrays, but for those that `out` has a buffer for. `seed` fixes the random
        operators.
        """
        return self._run(feed, outputs, out, seed, None)

    def _run(
        self,
        feed: Mapping[str, Any],
        outputs: Iterable[str] | None,
        out: Mapping[str, Any] | None,
        seed: int | None,
        watch: Watch | None,
    ) -> dict[str, Any]:
        values, buffers = self._reader.in_order(feed), None
        if outputs is not None:
            outputs = selected(outputs, self._known_outputs, self._given_outputs)
        if seed is not None:
            seed = seeds.checked(seed)
        if out is not None:
            values = self._reader.views(values)
            buffers = self._buffers(out, values)
        call = self._kind.__call__ if watch is None else watch.call
        arrays = self._execute(call, self._reader.arrays(values), buffers, seed)
        results = dict(zip(self._output_names, arrays))
        if out:
            results.update(out)
        return results if outputs is None else {name: results[name] for name in outputs}

    def __call__(self, *values: Any) -> Any:
        """Run on inputs in order. One output comes as an array, and several as a tuple."""
        results = self._execute(self._kind.__call__, self._reader.arrays(values))
        if self._repeating:
            return tuple(results[position] for position in self._repeating)
        return tuple(results) if self._artifact.returns_tuple else results[0]

    def _direct(self) -> Callable[[Sequence[Any]], list[Any]] | None:
        """The shortest way from the inputs in order to the outputs, if the model has one."""
        is_plain = type(self)._run is Model._run and self._kind is Executable
        if not is_plain or self._repeating:
            return None
        execute, call, arrays = self._execute, Executable.__call__, self._reader.arrays
        return lambda values: execute(call, arrays(values))

    def profile(self, feed: Mapping[str, Any]) -> list[KernelTime]:
        """Run once, and give the time of each kernel call."""
        times: list[KernelTime] = []
        self._run(feed, None, None, None, Watch(times=times))
        return times

    def _on_tensors(self, feed: Mapping[str, Any]) -> tuple[Model, Mapping[str, Any]]:
        """The model inside, if this one takes or gives more than tensors, and its feed."""
        return self, feed

    def _named_arrays(self, values: Sequence[Any]) -> dict[str, Array]:
        return {x.name: array for x, array in zip(self.inputs, self._reader.arrays(values))}

    @functools.cached_property
    def _buffers(self) -> BufferChecker:
        return BufferChecker(self._artifact, self._reader)

    def _program(self) -> Executable:
        """The first. If it is for another machine, this says so."""
        return self._executable or self._kind(self._artifact, self._threads)

    def _execute(self, call: Callable[..., Any], arrays: Sequence[Array], *options: Any) -> Any:
        executable = self._executable or self._program()
        try:
            return call(executable, arrays, *options)
        except GuardFailure as error:
            failure = str(error)
        if executable.artifact.caches:  # which only that program takes with any strides
            arrays = list(map(feeds.contiguous, arrays))
        try:
            return self._fall_back(arrays, lambda other: call(other, arrays, *options))
        except GuardFailure as error:
            raise GuardFailure(f"{failure}; {error}") from None
        except FailedUpdate:
            raise
        except InputError as error:
            raise InputError(f"{failure}: {error}") from None

    def _fall_back(self, arrays: Sequence[Array], call: Call) -> Any:
        """Makes a call that has broken an assumption of the first program."""
        advice = "if the model allows these inputs, use kiln.compile, or pin their `shapes`"
        if (general := self._artifact.general) is None:
            raise GuardFailure(advice)
        if self._general is None:  # most models never need it, so it is linked only now
            self._general = self._kind(general, self._threads)
        try:
            return call(self._general)
        except GuardFailure as error:
            raise GuardFailure(f"{error}; {advice}") from None

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(feeds.describe, t)) for t in (self.inputs, self.outputs))
        return f"<Model ({inputs}) -> ({outputs}) for {quoted(self.target)}>"


class WrappingModel(Model):
    """One with inputs and outputs of its own, whose programs are those of an inner model."""

    _inner: Model

    @property
    def metadata(self) -> dict[str, str]:
        return self._inner.metadata

    @property
    def target(self) -> str:
        return self._inner.target

    @property
    def placements(self) -> tuple[Placement, ...]:
        return self._inner.placements

    @property
    def origin(self) -> Origin | None:
        return self._inner.origin


class Pickled(NamedTuple):
    """An artifact as a file's bytes, and its delegate, which a file could only name."""

    content: bytes
    delegate: Delegate | None

    @classmethod
    def of(cls, artifact: Artifact) -> Pickled:
        delegate = artifact.delegation.delegate if artifact.delegation else None
        return cls(b"".join(container.encode(artifact)), delegate)

    def artifact(self) -> Artifact:
        return container.from_memory(self.content, "the pickled model").using(self.delegate)


def _unpickle(pickled: Pickled, threads: int) -> Model:
    return Model(pickled.artifact(), threads)
