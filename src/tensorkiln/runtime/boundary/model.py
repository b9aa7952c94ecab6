"""A model with strings, sequences, maps or optionals, around one that has only tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tensorkiln.errors import InputError, quoted
from tensorkiln.runtime import feeds
from tensorkiln.runtime.artifact import Artifact
from tensorkiln.runtime.boundary import layout
from tensorkiln.runtime.boundary.inputs import InputEncoders
from tensorkiln.runtime.boundary.outputs import OutputDecoders
from tensorkiln.runtime.boundary.strings import StringTable, Unseen
from tensorkiln.runtime.buffers import no_output
from tensorkiln.runtime.model import Model, Watch, WrappingModel, selected


class BoundaryModel(WrappingModel):
    """The origin of the `inner` model has its `Boundary`."""

    def __init__(self, inner: Model) -> None:
        origin = inner.origin
        assert origin and origin.boundary
        self._inner, self._threads, boundary = inner, inner.threads, origin.boundary
        self._inputs, self._outputs = layout.signature_of(origin, inner.inputs, inner.outputs)
        self._output_names = list(dict.fromkeys(x.name for x in self._outputs))
        self._reader = inner._reader
        self._taken = {x.name for x in inner.inputs}
        self._names = {x.name for x in self._inputs}
        self._optional = layout.empty_optionals(self._inputs)
        strings = StringTable(boundary.strings)
        encoders = InputEncoders(strings)
        self._encoders = [
            (x.name, encoders.encoder(x, x.name))
            for x in self._inputs
            if not layout.is_plain(x.dtype)
        ]
        decoders = OutputDecoders(strings)
        self._decoders = {
            x.name: decoders.decoder(x.dtype, x.name, boundary.keys.get(x.name, ()))
            for x in boundary.outputs
        }
        # Most often each output is one tensor under its own name, which is converted in place.
        self._has_parts = any(
            layout.is_container(x.dtype) and x.name not in boundary.keys for x in boundary.outputs
        )

    def _to_save(self, name: str) -> Artifact:
        return self._inner._to_save(name)

    def __reduce__(self) -> tuple[Any, ...]:
        return BoundaryModel, (self._inner,)

    def _aliases(self) -> set[tuple[str, str]]:
        plain = {x.name for x in (*self._inputs, *self._outputs) if layout.is_plain(x.dtype)}
        return {pair for pair in self._inner._aliases() if plain.issuperset(pair)}

    def _with_threads(self, threads: int) -> Model:
        return BoundaryModel(self._inner._with_threads(threads))

    def _on_tensors(self, feed: Mapping[str, Any]) -> tuple[Model, Mapping[str, Any]]:
        return self._inner, self._encoded(feed, {})

    def _encoded(self, feed: Mapping[str, Any], unseen: Unseen) -> Mapping[str, Any]:
        if type(feed) is not dict or feed.keys() != self._names:
            whole = {**self._optional, **feed} if isinstance(feed, Mapping) else feed
            if not isinstance(whole, dict) or whole.keys() != self._names:
                raise feeds.mismatch(whole, self._inputs)
            feed = whole
        tensors = dict(feed)
        for name, encode in self._encoders:
            encode(tensors.pop(name), tensors, unseen)
        if len(tensors) > len(self._taken):  # some are pinned
            return {name: tensors[name] for name in self._taken}
        return tensors

    def _run(
        self,
        feed: Mapping[str, Any],
        outputs: Iterable[str] | None,
        out: Mapping[str, Any] | None,
        seed: int | None,
        watch: Watch | None,
    ) -> dict[str, Any]:
        unseen: Unseen = {}
        tensors = self._encoded(feed, unseen) if self._encoders else feed
        if outputs is not None:
            outputs = selected(outputs, self._output_names, self._outputs)
        if out is not None:
            self._check_buffers(out)
        results = self._inner._run(tensors, None, out, seed, watch)
        for name, decode in self._decoders.items():
            if outputs is None or name in outputs:
                results[name] = decode(results, unseen)
        if outputs is None and not self._has_parts:
            return results
        return {x: results[x] for x in (self._output_names if outputs is None else outputs)}

    def _direct(self) -> Callable[[Sequence[Any]], list[Any]] | None:
        """It has one if only outputs are converted, as a classifier's are."""
        inner, names = self._inner, [x.name for x in self._outputs]
        if self._inputs != inner.inputs or not (run := inner._direct()):
            return None
        tensors, decoders = inner._output_names, list(self._decoders.items())

        def direct(values: Sequence[Any]) -> list[Any]:
            results = dict(zip(tensors, run(values)))
            for name, decode in decoders:
                results[name] = decode(results, {})
            return [*map(results.__getitem__, names)]

        return direct

    def _check_buffers(self, out: Mapping[str, Any]) -> None:
        types = {x.name: x.dtype for x in self._outputs}
        for name in out if isinstance(out, Mapping) else ():
            if name not in types:
                raise no_output(name, self._outputs)
            if not layout.is_plain(types[name]):
                raise InputError(
                    f"output {quoted(name)} has type {types[name]}, so it cannot be written to a"
                    " buffer; leave it out of `out`"
                )

    def __call__(self, *values: Any) -> Any:
        if len(values) != len(self._inputs):
            raise InputError(f"got {len(values)} arguments, but {feeds.expected(self._inputs)}")
        results = self.run({x.name: value for x, value in zip(self._inputs, values)})
        listed = tuple(results[x.name] for x in self._outputs)
        return listed if len(listed) > 1 else listed[0]
