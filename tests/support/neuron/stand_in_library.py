"""Builds and controls the strict stand-in for MediaTek's Neuron Adapter library."""

import ctypes
import hashlib
import itertools
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).parent / "stand_in"
FLAGS = ["-std=c11", "-O2", "-Wall", "-Wextra", "-Werror", "-fPIC", "-fvisibility=hidden"]
VARIANTS = {
    "full": [],
    "old": ["-DOLD_VERSION"],
    "core": ["-DCORE_ONLY"],
    "no-store": ["-DNO_STORE"],
}


def build(directory: Path, variant: str = "full", compiler: str = "cc") -> Path:
    """Compiles one variant, reusing what `directory` holds. `compiler` may include flags."""
    defines = VARIANTS[variant]
    command = [*shlex.split(compiler), *FLAGS]
    digest = hashlib.sha256(repr(command).encode())
    for source in sorted(SOURCES.glob("*.[ch]")):
        digest.update(source.read_bytes())
    folder = directory.absolute() / f"stand-in-{digest.hexdigest()[:8]}"
    folder.mkdir(parents=True, exist_ok=True)

    def make(name: str, *arguments: str | Path) -> Path:
        target = folder / name
        if not target.exists():
            done = subprocess.run(
                [*command, *arguments, "-o", target], capture_output=True, text=True
            )
            if done.returncode:
                raise RuntimeError(f"cannot build the stand-in's {name}:\n{done.stderr}")
        return target

    def compile_source(source: Path) -> Path:
        if source.name == "api.c":
            return make(f"api-{variant}.o", "-c", source, *defines)
        return make(f"{source.stem}.o", "-c", source)

    with ThreadPoolExecutor(4) as pool:
        objects = list(pool.map(compile_source, sorted(SOURCES.glob("*.c"))))
    return make(f"libneuron_{variant}.so", "-shared", *objects, "-pthread", "-lm")


class StandIn:
    """The controls of one built stand-in, shared with whoever else loads the same path."""

    def __init__(self, path: Path) -> None:
        self.path = Path(path)
        self._library = ctypes.CDLL(str(path))
        self._library.StandIn_violation.restype = ctypes.c_char_p
        self._library.StandIn_device.restype = ctypes.c_char_p

    def reset(self) -> None:
        """Forgets everything recorded or arranged, except the handles that are live."""
        self._library.StandIn_reset()

    def live_handles(self) -> int:
        return self._library.StandIn_liveHandles()

    def calls(self, name: str) -> int:
        """How often the C function was called, failed calls included."""
        return self._library.StandIn_calls(self._known(name))

    def compilations(self) -> int:
        """How many networks were really compiled: cache hits and restores do not count."""
        return self._library.StandIn_compilations()

    def violations(self) -> list[str]:
        """One line for each misuse. Injected faults and refusals are not the caller's doing."""
        return self._strings(self._library.StandIn_violation)

    def fail(self, name: str, code: int = 5, after: int = 0, times: int | None = None) -> None:
        """Lets `after` more calls through, then returns `code`, `times` times or for ever."""
        if name.endswith("_free"):
            raise ValueError(f"{name} returns nothing, so it cannot fail")
        self._library.StandIn_fail(self._known(name), code, after, -1 if times is None else times)

    def refuse(self, operation_code: int) -> None:
        """Reports the operation as unsupported, and fails to compile models that have it."""
        self._library.StandIn_refuse(int(operation_code))

    def set_store_version(self, n: int) -> None:
        """Rejects networks stored or cached under another version. The version starts as 1."""
        self._library.StandIn_setStoreVersion(n)

    def operations(self) -> list[int]:
        """The codes of the last finished model, in the order added; -1 for an extension."""
        count = self._library.StandIn_operationCount()
        return [self._library.StandIn_operation(index) for index in range(count)]

    def last_devices(self) -> list[str]:
        """The devices named for the last compilation created; none if the library chose."""
        return self._strings(self._library.StandIn_device)

    def relaxed(self) -> bool:
        """Whether the last finished model allowed float16 arithmetic."""
        return bool(self._library.StandIn_relaxed())

    @staticmethod
    def _known(name: str) -> bytes:
        # A misspelt name would count no calls and inject nothing, and its test would pass.
        if f" {name}(" not in (SOURCES / "api.c").read_text() or not name.startswith("Neuron"):
            raise ValueError(f"{name} is not an entry point")
        return name.encode()

    @staticmethod
    def _strings(getter) -> list[str]:
        found = itertools.takewhile(bool, map(getter, itertools.count()))
        return [text.decode(errors="replace") for text in found]
