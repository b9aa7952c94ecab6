"""The pairs of casts that float16 converters put around the operators that they leave in float32.

The second cast only restores the declared type, so it does not round, as in ONNX Runtime.
"""

from tensorkiln.frontend.onnx.package import protos

_LEFT_IN_FLOAT32 = ("CumSum", "Max", "Min", "Range", "Resize", "RoiAlign", "TopK", "Upsample")


class CastPairs:
    """Finds the pairs in one graph. `is_closed_by` must see each of its nodes, in order."""

    def __init__(self) -> None:
        self._widened: set[str] = set()
        self._enclosed: set[str] = set()

    def is_closed_by(self, node: protos.NodeProto, reads_float16: bool) -> bool:
        """Whether a node is the second cast of a pair."""
        if node.op_type in _LEFT_IN_FLOAT32 and not self._widened.isdisjoint(node.input):
            self._enclosed.update(node.output[:1])
        if node.op_type != "Cast":
            return False
        to = next(attribute.i for attribute in node.attribute if attribute.name == "to")
        if reads_float16 and to == protos.TensorProto.FLOAT:
            self._widened.update(node.output)
        return node.input[0] in self._enclosed and to == protos.TensorProto.FLOAT16
