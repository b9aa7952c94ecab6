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
    from tensorkiln.building import auto_schedule, build, lower
    from tensorkiln.compiling import compile
    from tensorkiln.composite.model import from_composite
    from tensorkiln.distributed.predictor import Predictor
    from tensorkiln.ffi import include_dir
    from tensorkiln.ffi.library import load_library
    from tensorkiln.ffi.objects import Object, register_object
    from tensorkiln.ffi.registry import get_global_func, register_func
    from tensorkiln.ffi.tensors import NDArray
    from tensorkiln.neuron.delegate import NeuronDelegate
    from tensorkiln.ops.custom import register_op
    from tensorkiln.pytorch.operators import torch_op
    from tensorkiln.quantizing.tool import quantize
    from tensorkiln.runtime.delegate import Delegate, Runner
    from tensorkiln.runtime.gpu.arrays import DeviceArray
    from tensorkiln.runtime.gpu.feeds import to_device
    from tensorkiln.runtime.model import Model, load
    from tensorkiln.session.inference import InferenceSession
    from tensorkiln.session.options import (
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
    from tensorkiln.session.signature import ModelMetadata, NodeArg
    from tensorkiln.tuning.tool import tune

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
    "Delegate": "runtime.delegate",
    "Runner": "runtime.delegate",
    "DeviceArray": "runtime.gpu.arrays",
    "ExecutionMode": "session.options",
    "ExecutionOrder": "session.options",
    "GraphOptimizationLevel": "session.options",
    "InferenceSession": "session.inference",
    "Model": "runtime.model",
    "ModelMetadata": "session.signature",
    "NDArray": "ffi.tensors",
    "NeuronDelegate": "neuron.delegate",
    "NodeArg": "session.signature",
    "Object": "ffi.objects",
    "Predictor": "distributed.predictor",
    "RunOptions": "session.options",
    "SessionOptions": "session.options",
    "auto_schedule": "building",
    "build": "building",
    "compile": "compiling",
    "disable_telemetry_events": "session.options",
    "from_composite": "composite.model",
    "get_all_providers": "session.options",
    "get_available_providers": "session.options",
    "get_device": "session.options",
    "get_global_func": "ffi.registry",
    "include_dir": "ffi",
    "load": "runtime.model",
    "load_library": "ffi.library",
    "lower": "building",
    "quantize": "quantizing.tool",
    "tune": "tuning.tool",
    "register_func": "ffi.registry",
    "register_object": "ffi.objects",
    "register_op": "ops.custom",
    "set_default_logger_severity": "session.options",
    "set_default_logger_verbosity": "session.options",
    "to_device": "runtime.gpu.feeds",
    "torch_op": "pytorch.operators",
}


def __getattr__(name: str) -> Any:
    if name in ("backend", "ir", "te"):
        return importlib.import_module(f"tensorkiln.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'tensorkiln' has no attribute {name!r}")
    return getattr(importlib.import_module(f"tensorkiln.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
