"""Arrays as torch tensors, without a copy."""

from collections.abc import Iterable

import torch

from tensorkiln.errors import UnsupportedError
from tensorkiln.runtime.artifact import Array


def require_cpu(values: Iterable[object], user: str, instead: str) -> None:
    for value in values:
        if isinstance(value, torch.Tensor) and not (value.is_cpu or value.is_meta):
            raise UnsupportedError(
                f"{user} takes tensors on the CPU, not on {value.device}; for a GPU, use"
                f' {instead} with target="cuda"'
            )


def torch_type(dtype: str) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype)
    return found


def to_torch(array: Array) -> torch.Tensor:
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view("int16")).view(torch.bfloat16)
    return torch.from_numpy(array)
