"""The one pool of worker threads that all the models of a process share."""

import ctypes
import os

from tensorkiln.runtime import abi
from tensorkiln.runtime.artifact import aligned_buffer
from tensorkiln.runtime.os.loader import Library


class Pool:
    """Workers start when first needed, sleep when idle, and never stop."""

    def __init__(self, code: bytes) -> None:
        self._library = Library([code], [abi.POOL_LAUNCH])
        self._state = aligned_buffer(abi.POOL_BYTES)
        self._state.fill(0)
        self.address: int = self._state.ctypes.data
        self.launch = self._library.address(abi.POOL_LAUNCH)
        os.register_at_fork(after_in_child=lambda: self._state.fill(0))
        # Workers may be running this code as the interpreter shuts down, so it is never freed.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))


_pools: list[Pool] = []


def shared_pool(code: bytes) -> Pool:
    """The process's pool, made from this code if there is none yet."""
    if not _pools:
        _pools.append(Pool(code))
    return _pools[0]
