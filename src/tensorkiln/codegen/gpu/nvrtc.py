"""CUDA C to code for GPUs, through NVRTC. That needs neither a driver nor a device."""

import re
from typing import Any

from tensorkiln.errors import UnsupportedError

# The first serves every GPU of its generation, and its PTX all later ones.
ARCHITECTURES = ("sm_80", "sm_90")


def _library() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise UnsupportedError(
            f'target "cuda" needs NVRTC from the extra `cuda`: pip install ".[cuda]" ({error})'
        ) from None
    return nvrtc


def _compile(source: str, architecture: str) -> tuple[bytes, bytes, str]:
    nvrtc = _library()
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], [])

    def result(part: str) -> bytes:
        content = bytearray(getattr(nvrtc, f"nvrtcGet{part}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{part}")(program, content)
        return bytes(content)

    try:
        flags = [f"--gpu-architecture={architecture}".encode(), b"-w", b"--ptxas-options=-v"]
        [status] = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        log = result("ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            raise UnsupportedError(f"NVRTC cannot compile a kernel for {architecture}: {log}")
        return result("CUBIN"), result("PTX").rstrip(b"\0"), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def spills(log: str) -> dict[str, int]:
    """The bytes of spill stores of each kernel that has any."""
    found = re.findall(r"Function properties for (\w+)\n.*?(\d+) bytes spill stores", log)
    return {name: int(size) for name, size in found if int(size)}


def compile_for(source: str, architecture: str) -> tuple[bytes, bytes, str]:
    """The cubin, the PTX and the assembler's log.

    The assembler may spill to raise occupancy. Such a kernel is compiled again, with launch bounds
    that ask for only one block on a multiprocessor.
    """
    result = _compile(source, architecture)
    if names := spills(result[2]):
        bounds = rf"\) (?=(?:{'|'.join(names)})\()"
        return _compile(re.sub(bounds, ", 1) ", source), architecture)
    return result


def compile_module(source: str) -> dict[str, bytes]:
    results = {name: compile_for(source, name) for name in ARCHITECTURES}
    return {name: x[0] for name, x in results.items()} | {"ptx": results[ARCHITECTURES[0]][1]}
