"""Compiles, stores, restores and runs a network."""

import ctypes
import os
import warnings
from collections.abc import Sequence

import numpy as np

from tensorkiln.errors import DelegateError, quoted
from tensorkiln.runtime.artifact import Array
from tensorkiln.runtime.delegates.interface import Runner
from tensorkiln.runtime.delegates.neuron.library import Handle, NeuronLibrary
from tensorkiln.runtime.delegates.neuron.model import NeuronModel, cache_token
from tensorkiln.runtime.delegates.neuron.network import STAMP_BYTES, Network, Settings


class NeuronRunner(Runner):
    """A compiled network. `compile` or `restore` fills it; close it even if they raise.

    The library writes each handle straight into its owner, so no interrupt can lose one. There is
    no finaliser, because a forked child must not free its parent's handles.
    """

    def __init__(self, library: NeuronLibrary) -> None:
        self._library = library
        self._model = NeuronModel(library)
        self._compilation = Handle()

    def compile(self, network: Network, settings: Settings, cache: str | None = None) -> None:
        self._model.define(network, float16=settings.float16)
        try:
            self._create_compilation(settings.devices)
            if cache is not None:
                self._use_cache(cache, network, settings)
            self._library.call("NeuronCompilation_finish", self._compilation)
        except DelegateError as error:
            if unsupported := self._model.unsupported(network):
                raise DelegateError(f"{error} The driver does not support {unsupported}.") from None
            raise
        # The library allows this only before the first execution.
        self.stored = self._serialised(settings)

    def restore(self, stored: bytes) -> None:
        compiled = np.frombuffer(stored, np.uint8, offset=STAMP_BYTES)
        self._model.borrowed.append(compiled)
        self._library.call(
            "NeuronModel_restoreFromCompiledNetwork",
            self._model.handle,
            self._compilation,
            compiled.ctypes.data,
            compiled.nbytes,
        )
        self.stored = stored

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        sources = [np.require(array, requirements=("C", "A")) for array in inputs]
        targets = [np.require(array, requirements=("C", "A", "W")) for array in outputs]
        call = self._library.call
        # One for each run: buffers must outlive an execution, and these last only for this call.
        execution = Handle()
        try:
            call("NeuronExecution_create", self._compilation, execution)
            for name, arrays in (
                ("NeuronExecution_setInput", sources),
                ("NeuronExecution_setOutput", targets),
            ):
                for position, array in enumerate(arrays):
                    call(name, execution, position, None, array.ctypes.data, array.nbytes)
            call("NeuronExecution_compute", execution)
        finally:
            self._library.free("NeuronExecution_free", execution)
        for output, target in zip(outputs, targets, strict=True):
            if target is not output:
                output[...] = target

    def close(self) -> None:
        try:
            self._library.free("NeuronCompilation_free", self._compilation)
        finally:
            self._model.free()

    def _create_compilation(self, names: Sequence[str]) -> None:
        if not names:
            self._library.call("NeuronCompilation_create", self._model.handle, self._compilation)
            return
        devices = (Handle * len(names))(*map(self._library.device, names))
        self._library.call(
            "NeuronCompilation_createForDevices",
            self._model.handle,
            devices,
            len(devices),
            self._compilation,
        )

    def _use_cache(self, folder: str, network: Network, settings: Settings) -> None:
        try:
            self._library.require("NeuronCompilation_setCaching", ", or leave out `cache`")
            os.makedirs(folder, exist_ok=True)
            if not os.access(folder, os.W_OK | os.X_OK):
                raise PermissionError("the folder is not writable.")
            token = cache_token(network, (settings.stamp, self._library.version()))
            path = os.fsencode(folder)
            # Nothing promises that the library copies these before it compiles.
            self._model.borrowed += (path, token)
            self._library.call("NeuronCompilation_setCaching", self._compilation, path, token)
        except (DelegateError, OSError) as error:
            warnings.warn(
                f"compiling without the Neuron cache in {quoted(folder)}: {error}",
                RuntimeWarning,
                stacklevel=2,
            )

    def _serialised(self, settings: Settings) -> bytes | None:
        """None if the library cannot store networks, or not this one, as after a cache hit."""
        size = ctypes.c_size_t()
        try:
            self._library.call("NeuronCompilation_getCompiledNetworkSize", self._compilation, size)
            buffer = ctypes.create_string_buffer(size.value)
            self._library.call(
                "NeuronCompilation_storeCompiledNetwork", self._compilation, buffer, size
            )
        except DelegateError:
            return None
        return settings.stamp + memoryview(buffer) if size else None
