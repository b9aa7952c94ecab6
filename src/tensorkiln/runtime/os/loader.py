"""Loads an image into this process: maps its code, and fills its table of imports."""

import contextlib
import ctypes
import struct
from collections.abc import Mapping, Sequence
from typing import Any

from tensorkiln.errors import ArtifactError, quoted
from tensorkiln.runtime.image import IMPORT_ADDRESS, IMPORT_BYTES, Image, MachineCode
from tensorkiln.runtime.os import host
from tensorkiln.runtime.os.current import system

# An entry of the table has a jump, and the address that it reads.
_ENTRY = struct.Struct(f"<{IMPORT_ADDRESS}sQ{IMPORT_BYTES - IMPORT_ADDRESS - 8}x")
_JUMPS = {
    "x86_64": bytes.fromhex("ff25 02000000"),  # jmp [rip + 2]
    "aarch64": bytes.fromhex("50000058 00021fd6"),  # ldr x16, . + 8; br x16
}


def address_of(function: Any) -> int:
    """Of a function of ctypes."""
    return ctypes.c_size_t.from_buffer(function).value


def c_function(name: str) -> int | None:
    """The address of a function of the C library or of the system."""
    for library in system.c_libraries():
        with contextlib.suppress(AttributeError):
            return address_of(library[name])
    return None


class Library:
    """Loaded code, which is unmapped when this is dropped.

    The code must export the `symbols`. Its imports are the `functions`, or else the C library's.
    """

    def __init__(
        self, code: MachineCode, symbols: Sequence[str], functions: Mapping[str, int] = {}
    ) -> None:
        image = _linked(code, symbols)
        if image.architecture != host.architecture():
            raise ArtifactError(
                f"the code is for {quoted(image.architecture)}, which this machine"
                f" ({host.describe()}) cannot run"
            )
        self._exports = dict(image.exports)
        if absent := [name for name in symbols if name not in self._exports]:
            raise ArtifactError(f"the code lacks {quoted(absent[0])}; compile the model again")
        table = []
        for name in image.imports:
            address = functions.get(name) or c_function(name)
            if address is None:
                raise ArtifactError(f"the code calls {quoted(name)}, which this system lacks")
            table.append(_ENTRY.pack(_JUMPS[image.architecture], address))
        self._mapped = system.map_code(b"".join([image.content, *table]))

    def address(self, symbol: str) -> int:
        return self._mapped.address + self._exports[symbol]


def _linked(code: MachineCode, symbols: Sequence[str]) -> Image:
    if isinstance(code, Image):
        return code
    from tensorkiln.runtime.linking.linker import link_image

    try:
        return link_image(code.objects, symbols)
    except ValueError as error:
        raise ArtifactError(f"cannot link the code: {error}; compile the model again") from None
