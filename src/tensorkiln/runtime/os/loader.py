"""Links object code into this process."""

import ctypes
import os
from collections.abc import Mapping, Sequence

import llvmlite.binding as llvm

from tensorkiln.errors import ArtifactError

# A child that is forked while another thread is inside LLVM would wait for its lock for ever.
_lock = llvm.ffi.lib._lock._lock
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


class Library:
    """Loaded code. It has a JIT of its own, so that dropping it frees all of its memory."""

    def __init__(
        self,
        objects: Sequence[bytes],
        symbols: Sequence[str],
        imports: Mapping[str, ctypes.c_void_p] | None = None,
    ) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        builder = llvm.JITLibraryBuilder().add_current_process()
        self._imports = imports or {}
        for symbol, pointer in self._imports.items():
            builder.import_symbol(symbol, ctypes.addressof(pointer))
        for code in objects:
            builder.add_object_img(code)
        for symbol in symbols:
            builder.export_symbol(symbol)
        try:
            self._jit = llvm.create_lljit_compiler(use_jit_link=True)
            self._linked = builder.link(self._jit, "tensorkiln")
        except RuntimeError as error:
            raise ArtifactError(f"cannot load the compiled code: {error}") from None

    def address(self, symbol: str) -> int:
        return int(self._linked[symbol])
