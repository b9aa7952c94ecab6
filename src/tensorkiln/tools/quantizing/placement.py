"""Decides which nodes work on integers, and so which activations get a Q/DQ pair."""

import math
from collections.abc import Collection, Sequence

from onnx import NodeProto

from tensorkiln.frontend.onnx.topology import node_name, operator_name
from tensorkiln.tools.onnx_graphs import attribute
from tensorkiln.tools.quantizing.constants import GraphConstants
from tensorkiln.tools.quantizing.editor import ModelEditor
from tensorkiln.tools.quantizing.layers import WeightedLayer, sole_readers

# Each result is among the values of the first input, so it keeps its scale and zero point.
_DATA_MOVEMENT = frozenset(
    {"DepthToSpace", "Expand", "Flatten", "Gather", "Identity", "MaxPool", "Reshape", "Slice"}
    | {"SpaceToDepth", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"}
)
# Worth doing in integers between two integer nodes, with a scale of their own.
_REQUANTISING = frozenset({"AveragePool", "Concat", "GlobalAveragePool"})
UNBOUNDED = (-math.inf, math.inf)


def is_data_movement(node: NodeProto) -> bool:
    operator = operator_name(node)
    if operator == "Resize":
        crops = attribute(node, "coordinate_transformation_mode") == b"tf_crop_and_resize"
        return attribute(node, "mode", b"nearest") == b"nearest" and not crops
    return operator in _DATA_MOVEMENT and (operator != "MaxPool" or not any(node.output[1:]))


def activations(node: NodeProto) -> list[str]:
    """The inputs that an integer node takes quantised, apart from its weights."""
    return list(node.input if operator_name(node) in ("Add", "Concat") else node.input[:1])


class QdqPlacement:
    def __init__(
        self, editor: ModelEditor, layers: Sequence[WeightedLayer], excluded: Collection[str]
    ) -> None:
        self._constants = GraphConstants(editor, editor.graph)
        self._readers, self._excluded = sole_readers(editor.graph), excluded
        self.nodes = [layer.node for layer in layers]
        # Results that exist only as integers, with the bounds of the Relu or Clip that made them.
        self.quantized: dict[str, tuple[float, float]] = {}
        self.moved_from: dict[str, str] = {}  # results of data movement, to their inputs
        others = [node for node in editor.graph.node if node_name(node) not in excluded]
        self._place(others)
        read = [name for node in self.nodes for name in activations(node)]
        self.tensors = list(dict.fromkeys([*read, *self.quantized]))

    def _place(self, others: Sequence[NodeProto]) -> None:
        inputs = {node.input[0] for node in self.nodes}
        products: dict[str, tuple[float, float]] = {}
        for node in self.nodes:
            result, bounds = self._result(node)
            # Engines have integer products with a float result, but no such convolution.
            if node.op_type == "Conv":
                self.quantized[result] = bounds
            else:
                products[result] = bounds
        passed_through = []
        for node in others:
            given = activations(node)
            if operator_name(node) == "Add":
                # Where neither side nor the sum is needed as integers, rounding would gain nothing.
                result, bounds = self._result(node)
                is_residual = all(
                    x in self.quantized or x in inputs or x in products for x in given
                )
                if is_residual and (result in inputs or any(x in self.quantized for x in given)):
                    self.nodes.append(node)
                    self.quantized[result] = bounds
            elif (is_data_movement(node) or operator_name(node) in _REQUANTISING) and all(
                x in self.quantized for x in given
            ):
                passed_through.append(node)
                self.quantized.update(dict.fromkeys(node.output, UNBOUNDED))
        # Such a node stays in integers only if it leads to another integer node.
        read = {name for node in self.nodes for name in activations(node)}
        for node in reversed(passed_through):
            if read.intersection(node.output):
                self.nodes.append(node)
                read.update(activations(node))
                if is_data_movement(node):
                    self.moved_from.update(dict.fromkeys(node.output, node.input[0]))
            else:
                for name in node.output:
                    del self.quantized[name]
        self.bounds = products | self.quantized

    def _result(self, node: NodeProto) -> tuple[str, tuple[float, float]]:
        """The node's result, or that of a following Relu or Clip that saturation can replace."""
        after = self._readers.get(node.output[0])
        if after and node_name(after) not in self._excluded and (bounds := self._bounds(after)):
            return after.output[0], bounds
        return node.output[0], UNBOUNDED

    def _bounds(self, node: NodeProto) -> tuple[float, float] | None:
        if operator_name(node) != "Clip":
            return (0.0, math.inf) if operator_name(node) == "Relu" else None
        bounds = [-math.inf, math.inf]
        for side, name in enumerate(node.input[1:3]):
            if name:
                if (value := self._constants.get(name)) is None or value.size != 1:
                    return None
                bounds[side] = float(value.item())
        low, high = bounds
        return (low, high) if low <= 0 <= high and low < high else None

    def scale_owner(self, name: str) -> str:
        """The tensor whose scale and zero point this one shares."""
        while name in self.moved_from:
            name = self.moved_from[name]
        return name
