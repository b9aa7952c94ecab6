"""From the Graph level to Stages: each call becomes its operator's tensor expressions."""

from tensorkiln.errors.internal import compiler_pass
from tensorkiln.graph.graph import Call, Definition, Graph, Value
from tensorkiln.graph.ops.registry import expand
from tensorkiln.ir.opaque import Binding, Body
from tensorkiln.ir.rewrite import redirect
from tensorkiln.te import Tensor


def expand_graph(graph: Graph) -> Body:
    """The graph's outputs, as expressions of its inputs' placeholders."""
    results: dict[Call, tuple[Tensor, ...]] = {}

    def tensor_of(value: Value) -> Tensor:
        return results[value.call][value.position] if value.call else value.tensor

    def binding(item: Definition) -> Binding:
        if item.source is None:
            return Binding(item.variable, item.value, None)
        source = tensor_of(item.source).node
        value = redirect(item.value, {item.source.tensor.node: source})
        return Binding(item.variable, value, source)

    for call in graph.calls():
        inputs = [tensor_of(value) if value else None for value in call.inputs]
        with compiler_pass("expand_operators", call.origins):
            results[call] = expand(call.op, inputs, call.attributes, call.origins).outputs
    return Body(
        tuple(value.tensor.node for value in graph.inputs.values()),
        tuple(tensor_of(value).node for value in graph.outputs.values()),
        graph.guards,
        tuple(map(binding, graph.definitions)),
    )
