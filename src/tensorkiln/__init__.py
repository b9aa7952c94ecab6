"""tensorkiln: ONNX models and tensor expressions to fast native code."""

from tensorkiln.errors import (
    ArtifactError,
    Error,
    InputError,
    ModelError,
    ScheduleError,
    UnsupportedError,
)

__all__ = [
    "ArtifactError",
    "Error",
    "InputError",
    "ModelError",
    "ScheduleError",
    "UnsupportedError",
]
