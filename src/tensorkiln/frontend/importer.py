"""From an ONNX model to a Graph."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx

import tensorkiln.frontend.converters  # noqa: F401 (importing it registers them)
from tensorkiln.errors import Error, ModelError, UnsupportedError, quoted
from tensorkiln.frontend import signature
from tensorkiln.frontend.custom import convert_custom, is_custom
from tensorkiln.frontend.registry import (
    NEWEST_OPSET,
    OLDEST_OPSET,
    Node,
    attributes_read,
    find_converter,
)
from tensorkiln.frontend.schemas import find_schema
from tensorkiln.frontend.source import Source
from tensorkiln.frontend.tensors import ModelFile
from tensorkiln.frontend.topology import live_nodes, node_name
from tensorkiln.graph.builder import Builder
from tensorkiln.graph.graph import Graph, Value

_STANDARD_DOMAINS = ("", "ai.onnx")


def import_onnx(
    source: Source,
    shapes: Mapping[str, Sequence[int | str | None]] | None = None,
    constants: Mapping[str, Any] | None = None,
) -> Graph:
    """`shapes` pins or relabels the sizes of inputs, and `constants` pins their values."""
    file = ModelFile(source)
    graph = file.proto.graph
    if not graph.output:
        raise ModelError(f"{quoted(source.name)} has no outputs; export the model again")
    scope = _Scope(file)
    nodes = live_nodes(graph, {*scope.initializers, *(info.name for info in graph.input)})
    opset = _standard_opset(file.proto, nodes, source.name)
    _check_supported(file.proto, nodes, opset)
    inputs, labels = scope.declare_inputs(shapes, constants)
    used = {name for node in nodes for name in node.input} | {info.name for info in graph.output}
    for node in nodes:
        scope.convert(node, opset, used)
    outputs = {str(info.name): scope.value(info.name) for info in graph.output}
    for info in graph.output:
        declared, value = signature.declared_shape(info), outputs[str(info.name)]
        if declared is not None and len(declared) == value.ndim:
            labels.setdefault(str(info.name), signature.labels(declared, value.shape))
    metadata = {str(entry.key): str(entry.value) for entry in file.proto.metadata_props}
    return Graph(inputs, outputs, scope.builder.guards, labels, metadata)


def _standard_opset(model: onnx.ModelProto, nodes: list[onnx.NodeProto], name: str) -> int:
    if not any(node.domain in _STANDARD_DOMAINS for node in nodes):
        return OLDEST_OPSET
    versions = [entry.version for entry in model.opset_import if entry.domain in _STANDARD_DOMAINS]
    if not versions:
        raise ModelError(
            f"{quoted(name)} does not say which opset it uses, so it may be truncated;"
            " export or download it again"
        )
    opset, newest = int(max(versions)), min(NEWEST_OPSET, onnx.defs.onnx_opset_version())
    if not OLDEST_OPSET <= opset <= newest:
        upgrade = "upgrade the onnx package, or " if newest < opset <= NEWEST_OPSET else ""
        raise UnsupportedError(
            f"{quoted(name)} uses opset {opset}, but only {OLDEST_OPSET} to {newest} are supported;"
            f" {upgrade}export it for one of those or convert it with onnx.version_converter"
        )
    return opset


def _check_supported(model: onnx.ModelProto, nodes: list[onnx.NodeProto], opset: int) -> None:
    """Name every operator that is missing, not only the first."""
    functions = {(function.domain, function.name) for function in model.functions}
    missing: dict[str, str] = {}
    for node in nodes:
        standard = node.domain in _STANDARD_DOMAINS
        if not (find_converter(node.op_type, opset) if standard else is_custom(node)):
            kind = quoted(node.op_type if standard else f"{node.domain}.{node.op_type}")
            if (node.domain, node.op_type) in functions:
                kind = f"{kind}, a local function that onnx.inliner can expand"
            missing.setdefault(kind, f"{kind} (node {quoted(node_name(node))})")
    if missing:
        raise UnsupportedError(
            f"unsupported operator{'s' * (len(missing) > 1)} {', '.join(missing.values())};"
            " export the model with the operators that docs/onnx.md lists, or load the"
            " extension that registers what is missing"
        )


class _Scope:
    """The values of a graph's tensors, by name."""

    def __init__(self, file: ModelFile) -> None:
        self.file, self.builder = file, Builder()
        self.values: dict[str, Value] = {}
        graph = file.proto.graph
        self.initializers: dict[str, onnx.TensorProto | onnx.SparseTensorProto] = {
            **{tensor.name: tensor for tensor in graph.initializer},
            **{tensor.values.name: tensor for tensor in graph.sparse_initializer},
        }
        if len(self.initializers) < len(graph.initializer) + len(graph.sparse_initializer):
            raise ModelError("two initializers have the same name; give each its own")

    def value(self, name: str) -> Value:
        if name not in self.values:
            array = self.file.array(self.initializers[name], f"initializer {quoted(name)}")
            self.values[name] = self.builder.constant(array, str(name))
        return self.values[name]

    def declare_inputs(
        self, shapes: object, constants: object
    ) -> tuple[dict[str, Value], dict[str, tuple[int | str, ...]]]:
        """The inputs that are left to give at run time, and the labels of their sizes."""
        declared = self.file.proto.graph.input
        names = [info.name for info in declared]
        if len(set(names)) < len(names):
            raise ModelError("two inputs have the same name; give each its own")
        pinned = signature.check_names("constants", constants, names)
        free = [name for name in names if name not in self.initializers or name in pinned]
        wanted = signature.check_names("shapes", shapes, free)
        inputs, labels = {}, {}
        for info in declared:
            name = str(info.name)
            if name in pinned:
                array = signature.pinned_value(info, pinned[name], wanted.get(name))
                self.values[info.name] = self.builder.constant(array, name)
            elif info.name not in self.initializers:
                dtype = signature.declared_type(info)
                shape = signature.input_shape(info, wanted.get(name), "shapes")
                sizes = signature.input_sizes(name, shape)
                inputs[name] = self.values[info.name] = self.builder.input(name, dtype, sizes)
                labels[name] = signature.labels(shape, sizes)
        return inputs, labels

    def convert(self, node: onnx.NodeProto, opset: int, used: set[str]) -> None:
        name = node_name(node)
        self.builder.origins = (name,)
        try:
            self._convert(node, opset, used)
        except Error as error:
            detail = str(error).removeprefix(f"node {quoted(name)}: ")
            raise type(error)(f"node {quoted(name)} ({node.op_type}): {detail}") from None

    def _convert(self, node: onnx.NodeProto, opset: int, used: set[str]) -> None:
        if node.domain not in _STANDARD_DOMAINS:
            given = [self.value(name) if name else None for name in node.input]
            self.values.update(convert_custom(node, given, self.builder, self.file))
            return
        schema, converter = find_schema(node.op_type, opset), find_converter(node.op_type, opset)
        if schema is None or converter is None:
            raise ModelError(f"opset {opset} has no such operator; export for a newer opset")
        inputs = [self.value(name) if name else None for name in node.input]
        while inputs and inputs[-1] is None:
            inputs.pop()
        schema.check_inputs(inputs)
        schema.check_outputs(len(node.output))
        attributes = schema.attributes(node, attributes_read(converter), self.file)
        context = Node(self.builder, opset, tuple(bool(n) and n in used for n in node.output))
        result = converter(context, *inputs, **attributes)
        results = dict(enumerate([result] if isinstance(result, Value) else result))
        for position, name in enumerate(node.output):
            if (value := results.get(position)) is not None:
                self.values[name] = value
            elif context.wants(position):
                raise UnsupportedError(
                    f"output {position}, {quoted(name)}, is not supported; export the model for"
                    " inference, without it"
                )
