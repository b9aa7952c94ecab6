"""The pairs of casts that float16 converters put around the operators that they leave in float32.

The second cast only restores the declared type, so it does not round, as in ONNX Runtime.
"""

from collections.abc import Sequence

import onnx

from tensorkiln.frontend.items import Item
from tensorkiln.graph.builder import Builder
from tensorkiln.graph.graph import Value

_LEFT_IN_FLOAT32 = ("CumSum", "Max", "Min", "Range", "Resize", "RoiAlign", "TopK", "Upsample")


class CastPairs:
    """Is shown the nodes of one graph, in order."""

    def __init__(self) -> None:
        self._widened: set[str] = set()
        self._enclosed: set[str] = set()

    def inputs_for(
        self, node: onnx.NodeProto, inputs: Sequence[Item | None], builder: Builder
    ) -> list[Item | None]:
        """A node's inputs. That of a pair's second cast is declared float16 already."""
        if node.op_type in _LEFT_IN_FLOAT32 and not self._widened.isdisjoint(node.input):
            self._enclosed.update(node.output)
        if node.op_type == "Cast" and isinstance(x := inputs[0], Value):
            to = onnx.helper.get_node_attr_value(node, "to")
            if x.dtype == "float16" and to == onnx.TensorProto.FLOAT:
                self._widened.update(node.output)
            elif node.input[0] in self._enclosed and to == onnx.TensorProto.FLOAT16:
                return [builder.declared(x, "float16")]
        return list(inputs)
