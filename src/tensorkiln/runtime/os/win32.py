"""Windows' libraries, with the types of the functions that we call."""

import ctypes
import sys
from ctypes import c_size_t, c_void_p, c_wchar_p
from ctypes import c_uint32 as dword
from typing import Any

INVALID_HANDLE = c_void_p(-1).value
_BOOL = ctypes.c_int


def _library(name: str, **functions: tuple[Any, ...]) -> Any:
    """Each function has its result's type, and then its parameters'."""
    if sys.platform != "win32":
        return None
    library = ctypes.WinDLL(name, use_last_error=True)
    for function, (result, *parameters) in functions.items():
        declared = getattr(library, function)
        declared.restype, declared.argtypes = result, parameters
    return library


kernel32 = _library(
    "kernel32",
    CloseHandle=(_BOOL, c_void_p),
    CreateDirectoryW=(_BOOL, c_wchar_p, c_void_p),
    CreateFileW=(c_void_p, c_wchar_p, dword, dword, c_void_p, dword, dword, c_void_p),
    FlushInstructionCache=(_BOOL, c_void_p, c_void_p, c_size_t),
    FreeLibrary=(_BOOL, c_void_p),
    GetActiveProcessorCount=(dword, ctypes.c_uint16),
    GetCurrentProcess=(c_void_p,),
    GetFileInformationByHandleEx=(_BOOL, c_void_p, ctypes.c_int, c_void_p, dword),
    GetLogicalProcessorInformation=(_BOOL, c_void_p, c_void_p),
    GetModuleFileNameW=(dword, c_void_p, c_wchar_p, dword),
    GetProcessAffinityMask=(_BOOL, c_void_p, c_void_p, c_void_p),
    LocalFree=(c_void_p, c_void_p),
    LockFileEx=(_BOOL, c_void_p, dword, dword, dword, dword, c_void_p),
    QueryInformationJobObject=(_BOOL, c_void_p, ctypes.c_int, c_void_p, dword, c_void_p),
    VirtualAlloc=(c_void_p, c_void_p, c_size_t, dword, dword),
    VirtualFree=(_BOOL, c_void_p, c_size_t, dword),
    VirtualProtect=(_BOOL, c_void_p, c_size_t, dword, c_void_p),
    VirtualQuery=(c_size_t, c_void_p, c_void_p, c_size_t),
)
advapi32 = _library(
    "advapi32",
    ConvertSecurityDescriptorToStringSecurityDescriptorW=(
        *(_BOOL, c_void_p, dword, dword, c_void_p, c_void_p),
    ),
    ConvertSidToStringSidW=(_BOOL, c_void_p, c_void_p),
    ConvertStringSecurityDescriptorToSecurityDescriptorW=(
        *(_BOOL, c_wchar_p, dword, c_void_p, c_void_p),
    ),
    GetFileSecurityW=(_BOOL, c_wchar_p, dword, c_void_p, dword, c_void_p),
    GetTokenInformation=(_BOOL, c_void_p, ctypes.c_int, c_void_p, dword, c_void_p),
    OpenProcessToken=(_BOOL, c_void_p, dword, c_void_p),
)
ucrtbase = _library("ucrtbase", _aligned_free=(None, c_void_p))
# It has `__chkstk`, which probes the stack for a large frame.
ntdll = _library("ntdll")


def last_error() -> OSError:
    if sys.platform == "win32":
        return ctypes.WinError(ctypes.get_last_error())
    raise NotImplementedError


def check(succeeded: int) -> None:
    if not succeeded:
        raise last_error()
