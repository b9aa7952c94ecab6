"""Makes onnx.reference keep float32 between 16-bit nodes, as we and ONNX Runtime do.

It computes in whatever type it is given, so a Cast before each input is enough.
"""

from collections import ChainMap

import onnx
from onnx import TensorProto, helper, inliner, shape_inference

from tensorkiln.frontend.onnx.cast_pairs import CastPairs
from tensorkiln.frontend.onnx.topology import subgraphs

_HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
# The inputs that an operator needs in their declared type.
_NARROW_INPUTS = {
    "BitCast": (0,),
    "CastLike": (1,),
    "IsInf": (0,),
    "QuantizeLinear": (0, 1),
    "TensorScatter": (0, 1),
}


def widened(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model, with float32 for its 16-bit values. Its outputs keep their types."""
    typed = shape_inference.infer_shapes(inliner.inline_local_functions(model))
    graph, types = typed.graph, _types(typed.graph)
    _widen(graph, ChainMap(types))
    for info in graph.output:
        if (code := types.get(info.name)) in _HALVES:
            graph.node.append(_cast(info.name, code))
            info.name = graph.node[-1].output[0]
    return typed


def _types(graph: onnx.GraphProto) -> dict[str, int]:
    infos = (*graph.input, *graph.value_info, *graph.output)
    types = {info.name: code for info in infos if (code := info.type.tensor_type.elem_type)}
    return types | {tensor.name: tensor.data_type for tensor in graph.initializer}


def _cast(name: str, code: int) -> onnx.NodeProto:
    dtype = helper.tensor_dtype_to_np_dtype(code).name
    return helper.make_node("Cast", [name], [f"{name} (as {dtype})"], to=code)


def _widen(graph: onnx.GraphProto, types: ChainMap[str, int]) -> None:
    nodes, pairs = list[onnx.NodeProto](), CastPairs()
    for node in graph.node:
        for inner in subgraphs(node):
            _widen(inner, types.new_child(_types(inner)))
        codes = [types.get(name) for name in node.input]
        is_closing = pairs.is_closed_by(node, codes[:1] == [TensorProto.FLOAT16])
        is_cast = node.op_type in ("Cast", "CastLike") and codes[0] in _HALVES
        if is_closing or (is_cast and codes[0] == types.get(node.output[0])):
            nodes.append(helper.make_node("Identity", node.input[:1], node.output))
            continue
        for position, code in enumerate(codes):
            if code in _HALVES:
                is_narrow = position in _NARROW_INPUTS.get(node.op_type, ())
                nodes.append(_cast(node.input[position], code if is_narrow else TensorProto.FLOAT))
                node.input[position] = nodes[-1].output[0]
        nodes.append(node)
    graph.ClearField("node")
    graph.node.extend(nodes)
