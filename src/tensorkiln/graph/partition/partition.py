"""Decides which calls go to a delegate, in which subgraphs, and why the others stay."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from tensorkiln.graph.graph import Call, Graph, Value
from tensorkiln.graph.partition.grouping import join_neighbours
from tensorkiln.graph.partition.matching import LayerMatch, Matcher
from tensorkiln.graph.partition.operands import NotDelegable
from tensorkiln.ir.node import post_order
from tensorkiln.runtime.delegates.interface import Delegate, Layer, Subgraph

# What one call of a driver is taken to cost, in bytes that could be copied meanwhile.
_CALL_BYTES = 4096
_MOVING = ("reshape", "transpose", "concat", "pad")
_TRANSCENDENTAL, _TRANSCENDENTAL_FLOPS = ("sigmoid", "tanh", "softmax"), 10


@dataclasses.dataclass(frozen=True, eq=False)
class DelegatedRegion:
    """A subgraph, and the values at its border."""

    subgraph: Subgraph
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    calls: tuple[Call, ...]


def partition(graph: Graph, delegate: Delegate) -> tuple[list[DelegatedRegion], dict[Call, str]]:
    """The regions, and a reason for each call that stays."""
    excluded: dict[Call, str] = {}
    matcher = Matcher(graph, delegate, excluded)
    while True:
        cover = _Cover(graph, matcher)
        regions = cover.regions()
        # What goes back to the CPU changes what its neighbours are worth.
        more = cover.conversions_beside_cpu() or _too_small(regions, delegate)
        if not more:
            return regions, cover.reasons
        excluded |= more


class _Cover:
    """For each live value: the layer that computes it, or the reason why it stays on the CPU."""

    def __init__(self, graph: Graph, matcher: Matcher) -> None:
        self.ends, self.matcher = graph.ends(), matcher
        self.matches: dict[Value, LayerMatch] = {}
        self.reasons: dict[Call, str] = {}
        self.sources: dict[Value, list[Value]] = {}
        # Data-dependent sizes are defined in order, and any later call on the CPU may use them. So
        # each stage is a numbered node, after the value that defines a size and before those calls.
        self.predecessors: dict[Value | int, list[Value | int]] = {-1: []}
        stages = [*([x.source] for x in graph.definitions if x.source), graph.outputs.values()]
        for stage, roots in enumerate(stages):
            new = [x for x in roots if x not in self.predecessors]
            for value in post_order(new, self._new_sources):
                is_on_cpu = value.call is not None and value not in self.matches
                barrier = [stage - 1] if is_on_cpu else []
                self.predecessors[value] = [*self.sources[value], *barrier]
            self.predecessors[stage] = [stage - 1, *roots]

    def _new_sources(self, value: Value) -> list[Value]:
        if value not in self.sources:
            self.sources[value] = self._choose(value, value.call) if value.call else []
        return [x for x in self.sources[value] if x not in self.predecessors]

    def _choose(self, value: Value, call: Call) -> list[Value]:
        try:
            self.matches[value] = self.matcher.match(value, call)
            return list(self.matches[value].inputs)
        except NotDelegable as reason:
            self.reasons[call] = str(reason)
            return [x for x in call.inputs if x]

    def conversions_beside_cpu(self) -> dict[Call, str]:
        """Bytes cross a border more cheaply than floats, and the CPU fuses the conversion."""
        on_cpu = {x for x in self.sources if x.call and x not in self.matches}
        read_on_cpu = {source for x in on_cpu for source in self.sources[x]}
        return {
            found.calls[0]: "it converts a tensor of a node that is on the CPU"
            for value, found in self.matches.items()
            if (found.layer.kind == "dequantize" and value in read_on_cpu)
            or (found.layer.kind == "quantize" and found.inputs[0] in on_cpu)
        }

    def regions(self) -> list[DelegatedRegion]:
        sources, joined = self.sources, join_neighbours(self.predecessors, self.matches)
        groups = [[x for x in group if isinstance(x, Value)] for group in joined]
        region_of = {value: number for number, group in enumerate(groups) for value in group}
        exported = {x for y in sources for x in sources[y] if region_of.get(x) != region_of.get(y)}
        exported.update(self.ends)
        return [self._region(group, exported) for group in groups]

    def _region(self, group: Sequence[Value], exported: set[Value]) -> DelegatedRegion:
        matches, inside = [self.matches[value] for value in group], set(group)
        inputs = tuple(dict.fromkeys(x for m in matches for x in m.inputs if x not in inside))
        outputs = tuple(value for value in group if value in exported)
        border = (tuple(map(self.matcher.operands.plain, side)) for side in (inputs, outputs))
        subgraph = Subgraph(tuple(found.layer for found in matches), *border)
        calls = tuple(call for found in matches for call in found.calls)
        return DelegatedRegion(subgraph, inputs, outputs, calls)


def _flops(layer: Layer) -> int:
    kind, first, count = layer.kind, layer.inputs[0].shape, math.prod(layer.output.shape)
    if kind in ("conv", "conv_transpose"):
        points = count if kind == "conv" else math.prod(first)
        return 2 * points * math.prod(layer.inputs[1].shape[1:])
    if kind in ("linear", "matmul"):
        return 2 * count * first[-1]
    if kind in _TRANSCENDENTAL:
        return _TRANSCENDENTAL_FLOPS * count
    if "kernel" in layer.attributes:
        return count * math.prod(layer.attributes["kernel"])
    return 0 if kind in _MOVING else max(count, math.prod(first))


def _too_small(regions: Sequence[DelegatedRegion], delegate: Delegate) -> dict[Call, str]:
    found: dict[Call, str] = {}
    for region in regions:
        subgraph = region.subgraph
        flops, border = sum(map(_flops, subgraph.layers)), (*subgraph.inputs, *subgraph.outputs)
        copied = sum(math.prod(x.shape) * np.dtype(x.dtype).itemsize for x in border)
        # A vendor's operation has no cost estimate, and the user asked for it.
        is_asked_for = any(layer.kind == "custom" for layer in subgraph.layers)
        if flops < delegate.min_flops_per_byte * (copied + _CALL_BYTES) and not is_asked_for:
            reason = f"too small to repay the copy: {flops:,} operations for {copied:,} bytes"
            found |= dict.fromkeys(region.calls, reason)
    return found
