"""Cuts regions out of a graph: each becomes one call there, and a graph of its own."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from tensorkiln import te
from tensorkiln.graph.graph import Call, Graph, Value, substitute
from tensorkiln.graph.ops.registry import operator
from tensorkiln.graph.partition.partition import DelegatedRegion, partition
from tensorkiln.runtime import abi
from tensorkiln.runtime.delegates.interface import CPU, Delegate, Placement, Subgraph, place_of


@operator
def delegated(
    *inputs: te.Tensor, part: int, results: tuple[tuple[str, tuple[int, ...]], ...]
) -> tuple[te.Tensor, ...]:
    """A call of subgraph number `part`, which a delegate runs."""
    dtypes, shapes = zip(*results)
    return tuple(te.extern(shapes, inputs, abi.part_function(part), dtypes, "delegated"))


@dataclasses.dataclass(frozen=True)
class PartitionedGraph:
    """A graph without its delegated subgraphs. `parts` pairs each with its CPU fallback."""

    rest: Graph
    parts: Sequence[tuple[Subgraph, Graph]]
    placements: tuple[Placement, ...]


def split_graph(graph: Graph, delegate: Delegate) -> PartitionedGraph:
    regions, reasons = partition(graph, delegate)
    replacements: dict[Value, Value] = {}
    for number, region in enumerate(regions):
        results = tuple((x.dtype, x.shape) for x in region.subgraph.outputs)
        attributes = {"part": number, "results": results}
        call = Call(delegated, region.inputs, attributes, region.subgraph.nodes)
        replacements |= {x: Value(x.tensor, None, call, n) for n, x in enumerate(region.outputs)}
    placements = [
        Placement(node, place_of(delegate.name, number), "")
        for number, region in enumerate(regions)
        for node in region.subgraph.nodes
    ]
    # A node's last call comes first, and its reason covers the others.
    on_cpu = {node: why for call, why in reversed(reasons.items()) for node in call.origins}
    placements += [Placement(node, CPU, reason) for node, reason in on_cpu.items()]
    names = dict.fromkeys(graph.node_names())
    order = {name: number for number, name in enumerate(names)}
    placements.sort(key=lambda placement: order.get(placement.node, -1))
    parts = [(region.subgraph, _as_graph(region)) for region in regions]
    return PartitionedGraph(graph.replacing(replacements), parts, tuple(placements))


def _as_graph(region: DelegatedRegion) -> Graph:
    given = {x: Value(te.placeholder(x.shape, x.dtype)) for x in region.inputs}
    new = substitute(region.outputs, given)
    inputs = {f"input {n}": given[x] for n, x in enumerate(region.inputs)}
    return Graph(inputs, {f"output {n}": new[x] for n, x in enumerate(region.outputs)}, ())
