"""`tensorkiln devices`."""

from collections.abc import Callable

from tensorkiln.cli.terminal import counted, say
from tensorkiln.errors import DelegateError, Error
from tensorkiln.neuron import library
from tensorkiln.runtime import host
from tensorkiln.target import resolve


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


# Each describes what this machine has of a kind, or raises an `Error` that says why it has none.
KINDS: dict[str, Callable[[], str]] = {"cpu": _cpu, "neuron": _neuron}


def show_devices() -> None:
    for kind, describe in KINDS.items():
        try:
            first, *details = describe().split("\n")
        except Error as error:
            first, *details = f"not available: {error}".split("\n")
        say(f"{kind}: {first}")
        for line in details:
            say(f"  {line}")
