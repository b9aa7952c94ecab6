"""A device through pyopencl.

OpenCL has no addresses, so they are synthesized: a buffer's number in the high bits, and an offset.
"""

from __future__ import annotations

import functools
import itertools
import math
import os
import struct
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from tensorkiln.errors import DeviceError, quoted
from tensorkiln.runtime.artifact import Array, DeviceCode
from tensorkiln.runtime.gpu.device import (
    STRIDED,
    Command,
    Device,
    DeviceBlock,
    DeviceTensor,
    Event,
    Launcher,
    Stream,
)

_CHOICE = "TENSORKILN_OPENCL_DEVICE"
_OFFSET_BITS = 44
# Numbers start here so that no synthesized address is also one in main memory.
_FIRST_NUMBER = 2**13
_NO_MEMORY = (cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, cl.status_code.OUT_OF_HOST_MEMORY)
_LOG_LINES = 12

_word = struct.Struct("q").pack


def _bytes(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


def open_device() -> Device:
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        platforms = []
    if not platforms:
        raise DeviceError(
            "there is no OpenCL driver; install that of the GPU's maker, or one for the CPU such"
            " as PoCL (apt install pocl-opencl-icd)"
        )
    found = [device for platform in platforms for device in devices_of(platform)]
    if not found:
        drivers = ", ".join(quoted(platform.name) for platform in platforms)
        raise DeviceError(
            f"there is no OpenCL device: the drivers ({drivers}) find none; check that this user"
            " may open the GPU, or install PoCL (apt install pocl-opencl-icd)"
        )
    names = [f"{device.platform.name}: {device.name}" for device in found]
    if choice := os.environ.get(_CHOICE, "").lower():
        found = [
            device
            for number, device in enumerate(found)
            if (choice == str(number) if choice.isdigit() else choice in names[number].lower())
        ]
    if not found:
        listed = ", ".join(f"{number} {quoted(name)}" for number, name in enumerate(names))
        raise DeviceError(
            f"there is no OpenCL device {quoted(choice)}; set {_CHOICE} to the number, or a part"
            f" of the name, of one of {listed}"
        )
    gpus = [device for device in found if device.type & cl.device_type.GPU]
    return OpenCL((gpus or found)[0])


def devices_of(platform: Any) -> list[Any]:
    try:
        return list(platform.get_devices())
    except cl.Error:  # a driver that has no device
        return []


class _ForeignBuffer:
    """Gives a caller's buffer an address for as long as it lives."""

    def __init__(self, device: OpenCL, buffer: Any) -> None:
        self.address = device.register(buffer)
        weakref.finalize(self, device.free, self.address).atexit = False


class OpenCL(Device):
    def __init__(self, device: Any) -> None:
        super().__init__()
        self.name, self._device = f"OpenCL device {quoted(device.name.strip())}", device
        self._buffers: dict[int, Any] = {}
        self._numbers, self._spare_numbers = itertools.count(_FIRST_NUMBER), list[int]()
        self._adopted = weakref.WeakValueDictionary[int, _ForeignBuffer]()
        # A kernel holds its arguments from when they are set until it is queued.
        self._launching = threading.Lock()
        with self:
            self._context = cl.Context([device])
            self._queue = cl.CommandQueue(self._context)

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if not isinstance(error, cl.Error):
            return
        # Many drivers allocate a buffer's memory only when it is first used.
        if error.code in _NO_MEMORY:
            raise self.exhausted(f"what {error.routine} needs") from None
        name = cl.status_code.to_string(error.code, "error %d")
        raise DeviceError(
            f"{error.routine} failed on {self.name} with CL_{name} ({error.code}); check the"
            f" driver, or choose another device with {_CHOICE}"
        ) from None

    def load(self, code: DeviceCode) -> Launcher:
        device = self._device
        limits = device.max_work_item_sizes, device.local_mem_size
        for kernel in code.kernels:
            self.check_limits(kernel, device.max_work_group_size, *limits)
        programs = [self._build(module["opencl"].decode()) for module in code.modules]
        built = [cl.Kernel(programs[kernel.module], kernel.name) for kernel in code.kernels]
        for kernel, handle in zip(code.kernels, built):
            most = handle.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, device)
            self.check_limits(kernel, most, *limits)

        def launcher(number: int, blocks: Sequence[int], words: Sequence[int]) -> Command:
            kernel = code.kernels[number]
            grid = tuple(count * threads for count, threads in zip(blocks, kernel.threads))
            pointers, rest = words[: kernel.pointers], list(map(_word, words[kernel.pointers :]))
            launch = built[number], grid, kernel.threads, pointers, rest
            return functools.partial(self._launch, *launch)

        return launcher

    def _build(self, source: str) -> Any:
        device, options = self._device, ["-w"]
        if device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        try:
            return cl.Program(self._context, source).build(options)
        except cl.Error as error:
            if "double" in source and "cl_khr_fp64" not in device.extensions:
                raise DeviceError(
                    f"{self.name} has no float64, which the model needs; convert it to float32,"
                    f" or choose another device with {_CHOICE}"
                ) from None
            log = "\n".join([line for line in str(error).splitlines() if line][:_LOG_LINES])
            raise DeviceError(
                f"{self.name} cannot build the model's kernels; update its driver, or choose"
                f" another device with {_CHOICE}. It says:\n{log}"
            ) from None

    def _launch(
        self,
        kernel: Any,
        grid: Sequence[int],
        threads: Sequence[int],
        pointers: Sequence[int],
        rest: Sequence[bytes],
        stream: Stream,
    ) -> None:
        arguments: list[object] = []
        for buffer, offset in map(self._resolve, pointers):
            arguments += buffer, _word(offset)
        with self._launching:
            for position, argument in enumerate((*arguments, *rest)):
                kernel.set_arg(position, argument)
            cl.enqueue_nd_range_kernel(stream, kernel, grid, threads)

    def _resolve(self, address: int) -> tuple[Any, int]:
        number, offset = divmod(address, 1 << _OFFSET_BITS)
        return self._buffers.get(number), offset

    def register(self, buffer: Any) -> int:
        try:
            number = self._spare_numbers.pop()
        except IndexError:
            number = next(self._numbers)
        self._buffers[number] = buffer
        return number << _OFFSET_BITS

    def new_stream(self, owner: object) -> Stream:
        return cl.CommandQueue(self._context)

    def _buffer(self, size: int) -> Any:
        if size > self._device.max_mem_alloc_size:
            return None
        try:
            return cl.Buffer(self._context, cl.mem_flags.READ_WRITE, size)
        except cl.Error as error:
            if error.code in _NO_MEMORY:
                return None
            raise

    def allocate(self, size: int) -> int:
        buffer = self._buffer(size)
        return 0 if buffer is None else self.register(buffer)

    def free(self, address: int) -> None:
        if not self.is_forked:
            del self._buffers[address >> _OFFSET_BITS]
            self._spare_numbers.append(address >> _OFFSET_BITS)

    def upload(self, stream: Stream, address: int, array: Array) -> object:
        buffer, offset = self._resolve(address)
        return cl.enqueue_copy(stream, buffer, _bytes(array), dst_offset=offset, is_blocking=False)

    def download(self, stream: Stream, array: Array, address: int) -> None:
        buffer, offset = self._resolve(address)
        cl.enqueue_copy(stream, _bytes(array), buffer, src_offset=offset)

    def copy(self, stream: Stream, source: int, target: int, size: int) -> None:
        (read, start), (written, at) = self._resolve(source), self._resolve(target)
        cl.enqueue_copy(stream, written, read, byte_count=size, src_offset=start, dst_offset=at)

    def copy_rows(
        self, stream: Stream, source: int, target: int, rows: int, size: int, pitch: int
    ) -> None:
        (read, start), (written, at) = self._resolve(source), self._resolve(target)
        if read is written:  # OpenCL refuses two pitches within one buffer
            spare = DeviceBlock(self, rows * size)
            self.copy(stream, source, spare.address, rows * size)
            read, start = self._resolve(spare.address)
        origins = {"src_origin": (start, 0), "dst_origin": (at, 0)}
        pitches = {"src_pitches": (size,), "dst_pitches": (pitch,)}
        cl.enqueue_copy(stream, written, read, region=(size, rows), **origins, **pitches)

    def zero(self, stream: Stream, address: int, size: int) -> None:
        buffer, offset = self._resolve(address)
        cl.enqueue_fill_buffer(stream, buffer, np.uint8(0), offset, size)

    def record_event(self, stream: Stream) -> Event:
        event = cl.enqueue_marker(stream)
        stream.flush()
        return event

    def is_complete(self, event: Event) -> bool:
        return bool(event.command_execution_status <= cl.command_execution_status.COMPLETE)

    def stream_wait_event(self, stream: Stream, event: Event) -> None:
        cl.enqueue_barrier(stream, [event])

    def wait(self, stream: Stream) -> None:
        stream.finish()

    def wait_event(self, event: Event) -> None:
        event.wait()

    def finish(self) -> None:
        """Nothing to wait for: OpenCL retains the buffers that queued work uses."""

    def tensor(self, value: Any, is_written: bool) -> DeviceTensor:
        buffer, queue = value.base_data, value.queue or self._queue
        if value.context != self._context:
            raise BufferError(
                'it is in another OpenCL context; make it with kiln.to_device(array, "opencl"), or'
                " with the queue of such an array"
            )
        if queue.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE:
            raise BufferError("its queue runs out of order; give it another with .with_queue")
        if not value.flags.c_contiguous:
            raise BufferError(STRIDED)
        if not value.size:
            return _OpenCLTensor(self, queue, 0, value.shape, value.dtype, value, None)
        if not isinstance(buffer, cl.MemoryObjectHolder):
            raise BufferError("it is in shared virtual memory; allocate it as a buffer")
        if value.events:
            with self:
                cl.enqueue_barrier(queue, value.events)
        # One buffer has one address, so that an overlap shows.
        adopted = self._adopted.get(buffer.int_ptr)
        if adopted is None:
            adopted = self._adopted[buffer.int_ptr] = _ForeignBuffer(self, buffer)
        address = adopted.address + value.offset
        return _OpenCLTensor(self, queue, address, value.shape, value.dtype, value, adopted)

    def empty(
        self, shape: Sequence[int], dtype: np.dtype[Any], queue: Stream = None
    ) -> DeviceTensor:
        from pyopencl.array import Array

        size = math.prod(shape) * dtype.itemsize
        buffer = self._buffer(size) if size else None
        if size and buffer is None:
            raise self.exhausted(f"{size} more bytes")
        return self.tensor(Array(queue or self._queue, tuple(shape), dtype, data=buffer), True)


class _OpenCLTensor(DeviceTensor):
    device: OpenCL

    def like(
        self, shape: Sequence[int], dtype: np.dtype[Any], blocks: list[DeviceBlock]
    ) -> DeviceTensor:
        return self.device.empty(shape, dtype, self.stream)

    def written(self, event: Event) -> None:
        self.value.events[:] = [event]
