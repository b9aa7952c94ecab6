"""Defines a network in the library, and compiles, stores, restores and runs it."""

import ctypes
import hashlib
import os
import warnings
from collections.abc import Sequence

import numpy as np

from tensorkiln.errors import DelegateError, quoted
from tensorkiln.runtime.artifact import Array
from tensorkiln.runtime.delegates.interface import Runner
from tensorkiln.runtime.delegates.neuron.library import (
    ChannelScales,
    Handle,
    NeuronLibrary,
    OperandType,
)
from tensorkiln.runtime.delegates.neuron.network import (
    Network,
    NeuronOperation,
    NeuronTensor,
    VendorOperation,
)

_STAMP_BYTES = 16  # Keeps the driver's bytes, which follow it, aligned.
_MAX_NAMED_OPERATIONS = 8


class NeuronRunner(Runner):
    """A compiled network. `compile` or `restore` fills it; close it even if they raise.

    The library writes each handle straight into its owner, so no interrupt can lose one. There is
    no finaliser, because a forked child must not free its parent's handles.

    A stored network starts with `stamp`, a hash of the `options` that change its compiled form.
    """

    def __init__(self, library: NeuronLibrary, options: object) -> None:
        self.stamp = hashlib.sha256(ascii(options).encode()).digest()[:_STAMP_BYTES]
        self._library, self._call = library, library.call
        self._model, self._compilation = Handle(), Handle()
        # Memory that the library may read until the model is freed.
        self._borrowed: list[Array | bytes] = []

    def compile(
        self, network: Network, devices: Sequence[str], float16: bool, cache: str | None
    ) -> None:
        self._define(network, float16)
        try:
            self._create_compilation(devices)
            if cache is not None:
                self._use_cache(cache, network)
            self._call("NeuronCompilation_finish", self._compilation)
        except DelegateError as error:
            if unsupported := self._unsupported(network):
                raise DelegateError(f"{error} The driver does not support {unsupported}.") from None
            raise
        # The library allows this only before the first execution.
        self.stored = self._serialised()

    def restore(self, stored: bytes) -> None:
        compiled = np.frombuffer(stored, np.uint8, offset=_STAMP_BYTES)
        self._borrowed.append(compiled)
        self._call(
            "NeuronModel_restoreFromCompiledNetwork",
            self._model,
            self._compilation,
            compiled.ctypes.data,
            compiled.nbytes,
        )
        self.stored = stored

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        sources = [np.require(array, requirements=("C", "A")) for array in inputs]
        targets = [np.require(array, requirements=("C", "A", "W")) for array in outputs]
        # One for each run: buffers must outlive an execution, and these last only for this call.
        execution = Handle()
        try:
            self._call("NeuronExecution_create", self._compilation, execution)
            for name, arrays in (
                ("NeuronExecution_setInput", sources),
                ("NeuronExecution_setOutput", targets),
            ):
                for position, array in enumerate(arrays):
                    self._call(name, execution, position, None, array.ctypes.data, array.nbytes)
            self._call("NeuronExecution_compute", execution)
        finally:
            self._library.free("NeuronExecution_free", execution)
        for output, target in zip(outputs, targets, strict=True):
            if target is not output:
                output[...] = target

    def close(self) -> None:
        try:
            self._library.free("NeuronCompilation_free", self._compilation)
        finally:
            self._library.free("NeuronModel_free", self._model)
            self._borrowed.clear()

    def _define(self, network: Network, float16: bool) -> None:
        self._call("NeuronModel_create", self._model)
        numbers = _numbered(network)
        for tensor, number in numbers.items():
            self._add_operand(tensor, number)
        for operation in network.operations:
            try:
                self._add_operation(operation, numbers)
            except DelegateError as error:
                raise DelegateError(f"cannot add {_described(operation)}: {error}") from None
        self._call(
            "NeuronModel_identifyInputsAndOutputs",
            self._model,
            *_counted([numbers[tensor] for tensor in network.inputs]),
            *_counted([numbers[tensor] for tensor in network.outputs]),
        )
        if float16:
            self._call("NeuronModel_relaxComputationFloat32toFloat16", self._model, True)
        self._call("NeuronModel_finish", self._model)

    def _unsupported(self, network: Network) -> str:
        """The operations that the driver refuses, in words. Empty if none, or if it cannot say."""
        flags = (ctypes.c_bool * len(network.operations))()
        try:
            self._call("NeuronModel_getSupportedOperations", self._model, flags, len(flags))
        except DelegateError:
            return ""
        refused = [
            _described(operation)
            for operation, supported in zip(network.operations, flags, strict=True)
            if not supported
        ]
        if len(refused) > _MAX_NAMED_OPERATIONS:
            refused[_MAX_NAMED_OPERATIONS:] = [f"and {len(refused) - _MAX_NAMED_OPERATIONS} more"]
        return "; ".join(refused)

    def _add_operand(self, tensor: NeuronTensor, number: int) -> None:
        rank, dimensions = _counted(tensor.shape)
        self._call(
            "NeuronModel_addOperand",
            self._model,
            OperandType(tensor.type, rank, dimensions, tensor.scale, tensor.zero_point),
        )
        if tensor.channel_scales:
            scales = (ctypes.c_float * len(tensor.channel_scales))(*tensor.channel_scales)
            self._call(
                "NeuronModel_setOperandSymmPerChannelQuantParams",
                self._model,
                number,
                ChannelScales(tensor.channel_axis, len(scales), scales),
            )
        if tensor.value is not None:
            value = np.array(tensor.value, order="C", copy=True)
            self._borrowed.append(value)  # the library keeps only the address of a large one
            self._call(
                "NeuronModel_setOperandValue", self._model, number, value.ctypes.data, value.nbytes
            )

    def _add_operation(self, operation: NeuronOperation, numbers: dict[NeuronTensor, int]) -> None:
        operands = (
            *_counted([numbers[tensor] for tensor in operation.inputs]),
            *_counted([numbers[operation.output]]),
        )
        code = operation.code
        if isinstance(code, VendorOperation):
            self._call(
                "NeuronModel_addOperationExtension",
                self._model,
                code.name.encode(),
                code.vendor.encode(),
                self._library.device(code.device),
                *operands,
            )
        else:
            self._call("NeuronModel_addOperation", self._model, code, *operands)

    def _create_compilation(self, names: Sequence[str]) -> None:
        if not names:
            self._call("NeuronCompilation_create", self._model, self._compilation)
            return
        devices = (Handle * len(names))(*map(self._library.device, names))
        self._call(
            "NeuronCompilation_createForDevices",
            self._model,
            devices,
            len(devices),
            self._compilation,
        )

    def _use_cache(self, folder: str, network: Network) -> None:
        try:
            self._library.require("NeuronCompilation_setCaching", ", or leave out `cache`")
            os.makedirs(folder, exist_ok=True)
            if not os.access(folder, os.W_OK | os.X_OK):
                raise PermissionError("the folder is not writable.")
            token = cache_token(network, (self.stamp, self._library.version()))
            path = os.fsencode(folder)
            # Nothing promises that the library copies these before it compiles.
            self._borrowed += (path, token)
            self._call("NeuronCompilation_setCaching", self._compilation, path, token)
        except (DelegateError, OSError) as error:
            warnings.warn(
                f"compiling without the Neuron cache in {quoted(folder)}: {error}",
                RuntimeWarning,
                stacklevel=2,
            )

    def _serialised(self) -> bytes | None:
        """None if the library cannot store networks, or not this one, as after a cache hit."""
        size = ctypes.c_size_t()
        try:
            self._call("NeuronCompilation_getCompiledNetworkSize", self._compilation, size)
            buffer = ctypes.create_string_buffer(size.value)
            self._call("NeuronCompilation_storeCompiledNetwork", self._compilation, buffer, size)
        except DelegateError:
            return None
        return self.stamp + memoryview(buffer) if size else None


def cache_token(network: Network, context: object) -> bytes:
    """The key for the driver's cache. It covers the whole network: the driver trusts it."""
    numbers = _numbered(network)
    structure = (
        [
            (each.type, each.shape, each.scale, each.zero_point, each.value is None)
            for each in numbers
        ],
        [(each.channel_axis, each.channel_scales) for each in numbers],
        [
            (each.code, [numbers[tensor] for tensor in each.inputs], numbers[each.output])
            for each in network.operations
        ],
        [numbers[tensor] for tensor in network.inputs],
        [numbers[tensor] for tensor in network.outputs],
    )
    digest = hashlib.sha256(ascii((context, structure)).encode())
    for tensor in numbers:
        if tensor.value is not None:
            digest.update(tensor.value.tobytes())
    return digest.digest()


def _numbered(network: Network) -> dict[NeuronTensor, int]:
    tensors = list(network.inputs)
    for operation in network.operations:
        tensors += (*operation.inputs, operation.output)
    return {tensor: number for number, tensor in enumerate(dict.fromkeys(tensors))}


def _counted(values: Sequence[int]) -> tuple[int, "ctypes.Array[ctypes.c_uint32] | None"]:
    return len(values), (ctypes.c_uint32 * len(values))(*values) if values else None


def _described(operation: NeuronOperation) -> str:
    if not operation.nodes:
        return operation.code.name
    noun = "node" if len(operation.nodes) == 1 else "nodes"
    return f"{operation.code.name} for {noun} {', '.join(map(quoted, operation.nodes))}"
