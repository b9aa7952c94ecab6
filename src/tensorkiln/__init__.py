"""tensorkiln: ONNX models and tensor expressions to fast native code."""

import importlib
from typing import TYPE_CHECKING, Any

from tensorkiln.errors import (
    ArtifactError,
    ClusterError,
    DelegateError,
    DeviceError,
    Error,
    ExtensionError,
    InputError,
    InternalError,
    ModelError,
    ScheduleError,
    UnsupportedError,
)

if TYPE_CHECKING:
    from tensorkiln import ir, te
    from tensorkiln.api.composite import from_composite
    from tensorkiln.api.kernels import auto_schedule, build, lower
    from tensorkiln.api.models import compile
    from tensorkiln.graph.ops.custom import register_op
    from tensorkiln.interop.ffi import include_dir
    from tensorkiln.interop.ffi.library import load_library
    from tensorkiln.interop.ffi.objects import Object, register_object
    from tensorkiln.interop.ffi.registry import get_global_func, register_func
    from tensorkiln.interop.ffi.tensors import NDArray
    from tensorkiln.interop.onnxruntime.inference import InferenceSession
    from tensorkiln.interop.onnxruntime.options import (
        ExecutionMode,
        ExecutionOrder,
        GraphOptimizationLevel,
        RunOptions,
        SessionOptions,
        disable_telemetry_events,
        get_all_providers,
        get_available_providers,
        get_device,
        set_default_logger_severity,
        set_default_logger_verbosity,
    )
    from tensorkiln.interop.onnxruntime.signature import ModelMetadata, NodeArg
    from tensorkiln.interop.pytorch.operators import torch_op
    from tensorkiln.runtime.delegates.interface import Delegate, Runner
    from tensorkiln.runtime.delegates.neuron.delegate import NeuronDelegate
    from tensorkiln.runtime.gpu.arrays import DeviceArray
    from tensorkiln.runtime.gpu.feeds import to_device
    from tensorkiln.runtime.model import Model, load
    from tensorkiln.tools.distributed.predictor import Predictor
    from tensorkiln.tools.quantizing.tool import quantize
    from tensorkiln.tools.tuning.tool import tune

__version__ = "0.1.0"

__all__ = [
    "ArtifactError",
    "ClusterError",
    "Delegate",
    "DelegateError",
    "DeviceArray",
    "DeviceError",
    "Error",
    "ExecutionMode",
    "ExecutionOrder",
    "ExtensionError",
    "GraphOptimizationLevel",
    "InferenceSession",
    "InputError",
    "InternalError",
    "Model",
    "ModelError",
    "ModelMetadata",
    "NDArray",
    "NeuronDelegate",
    "NodeArg",
    "Object",
    "Predictor",
    "RunOptions",
    "Runner",
    "ScheduleError",
    "SessionOptions",
    "UnsupportedError",
    "auto_schedule",
    "build",
    "compile",
    "disable_telemetry_events",
    "from_composite",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "get_global_func",
    "include_dir",
    "ir",
    "load",
    "load_library",
    "lower",
    "quantize",
    "register_func",
    "register_object",
    "register_op",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "te",
    "to_device",
    "torch_op",
    "tune",
]

# Each part is imported when it is first used, so that running a model need not load the compiler.
_HOMES = {
    "Delegate": "runtime.delegates.interface",
    "Runner": "runtime.delegates.interface",
    "DeviceArray": "runtime.gpu.arrays",
    "ExecutionMode": "interop.onnxruntime.options",
    "ExecutionOrder": "interop.onnxruntime.options",
    "GraphOptimizationLevel": "interop.onnxruntime.options",
    "InferenceSession": "interop.onnxruntime.inference",
    "Model": "runtime.model",
    "ModelMetadata": "interop.onnxruntime.signature",
    "NDArray": "interop.ffi.tensors",
    "NeuronDelegate": "runtime.delegates.neuron.delegate",
    "NodeArg": "interop.onnxruntime.signature",
    "Object": "interop.ffi.objects",
    "Predictor": "tools.distributed.predictor",
    "RunOptions": "interop.onnxruntime.options",
    "SessionOptions": "interop.onnxruntime.options",
    "auto_schedule": "api.kernels",
    "build": "api.kernels",
    "compile": "api.models",
    "disable_telemetry_events": "interop.onnxruntime.options",
    "from_composite": "api.composite",
    "get_all_providers": "interop.onnxruntime.options",
    "get_available_providers": "interop.onnxruntime.options",
    "get_device": "interop.onnxruntime.options",
    "get_global_func": "interop.ffi.registry",
    "include_dir": "interop.ffi",
    "load": "runtime.model",
    "load_library": "interop.ffi.library",
    "lower": "api.kernels",
    "quantize": "tools.quantizing.tool",
    "tune": "tools.tuning.tool",
    "register_func": "interop.ffi.registry",
    "register_object": "interop.ffi.objects",
    "register_op": "graph.ops.custom",
    "set_default_logger_severity": "interop.onnxruntime.options",
    "set_default_logger_verbosity": "interop.onnxruntime.options",
    "to_device": "runtime.gpu.feeds",
    "torch_op": "interop.pytorch.operators",
}


def __getattr__(name: str) -> Any:
    if name in ("backend", "ir", "te"):
        return importlib.import_module(f"tensorkiln.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'tensorkiln' has no attribute {name!r}")
    return getattr(importlib.import_module(f"tensorkiln.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
