"""The one pool of worker threads that all the models of a process share."""

import ctypes
import os
import threading

from tensorkiln.runtime import abi, host
from tensorkiln.runtime.artifact import aligned_buffer
from tensorkiln.runtime.loader import Library


class Pool:
    """Workers start when first needed, and never stop."""

    def __init__(self, code: bytes) -> None:
        self._library = Library([code], [abi.POOL_LAUNCH, abi.POOL_WORKER])
        self._state = aligned_buffer(abi.POOL_BYTES)
        self.address: int = self._state.ctypes.data
        self.launch = self._library.address(abi.POOL_LAUNCH)
        self._reset()
        os.register_at_fork(after_in_child=self._reset)
        # Workers may be running this code as the interpreter shuts down, so it is never freed.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def _reset(self) -> None:
        self._state[:] = 0
        self._threads = 1
        self._growing = threading.Lock()

    def reserve(self, threads: int) -> None:
        """Have workers enough for this many threads, the caller among them."""
        if self._threads >= threads:
            return
        with self._growing:
            while self._threads < threads:
                # A worker's argument is its own cache line, whose second word is its number.
                line = (abi.POOL_HEADER_LINES + self._threads) * abi.CACHE_LINE
                self._state[line + 8 : line + 16].view("int64")[0] = self._threads
                self._threads += 1
                # If no thread can be had, the others take over its tasks.
                host.start_thread(self._library.address(abi.POOL_WORKER), self.address + line)


_pools: list[Pool] = []


def shared_pool(code: bytes) -> Pool:
    """The process's pool, made from this code if there is none yet."""
    if not _pools:
        _pools.append(Pool(code))
    return _pools[0]
