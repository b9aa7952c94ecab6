"""Finds the layers that could compute a value: with an activation, and quantised, where it can."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from tensorkiln.errors.internal import call_user_code
from tensorkiln.graph.graph import Call, Graph, Value
from tensorkiln.graph.ops.convolution import conv
from tensorkiln.graph.ops.custom import custom
from tensorkiln.graph.ops.quantization import dequantize_linear, quantize_linear, requantize
from tensorkiln.graph.partition.layers import RULES, WITH_ACTIVATION, CallView, LayerSpec, clipping
from tensorkiln.graph.partition.operands import (
    BYTES,
    DATA_MOVEMENT,
    IntegerProduct,
    NotDelegable,
    Operands,
    constant,
    constant_array,
    producer,
    real_values,
)
from tensorkiln.runtime.delegates.interface import (
    ACTIVATIONS,
    Delegate,
    Layer,
    Operand,
    is_built_in,
)

_NO_LAYER = "delegates have no such layer"


@dataclasses.dataclass(frozen=True, eq=False)
class LayerMatch:
    """A layer that reads `inputs`, and does the work of `calls`, which nothing else needs."""

    layer: Layer
    inputs: tuple[Value, ...]
    calls: tuple[Call, ...]


class Matcher:
    """`excluded` holds the calls that go into no layer, each with the reason."""

    def __init__(self, graph: Graph, delegate: Delegate, excluded: Mapping[Call, str]) -> None:
        self._uses, self._delegate, self._excluded = graph.uses(), delegate, excluded
        self._results = collections.Counter(x.call for x in self._uses)
        self.operands = Operands(graph.calls(), self._uses)

    def match(self, value: Value, call: Call) -> LayerMatch:
        """The largest layer that the delegate takes. Else raises with the smallest one's reason."""
        if call in self._excluded:
            raise NotDelegable(self._excluded[call])
        reason = _NO_LAYER
        for attempt in self._attempts(value, call):
            try:
                found = attempt()
            except NotDelegable as refusal:
                reason = str(refusal)
                continue
            if any(x in self._excluded for x in found.calls):
                continue
            if not found.inputs:
                raise NotDelegable("it reads only constants")
            if (objection := self._refusal(found.layer)) is None:
                return found
            reason = objection
        raise NotDelegable(reason)

    def _refusal(self, layer: Layer) -> str | None:
        if is_built_in(self._delegate):
            return self._delegate.refusal(layer)
        return call_user_code(self._delegate.refusal, layer)

    def _attempts(self, value: Value, call: Call) -> Iterator[Callable[[], LayerMatch]]:
        """The layers that could compute `value`, the result of `call`, from the largest down."""
        if call.op is quantize_linear:
            source = call.inputs[0]
            if source and source.call and source.call.op is dequantize_linear:
                yield functools.partial(self._conversion, "requantize", value, call)
            elif last := self._fusable_producer(source):
                for chain in self._chains(last):
                    yield functools.partial(self._quantized, value, call, chain)
            yield functools.partial(self._conversion, "quantize", value, call)
        elif call.op is dequantize_linear:
            yield functools.partial(self._conversion, "dequantize", value, call)
        elif call.op is requantize:
            yield functools.partial(self._integer_product, value, call)
        elif self._results[call] == 1 and not value.position:
            for chain in self._chains(call):
                yield functools.partial(self._plain, value, chain)

    def _fusable_producer(self, value: Value | None) -> Call | None:
        """The call that computes a value, if that is its only result and is read only once."""
        if value is None or value.position or self._uses[value] != 1:
            return None
        return value.call if self._results[value.call] == 1 else None

    def _chains(self, last: Call) -> list[list[Call]]:
        """The chains of one call and then any clamps that end in `last`, the longest first."""
        chains = [[last]]
        while (found := clipping(chains[0][0])) and (before := self._fusable_producer(found[0])):
            chains.insert(0, [before, *chains[0]])
        return chains

    def _spec(self, chain: Sequence[Call], view: CallView) -> LayerSpec:
        low, high = -math.inf, math.inf
        for _, least, most in filter(None, map(clipping, chain)):
            if least > most:
                raise NotDelegable("its lower bound is above its upper one")
            low, high = (min(max(bound, least), most) for bound in (low, high))
        if clipping(view.call):
            return "clip", [view.operand(0)], {"low": low, "high": high}
        if view.call.op not in RULES:
            raise NotDelegable(_NO_LAYER)
        kind, inputs, attributes = RULES[view.call.op](view)
        activation = ACTIVATIONS.get((low, high)) if len(chain) > 1 else "none"
        if kind in WITH_ACTIVATION and activation:
            return kind, inputs, attributes | {"activation": activation}
        if len(chain) > 1:
            raise NotDelegable("its activation is none that a layer has")
        return kind, inputs, attributes

    def _plain(self, value: Value, chain: Sequence[Call]) -> LayerMatch:
        first = chain[0]
        if first.op not in RULES and not clipping(first):
            raise NotDelegable(_NO_LAYER)
        is_opaque = all(call.op in (*DATA_MOVEMENT, custom) for call in chain)
        if value.dtype in BYTES and not is_opaque:
            raise NotDelegable("it computes with 8-bit integers that have no scale")
        output = self.operands.plain(value)

        def operand(position: int) -> Operand:
            found = self.operands.plain(first.inputs[position])
            if found.array is not None and found.dtype in BYTES and first.op in DATA_MOVEMENT:
                return dataclasses.replace(
                    found, scales=output.scales, zero_point=output.zero_point
                )
            return found

        view = CallView(first, output, operand, operand)
        return self._match(self._spec(chain, view), output, chain)

    def _quantized(self, value: Value, call: Call, chain: Sequence[Call]) -> LayerMatch:
        first, output = chain[0], self._result(value, call)

        def bias(position: int) -> Operand:
            with contextlib.suppress(NotDelegable):
                if (found := self.operands.bytes_of(first.inputs[position])).array is not None:
                    return constant(real_values(found))
            return constant(constant_array(first.inputs[position], "its bias").astype(np.float64))

        view = CallView(first, output, lambda n: self.operands.bytes_of(first.inputs[n]), bias)
        return self._match(self._spec(chain, view), output, [*chain, call])

    def _result(self, value: Value, call: Call) -> Operand:
        source, scale, zero = call.inputs
        if source and source.dtype != "float32":
            raise NotDelegable(f"it quantises {source.dtype}, not float32")
        if (precision := call.attributes["precision"]) not in ("float32", "float64"):
            raise NotDelegable(f"it divides by its scale in {precision}")
        return self.operands.per_tensor(value, scale, zero)

    def _conversion(self, kind: str, value: Value, call: Call) -> LayerMatch:
        operands = self.operands
        if kind == "dequantize":
            output, source = operands.plain(value), operands.bytes_of(value)
        else:
            read = operands.plain if kind == "quantize" else operands.bytes_of
            output, source = self._result(value, call), read(call.inputs[0])
        return self._match((kind, [source], {}), output, [call])

    def _integer_product(self, value: Value, call: Call) -> LayerMatch:
        found = IntegerProduct.of(call)
        product = found.product
        if product.op not in RULES or not self._fusable_producer(call.inputs[0]):
            raise NotDelegable(_NO_LAYER)
        output = self.operands.per_tensor(value, *found.result)
        x = self.operands.quantized(*found.operands[0], axis=-2)
        right, scale, zero = found.operands[1]
        weights = self.operands.quantized(right, scale, zero, axis=0 if product.op is conv else -1)
        if product.op is not conv and math.prod(constant_array(scale, "a scale").shape[:-1]) > 1:
            raise NotDelegable("its right operand's scales are not one for each column")
        if len(x.scales) > 1:
            raise NotDelegable("its left operand has more than one scale")

        def bias(position: int) -> Operand:
            steps = constant_array(product.inputs[position], "its bias")
            return constant(steps * (x.scales[0] * np.array(weights.scales)))

        view = CallView(product, output, [x, weights].__getitem__, bias)
        return self._match(self._spec([product], view), output, [product, call])

    def _match(self, spec: LayerSpec, output: Operand, calls: Sequence[Call]) -> LayerMatch:
        kind, operands, attributes = spec
        inputs = tuple(self.operands.values[x] for x in operands if x.array is None)
        # The layer also does the calls that decode its operands, which others may share.
        decoders = [c for x in calls[0].inputs if x not in inputs and (c := producer(x))]
        nodes = dict.fromkeys(name for call in (*decoders, *calls) for name in call.origins)
        layer = Layer(kind, tuple(operands), output, attributes, tuple(nodes))
        return LayerMatch(layer, inputs, tuple(calls))
