"""ONNX's backend interface: `onnx.backend.test.BackendTest(tensorkiln.backend)`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend.base import Backend, BackendRep, namedtupledict

from tensorkiln.errors import InputError, UnsupportedError, quoted
from tensorkiln.interop.onnxruntime.inference import InferenceSession
from tensorkiln.interop.onnxruntime.options import SessionOptions


def _by_name(inputs: Any, names: Sequence[str]) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return inputs
    values = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(values) != len(names):
        listed = ", ".join(map(quoted, names)) or "none"
        raise InputError(f"got {len(values)} inputs, but the inputs are {listed}")
    return dict(zip(names, values))


class Prepared(BackendRep):
    def __init__(self, session: InferenceSession) -> None:
        self._session = session
        self._inputs = [tensor.name for tensor in session.get_inputs()]
        self._outputs = namedtupledict("Outputs", [tensor.name for tensor in session.get_outputs()])

    def run(self, inputs: Any, **options: Any) -> tuple[Any, ...]:
        """`inputs` is a list, a dict or one array. The result is indexed by position or name."""
        return self._outputs(*self._session.run(None, _by_name(inputs, self._inputs)))


class KilnBackend(Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: Any, device: str = "CPU", **options: Any) -> bool:
        """Only the device counts, so that a model which is refused is never skipped in silence."""
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: Any, device: str = "CPU", **options: Any) -> Prepared:
        """`model` is what `InferenceSession` takes, and `intra_op_num_threads` is an option."""
        if not cls.supports_device(device):
            raise UnsupportedError(f'device {quoted(device)} is not supported; use "CPU"')
        if isinstance(model, InferenceSession):
            return Prepared(model)
        threads = options.get("intra_op_num_threads", 0)
        return Prepared(InferenceSession(model, SessionOptions(intra_op_num_threads=threads)))

    @classmethod
    def run_model(
        cls, model: Any, inputs: Any, device: str = "CPU", **options: Any
    ) -> tuple[Any, ...]:
        return cls.prepare(model, device, **options).run(inputs)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: object = None,
        **options: Any,
    ) -> tuple[Any, ...]:
        """One node, at the option `opset_version` or else the newest. Its outputs are derived."""
        given = _by_name(inputs, list(filter(None, node.input)))
        feed = {name: np.asarray(value) for name, value in given.items()}
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feed.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opsets = {node.domain: 1, "": options.get("opset_version", onnx.defs.onnx_opset_version())}
        model = helper.make_model(
            helper.make_graph([node], node.op_type, declared, outputs),
            opset_imports=[helper.make_opsetid(*opset) for opset in opsets.items()],
        )
        return cls.run_model(model, feed, device, **options)


is_compatible = KilnBackend.is_compatible
prepare = KilnBackend.prepare
run = run_model = KilnBackend.run_model
run_node = KilnBackend.run_node
supports_device = KilnBackend.supports_device
