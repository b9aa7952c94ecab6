"""tensorkiln: ONNX models and tensor expressions to fast native code."""

import importlib
from typing import TYPE_CHECKING, Any

from tensorkiln.errors import (
    ArtifactError,
    Error,
    ExtensionError,
    InputError,
    ModelError,
    ScheduleError,
    UnsupportedError,
)

if TYPE_CHECKING:
    from tensorkiln import ir, te
    from tensorkiln.building import auto_schedule, build, lower
    from tensorkiln.compiling import compile
    from tensorkiln.ffi import include_dir
    from tensorkiln.ffi.library import load_library
    from tensorkiln.ffi.objects import Object, register_object
    from tensorkiln.ffi.registry import get_global_func, register_func
    from tensorkiln.ffi.tensors import NDArray
    from tensorkiln.ops.custom import register_op
    from tensorkiln.runtime.model import Model, load

__version__ = "0.1.0"

__all__ = [
    "ArtifactError",
    "Error",
    "ExtensionError",
    "InputError",
    "Model",
    "ModelError",
    "NDArray",
    "Object",
    "ScheduleError",
    "UnsupportedError",
    "auto_schedule",
    "build",
    "compile",
    "get_global_func",
    "include_dir",
    "ir",
    "load",
    "load_library",
    "lower",
    "register_func",
    "register_object",
    "register_op",
    "te",
]

# Each part is imported when it is first used, so that running a model need not load the compiler.
_HOMES = {
    "Model": "runtime.model",
    "NDArray": "ffi.tensors",
    "Object": "ffi.objects",
    "auto_schedule": "building",
    "build": "building",
    "compile": "compiling",
    "get_global_func": "ffi.registry",
    "include_dir": "ffi",
    "load": "runtime.model",
    "load_library": "ffi.library",
    "lower": "building",
    "register_func": "ffi.registry",
    "register_object": "ffi.objects",
    "register_op": "ops.custom",
}


def __getattr__(name: str) -> Any:
    if name in ("ir", "te"):
        return importlib.import_module(f"tensorkiln.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'tensorkiln' has no attribute {name!r}")
    return getattr(importlib.import_module(f"tensorkiln.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
