"""The delegate that a user asks for: its options, and the choice to restore or to compile."""

import contextlib
import dataclasses
import math
import numbers
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import ClassVar

from tensorkiln.errors import DelegateError, InputError, quoted
from tensorkiln.runtime.delegates.interface import Delegate, Layer, Runner, Subgraph
from tensorkiln.runtime.delegates.neuron import translation
from tensorkiln.runtime.delegates.neuron.driver import NeuronRunner
from tensorkiln.runtime.delegates.neuron.library import load
from tensorkiln.runtime.delegates.neuron.tensors import Refusal


@dataclasses.dataclass(frozen=True)
class NeuronDelegate(Delegate):
    """Runs subgraphs through MediaTek's Neuron Adapter.

    `devices` names those to compile for; with none, the driver chooses. `float16` lets the driver
    compute float32 tensors in float16. `cache` is a folder for the driver's cache. `extensions`
    maps an ONNX operator's "domain.Name" to a vendor operation's (name, vendor, device).
    """

    name: ClassVar[str] = "neuron"
    devices: Sequence[str] = ()
    float16: bool = False
    cache: str | os.PathLike[str] | None = None
    extensions: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        if not isinstance(self.float16, bool):
            raise _invalid("float16", "True or False", self.float16)
        object.__setattr__(self, "devices", _devices(self.devices))
        object.__setattr__(self, "cache", _folder(self.cache))
        object.__setattr__(self, "extensions", _extensions(self.extensions))
        object.__setattr__(self, "min_flops_per_byte", _threshold(self.min_flops_per_byte))

    @staticmethod
    def available_devices() -> list[str]:
        """The names that `devices` may hold on this machine."""
        return list(load().devices())

    @staticmethod
    def version() -> str:
        """The library's version: "major.minor.patch", or an older library's plain number."""
        return load().version()

    def refusal(self, layer: Layer) -> str | None:
        inputs = tuple(dict.fromkeys(x for x in layer.inputs if x.array is None))
        alone = Subgraph((layer,), inputs, (layer.output,))
        try:
            translation.translate(alone, self.devices, self.extensions)
        except Refusal as reason:
            return str(reason)
        return None

    def connect(self) -> None:
        library = load()
        if self.float16:
            library.require(
                "NeuronModel_relaxComputationFloat32toFloat16", ", or leave out `float16`"
            )
        if self.devices:
            library.require("NeuronCompilation_createForDevices", ", or leave out `devices`")
        for device in self.devices:
            library.device(device)

    def prepare(self, subgraph: Subgraph, stored: bytes | None) -> Runner:
        # Saved models hold a hash of this tuple, so its form must not change.
        options = (self.devices, self.float16, tuple(self.extensions.items()))
        runner = NeuronRunner(load(), options)
        try:
            if stored is not None and stored.startswith(runner.stamp):
                try:
                    runner.restore(stored)
                    return runner
                except DelegateError as error:
                    runner.close()
                    warnings.warn(
                        f"rebuilding a stored Neuron network that cannot be restored: {error}",
                        RuntimeWarning,
                        stacklevel=2,
                    )
            network = translation.translate(subgraph, self.devices, self.extensions)
            runner.compile(network, self.devices, self.float16, _folder(self.cache))
            return runner
        except BaseException:
            runner.close()
            raise


def _invalid(option: str, expected: str, value: object) -> InputError:
    return InputError(f"the Neuron delegate's {option} must be {expected}, not {value!r}.")


def _name(value: object, what: str) -> str:
    if not isinstance(value, str) or not value or not value.isprintable():
        raise _invalid(what, "a non-empty string without NUL or other control characters", value)
    return str(value)


def _devices(value: object) -> tuple[str, ...]:
    if isinstance(value, str):
        value = (value,)
    if not isinstance(value, Sequence) or isinstance(value, bytes):
        raise _invalid("devices", "a name or a list of names", value)
    names = tuple(_name(each, "device name") for each in value)
    for name in names:
        if names.count(name) > 1:
            raise InputError(f"the Neuron delegate's devices repeat {quoted(name)}. Name it once.")
    return names


def _folder(value: object) -> str | None:
    if value is None:
        return None
    path = os.fsdecode(value) if isinstance(value, str | os.PathLike) else ""
    if not path or "\0" in path:
        raise _invalid("cache", "the path of a folder, or None", value)
    return path


def _extensions(value: object) -> dict[str, tuple[str, ...]]:
    if not isinstance(value, Mapping):
        raise _invalid("extensions", 'a dict from "domain.Name" to (name, vendor, device)', value)
    extensions = {}
    for key, names in value.items():
        operator = _name(key, "extension operator")
        if not all(operator.rpartition(".")):
            raise _invalid("extension operator", 'of the form "domain.Name"', operator)
        what = f"extension {quoted(operator)}"
        if not isinstance(names, Sequence) or isinstance(names, str | bytes) or len(names) != 3:
            raise _invalid(what, "(name, vendor, device)", names)
        extensions[operator] = tuple(
            _name(name, f"{part} for {what}")
            for part, name in zip(("name", "vendor", "device"), names, strict=True)
        )
    # Sorted, so that equal options recognise each other's stored networks.
    return dict(sorted(extensions.items()))


def _threshold(value: object) -> float:
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        with contextlib.suppress(OverflowError):
            if 0 <= float(value) < math.inf:
                return float(value)
    raise _invalid("min_flops_per_byte", "a finite number, 0 or more", value)
