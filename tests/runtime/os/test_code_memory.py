"""Executable memory. Stand-ins for the calls of macOS and Windows check their order."""

import ctypes
import mmap
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import tensorkiln as kiln
from tensorkiln.runtime.image import Image
from tensorkiln.runtime.os import host, macos, windows
from tensorkiln.runtime.os.linux import Linux
from tensorkiln.runtime.os.loader import Library

if sys.platform != "linux":
    pytest.skip("reads /proc", allow_module_level=True)

RETURNS_42 = {"x86_64": "b82a000000 c3", "aarch64": "40058052 c0035fd6"}[host.architecture()]
CODE = bytes.fromhex(RETURNS_42).ljust(32, b"\0")
LIBC = ctypes.CDLL(None)
READ_WRITE, READ_EXECUTE = mmap.PROT_READ | mmap.PROT_WRITE, mmap.PROT_READ | mmap.PROT_EXEC


def call(address):
    return ctypes.CFUNCTYPE(ctypes.c_int)(address)()


def protection(address):
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, rights = line.split()[:2]
        low, high = (int(end, 16) for end in span.split("-"))
        if low <= address < high:
            return rights[:3]
    return None


def protect(address, rights):
    assert not LIBC.mprotect(ctypes.c_void_p(address), ctypes.c_size_t(len(CODE)), rights)


def test_loaded_code_is_not_writable_and_goes_with_its_library():
    library = Library(Image(host.architecture(), CODE, (("f", 0),)), ["f"])
    address = library.address("f")
    assert (call(address), protection(address)) == (42, "r-x")
    del library
    assert protection(address) != "r-x"


def test_a_refusal_of_executable_memory_is_explained():
    system = Linux()
    system.process = SimpleNamespace(mprotect=lambda *_: -1)
    with pytest.raises(kiln.ArtifactError, match=r"no executable memory.*C library"):
        system.map_code(CODE)


class LibSystem:
    """MAP_JIT pages start executable, and a write to them crashes unless the thread has asked."""

    def __init__(self, allows_jit):
        self.allows_jit, self.mprotect, self.calls = allows_jit, LIBC.mprotect, []

    def mmap(self, descriptor, size, flags, rights, real=mmap.mmap):
        if not flags & macos.MAP_JIT:
            return real(descriptor, size, flags, rights)
        if not self.allows_jit:
            raise PermissionError
        pages = real(descriptor, size, flags & ~macos.MAP_JIT, READ_WRITE)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(pages))
        protect(self.address, READ_EXECUTE)
        return pages

    def pthread_jit_write_protect_supported_np(self):
        return 1

    def pthread_jit_write_protect_np(self, is_protected):
        protect(self.address, READ_EXECUTE if is_protected else READ_WRITE)
        self.calls.append(is_protected)

    def sys_icache_invalidate(self, start, size):
        self.calls.append(ctypes.string_at(start, size.value))


@pytest.mark.parametrize("allows_jit", [True, False])
def test_macos_gets_the_calls_that_apple_documents(monkeypatch, allows_jit):
    system = macos.MacOs()
    library = system.process = LibSystem(allows_jit)
    monkeypatch.setattr(mmap, "mmap", library.mmap)
    code = system.map_code(CODE)
    assert library.calls == ([0, 1, CODE] if allows_jit else [CODE])
    assert (call(code.address), protection(code.address)) == (42, "r-x")


class Kernel32:
    def __init__(self):
        self.calls = []

    def VirtualAlloc(self, start, size, kind, rights):
        assert (start, kind, rights) == (None, 0x3000, 0x04)
        self.pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE, READ_WRITE)
        return ctypes.addressof(ctypes.c_char.from_buffer(self.pages))

    def VirtualProtect(self, start, size, rights, previous):
        protect(start, {0x20: READ_EXECUTE}[rights])
        return 1

    def GetCurrentProcess(self):
        return 2**64 - 1

    def FlushInstructionCache(self, process, start, size):
        self.calls.append(ctypes.string_at(start, size))

    def VirtualFree(self, start, size, kind):
        self.calls.append((start, size, kind))


def test_windows_gets_the_calls_that_microsoft_documents(monkeypatch):
    monkeypatch.setattr(windows, "kernel32", library := Kernel32())
    code = windows.Windows().map_code(CODE)
    address = code.address
    assert (call(address), protection(address), library.calls) == (42, "r-x", [CODE])
    del code
    assert library.calls == [CODE, (address, 0, 0x8000)]
