"""Arrays as torch tensors, without a copy."""

import torch

from tensorkiln.runtime.artifact import Array


def torch_type(dtype: str) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype)
    return found


def to_torch(array: Array) -> torch.Tensor:
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view("int16")).view(torch.bfloat16)
    return torch.from_numpy(array)
