"""Edits an ONNX model. Its large tensors stay outside the protobuf."""

import math
from hashlib import sha256
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from onnx import GraphProto, TensorProto, helper

from tensorkiln.errors import ModelError, quoted
from tensorkiln.frontend.onnx import support
from tensorkiln.frontend.onnx.tensors import ModelFile
from tensorkiln.frontend.onnx.topology import graph_nodes, own_names
from tensorkiln.runtime.artifact import Array
from tensorkiln.tools.onnx_graphs import graphs_in, prune, remove_named, tensors_in

# Tensors of fewer elements stay in the protobuf, where shape inference can read them.
_LARGE = 256


def raw_bytes(array: Array) -> memoryview:
    """As ONNX stores them: two 4-bit numbers share a byte, with the first in the low half."""
    flat = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    if array.dtype.name == "int4":
        halves = np.pad(flat & 15, (0, flat.size % 2))
        flat = halves[0::2] | halves[1::2] << 4
    return flat.data


class ModelEditor:
    """A large tensor is marked as external data, whose location is its key in `held`."""

    def __init__(self, file: ModelFile) -> None:
        self._file, self.source, self.proto = file, file.source, file.proto
        self.held: dict[str, Array] = {}
        self._shared: dict[object, str] = {}
        support.check_opset(support.opsets_of(self.proto), self.source.name)
        if self.proto.functions:
            self._inline_functions()
        self.graph = graph = self.proto.graph
        graph_nodes(graph)  # refuses a malformed graph
        self._names: set[str] = set()
        for each in graphs_in(graph):
            self._names.update(own_names(each), *([n.name, *n.output] for n in each.node))
        if self.proto.ir_version < 4:
            # Such files had to list weights as inputs, which later versions treat as overridable.
            remove_named(graph.input, {tensor.name for tensor in graph.initializer})
        prune(graph)
        for tensor in tensors_in(graph):
            if tensor.data_location == TensorProto.EXTERNAL or math.prod(tensor.dims) >= _LARGE:
                array = file.array(tensor, f"tensor {quoted(tensor.name)}")
                tensor.CopyFrom(self._tensor(tensor.name, array))

    def _inline_functions(self) -> None:
        try:
            self.proto = onnx.inliner.inline_local_functions(self.proto)
        except (RuntimeError, onnx.checker.ValidationError) as error:
            raise ModelError(
                f"cannot inline the functions of {quoted(self.source.name)}: {error}"
            ) from None

    def _tensor(self, name: str, array: Array) -> TensorProto:
        code = helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor = TensorProto(name=name, data_type=code, dims=array.shape)
        if array.size < _LARGE:
            tensor.raw_data = bytes(raw_bytes(array))
        else:
            tensor.data_location = TensorProto.EXTERNAL
            place = tensor.external_data.add(key="location", value=str(len(self.held)))
            self.held[place.value] = array
        return tensor

    def array(self, tensor: TensorProto) -> Array:
        if tensor.data_location == TensorProto.EXTERNAL:
            return self.held[tensor.external_data[0].value]
        return self._file.array(tensor, f"tensor {quoted(tensor.name)}")

    def fresh(self, wanted: str) -> str:
        name, number = wanted, 1
        while name in self._names:
            name, number = f"{wanted}_{number}", number + 1
        self._names.add(name)
        return name

    def constant(self, wanted: str, array: Array, shared: bool = False) -> str:
        """A new initializer's name. Equal `shared` ones are stored once, as tied weights were."""
        key = (array.dtype, array.shape, sha256(raw_bytes(array)).digest()) if shared else None
        if key in self._shared:
            return self._shared[key]
        name = self.fresh(wanted)
        self.graph.initializer.append(self._tensor(name, array))
        if shared:
            self._shared[key] = name
        return name

    def call(
        self, graph: GraphProto, operator: str, inputs: list[str], wanted: str, **attributes: Any
    ) -> str:
        """Appends a node, which `prune` later sorts into place. Returns its result's name."""
        result = self.fresh(wanted)
        name = self.fresh(f"{result}/{operator}")
        graph.node.append(helper.make_node(operator, inputs, [result], name, **attributes))
        return result
