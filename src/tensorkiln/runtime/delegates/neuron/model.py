"""Defines a network in the library, operand by operand."""

import ctypes
import hashlib
from collections.abc import Sequence

import numpy as np

from tensorkiln.errors import DelegateError, quoted
from tensorkiln.runtime.artifact import Array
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

_MAX_NAMED_OPERATIONS = 8


class NeuronModel:
    """An empty model handle, with the memory that the library may read until it is freed."""

    def __init__(self, library: NeuronLibrary) -> None:
        self.library = library
        self.handle = Handle()
        self.borrowed: list[Array | bytes] = []

    def define(self, network: Network, *, float16: bool) -> None:
        self.library.call("NeuronModel_create", self.handle)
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
            *_counted([numbers[tensor] for tensor in network.inputs]),
            *_counted([numbers[tensor] for tensor in network.outputs]),
        )
        if float16:
            self._call("NeuronModel_relaxComputationFloat32toFloat16", True)
        self._call("NeuronModel_finish")

    def unsupported(self, network: Network) -> str:
        """The operations that the driver refuses, in words. Empty if none, or if it cannot say."""
        flags = (ctypes.c_bool * len(network.operations))()
        try:
            self._call("NeuronModel_getSupportedOperations", flags, len(flags))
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

    def free(self) -> None:
        self.library.free("NeuronModel_free", self.handle)
        self.borrowed.clear()

    def _call(self, name: str, *arguments: object) -> None:
        self.library.call(name, self.handle, *arguments)

    def _add_operand(self, tensor: NeuronTensor, number: int) -> None:
        rank, dimensions = _counted(tensor.shape)
        self._call(
            "NeuronModel_addOperand",
            OperandType(tensor.type, rank, dimensions, tensor.scale, tensor.zero_point),
        )
        if tensor.channel_scales:
            scales = (ctypes.c_float * len(tensor.channel_scales))(*tensor.channel_scales)
            self._call(
                "NeuronModel_setOperandSymmPerChannelQuantParams",
                number,
                ChannelScales(tensor.channel_axis, len(scales), scales),
            )
        if tensor.value is not None:
            value = np.array(tensor.value, order="C", copy=True)
            self.borrowed.append(value)  # the library keeps only the address of a large one
            self._call("NeuronModel_setOperandValue", number, value.ctypes.data, value.nbytes)

    def _add_operation(self, operation: NeuronOperation, numbers: dict[NeuronTensor, int]) -> None:
        operands = (
            *_counted([numbers[tensor] for tensor in operation.inputs]),
            *_counted([numbers[operation.output]]),
        )
        code = operation.code
        if isinstance(code, VendorOperation):
            self._call(
                "NeuronModel_addOperationExtension",
                code.name.encode(),
                code.vendor.encode(),
                self.library.device(code.device),
                *operands,
            )
        else:
            self._call("NeuronModel_addOperation", code, *operands)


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
