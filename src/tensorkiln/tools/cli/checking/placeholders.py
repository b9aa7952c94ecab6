"""Placeholder inputs for the tensors that could not be converted, so that a check goes on."""

import contextlib
import functools
import subprocess
import sys

import onnx

from tensorkiln.errors import Error
from tensorkiln.frontend.onnx import signature
from tensorkiln.graph.builder import Builder
from tensorkiln.graph.graph import Value
from tensorkiln.ir.bounds import TYPICAL_SIZE
from tensorkiln.tools.onnx_graphs import graphs_in

# In a process of its own, as ONNX's inference may crash on an invalid model.
_INFER = """import sys, onnx
model = onnx.shape_inference.infer_shapes(sys.stdin.buffer.read())
sys.stdout.buffer.write(model.SerializeToString())"""
_SECONDS = 60


class Placeholders:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._model = model

    @functools.cached_property
    def _declared(self) -> dict[str, onnx.ValueInfoProto]:
        model, command = self._model, [sys.executable, "-P", "-c", _INFER]
        with contextlib.suppress(subprocess.SubprocessError, OSError):
            given = model.SerializeToString()
            done = subprocess.run(
                command, input=given, capture_output=True, check=True, timeout=_SECONDS
            )
            model = onnx.ModelProto.FromString(done.stdout)
        infos = (x for g in graphs_in(model.graph) for x in (*g.input, *g.value_info, *g.output))
        return {x.name: x for x in infos if signature.declared_shape(x) is not None}

    def make(self, name: str, builder: Builder) -> Value | None:
        """None unless the file or ONNX's shape inference gives it a rank and a usable type."""
        if (info := self._declared.get(name)) is None:
            return None
        shape = [x if isinstance(x, int) else "" for x in signature.declared_shape(info) or ()]
        name = f"placeholder {name}"  # so that it is not taken for one of the model's inputs
        try:
            sizes = signature.input_sizes(name, shape, [TYPICAL_SIZE] * len(shape))
            return builder.input(name, signature.declared_type(info), sizes)
        except Error:
            return None
