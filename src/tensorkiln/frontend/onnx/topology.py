"""Which of a graph's nodes the outputs need, and in what order."""

import functools
from collections.abc import Callable, Collection, Container, Iterable

from tensorkiln.errors import ModelError, quoted
from tensorkiln.frontend.onnx.package import protos
from tensorkiln.ir.node import post_order

# Whether a graph around a subgraph defines a name.
IsOuter = Callable[[str], bool]


def node_name(node: protos.NodeProto) -> str:
    """The user's name for a node, or else its type and first output."""
    return str(node.name or f"{node.op_type}:{next(filter(None, node.output), '')}")


def domain_of(item: protos.NodeProto | protos.OperatorSetIdProto | protos.FunctionProto) -> str:
    return "" if item.domain == "ai.onnx" else str(item.domain)


def operator_name(node: protos.NodeProto) -> str:
    """A node's type, with its domain unless that is the standard one."""
    return f"{node.domain}.{node.op_type}" if domain_of(node) else str(node.op_type)


def subgraphs(node: protos.NodeProto) -> list[protos.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def initializers(
    graph: protos.GraphProto,
) -> dict[str, protos.TensorProto | protos.SparseTensorProto]:
    sparse = {tensor.values.name: tensor for tensor in graph.sparse_initializer}
    return {**{tensor.name: tensor for tensor in graph.initializer}, **sparse}


def own_names(graph: protos.GraphProto) -> set[str]:
    """The names of a graph's inputs and initializers."""
    return {info.name for info in graph.input}.union(initializers(graph))


def names_read(node: protos.NodeProto) -> list[str]:
    """A node's inputs, and what its subgraphs take from around them."""
    names = list(filter(None, node.input))
    for graph in subgraphs(node):
        own = own_names(graph).union(*(inner.output for inner in graph.node))
        read = [name for inner in graph.node for name in names_read(inner)]
        names += [name for name in (*read, *(x.name for x in graph.output)) if name not in own]
    return list(dict.fromkeys(names))


def graph_nodes(
    graph: protos.GraphProto, is_outer: IsOuter | None = None
) -> list[protos.NodeProto]:
    """The nodes that a graph's outputs need, in order. Refuses a graph that is malformed."""
    return live_nodes(graph.node, [info.name for info in graph.output], own_names(graph), is_outer)


def live_nodes(
    every: Iterable[protos.NodeProto],
    outputs: Collection[str],
    given: Container[str],
    is_outer: IsOuter | None = None,
) -> list[protos.NodeProto]:
    """Each node after those that it reads. `given` names the inputs and initializers."""
    nodes = list(every)
    producers: dict[str, int] = {}
    for number, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in producers or name in given:
                raise ModelError(
                    f"node {quoted(node_name(node))} defines {quoted(name)} a second time;"
                    " give each tensor its own name"
                )
            producers[name] = number

    def sources(names: Collection[str], reader: str) -> list[int]:
        for name in names:
            if name not in producers and name not in given and not (is_outer and is_outer(name)):
                raise ModelError(
                    f"{reader} needs {quoted(name)}, which is no input, initializer or output of a"
                    " node; export the model again"
                )
        return [producers[name] for name in names if name in producers]

    @functools.cache
    def predecessors(number: int) -> list[int]:
        node = nodes[number]
        return sources(names_read(node), f"node {quoted(node_name(node))}")

    live = post_order(sources(outputs, "the graph"), predecessors)
    # Starting from the live nodes as the file lists them keeps its order where that is valid.
    order = post_order(sorted(live), predecessors)
    done: set[int] = set()
    for number in order:
        if not done.issuperset(predecessors(number)):
            raise ModelError(
                f"node {quoted(node_name(nodes[number]))} depends on its own output; a graph must"
                " have no cycle"
            )
        done.add(number)
    return [nodes[number] for number in order]
