"""Calls an artifact's entry point: one native call for each inference."""

import ctypes
import weakref
from collections.abc import Sequence

import numpy as np

from tensorkiln.errors import ArtifactError, InputError
from tensorkiln.runtime import abi, host, seeds
from tensorkiln.runtime.artifact import (
    ANONYMOUS,
    EXTERNAL,
    LATE,
    Array,
    Artifact,
    TensorInfo,
    aligned_buffer,
    make_known,
)
from tensorkiln.runtime.loader import Library
from tensorkiln.runtime.needs import resolve_needs
from tensorkiln.runtime.pool import shared_pool

_Entry = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)


class WrongGuess(InputError):
    """The sizes break an assumption of the code, though the model itself may allow them."""

    is_about_data = False


def wrong_machine(artifact: Artifact) -> str:
    targets = ", ".join(level.target for level in artifact.levels)
    return (
        f"the code is for {artifact.system} on {targets}, which this machine ({host.describe()})"
        " cannot run; compile the model with a target that it can"
    )


def _data_address(array: Array) -> int | None:
    """The first field after the object's header, in numpy's C ABI. `.ctypes` takes far longer."""
    return ctypes.c_void_p.from_address(id(array) + object.__basicsize__).value


def _fixed_shape(tensor: TensorInfo) -> list[int] | None:
    sizes = [size for size in tensor.shape if isinstance(size, int)]
    return sizes if len(sizes) == len(tensor.shape) else None


class _Descriptors:
    """The table of data and shape pointers for some tensors."""

    def __init__(self, tensors: Sequence[TensorInfo]) -> None:
        self.shapes = [(ctypes.c_int64 * len(tensor.shape))() for tensor in tensors]
        self.table = (ctypes.c_void_p * (2 * len(tensors)))()
        self.table[1::2] = [ctypes.addressof(shape) for shape in self.shapes]
        self.address = ctypes.addressof(self.table)


def _free_cells(table: ctypes.Array[ctypes.c_void_p]) -> None:
    free = ctypes.CDLL(None).free
    for address in table[::2]:
        free(ctypes.c_void_p(address))


class _Caller:
    """A context with its arena. It serves one call at a time."""

    def __init__(self, artifact: Artifact, cells: int) -> None:
        self.artifact = artifact
        self.inputs, self.outputs = _Descriptors(artifact.inputs), _Descriptors(artifact.outputs)
        self.results: dict[int, Array] = {}
        self.interruption: BaseException | None = None
        self.context = abi.Context(weights=artifact.weights.ctypes.data)
        self.address = ctypes.addressof(self.context)
        if cells:
            table = (ctypes.c_void_p * (2 * cells))()
            self.context.cells = ctypes.addressof(table)
            weakref.finalize(self, _free_cells, table).atexit = False
        this = weakref.proxy(self)  # no cycle, so the arena goes when the model does
        self.context.allocate = abi.Allocator(
            lambda _, position, size: this.allocate(position, size)
        )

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
        self.outputs.table[2 * position] = _data_address(array)


class Executable:
    """Safe to call from many threads at once."""

    def __init__(self, artifact: Artifact, threads: int) -> None:
        level = artifact.level_for_host()
        if level is None:
            raise ArtifactError(wrong_machine(artifact))
        self.artifact, self.level, self.threads = artifact, level, threads
        make_known([tensor.dtype for tensor in (*artifact.inputs, *artifact.outputs)])
        entry = abi.entry_symbol(level.target)
        self._library = Library(level.code, [entry], resolve_needs(artifact.needs))
        self._entry = _Entry(self._library.address(entry))
        self._fixed_shapes = [_fixed_shape(tensor) for tensor in artifact.outputs]
        self._pool = shared_pool(artifact.pool_code)
        self._idle: list[_Caller] = []

    def _new_caller(self) -> _Caller:
        caller = _Caller(self.artifact, self.level.cells)
        context = caller.context
        context.threads, context.launch = self.threads, self._pool.launch
        context.pool = self._pool.address
        return caller

    def __call__(
        self, inputs: Sequence[Array], profile: Array | None = None, seed: int | None = None
    ) -> list[Array]:
        """Run on contiguous arrays of the right types and ranks."""
        try:
            caller = self._idle.pop()
        except IndexError:
            caller = self._new_caller()
        try:
            for position, array in enumerate(inputs):
                caller.inputs.table[2 * position] = _data_address(array)
                caller.inputs.shapes[position][:] = list(array.shape)
            for position, shape in enumerate(self._fixed_shapes):
                caller.outputs.table[2 * position] = None
                if shape is not None:
                    try:
                        caller.make_output(position, shape)
                    except MemoryError:
                        continue  # generated code asks again, and reports the failure
            caller.context.profile = None if profile is None else profile.ctypes.data
            caller.context.seed = seeds.fresh_bits(64) if seed is None else seed
            if self._entry(caller.address, caller.inputs.address, caller.outputs.address):
                raise caller.interruption or self._failure(caller.context, inputs)
            return [caller.results[position] for position in range(len(caller.results))]
        finally:
            caller.results.clear()
            caller.interruption = None
            self._idle.append(caller)

    def _failure(self, context: abi.Context, inputs: Sequence[Array]) -> InputError:
        site = self.level.sites[context.status - 1]
        sizes = [inputs[position].shape[axis] for position, axis in site.sizes]
        message = site.template(self.artifact.inputs).format(*context.details, *sizes)
        if site.kind == EXTERNAL:
            message += ctypes.string_at(context.details[0]).decode(errors="replace")
        if site.kind in (ANONYMOUS, EXTERNAL):
            message = self.level.steps[context.step].where() + message
        if not context.details[abi.DETAILS - 1]:
            return InputError(message)
        guess = WrongGuess(message)
        guess.is_about_data = site.kind == LATE
        return guess
