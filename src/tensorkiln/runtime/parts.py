"""Runs the parts of a model that were given to a delegate. Generated code calls back for each."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import math
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorkiln.errors import DelegateError, quoted
from tensorkiln.runtime import abi
from tensorkiln.runtime.artifact import Array, Step
from tensorkiln.runtime.delegate import (
    CPU,
    Delegate,
    Delegation,
    Part,
    Placement,
    Runner,
    place_of,
)

_Function = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p), ctypes.c_int64)
# A DLTensor is this many pointers long, and starts with its data.
_TENSOR_POINTERS = 6
_FAILED = ctypes.create_string_buffer(b"see the delegate")
# What a part raised, for the thread whose call it stopped.
_raised = threading.local()

# Makes, from the content of a `.kiln` file, a function from inputs to outputs.
Opener = Callable[[Array], Callable[[Sequence[Array]], Sequence[Array]]]


class _OnCpu(Runner):
    def __init__(self, function: Callable[[Sequence[Array]], Sequence[Array]]) -> None:
        self._function = function

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        for output, result in zip(outputs, self._function(inputs)):
            output[...] = result

    def close(self) -> None:
        del self._function


def _close(runner: Runner, owner: int) -> None:
    if os.getpid() == owner:
        runner.close()


class _ReadyPart:
    """A forked child must not touch its parent's handles, so each process prepares its own."""

    def __init__(self, delegate: Delegate, part: Part, place: str, opener: Opener) -> None:
        self.delegate, self.part, self.place, self.opener = delegate, part, place, opener
        self.rejection = ""
        self._runners: dict[int, Runner] = {}
        self._locks: dict[int, threading.Lock] = {}
        self.closers: list[Callable[[], object]] = []
        self.part = dataclasses.replace(part, stored=self._runner().stored or part.stored)

    def _runner(self) -> Runner:
        process = os.getpid()
        if process not in self._runners:
            try:
                runner = self.delegate.prepare(self.part.subgraph, self.part.stored)
            except DelegateError as error:
                self.rejection, nodes = str(error), Step("", self.part.subgraph.nodes).where()
                message = f"{nodes}{self.place} runs on the CPU instead: {error}"
                warnings.warn(message, RuntimeWarning, stacklevel=2)
                runner = _OnCpu(self.opener(self.part.fallback))
            self._runners[process] = runner
            self.closers.append(weakref.finalize(self, _close, runner, process))
        return self._runners[process]

    def call(self, table: ctypes.Array[ctypes.c_void_p], _: int) -> int | None:
        subgraph = self.part.subgraph
        try:
            arrays = [
                _array_at(table[position * _TENSOR_POINTERS] or 0, x.dtype, x.shape)
                for position, x in enumerate((*subgraph.inputs, *subgraph.outputs))
            ]
            count = len(subgraph.inputs)
            with self._locks.setdefault(os.getpid(), threading.Lock()):
                self._runner().run(arrays[:count], arrays[count:])
            return None
        except DelegateError as error:
            _raised.error = DelegateError(f"{Step('', subgraph.nodes).where()}{error}")
        except BaseException as error:
            _raised.error = error
        return ctypes.addressof(_FAILED)


def _array_at(address: int, dtype: str, shape: tuple[int, ...]) -> Array:
    memory = (ctypes.c_char * (math.prod(shape) * np.dtype(dtype).itemsize)).from_address(address)
    return np.frombuffer(memoryview(memory), dtype).reshape(shape)


class Parts:
    """`imports` are the pointers through which generated code calls them."""

    def __init__(self, delegation: Delegation, opener: Opener) -> None:
        self._delegation, delegate = delegation, delegation.instance()
        delegate.connect()
        self._ready: list[_ReadyPart] = []
        try:
            for number, part in enumerate(delegation.parts):
                place = place_of(delegate.name, number)
                self._ready.append(_ReadyPart(delegate, part, place, opener))
        except BaseException:
            # The traceback would keep the handles for as long as anybody keeps it.
            for close in (close for ready in self._ready for close in ready.closers):
                close()
            raise
        # No cycle, so the handles go when the model does.
        self._functions = [
            _Function(functools.partial(_ReadyPart.call, weakref.proxy(x))) for x in self._ready
        ]
        self.imports = {
            abi.extern_symbol(abi.part_function(n)): ctypes.c_void_p(_address(function))
            for n, function in enumerate(self._functions)
        }

    @staticmethod
    def failure() -> BaseException | None:
        """What stopped this thread's last call, if a part did."""
        error: BaseException | None = vars(_raised).pop("error", None)
        return error

    def finished(self) -> Delegation:
        """With the networks that the driver has compiled."""
        return dataclasses.replace(self._delegation, parts=tuple(x.part for x in self._ready))

    def placements(self) -> tuple[Placement, ...]:
        rejections = {x.place: x.rejection for x in self._ready if x.rejection}
        return tuple(
            Placement(x.node, CPU, f"the driver rejects {quoted(x.place)}: {rejections[x.place]}")
            if x.place in rejections
            else x
            for x in self._delegation.placements
        )


def _address(function: Any) -> int | None:
    return ctypes.cast(function, ctypes.c_void_p).value
