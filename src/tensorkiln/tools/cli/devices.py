"""`tensorkiln devices`."""

from collections.abc import Callable

from tensorkiln.errors import DelegateError, Error
from tensorkiln.runtime.delegates.neuron import library
from tensorkiln.runtime.gpu.drivers import open_device
from tensorkiln.runtime.os import host
from tensorkiln.target.machines import resolve
from tensorkiln.tools.cli.terminal import say
from tensorkiln.tools.text import counted


def _cpu() -> str:
    return f"{resolve(None).name}, {counted(host.usable_cpus(), 'thread')}"


def _neuron() -> str:
    found = library.load()
    about = f"version {found.version()} in {found.path}"
    try:
        return f"{about}; devices: {', '.join(found.devices()) or 'none'}"
    except DelegateError as error:
        # The driver can still choose one itself.
        return f"{about}; its devices cannot be listed: {error}"


def _cuda() -> str:
    used = open_device("cuda").name
    from cuda.bindings import driver

    version = driver.cuDriverGetVersion()[1]
    lines = [f"driver for CUDA {version // 1000}.{version % 1000 // 10}; models run on {used}"]
    for number in range(driver.cuDeviceGetCount()[1]):
        name = driver.cuDeviceGetName(256, driver.cuDeviceGet(number)[1])[1] or b"unknown"
        lines.append(f"{number}: " + name.partition(b"\0")[0].decode(errors="replace"))
    return "\n".join(lines)


def _opencl() -> str:
    used = open_device("opencl").name
    import pyopencl

    from tensorkiln.runtime.gpu.opencl import devices_of

    found = [x for platform in pyopencl.get_platforms() for x in devices_of(platform)]
    lines = (
        f"{number}: {x.platform.name}: {x.name.strip()}, driver {x.driver_version}"
        + ("" if x.type & pyopencl.device_type.GPU else " (not a GPU)")
        for number, x in enumerate(found)
    )
    return "\n".join([f"models run on {used}", *lines])


# Each describes what this machine has of a kind, or raises an `Error` that says why it has none.
KINDS: dict[str, Callable[[], str]] = {
    "cpu": _cpu,
    "neuron": _neuron,
    "cuda": _cuda,
    "opencl": _opencl,
}


def show_devices() -> None:
    for kind, describe in KINDS.items():
        try:
            first, *details = describe().split("\n")
        except Error as error:
            first, *details = f"not available: {error}".split("\n")
        say(f"{kind}: {first}")
        for line in details:
            say(f"  {line}")
