"""What an ONNX file declares, read before any compiling. A saved model never needs this."""

from tensorkiln.cli.made_up import Shape
from tensorkiln.errors import InputError, quoted
from tensorkiln.frontend import signature
from tensorkiln.frontend.source import Source
from tensorkiln.runtime.artifact import TensorInfo


class Declared:
    def __init__(self, path: str) -> None:
        graph = Source(path).parse().proto.graph
        sparse = (tensor.values for tensor in graph.sparse_initializer)
        weights = {tensor.name for tensor in (*graph.initializer, *sparse)}
        self._inputs = {str(info.name): info for info in graph.input if info.name not in weights}
        self.input_names = list(self._inputs)
        self.output_names = tuple(dict.fromkeys(str(info.name) for info in graph.output))

    def describe(self, name: str, known: Shape | None, origin: str) -> TensorInfo:
        """An input as the model declares it, once the user's shape is seen to fit."""
        info = self._inputs[name]
        dtype, declared = signature.declared_type(info), signature.declared_shape(info)
        if declared is None and known is None:
            raise InputError(
                f"input {quoted(name)} has no shape in the model; give --input or --shape for it"
            )
        fitted = signature.input_shape(info, known, origin)
        return TensorInfo(name, dtype, tuple(fitted if declared is None else declared))
