"""Constants of 4-bit integers. They become bytes, so only what dequantises them may read them.

Anything else would treat them as 8-bit: QuantizeLinear would saturate at 8 bits.
"""

from tensorkiln.errors import quoted
from tensorkiln.frontend.onnx.package import protos
from tensorkiln.frontend.onnx.registry import MICROSOFT, STANDARD
from tensorkiln.frontend.onnx.tensors import INT4_TYPES, ModelFile
from tensorkiln.frontend.onnx.topology import domain_of
from tensorkiln.ir.dtypes import Array

# The positions of each reader's data and zero point.
_READERS = {
    (STANDARD, "DequantizeLinear"): (0, 2),
    (MICROSOFT, "DequantizeLinear"): (0, 2),
    (MICROSOFT, "GatherBlockQuantized"): (0, 3),
}


def may_read(node: protos.NodeProto, position: int) -> bool:
    return position in _READERS.get((domain_of(node), node.op_type), ())


def held_by(node: protos.NodeProto) -> protos.TensorProto | None:
    """The tensor of a Constant node, if it has 4 bits."""
    if (domain_of(node), node.op_type) != (STANDARD, "Constant") or len(node.output) != 1:
        return None
    if [attribute.name for attribute in node.attribute] != ["value"]:
        return None
    return node.attribute[0].t if node.attribute[0].t.data_type in INT4_TYPES else None


def read_by(node: protos.NodeProto, position: int, stored: object, file: ModelFile) -> Array | None:
    """The values of a node's input, if it is stored in 4 bits and the node may read that."""
    if not isinstance(stored, protos.TensorProto) or stored.data_type not in INT4_TYPES:
        return None
    if not may_read(node, position):
        return None
    values = file.int4_array(stored, f"initializer {quoted(node.input[position])}")
    # To GatherBlockQuantized, uint8 means bytes that are still packed.
    return values.view("int8") if node.op_type == "GatherBlockQuantized" else values
