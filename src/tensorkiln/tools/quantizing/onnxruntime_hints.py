"""Keeps ONNX Runtime's optimiser from undoing what was asked for. No value changes.

Both workarounds use a Sum node, which that optimiser does not look through.
"""

from collections.abc import Collection, Sequence

from tensorkiln.frontend.onnx.topology import node_name, operator_name
from tensorkiln.tools.quantizing.constants import GraphConstants
from tensorkiln.tools.quantizing.editor import ModelEditor
from tensorkiln.tools.quantizing.layers import WeightedLayer, sole_readers
from tensorkiln.tools.quantizing.placement import is_data_movement

_FUSED_INTO_GEMM = frozenset(
    {"Elu", "HardSigmoid", "LeakyRelu", "Relu", "Selu", "Sigmoid", "Softplus", "Softsign", "Tanh"}
    | {"ThresholdedRelu"}
)


def keep_excluded_weights_float(
    editor: ModelEditor, kept: Collection[str], rounded: Collection[str]
) -> None:
    """ONNX Runtime would quantise the float weights of a node between Q/DQ pairs, per tensor."""
    graph, constants = editor.graph, GraphConstants(editor, editor.graph)
    behind_a_pair = set(rounded)
    for node in list(graph.node):
        if node.input and node.input[0] in behind_a_pair:
            if is_data_movement(node):
                behind_a_pair.update(node.output)
            elif node_name(node) in kept and constants.get(node.input[1]) is not None:
                node.input[0] = editor.call(graph, "Sum", [node.input[0]], f"{node.input[0]}_plain")


def prevent_gemm_activation_fusion(editor: ModelEditor, layers: Sequence[WeightedLayer]) -> None:
    """ONNX Runtime would fuse a Gemm with its activation, and then miss its blocked weights."""
    graphs = {id(x.graph): x.graph for x in layers}
    sole = {key: sole_readers(graph) for key, graph in graphs.items()}
    for layer in layers:
        node, reader_of = layer.node, sole[id(layer.graph)]
        if node.op_type == "Gemm" and layer.bias is None:
            node.op_type = "MatMul"
        last = reader_of.get(node.output[0]) if node.op_type == "MatMul" else node
        if last is None or operator_name(last) not in ("Add", "Gemm"):
            continue
        if (after := reader_of.get(last.output[0])) and operator_name(after) in _FUSED_INTO_GEMM:
            if last is node:
                last = layer.graph.node.add(output=node.output)
                node.op_type, node.output[0] = "MatMul", editor.fresh(f"{node.output[0]}_product")
                last.input.extend([node.output[0], node.input.pop()])
            last.op_type = "Sum"
