"""Walks and edits ONNX graphs, for the tools that rewrite models."""

import copy
from collections.abc import Container, Iterable, Iterator
from typing import Any

from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper

from tensorkiln.frontend.onnx.topology import graph_nodes, initializers, names_read, subgraphs


def graphs_in(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from graphs_in(inner)


def tensors_in(graph: GraphProto) -> Iterator[TensorProto]:
    for each in graphs_in(graph):
        yield from each.initializer
        attributes = [attribute for node in each.node for attribute in node.attribute]
        yield from (attribute.t for attribute in attributes if attribute.HasField("t"))
        held = (a.sparse_tensor for a in attributes if a.HasField("sparse_tensor"))
        for sparse in (*each.sparse_initializer, *held):
            yield from (sparse.values, sparse.indices)


def required_inputs(graph: GraphProto) -> list[ValueInfoProto]:
    """The inputs that a feed must give: those without an initializer."""
    weights = initializers(graph)
    return [info for info in graph.input if info.name not in weights]


def set_outputs(graph: GraphProto, names: Iterable[str]) -> None:
    """A tensor that was an output already keeps its declared type."""
    declared = {info.name: copy.deepcopy(info) for info in graph.output}
    del graph.output[:]
    graph.output.extend(declared.get(name) or ValueInfoProto(name=name) for name in names)


def attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    return next((helper.get_attribute_value(a) for a in node.attribute if a.name == name), default)


def take_attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    value = attribute(node, name, default)
    remove_named(node.attribute, {name})
    return value


def set_attribute(node: NodeProto, name: str, value: Any) -> None:
    take_attribute(node, name)
    node.attribute.append(helper.make_attribute(name, value))


def remove_named(field: Any, names: Container[str]) -> None:
    """Deletes from a repeated field in place, so that references to the other items stay valid."""
    for position in reversed(range(len(field))):
        if field[position].name in names:
            del field[position]


def prune(graph: GraphProto) -> None:
    """Sorts the nodes topologically, and drops whatever no output needs."""
    for node in graph.node:
        for inner in subgraphs(node):
            prune(inner)
    ordered = GraphProto(node=graph_nodes(graph, lambda name: True))
    del graph.node[:]
    graph.node.extend(ordered.node)
    used = {info.name for info in graph.output}.union(*map(names_read, graph.node))
    unused = {tensor.name for tensor in graph.initializer} - used
    made = used.union(*(node.output for node in graph.node))
    remove_named(graph.initializer, unused)
    remove_named(graph.input, unused)
    remove_named(graph.value_info, {info.name for info in graph.value_info} - made)
