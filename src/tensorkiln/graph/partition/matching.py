"""Finds the layers that could compute a value: with an activation, and quantised, where it can."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Container, Iterator, Sequence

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
from tensorkiln.runtime.delegates.interface import Delegate, Layer, Operand, is_built_in

_ACTIVATIONS = {(0.0, math.inf): "relu", (0.0, 6.0): "relu6", (-1.0, 1.0): "relu1"}
_NO_LAYER = "delegates have no such layer"


@dataclasses.dataclass(frozen=True, eq=False)
class LayerMatch:
    """A layer that reads `inputs`, and does the work of `calls`, which nothing else needs."""

    layer: Layer
    inputs: tuple[Value, ...]
    calls: tuple[Call, ...]


class Matcher:
    """Calls that are `barred` go into no layer."""

    def __init__(self, graph: Graph, delegate: Delegate, excluded: Container[Call]) -> None:
        calls = graph.calls()
        read = [*(x for call in calls for x in call.inputs if x), *graph.ends()]
        self.operands, self._readers = Operands(calls, read), collections.Counter(read)
        self._results = collections.Counter(x.call for x in self._readers)
        self._delegate, self._excluded = delegate, excluded

    def match(self, value: Value) -> LayerMatch:
        """The largest layer that the delegate takes. Else raises with the smallest one's reason."""
        reason = _NO_LAYER
        for attempt in self._attempts(value):
            try:
                found = attempt()
            except NotDelegable as refusal:
                reason = str(refusal)
                continue
            if any(call in self._excluded for call in found.calls):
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

    def _attempts(self, value: Value) -> Iterator[Callable[[], LayerMatch]]:
        call = value.call
        assert call is not None
        if call.op is quantize_linear:
            source = call.inputs[0]
            assert source is not None
            if source.call and source.call.op is dequantize_linear:
                yield functools.partial(self._conversion, "requantize", value, source)
            elif self._has_one_use(source):
                for chain in self._chains(source):
                    yield functools.partial(self._quantized, value, chain)
            yield functools.partial(self._conversion, "quantize", value, source)
        elif call.op is dequantize_linear:
            yield functools.partial(self._conversion, "dequantize", value, value)
        elif call.op is requantize:
            yield functools.partial(self._integer_product, value)
        elif self._results[call] == 1 and not value.position:
            for chain in self._chains(value):
                yield functools.partial(self._plain, value, chain)

    def _has_one_use(self, value: Value) -> bool:
        is_only_result = self._results[value.call] == 1 and not value.position
        return value.call is not None and self._readers[value] == 1 and is_only_result

    def _chains(self, value: Value) -> list[list[Call]]:
        """The chains of one call and then any clamps that end in a value, the longest first."""
        assert value.call is not None
        chains = [[value.call]]
        while (found := clipping(chains[0][0])) and self._has_one_use(found[0]):
            assert found[0].call is not None
            chains.insert(0, [found[0].call, *chains[0]])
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
        activation = _ACTIVATIONS.get((low, high)) if len(chain) > 1 else "none"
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

        return self._match(
            self._spec(chain, CallView(first, output, operand, operand)), output, chain
        )

    def _quantized(self, value: Value, chain: Sequence[Call]) -> LayerMatch:
        first, output = chain[0], self._result(value)

        def bias(position: int) -> Operand:
            with contextlib.suppress(NotDelegable):
                if (found := self.operands.decoded(first.inputs[position])).array is not None:
                    return constant(real_values(found))
            return constant(constant_array(first.inputs[position], "its bias").astype(np.float64))

        view = CallView(first, output, lambda n: self.operands.decoded(first.inputs[n]), bias)
        assert value.call is not None
        return self._match(self._spec(chain, view), output, [*chain, value.call])

    def _result(self, value: Value) -> Operand:
        assert value.call is not None
        source, scale, zero = value.call.inputs
        if source and source.dtype != "float32":
            raise NotDelegable(f"it quantises {source.dtype}, not float32")
        if (precision := value.call.attributes["precision"]) not in ("float32", "float64"):
            raise NotDelegable(f"it divides by its scale in {precision}")
        return self.operands.per_tensor(value, scale, zero)

    def _conversion(self, kind: str, value: Value, floats: Value) -> LayerMatch:
        assert value.call is not None
        operands = self.operands
        output = operands.plain(value) if kind == "dequantize" else self._result(value)
        source = operands.plain(floats) if kind == "quantize" else operands.decoded(floats)
        return self._match((kind, [source], {}), output, [value.call])

    def _integer_product(self, value: Value) -> LayerMatch:
        assert value.call is not None
        found = IntegerProduct.of(value.call)
        product, sums = found.product, value.call.inputs[0]
        if product.op not in RULES or sums is None or not self._has_one_use(sums):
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
        return self._match(self._spec([product], view), output, [product, value.call])

    def _match(self, spec: LayerSpec, output: Operand, calls: Sequence[Call]) -> LayerMatch:
        kind, operands, attributes = spec
        inputs = tuple(self.operands.values[x] for x in operands if x.array is None)
        # The layer also does the calls that decode its operands, which others may share.
        decoders = [c for x in calls[0].inputs if x not in inputs and (c := producer(x))]
        nodes = dict.fromkeys(name for call in (*decoders, *calls) for name in call.origins)
        layer = Layer(kind, tuple(operands), output, attributes, tuple(nodes))
        return LayerMatch(layer, inputs, tuple(calls))
