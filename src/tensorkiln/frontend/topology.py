"""Which of a graph's nodes the outputs need, and in what order."""

from collections.abc import Collection

import onnx

from tensorkiln.errors import ModelError, quoted
from tensorkiln.ir.node import post_order


def node_name(node: onnx.NodeProto) -> str:
    """The user's name for a node, or else its type and first output."""
    return str(node.name or f"{node.op_type}:{next(filter(None, node.output), '')}")


def live_nodes(graph: onnx.GraphProto, given: Collection[str]) -> list[onnx.NodeProto]:
    """Each node after those that it reads. `given` names the inputs and initializers."""
    nodes = list(graph.node)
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
            if name not in producers and name not in given:
                raise ModelError(
                    f"{reader} needs {quoted(name)}, which is no input, initializer or output of a"
                    " node; export the model again"
                )
        return [producers[name] for name in names if name in producers]

    needs: dict[int, list[int]] = {}

    def needed_by(number: int) -> list[int]:
        node = nodes[number]
        needs[number] = sources(list(filter(None, node.input)), f"node {quoted(node_name(node))}")
        return needs[number]

    live = post_order(sources([info.name for info in graph.output], "the graph"), needed_by)
    # Starting from the live nodes as the file lists them keeps its order where that is valid.
    order = post_order(sorted(live), needs.__getitem__)
    done: set[int] = set()
    for number in order:
        if not done.issuperset(needs[number]):
            raise ModelError(
                f"node {quoted(node_name(nodes[number]))} depends on its own output; a graph must"
                " have no cycle"
            )
        done.add(number)
    return [nodes[number] for number in order]
