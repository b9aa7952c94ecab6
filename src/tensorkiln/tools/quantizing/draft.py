"""An ONNX model that is being rewritten. Its large tensors stay outside the protobuf."""

import hashlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from onnx import GraphProto, NodeProto, TensorProto, helper

from tensorkiln.errors import ModelError, quoted
from tensorkiln.frontend.onnx import support
from tensorkiln.frontend.onnx.tensors import ModelFile
from tensorkiln.frontend.onnx.topology import (
    domain_of,
    live_nodes,
    names_read,
    own_names,
    subgraphs,
)
from tensorkiln.runtime.artifact import Array

# In elements. No smaller tensor is lifted out by the parser, and shape inference reads them.
_LARGE = 256


def graphs_in(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from graphs_in(inner)


def tensors_in(graph: GraphProto) -> Iterator[TensorProto]:
    for each in graphs_in(graph):
        yield from each.initializer
        attributes = [attribute for node in each.node for attribute in node.attribute]
        yield from (attribute.t for attribute in attributes if attribute.HasField("t"))
        held = (a.sparse_tensor for a in attributes if a.HasField("sparse_tensor"))
        for sparse in (*each.sparse_initializer, *held):
            yield from (sparse.values, sparse.indices)


def kind(node: NodeProto) -> str:
    """The operator's name, which has a prefix unless it is a standard one."""
    return f"{node.domain}.{node.op_type}" if domain_of(node) else str(node.op_type)


def attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    return next((helper.get_attribute_value(a) for a in node.attribute if a.name == name), default)


def take_attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    value = attribute(node, name, default)
    keep(node.attribute, [a.name != name for a in node.attribute])
    return value


def set_attribute(node: NodeProto, name: str, value: Any) -> None:
    take_attribute(node, name)
    node.attribute.append(helper.make_attribute(name, value))


def keep(field: Any, wanted: list[bool]) -> None:
    """Deletes in place, so that whoever holds one of the other items still holds the model's."""
    for position in reversed(range(len(wanted))):
        if not wanted[position]:
            del field[position]


def raw_bytes(array: Array) -> memoryview:
    """As ONNX stores them: two 4-bit numbers share a byte, with the first in the low half."""
    flat = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    if array.dtype.name == "int4":
        halves = np.pad(flat & 15, (0, flat.size % 2))
        flat = halves[0::2] | halves[1::2] << 4
    return flat.data


def prune(graph: GraphProto) -> None:
    """Puts each node after those that it reads, and drops whatever no output needs."""
    for node in graph.node:
        for inner in subgraphs(node):
            prune(inner)
    outputs = [info.name for info in graph.output]
    nodes = live_nodes(graph.node, outputs, own_names(graph), lambda name: True)
    ordered = GraphProto(node=nodes)
    del graph.node[:]
    graph.node.extend(ordered.node)
    used = set(outputs).union(*map(names_read, graph.node))
    unused = {tensor.name for tensor in graph.initializer} - used
    made = used.union(*(node.output for node in graph.node))
    keep(graph.initializer, [tensor.name not in unused for tensor in graph.initializer])
    keep(graph.input, [info.name not in unused for info in graph.input])
    keep(graph.value_info, [info.name in made for info in graph.value_info])


class Draft:
    def __init__(self, file: ModelFile) -> None:
        self._file, self.source, self.proto = file, file.source, file.proto
        self.held: dict[str, Array] = {}
        self._added: dict[tuple[Any, ...], str] = {}
        support.check_opset(support.opsets_of(self.proto), self.source.name)
        if self.proto.functions:
            self._inline_functions()
        self.graph = graph = self.proto.graph
        live_nodes(graph.node, [info.name for info in graph.output], own_names(graph))
        self._names: set[str] = set()
        for each in graphs_in(graph):
            self._names.update(own_names(each), *([n.name, *n.output] for n in each.node))
        if self.proto.ir_version < 4:
            # These had to list weights as inputs. Later versions take that to mean "not constant".
            weights = {tensor.name for tensor in graph.initializer}
            keep(graph.input, [info.name not in weights for info in graph.input])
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
        key = (array.dtype, array.shape, shared and hashlib.sha256(raw_bytes(array)).digest())
        if not shared or key not in self._added:
            self._added[key] = self.fresh(wanted)
            self.graph.initializer.append(self._tensor(self._added[key], array))
        return self._added[key]

    def call(
        self, graph: GraphProto, operator: str, inputs: list[str], wanted: str, **attributes: Any
    ) -> str:
        """Adds a node, in no particular place, and gives the name of its result."""
        result = self.fresh(wanted)
        name = self.fresh(f"{result}/{operator}")
        graph.node.append(helper.make_node(operator, inputs, [result], name, **attributes))
        return result
