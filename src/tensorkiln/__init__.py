"""tensorkiln: ONNX models and tensor expressions to fast native code."""

import importlib
from typing import TYPE_CHECKING, Any

from tensorkiln.errors import (
    ArtifactError,
    Error,
    InputError,
    ModelError,
    ScheduleError,
    UnsupportedError,
)

if TYPE_CHECKING:
    from tensorkiln import ir, te
    from tensorkiln.building import auto_schedule, build, lower
    from tensorkiln.compiling import compile
    from tensorkiln.runtime.model import Model, load

__version__ = "0.1.0"

__all__ = [
    "ArtifactError",
    "Error",
    "InputError",
    "Model",
    "ModelError",
    "ScheduleError",
    "UnsupportedError",
    "auto_schedule",
    "build",
    "compile",
    "ir",
    "load",
    "lower",
    "te",
]

# Each part is imported when it is first used, so that running a model need not load the compiler.
_HOMES = {
    "Model": "runtime.model",
    "auto_schedule": "building",
    "build": "building",
    "compile": "compiling",
    "load": "runtime.model",
    "lower": "building",
}


def __getattr__(name: str) -> Any:
    if name in ("ir", "te"):
        return importlib.import_module(f"tensorkiln.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'tensorkiln' has no attribute {name!r}")
    return getattr(importlib.import_module(f"tensorkiln.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
