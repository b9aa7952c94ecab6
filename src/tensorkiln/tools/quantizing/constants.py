"""Finds the values of a graph's constant tensors."""

import contextlib

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper

from tensorkiln.frontend.onnx.topology import operator_name, own_names
from tensorkiln.runtime.artifact import Array
from tensorkiln.tools.onnx_graphs import attribute
from tensorkiln.tools.quantizing.editor import ModelEditor

_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16)
_STEPS = ("Identity", "Transpose", "Cast", "Reshape")


class GraphConstants:
    """Initializers and Constant nodes, also behind the reshapes and casts that exporters leave."""

    def __init__(
        self, editor: ModelEditor, graph: GraphProto, outer: "GraphConstants | None" = None
    ) -> None:
        self._editor, self._outer, self._own = editor, outer, own_names(graph)
        self._stored = {tensor.name: tensor for tensor in graph.initializer}
        self._producers = {name: node for node in graph.node for name in node.output}

    def get(self, name: str) -> Array | None:
        steps = []
        while (node := self._producers.get(name)) and operator_name(node) in _STEPS and node.input:
            steps.append(node)
            name = node.input[0]
        value = self._root(name)
        while steps and value is not None:
            value = self._after(steps.pop(), value)
        return value

    def _root(self, name: str) -> Array | None:
        if name in self._stored:
            return self._editor.array(self._stored[name])
        if node := self._producers.get(name):
            if operator_name(node) != "Constant":
                return None
            if (tensor := attribute(node, "value")) is not None:
                return self._editor.array(tensor)
            floats = attribute(node, "value_float", attribute(node, "value_floats"))
            return None if floats is None else np.array(floats, "float32")
        return self._outer.get(name) if self._outer and name not in self._own else None

    def _after(self, node: NodeProto, value: Array) -> Array | None:
        with contextlib.suppress(ValueError):  # an invalid node is left for the compiler to report
            match operator_name(node):
                case "Identity":
                    return value
                case "Transpose":
                    return value.transpose(attribute(node, "perm"))
                case "Cast" if (to := attribute(node, "to")) in _FLOATS:
                    return value.astype(helper.tensor_dtype_to_np_dtype(to), copy=False)
                case "Reshape" if (shape := self.get(node.input[-1])) is not None and shape.all():
                    return value.reshape(shape.tolist())
        return None
