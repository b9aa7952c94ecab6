"""The compiled model that users call."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tensorkiln.errors import InputError, quoted
from tensorkiln.runtime import abi, feeds, host
from tensorkiln.runtime.artifact import Array, Artifact, TensorInfo
from tensorkiln.runtime.executable import Executable, WrongGuess

# Makes a call whose sizes break a guess of the code, on code that is compiled for them.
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
    steps = executable.artifact.steps
    records = np.zeros((len(steps) + 1, 2), np.int64)
    executable(arrays, records)
    spans = np.diff(records[:, 0]).tolist()
    return [
        KernelTime(step.kernel, step.nodes, span * 1e-9, flops)
        for step, span, flops in zip(steps, spans, records[1:, 1].tolist())
    ]


class Model:
    """Made by `kiln.compile` and `kiln.build`. Many threads may call one at once."""

    def __init__(
        self,
        artifact: Artifact,
        threads: int,
        *,
        always_tuple: bool = False,
        variants: Variants | None = None,
    ) -> None:
        self._artifact, self._threads, self._variants = artifact, threads, variants
        self._single = len(artifact.outputs) == 1 and not always_tuple
        self._output_names = [tensor.name for tensor in artifact.outputs]
        # Code for another machine can be compiled here; running it says why it cannot be.
        runs_here = artifact.target in host.levels()
        self._executable = Executable(artifact, threads) if runs_here else None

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
        return self._artifact.target

    def run(self, feed: Mapping[str, Any]) -> dict[str, Array]:
        """New arrays for all the outputs, by name and in order."""
        results = self._execute(feeds.in_order(feed, self.inputs), Executable.__call__)
        return dict(zip(self._output_names, results))

    def __call__(self, *values: Any) -> Any:
        """Run on inputs in order. One output comes as an array, and several as a tuple."""
        if len(values) != len(self.inputs):
            raise InputError(f"got {len(values)} arguments, but {feeds.expected(self.inputs)}")
        results = self._execute(values, Executable.__call__)
        return results[0] if self._single else tuple(results)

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
            failure = guess
        if self._variants is None:
            raise InputError(str(failure))
        return self._variants(arrays, failure, lambda other: call(other, arrays))

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(feeds.describe, t)) for t in (self.inputs, self.outputs))
        return f"<Model ({inputs}) -> ({outputs}) for {quoted(self.target)}>"
