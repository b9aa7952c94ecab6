"""Folds what scales and shifts a layer's channels, such as BatchNormalization, into the layer."""

from collections.abc import Collection, Sequence

import numpy as np
from onnx import NodeProto

from tensorkiln.frontend.onnx.topology import node_name, operator_name
from tensorkiln.runtime.artifact import Array
from tensorkiln.tools.onnx_graphs import attribute
from tensorkiln.tools.quantizing.constants import GraphConstants
from tensorkiln.tools.quantizing.editor import ModelEditor
from tensorkiln.tools.quantizing.inference import ranks_of
from tensorkiln.tools.quantizing.layers import WeightedLayer, sole_readers, store


def fold_affine_consumers(
    editor: ModelEditor, layers: Sequence[WeightedLayer], excluded: Collection[str]
) -> None:
    constants, readers = GraphConstants(editor, editor.graph), sole_readers(editor.graph)
    ranks = ranks_of(editor, (x.node.input[0] for x in layers if x.node.op_type == "MatMul"))
    for layer in layers:
        node = layer.node
        if node.op_type == "MatMul" and ranks.get(node.input[0]) != 2:
            after = readers.get(node.output[0])
            if after and operator_name(after) == "Add" and node_name(after) not in excluded:
                _adopt_bias(layer, after, constants)
            continue
        while (after := readers.get(node.output[0])) and node_name(after) not in excluded:
            with np.errstate(all="ignore"):
                terms = _affine_terms(after, layer, constants)
                if terms is None or not _fold(layer, *terms):
                    break
            node.op_type = "Conv" if node.op_type == "Conv" else "Gemm"
            node.output[0], after.output[0] = after.output[0], editor.fresh("folded")
            store(editor, layer)


def _adopt_bias(layer: WeightedLayer, adder: NodeProto, constants: GraphConstants) -> None:
    """A MatMul that cannot become a Gemm leaves its bias in the Add."""
    result = layer.node.output[0]
    for name in list(adder.input):
        bias = constants.get(name)
        if bias is not None and bias.shape == layer.weight.shape[1:] and np.isfinite(bias).all():
            layer.bias, layer.adder, adder.input[:] = bias, adder, [result, name]


def _affine_terms(
    node: NodeProto, layer: WeightedLayer, constants: GraphConstants
) -> tuple[Array, Array] | None:
    """The slope and offset of each channel, if the node is affine in the layer's result."""
    channels, rank = layer.weight.shape[layer.axis], layer.weight.ndim
    others = [constants.get(name) for name in node.input if name != layer.node.output[0]]
    known = [x.astype("float64") for x in others if x is not None]
    if len(known) != len(node.input) - 1 or any(node.output[1:]):
        return None
    if operator_name(node) == "BatchNormalization" and node.input[0] == layer.node.output[0]:
        if attribute(node, "training_mode", 0) or [x.shape for x in known] != [(channels,)] * 4:
            return None
        scale, shift, mean, variance = known
        slope = scale / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
        return slope, shift - mean * slope
    if operator_name(node) in ("Add", "Mul") and len(known) == 1:
        shape = (1,) * (rank - known[0].ndim) + known[0].shape
        if shape in ((1,) * rank, (1, channels) + (1,) * (rank - 2)):
            value = np.broadcast_to(known[0].reshape(-1), [channels])
            return (np.ones(channels), value) if node.op_type == "Add" else (value, 0 * value)
    return None


def _fold(layer: WeightedLayer, slope: Array, offset: Array) -> bool:
    across = [axis for axis in range(layer.weight.ndim) if axis != layer.axis]
    weight = (layer.weight * np.expand_dims(slope, across)).astype("float32")
    bias = (offset if layer.bias is None else layer.bias * slope + offset).astype("float32")
    if is_finite := bool(np.isfinite(weight).all() and np.isfinite(bias).all()):
        layer.weight, layer.bias = weight, bias
    return is_finite
