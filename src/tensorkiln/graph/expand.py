"""From the Graph level to Stages: each call becomes its operator's tensor expressions."""

from tensorkiln.graph.graph import Call, Graph, Value
from tensorkiln.ops.registry import expand
from tensorkiln.te import Tensor


def expand_graph(graph: Graph) -> dict[str, Tensor]:
    """The graph's outputs, as expressions of its inputs' placeholders."""
    results: dict[Call, tuple[Tensor, ...]] = {}

    def tensor_of(value: Value) -> Tensor:
        return results[value.call][value.position] if value.call else value.tensor

    for call in graph.calls():
        inputs = [tensor_of(value) if value else None for value in call.inputs]
        results[call] = expand(call.op, inputs, call.attributes, call.origins).outputs
    return {name: tensor_of(value) for name, value in graph.outputs.items()}
