"""Kernels as PyTorch operators, and the backend of `torch.compile`."""

import importlib.util

from tensorkiln.errors import UnsupportedError

if importlib.util.find_spec("torch") is None:
    raise UnsupportedError("this needs PyTorch: install tensorkiln's `torch` extra")
