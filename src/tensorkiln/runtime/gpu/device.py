"""What the runtime needs of a GPU. `cuda.py` and `opencl.py` provide it."""

from __future__ import annotations

import abc
import collections
import contextlib
import importlib
import math
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from tensorkiln.errors import DeviceError, quoted
from tensorkiln.runtime.artifact import Array, DeviceCode, DeviceKernel

if TYPE_CHECKING:
    from tensorkiln.runtime.gpu.tensors import DeviceTensor

# Work in one stream runs in order. A mark is a point in a stream.
Stream: TypeAlias = Any
Mark: TypeAlias = Any
Command = Callable[[Stream], None]
# Makes a launch from the kernel's number, three counts of blocks, and the arguments' words.
Launcher = Callable[[int, Sequence[int], Sequence[int]], Command]

_PACKAGES = {"cuda": "cuda-bindings", "opencl": "pyopencl"}
GRANULE = 256


class Device(abc.ABC):
    """Any thread may use one, inside `with device`."""

    name: str

    def __init__(self) -> None:
        self.is_forked = False
        # Held by whatever may not coincide with `finish`.
        self.exclusive = threading.Lock()
        self._disposals: collections.deque[Callable[[], object]] = collections.deque()
        os.register_at_fork(after_in_child=lambda: setattr(self, "is_forked", True))

    def check_process(self) -> None:
        if self.is_forked:
            raise DeviceError(
                f"{self.name} was opened before this process was forked, and its driver does not"
                ' survive that; start processes with the "spawn" method, or fork before the first'
                " run or load"
            )

    def __enter__(self) -> None:
        self.check_process()

    def __exit__(self, *_: object) -> None:
        return None

    @abc.abstractmethod
    def load(self, code: DeviceCode) -> Launcher:
        """The kernels stay for as long as the result does."""

    @abc.abstractmethod
    def new_stream(self, owner: object) -> Stream:
        """It lasts as long as its owner."""

    @abc.abstractmethod
    def allocate(self, size: int) -> int:
        """An address, or 0 if memory is lacking."""

    @abc.abstractmethod
    def free(self, address: int) -> None: ...

    @abc.abstractmethod
    def upload(self, stream: Stream, address: int, array: Array) -> object:
        """The result must be kept until the stream has done the work."""

    @abc.abstractmethod
    def download(self, stream: Stream, array: Array, address: int) -> None:
        """The array is ready after `wait`."""

    @abc.abstractmethod
    def copy(self, stream: Stream, source: int, target: int, size: int) -> None: ...

    @abc.abstractmethod
    def copy_rows(
        self, stream: Stream, source: int, target: int, rows: int, size: int, room: int
    ) -> None:
        """From rows of `size` bytes to the starts of rows of `room` bytes."""

    @abc.abstractmethod
    def zero(self, stream: Stream, address: int, size: int) -> None: ...

    @abc.abstractmethod
    def mark(self, stream: Stream) -> Mark: ...

    @abc.abstractmethod
    def is_reached(self, mark: Mark) -> bool: ...

    @abc.abstractmethod
    def follow(self, stream: Stream, mark: Mark) -> None:
        """What the stream is given from now on runs after the mark."""

    @abc.abstractmethod
    def wait(self, stream: Stream) -> None: ...

    @abc.abstractmethod
    def wait_for(self, mark: Mark) -> None: ...

    @abc.abstractmethod
    def finish(self) -> None:
        """Wait until no work can still use what is then freed."""

    @abc.abstractmethod
    def tensor(self, value: Any, is_written: bool) -> DeviceTensor:
        """A caller's tensor, or BufferError with the reason. This needs no `with`."""

    @abc.abstractmethod
    def array(self, content: Array) -> Any:
        """A copy on this device, as callers hold one."""

    def recorded(self, launches: list[Command], idle: Stream) -> list[Command]:
        """The same work, in a form that is quicker to repeat."""
        return launches

    def dispose_with(self, owner: object, action: Callable[[], object]) -> None:
        """Take an action once its owner has gone, and the work queued by then is done."""
        weakref.finalize(owner, self.dispose, action).atexit = False

    def dispose(self, *actions: Callable[[], object]) -> None:
        """The collector calls this at any time, so if the lock is held the actions wait."""
        waiting = self._disposals
        waiting.extend(actions)
        while waiting and not self.is_forked and self.exclusive.acquire(blocking=False):
            try:
                due = [waiting.popleft() for _ in range(len(waiting))]
                # A device that has failed has told its callers so.
                with contextlib.suppress(DeviceError), self:
                    self.finish()
                    while due:
                        due.pop(0)()
                if due:  # the next disposal tries again
                    waiting.extend(due)
                    return
            finally:
                self.exclusive.release()

    def exhausted(self, wanted: str) -> DeviceError:
        return DeviceError(
            f"{self.name} is out of memory: it has no room for {wanted}; use smaller inputs, or"
            " drop other models and tensors on it"
        )

    def check_limits(
        self, kernel: DeviceKernel, threads: int, extents: Sequence[int], shared_bytes: int
    ) -> None:
        needs = [(math.prod(kernel.threads), threads, "threads in a block")]
        needs += zip(kernel.threads, extents, (f"threads along {axis}" for axis in "xyz"))
        needs.append((kernel.shared_bytes, shared_bytes, "bytes of shared memory"))
        for need, limit, what in needs:
            if need > limit:
                raise DeviceError(
                    f"kernel {quoted(kernel.name)} is past the limits of {self.name}: it needs"
                    f" {need} {what}, and may have {limit}; schedule it with smaller blocks"
                )


class DeviceBlock:
    """Memory on a device, which is freed when nothing refers to this."""

    # Whether work in a stream that is not known here may use it.
    is_lent = False

    def __init__(self, device: Device, size: int, slack: int = 0) -> None:
        for wanted in (size + slack, size) if slack else (size,):
            self.size = -(-max(wanted, 1) // GRANULE) * GRANULE
            if address := device.allocate(self.size):
                break
        else:
            raise device.exhausted(f"{size} more bytes")
        self.address = address
        device.dispose_with(self, lambda: device.free(address))


_opened: dict[str, Device] = {}
# A forked child may have inherited a lock that is held, so each process has its own.
_locks: dict[int, threading.Lock] = {}


def open_device(target: str) -> Device:
    """The process's one device for a target."""
    if target not in _opened:
        with _locks.setdefault(os.getpid(), threading.Lock()):
            if target not in _opened:
                _opened[target] = _open(target)
    return _opened[target]


def _open(target: str) -> Device:
    try:
        module = importlib.import_module(f"tensorkiln.runtime.gpu.{target}")
    except ImportError as error:
        raise DeviceError(
            f"running a model for {quoted(target)} needs {_PACKAGES[target]} ({error}); install"
            f' the extra: pip install ".[{target}]"'
        ) from None
    device: Device = module.open_device()
    return device
