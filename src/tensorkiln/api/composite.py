"""`kiln.from_composite`, and the model that it gives, which may overwrite inputs."""

from __future__ import annotations

import dataclasses
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tensorkiln.errors import InputError, UnsupportedError, quoted
from tensorkiln.frontend.composite import description as descriptions
from tensorkiln.frontend.composite.description import COMPLEX, Description, TensorEntry
from tensorkiln.frontend.composite.importer import Effects, import_composite
from tensorkiln.pipeline.driver import from_graph
from tensorkiln.runtime import feeds
from tensorkiln.runtime.artifact import Array, Artifact, TensorInfo
from tensorkiln.runtime.model import KernelTime, Model, Watch, reader_for, selected, thread_count
from tensorkiln.target.machines import compile_runnable, resolve_variants


def from_composite(
    description: Mapping[str, Any] | str | os.PathLike[str],
    target: str | Sequence[str] | None = None,
    threads: int | None = None,
    system: str | None = None,
) -> Model:
    """Compile a fused kernel from AKG's composite JSON, given as a dict or a path.

    A call takes the inputs in order, overwrites any that are assigned to, and gives a tuple.
    """
    targets, count = resolve_variants(target, system), thread_count(threads)
    loaded = descriptions.load(description)
    parsed = descriptions.parse(loaded)
    if target is None and loaded.get("process") == "cuda":
        warnings.warn(
            'the description\'s "process" is "cuda", but with no target it is compiled for the CPU;'
            f' give the target "cuda", or "{targets[-1].name}" to keep the CPU',
            stacklevel=2,
        )
    graph, effects = import_composite(parsed)
    artifact = compile_runnable(targets, lambda each: from_graph(graph, each).run().artifact)
    return CompositeModel(dataclasses.replace(artifact, returns_tuple=True), count, parsed, effects)


def _infos(tensors: Sequence[TensorEntry]) -> tuple[TensorInfo, ...]:
    return tuple(TensorInfo(tensor.name, tensor.dtype, tensor.shape) for tensor in tensors)


class CompositeModel(Model):
    """An input that is only assigned to is written directly; one that is also read, by a copy."""

    def __init__(
        self, artifact: Artifact, threads: int, described: Description, effects: Effects
    ) -> None:
        super().__init__(artifact, threads)
        self._described, self._effects = described, effects
        self._inputs, self._outputs = _infos(described.inputs), _infos(described.outputs)
        self._arguments = reader_for(self._inputs, self.target)
        is_complex = any(x.dtype == COMPLEX for x in (*self._inputs, *self._outputs))
        self._needs_numpy = is_complex or bool(effects.assigned)
        self._read = {tensor.name for tensor in artifact.inputs}

    def __reduce__(self) -> tuple[Any, ...]:
        plain = Model(self._artifact, self._threads)
        return _unpickle, (plain, self._described, self._effects)

    def __call__(self, *values: Any) -> tuple[Array, ...]:
        return self._call(values, None)

    def _call(self, values: Sequence[Any], watch: Watch | None) -> tuple[Array, ...]:
        if len(values) != len(self._inputs):
            raise InputError(f"got {len(values)} arguments, but {feeds.expected(self._inputs)}")
        feed, targets = self._feed(values)
        direct = {
            self._effects.assigned[name]: target
            for name, target in targets.items()
            if name not in self._read and target.flags.carray
            if not any(np.may_share_memory(target, other) for other in feed.values())
        }
        results = super()._run(feed, None, direct or None, None, watch)
        for name, target in targets.items():
            if (new := results[self._effects.assigned[name]]) is not target:
                np.copyto(target, new)
        return tuple(
            results[name].view(COMPLEX)[..., 0] if tensor.dtype == COMPLEX else results[name]
            for name, tensor in zip(self._effects.results, self._outputs)
        )

    def _feed(self, values: Sequence[Any]) -> tuple[dict[str, Array], dict[str, Array]]:
        """What the code reads, and the arrays that are assigned to."""
        feed, targets = {}, {}
        for value, tensor in zip(values, self._inputs):
            array = self._arguments.fit(value, tensor)
            if self._needs_numpy and not isinstance(array, np.ndarray):
                raise InputError(
                    f"input {quoted(tensor.name)} is on the device, but a composite kernel with"
                    " assignments or complex tensors takes only arrays in main memory"
                )
            if array.shape != tensor.shape:
                raise InputError(
                    f"an array of shape {list(array.shape)} does not fit {feeds.describe(tensor)}"
                )
            if tensor.name in self._effects.assigned:
                target = targets[tensor.name] = feeds.view(value, tensor)
                if not hasattr(value, "dtype") or not target.flags.writeable:
                    raise InputError(
                        f"input {quoted(tensor.name)} is assigned to; give a writable array"
                    )
            if tensor.name in self._read:
                feed[tensor.name] = array[..., None].view("f") if tensor.dtype == COMPLEX else array
        return feed, targets

    def _run(
        self,
        feed: Mapping[str, Any],
        outputs: Iterable[str] | None,
        out: Mapping[str, Any] | None,
        seed: int | None,
        watch: Watch | None,
    ) -> dict[str, Any]:
        if out:
            raise UnsupportedError("a composite kernel takes no `out`; assign to an input instead")
        names = [tensor.name for tensor in self._outputs]
        wanted = names if outputs is None else selected(outputs, names, self._outputs)
        results = dict(zip(names, self._call(self._arguments.in_order(feed), watch)))
        return {name: results[name] for name in wanted}

    def profile(self, feed: Mapping[str, Any]) -> list[KernelTime]:
        """Unlike a call, this assigns to nothing."""
        times: list[KernelTime] = []
        read, _ = self._feed(self._arguments.in_order(feed))
        super()._run(read, None, None, None, Watch(times=times))
        return times

    def save(self, path: str | os.PathLike[str]) -> None:
        if (self._inputs, self._outputs) != (self._artifact.inputs, self._artifact.outputs):
            raise UnsupportedError(
                f"cannot save {quoted(os.fsdecode(path))}: a .kiln file cannot hold assignments to"
                " inputs, complex tensors or unused inputs; ship the description instead"
            )
        super().save(path)


def _unpickle(plain: Model, described: Description, effects: Effects) -> CompositeModel:
    return CompositeModel(plain._artifact, plain.threads, described, effects)
