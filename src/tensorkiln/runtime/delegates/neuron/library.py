"""Finds the vendor's library, binds its entry points, and turns result codes into errors."""

import ctypes
import enum
import os
import sys
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int32, c_size_t, c_uint32, c_void_p

from tensorkiln.errors import DelegateError, quoted

PATH_VARIABLE = "TENSORKILN_NEURON_LIBRARY"

_NAMES = ("libneuron_adapter.so", "libneuron_adapter_mgvi.so")
_LIB = "lib64" if ctypes.sizeof(c_void_p) == 8 else "lib"
USUAL_PLACES = (
    *_NAMES,
    *(
        f"{root}/{_LIB}/{name}"
        for name in _NAMES
        for root in ("/vendor", "/system", "/system/vendor")
    ),
    "libneuronusdk_adapter.mtk.so",
    "libneuronusdk_adapter.9.mtk.so",
    "libneuronusdk_adapter.10.mtk.so",
    "libneuronusdk_adapter.so",
)


class ResultCode(enum.IntEnum):
    """From 6 up, these differ from NNAPI's."""

    NO_ERROR = 0
    OUT_OF_MEMORY = 1
    INCOMPLETE = 2
    UNEXPECTED_NULL = 3
    BAD_DATA = 4
    OP_FAILED = 5
    UNMAPPABLE = 6
    BAD_STATE = 7
    BAD_VERSION = 8
    OUTPUT_INSUFFICIENT_SIZE = 9
    UNAVAILABLE_DEVICE = 10
    MISSED_DEADLINE_TRANSIENT = 11
    MISSED_DEADLINE_PERSISTENT = 12
    RESOURCE_EXHAUSTED_TRANSIENT = 13
    RESOURCE_EXHAUSTED_PERSISTENT = 14
    DEAD_OBJECT = 15


_CODE_NAMES = {code.value: f"NEURON_{code.name}" for code in ResultCode}


class OperandType(ctypes.Structure):
    _fields_ = (
        ("type", c_int32),
        ("dimensionCount", c_uint32),
        ("dimensions", POINTER(c_uint32)),
        ("scale", c_float),
        ("zeroPoint", c_int32),
    )


class ChannelScales(ctypes.Structure):
    _fields_ = (("channelDim", c_uint32), ("scaleCount", c_uint32), ("scales", POINTER(c_float)))


Handle = c_void_p

_NEW = POINTER(Handle)
_BUFFER = (c_void_p, c_size_t)
_OPERANDS = (c_uint32, POINTER(c_uint32))

# The parameters of the entry points that every library has, and then of the optional ones.
_CORE: dict[str, tuple[type, ...]] = {
    "Neuron_getVersion": (c_void_p,),
    "NeuronModel_create": (_NEW,),
    "NeuronModel_free": (Handle,),
    "NeuronModel_addOperand": (Handle, POINTER(OperandType)),
    "NeuronModel_setOperandValue": (Handle, c_int32, *_BUFFER),
    "NeuronModel_setOperandSymmPerChannelQuantParams": (Handle, c_int32, POINTER(ChannelScales)),
    "NeuronModel_addOperation": (Handle, c_int32, *_OPERANDS, *_OPERANDS),
    "NeuronModel_identifyInputsAndOutputs": (Handle, *_OPERANDS, *_OPERANDS),
    "NeuronModel_finish": (Handle,),
    "NeuronCompilation_create": (Handle, _NEW),
    "NeuronCompilation_finish": (Handle,),
    "NeuronCompilation_free": (Handle,),
    "NeuronExecution_create": (Handle, _NEW),
    "NeuronExecution_setInput": (Handle, c_int32, POINTER(OperandType), *_BUFFER),
    "NeuronExecution_setOutput": (Handle, c_int32, POINTER(OperandType), *_BUFFER),
    "NeuronExecution_compute": (Handle,),
    "NeuronExecution_free": (Handle,),
}
ENTRY_POINTS = _CORE | {
    "Neuron_getDeviceCount": (POINTER(c_uint32),),
    "Neuron_getDevice": (c_uint32, _NEW),
    "NeuronDevice_getName": (Handle, POINTER(c_char_p)),
    "NeuronModel_addOperationExtension": (
        Handle,
        c_char_p,
        c_char_p,
        Handle,
        *_OPERANDS,
        *_OPERANDS,
    ),
    "NeuronModel_relaxComputationFloat32toFloat16": (Handle, c_bool),
    "NeuronModel_getSupportedOperations": (Handle, POINTER(c_bool), c_uint32),
    "NeuronModel_restoreFromCompiledNetwork": (_NEW, _NEW, *_BUFFER),
    "NeuronCompilation_createForDevices": (Handle, POINTER(Handle), c_uint32, _NEW),
    "NeuronCompilation_setCaching": (Handle, c_char_p, c_void_p),
    "NeuronCompilation_getCompiledNetworkSize": (Handle, POINTER(c_size_t)),
    "NeuronCompilation_storeCompiledNetwork": (Handle, *_BUFFER),
}


class NeuronLibrary:
    """The library at `path`. Raises `OSError` if it cannot be opened, or is not Neuron's."""

    def __init__(self, path: str) -> None:
        self.path = path
        opened = ctypes.CDLL(path)
        self._functions = {name: opened[name] for name in ENTRY_POINTS if hasattr(opened, name)}
        for name, function in self._functions.items():
            function.argtypes = ENTRY_POINTS[name]
            function.restype = None if name.endswith("_free") else ctypes.c_int
        if missing := [name for name in _CORE if name not in self._functions]:
            raise OSError(f"it lacks {', '.join(missing)}")

    def require(self, name: str, otherwise: str = "") -> None:
        """Raise if an optional entry point is missing. `otherwise` ends the advice."""
        if name not in self._functions:
            raise DelegateError(
                f"the Neuron library {quoted(self.path)} lacks {name}. Use a newer one{otherwise}."
            )

    def call(self, name: str, *arguments: object) -> None:
        self.require(name)
        if result := self._functions[name](*arguments):
            code = _CODE_NAMES.get(result, "an unknown code")
            raise DelegateError(f"{name} failed with {code} ({result}).")

    def free(self, name: str, handle: Handle) -> None:
        """Free a handle and clear it. One that was never filled is left alone."""
        if handle:
            try:
                self._functions[name](handle)
            finally:
                handle.value = None

    def version(self) -> str:
        # Newer libraries write three bytes, and older ones a number of four, of unknown meaning.
        untouched = 0xA5
        buffer = ctypes.c_uint64.from_buffer_copy(bytes([untouched] * 8))
        self.call("Neuron_getVersion", ctypes.byref(buffer))
        written = bytes(buffer)[:4]
        if written[3] == untouched:
            return ".".join(map(str, written[:3]))
        return str(int.from_bytes(written, sys.byteorder))

    def devices(self) -> dict[str, Handle]:
        """By name. The library owns these handles."""
        count = c_uint32()
        self.call("Neuron_getDeviceCount", count)
        devices: dict[str, Handle] = {}
        for index in range(count.value):
            device, name = Handle(), c_char_p()
            self.call("Neuron_getDevice", index, device)
            self.call("NeuronDevice_getName", device, name)
            devices.setdefault((name.value or b"").decode(errors="replace"), device)
        return devices

    def device(self, name: str) -> Handle:
        devices = self.devices()
        if name not in devices:
            raise DelegateError(
                f"the Neuron library has no device {quoted(name)}. "
                f"Its devices are: {', '.join(map(quoted, devices)) or 'none'}."
            )
        return devices[name]


_loaded: dict[tuple[str, ...], NeuronLibrary] = {}


def load() -> NeuronLibrary:
    """The library that the environment names, or else the first in the usual places."""
    setting = os.environ.get(PATH_VARIABLE, "")
    places = (setting,) if setting else USUAL_PLACES
    if places in _loaded:
        return _loaded[places]
    failures = ""
    for place in places:
        try:
            # No lock, which a fork could leave held: threads that race get one image from `dlopen`,
            # and `setdefault` gives them all the same binding.
            return _loaded.setdefault(places, NeuronLibrary(place))
        except OSError as error:
            failures += f"  {place}: {str(error).removeprefix(f'{place}: ')}\n"
    fix = (
        f"Correct {PATH_VARIABLE}, or unset it to search the usual places."
        if setting
        else f"Set {PATH_VARIABLE} to its path, or run without the delegate."
    )
    raise DelegateError(f"cannot load MediaTek's Neuron library. Tried:\n{failures}{fix}")
