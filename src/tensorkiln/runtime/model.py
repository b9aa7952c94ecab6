"""The compiled model that users call."""

from __future__ import annotations

import dataclasses
import functools
import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tensorkiln.errors import ArtifactError, InputError, quoted
from tensorkiln.runtime import abi, container, feeds, host, seeds
from tensorkiln.runtime.artifact import Array, Artifact, TensorInfo, aligned_buffer
from tensorkiln.runtime.executable import Executable, WrongGuess, wrong_machine

# Given inputs that break a guess, and what broke, makes the call on code compiled for them.
Variants = Callable[[Sequence[Array], WrongGuess, Callable[[Executable], Any]], Any]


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


def profile_run(executable: Executable, arrays: Sequence[Array]) -> list[KernelTime]:
    steps = executable.level.steps
    records = np.zeros((len(steps) + 1, 2), np.int64)
    executable(arrays, records)
    clocks = records[:, 0]
    spans = (np.diff(clocks) if executable.artifact.version == 1 else clocks[1:]).tolist()
    return [
        KernelTime(step.kernel, step.nodes, span * 1e-9, flops)
        for step, span, flops in zip(steps, spans, records[1:, 1].tolist())
    ]


class Model:
    """Made by `kiln.compile`, `kiln.build` and `kiln.load`. Many threads may call one at once."""

    def __init__(self, artifact: Artifact, threads: int, variants: Variants | None = None) -> None:
        self._artifact, self._threads, self._variants = artifact, threads, variants
        self._output_names = [tensor.name for tensor in artifact.outputs]
        # Code for another machine can be compiled and saved here; running it says why it cannot.
        self._executable = Executable(artifact, threads) if artifact.level_for_host() else None

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        return self._artifact.inputs

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        return self._artifact.outputs

    @property
    def metadata(self) -> dict[str, str]:
        return dict(self._artifact.metadata)

    @property
    def threads(self) -> int:
        return self._threads

    @property
    def target(self) -> str:
        """The level that runs here, or else the best one."""
        return (self._artifact.level_for_host() or self._artifact.levels[-1]).target

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file for `kiln.load`. It replaces an old one only once it is complete."""
        container.save(self._artifact, path)

    def __reduce__(self) -> tuple[Any, ...]:
        content = b"".join(container.encode(self._artifact))
        return _unpickle, (content, self._threads, self._variants)

    def run(self, feed: Mapping[str, Any], *, seed: int | None = None) -> dict[str, Array]:
        """New arrays for all the outputs, by name and in order."""
        call = functools.partial(
            Executable.__call__, seed=seed if seed is None else seeds.checked(seed)
        )
        results = self._execute(feeds.in_order(feed, self.inputs), call)
        return dict(zip(self._output_names, results))

    def __call__(self, *values: Any) -> Any:
        """Run on inputs in order. One output comes as an array, and several as a tuple."""
        if len(values) != len(self.inputs):
            raise InputError(f"got {len(values)} arguments, but {feeds.expected(self.inputs)}")
        results = self._execute(values, Executable.__call__)
        return tuple(results) if self._artifact.returns_tuple else results[0]

    def profile(self, feed: Mapping[str, Any]) -> list[KernelTime]:
        """Run once, and give the time of each kernel call."""
        times: list[KernelTime] = self._execute(feeds.in_order(feed, self.inputs), profile_run)
        return times

    def _execute(
        self, values: Sequence[Any], call: Callable[[Executable, Sequence[Array]], Any]
    ) -> Any:
        arrays = [feeds.as_array(value, tensor) for value, tensor in zip(values, self.inputs)]
        executable = self._executable or Executable(self._artifact, self._threads)
        try:
            return call(executable, arrays)
        except WrongGuess as guess:
            failure = guess.with_traceback(None)
        if self._variants is None and failure.is_about_data:
            raise InputError(f"{failure}; only a model from kiln.compile adapts to such data")
        if self._variants is None:
            raise InputError(
                f"{failure}; if the model allows these sizes, compile it for them with `shapes`"
            )
        return self._variants(arrays, failure, lambda other: call(other, arrays))

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(feeds.describe, t)) for t in (self.inputs, self.outputs))
        return f"<Model ({inputs}) -> ({outputs}) for {quoted(self.target)}>"


def load(
    path: str | os.PathLike[str], threads: int | None = None, *, verify: bool = False
) -> Model:
    """Open a saved model. The file is a program: load only what you would run.

    The header and the code are always checked for damage, and with `verify` the weights too.
    """
    count, artifact = thread_count(threads), container.load(path, verify)
    try:
        if artifact.level_for_host() is None:
            raise ArtifactError(wrong_machine(artifact))
        return Model(artifact, count)
    except ArtifactError as error:
        raise ArtifactError(f"cannot load {quoted(os.fsdecode(path))}: {error}") from None


def _unpickle(content: bytes, threads: int, variants: Variants | None) -> Model:
    artifact = container.decode(content, "the pickled model", verify=False)
    weights = aligned_buffer(artifact.weights.size)
    weights[:] = artifact.weights
    return Model(dataclasses.replace(artifact, weights=weights), threads, variants)
