"""Finds the nodes that multiply by constant weights, and normalises them."""

import collections
import dataclasses
import fnmatch
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto

from tensorkiln.errors import InputError, ModelError, quoted
from tensorkiln.frontend.onnx.topology import names_read, node_name, operator_name, subgraphs
from tensorkiln.runtime.artifact import Array
from tensorkiln.tools.onnx_graphs import graphs_in, take_attribute
from tensorkiln.tools.quantizing.constants import GraphConstants
from tensorkiln.tools.quantizing.editor import ModelEditor

_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


@dataclasses.dataclass
class WeightedLayer:
    """A Conv, or a product whose weight is [inputs, outputs] and whose alpha and beta are 1."""

    name: str
    node: NodeProto
    graph: GraphProto
    weight: Array
    bias: Array | None = None
    adder: NodeProto | None = None  # the Add that holds a MatMul's bias, as its second input

    @property
    def axis(self) -> int:
        """The weight's axis of output channels."""
        return 0 if self.node.op_type == "Conv" else 1


def excluded_names(graph: GraphProto, exclude: Any) -> set[str]:
    is_several = isinstance(exclude, Iterable) and not isinstance(exclude, str)
    patterns = list(exclude) if is_several else [exclude]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise InputError(f"exclude takes names of nodes or patterns, not {exclude!r}")
    names = {node_name(node) for each in graphs_in(graph) for node in each.node}
    excluded: set[str] = set()
    for pattern in patterns:
        found = [pattern] if pattern in names else fnmatch.filter(names, pattern)
        if not found:
            raise InputError(
                f"exclude has {quoted(pattern)}, which matches no node; give a name from the"
                ' report, or a pattern for whole names such as "*attention*"'
            )
        excluded.update(found)
    return excluded


def sole_readers(graph: GraphProto) -> dict[str, NodeProto]:
    """For each tensor that has a single consumer and is no output, that consumer."""
    reads = [(name, node) for node in graph.node for name in names_read(node)]
    counts = collections.Counter([name for name, _ in reads] + [x.name for x in graph.output])
    return {name: node for name, node in reads if counts[name] == 1}


def find_layers(
    editor: ModelEditor, excluded: Collection[str], static: bool
) -> tuple[list[WeightedLayer], dict[str, str]]:
    """The layers to quantise, and why each other product stays as it is."""
    layers, kept = [], {}
    for graph, constants, node in _products(editor, editor.graph, None):
        name, weight = node_name(node), constants.get(node.input[1])
        if name in excluded:
            kept[name] = "it is excluded"
        elif operator_name(node) == "ConvTranspose":
            kept[name] = "it is a ConvTranspose"
        elif weight is None:
            kept[name] = "its second operand is no constant"
        elif reason := _why_kept(node, weight, constants, static, graph is editor.graph):
            kept[name] = reason
        else:
            layers.append(_normalized(editor, WeightedLayer(name, node, graph, weight), constants))
    return layers, kept


def _products(
    editor: ModelEditor, graph: GraphProto, outer: GraphConstants | None
) -> Iterator[tuple[GraphProto, GraphConstants, NodeProto]]:
    constants = GraphConstants(editor, graph, outer)
    for node in list(graph.node):
        if operator_name(node) in _PRODUCTS and len(node.input) > 1:
            yield graph, constants, node
        for inner in subgraphs(node):
            yield from _products(editor, inner, constants)


def _why_kept(
    node: NodeProto, weight: Array, constants: GraphConstants, static: bool, is_outermost: bool
) -> str | None:
    if weight.dtype.name not in (["float32"] if static else ["float32", "float16"]):
        return f"its weights are {weight.dtype.name}"
    if not weight.size or not weight.ndim:
        return "its weights are empty or a scalar"
    if static and not is_outermost:
        return "it is inside control flow"
    if constants.get(node.input[0]) is not None:
        return "both its operands are constants"
    if node.op_type != "Conv":
        return None if weight.ndim == 2 else "its weights are no matrix"
    if not static:
        return "it is a Conv"
    if any(node.input[2:]) and constants.get(node.input[2]) is None:
        return "its bias is no constant"
    return None


def _normalized(
    editor: ModelEditor, layer: WeightedLayer, constants: GraphConstants
) -> WeightedLayer:
    node = layer.node
    node.name = node.name or editor.fresh(layer.name)
    bias = constants.get(node.input[2]) if any(node.input[2:]) else None
    for name, values in zip(node.input[1:], (layer.weight, bias)):
        if values is not None and not np.isfinite(values).all():
            raise ModelError(
                f"{quoted(name)} of node {quoted(layer.name)} holds NaN or infinity; export the"
                " model again, or exclude the node"
            )
    if node.op_type == "Gemm":
        _normalize_gemm(editor, layer, bias)
    elif bias is not None:
        if bias.shape != layer.weight.shape[:1]:
            raise ModelError(
                f"node {quoted(layer.name)} has {len(layer.weight)} output channels, but a bias of"
                f" shape {list(bias.shape)}; export the model again"
            )
        layer.bias = bias
    return layer


def _normalize_gemm(editor: ModelEditor, layer: WeightedLayer, bias: Array | None) -> None:
    """Engines have integer kernels only for alpha and beta of 1, and a bias that is one row."""
    node, graph = layer.node, layer.graph
    alpha, beta = take_attribute(node, "alpha", 1.0), take_attribute(node, "beta", 1.0)
    if take_attribute(node, "transB", 0):
        layer.weight = layer.weight.T
    if alpha != 1:
        layer.weight = layer.weight * alpha
    if take_attribute(node, "transA", 0):
        node.input[0] = editor.call(graph, "Transpose", [node.input[0]], f"{node.input[0]}_rows")
    columns = layer.weight.shape[1]
    if bias is not None and bias.shape in ((), (1,), (1, 1), (columns,), (1, columns)):
        layer.bias = np.broadcast_to(bias.reshape(-1) * beta, [columns])
    elif any(node.input[2:]) and beta:
        term, result = node.input[2], node.output[0]
        if beta != 1:
            factor = editor.constant(f"{result}_beta", np.array(beta, layer.weight.dtype))
            term = editor.call(graph, "Mul", [term, factor], f"{term}_scaled")
        node.output[0] = editor.fresh(f"{result}_product")
        graph.node.add(op_type="Add", input=[node.output[0], term], output=[result])
    store(editor, layer)


def store(editor: ModelEditor, layer: WeightedLayer) -> None:
    """Makes the node read the layer's weight and bias, so that the model stays a float model."""
    inputs = layer.node.input
    inputs[1:] = [editor.constant(inputs[1], layer.weight)]
    if layer.bias is not None:
        inputs.append(editor.constant(f"{layer.name}_bias", layer.bias))
