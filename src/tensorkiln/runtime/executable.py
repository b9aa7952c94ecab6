"""Calls an artifact's entry point: one native call for each inference."""

import ctypes
import weakref
from collections.abc import Sequence

import numpy as np

from tensorkiln.errors import ArtifactError, InputError, quoted
from tensorkiln.runtime import abi, host
from tensorkiln.runtime.artifact import Array, Artifact, TensorInfo, aligned_buffer
from tensorkiln.runtime.loader import Library
from tensorkiln.runtime.pool import shared_pool

_Entry = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
_NAMED_NODES = 8


class WrongGuess(InputError):
    """The sizes break an assumption of the code, though the model itself may allow them."""


class _Descriptors:
    """The table of data and shape pointers for some tensors."""

    def __init__(self, tensors: Sequence[TensorInfo]) -> None:
        self.shapes = [(ctypes.c_int64 * len(tensor.shape))() for tensor in tensors]
        self.table = (ctypes.c_void_p * (2 * len(tensors)))()
        self.table[1::2] = [ctypes.addressof(shape) for shape in self.shapes]
        self.address = ctypes.addressof(self.table)


class _Caller:
    """A context with its arena. It serves one call at a time."""

    def __init__(self, artifact: Artifact) -> None:
        self.artifact = artifact
        self.inputs, self.outputs = _Descriptors(artifact.inputs), _Descriptors(artifact.outputs)
        self.results: dict[int, Array] = {}
        self.interruption: BaseException | None = None
        self.context = abi.Context(weights=artifact.weights.ctypes.data)
        self.address = ctypes.addressof(self.context)
        this = weakref.proxy(self)  # no cycle, so the arena goes when the model does
        self.context.allocate = abi.Allocator(lambda position, size: this.allocate(position, size))

    def allocate(self, position: int, size: int) -> None:
        try:
            if position == abi.ARENA:
                self.context.arena_bytes, self.arena = 0, None
                self.arena = aligned_buffer(size)
                self.context.arena, self.context.arena_bytes = self.arena.ctypes.data, size
            else:
                self.make_output(position, self.outputs.shapes[position][:])
        except (MemoryError, ValueError):
            pass  # generated code finds no memory, and reports how much it wanted
        except BaseException as error:
            self.interruption = error

    def make_output(self, position: int, shape: Sequence[int]) -> None:
        array = self.results[position] = np.empty(shape, self.artifact.outputs[position].dtype)
        self.outputs.table[2 * position] = array.ctypes.data


class Executable:
    """Safe to call from many threads at once."""

    def __init__(self, artifact: Artifact, threads: int) -> None:
        if artifact.target not in host.levels():
            raise ArtifactError(
                f"the model is compiled for {artifact.target}, which this machine"
                f" ({host.describe()}) cannot run; compile it without `target`"
            )
        self.artifact, self.threads = artifact, threads
        self._library = Library(artifact.code, [abi.ENTRY])
        self._entry = _Entry(self._library.address(abi.ENTRY))
        self._pool = shared_pool(artifact.pool_code)
        self._idle: list[_Caller] = []

    def _new_caller(self) -> _Caller:
        caller = _Caller(self.artifact)
        context = caller.context
        context.threads, context.launch = self.threads, self._pool.launch
        context.pool = self._pool.address
        return caller

    def __call__(self, inputs: Sequence[Array], profile: Array | None = None) -> list[Array]:
        """Run on contiguous arrays of the right types and ranks."""
        self._pool.reserve(self.threads)
        try:
            caller = self._idle.pop()
        except IndexError:
            caller = self._new_caller()
        try:
            for position, array in enumerate(inputs):
                caller.inputs.table[2 * position] = array.ctypes.data
                caller.inputs.shapes[position][:] = list(array.shape)
            for position, shape in enumerate(self.artifact.static_outputs):
                caller.outputs.table[2 * position] = None
                if shape is not None:
                    try:
                        caller.make_output(position, shape)
                    except MemoryError:
                        continue  # generated code asks again, and reports the failure
            caller.context.profile = None if profile is None else profile.ctypes.data
            if self._entry(caller.address, caller.inputs.address, caller.outputs.address):
                raise caller.interruption or self._failure(caller.context, inputs)
            return [caller.results[position] for position in range(len(caller.results))]
        finally:
            caller.results.clear()
            caller.interruption = None
            self._idle.append(caller)

    def _failure(self, context: abi.Context, inputs: Sequence[Array]) -> InputError:
        site = self.artifact.sites[context.status - 1]
        message = site.message.format(*context.details)
        if site.anonymous and (nodes := self.artifact.steps[context.step].nodes):
            message = f"in {', '.join(map(quoted, nodes[-_NAMED_NODES:]))}: {message}"
        sizes = [
            f"axis {axis} of {quoted(self.artifact.inputs[n].name)} is {inputs[n].shape[axis]}"
            for n, axis in site.sizes
        ]
        if sizes:
            message += f" ({', '.join(sizes)})"
        return WrongGuess(message) if context.details[abi.DETAILS - 1] else InputError(message)
