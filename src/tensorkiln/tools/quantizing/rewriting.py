"""Adds the quantised operands beside the float ones. Nodes switch to them only in `apply`."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence

import numpy as np
from onnx import GraphProto, NodeProto

from tensorkiln.frontend.onnx.topology import node_name
from tensorkiln.pipeline.progress import Progress
from tensorkiln.runtime.artifact import Array
from tensorkiln.tools.onnx_graphs import prune
from tensorkiln.tools.quantizing import rounding
from tensorkiln.tools.quantizing.editor import ModelEditor
from tensorkiln.tools.quantizing.layers import WeightedLayer
from tensorkiln.tools.quantizing.placement import UNBOUNDED, QdqPlacement, activations


@dataclasses.dataclass(frozen=True, eq=False)
class Change:
    """A node, and the inputs that it is to have."""

    name: str
    node: NodeProto
    graph: GraphProto
    inputs: list[str]
    is_reported: bool = False
    weight_noise: rounding.Noise | None = None


def weight_only_changes(
    editor: ModelEditor, layers: Sequence[WeightedLayer], bits: int, block: int, progress: Progress
) -> list[Change]:
    """Tied weights are written once for each layer: ONNX Runtime fuses no shared ones."""
    changes = []
    for number, layer in enumerate(layers):
        progress("rounding", number, len(layers))
        rounded, inputs = rounding.by_block(layer.weight, bits, block), list(layer.node.input)
        operands = [
            editor.constant(f"{inputs[1]}_quantized", rounded.numbers),
            editor.constant(f"{inputs[1]}_scale", rounded.scales),
        ]
        name = f"{inputs[1]}_dequantized"
        inputs[1] = editor.call(
            layer.graph, "DequantizeLinear", operands, name, axis=0, block_size=block
        )
        changes.append(Change(layer.name, layer.node, layer.graph, inputs, True, rounded.noise))
    return changes


def static_changes(
    editor: ModelEditor,
    layers: Sequence[WeightedLayer],
    placement: QdqPlacement,
    ranges: Mapping[str, tuple[float, float]],
) -> tuple[list[Change], dict[str, str]]:
    """The changes, and the dequantised form of each tensor that is to exist only as integers."""
    graph, activation_scales, parameters, dequantized = editor.graph, {}, {}, {}
    for name, ends in ranges.items():
        scale, zero = rounding.scale_and_zero_point(*ends, *placement.bounds.get(name, UNBOUNDED))
        activation_scales[name] = scale
        parameters[name] = [
            editor.constant(f"{name}_scale", np.array(scale, "float32")),
            editor.constant(f"{name}_zero_point", np.array(zero, "uint8")),
        ]
    for name in placement.tensors:
        shared = parameters[placement.scale_owner(name)]
        numbers = editor.call(graph, "QuantizeLinear", [name, *shared], f"{name}_quantized")
        dequantized[name] = editor.call(
            graph, "DequantizeLinear", [numbers, *shared], f"{name}_dequantized"
        )
    changes = []
    for layer in layers:
        x, weight = layer.node.input[:2]
        scale = activation_scales[placement.scale_owner(x)]
        rounded = rounding.by_channel(layer.weight, layer.axis, layer.bias, scale)
        inputs = [
            dequantized[x],
            _dequantized(editor, weight, rounded.numbers, rounded.scales, layer.axis),
        ]
        if layer.bias is not None:
            scales = rounded.scales * np.float32(scale)
            sums = np.rint(layer.bias / scales.astype("float64")).astype("int32")
            bias = _dequantized(editor, (layer.adder or layer.node).input[-1], sums, scales, 0)
            if layer.adder:
                terms = [layer.node.output[0], bias]
                changes.append(Change(node_name(layer.adder), layer.adder, graph, terms))
            else:
                inputs.append(bias)
        changes.append(Change(layer.name, layer.node, graph, inputs, True, rounded.noise))
    for node in placement.nodes[len(layers) :]:
        inputs = [dequantized[name] for name in activations(node)]
        inputs += node.input[len(inputs) :]
        changes.append(Change(node_name(node), node, graph, inputs, node.op_type == "Add"))
    return changes, {name: dequantized[name] for name in placement.quantized}


def _dequantized(editor: ModelEditor, name: str, numbers: Array, scales: Array, axis: int) -> str:
    operands = [
        editor.constant(f"{name}_quantized", numbers, shared=numbers.ndim > 1),
        editor.constant(f"{name}_scale", scales),
        editor.constant(f"{name}_zero_point", np.zeros(scales.shape, numbers.dtype)),
    ]
    return editor.call(editor.graph, "DequantizeLinear", operands, f"{name}_dequantized", axis=axis)


def apply(editor: ModelEditor, changes: Collection[Change], dequantized: Mapping[str, str]) -> None:
    """A dequantised tensor takes its original's name, so outputs and subgraphs get it too."""
    for change in changes:
        change.node.input[:] = change.inputs
    floats = {name: editor.fresh(f"{name}_float") for name in dequantized}
    names = {new: name for name, new in dequantized.items()}
    for node in editor.graph.node:
        renamed = floats if node.op_type == "QuantizeLinear" else names
        node.input[:] = [renamed.get(name, name) for name in node.input]
        node.output[:] = [floats.get(name, names.get(name, name)) for name in node.output]
    prune(editor.graph)
