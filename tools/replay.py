"""Records the code that the compiler generates, to show that a refactoring leaves it unchanged.

    python tools/replay.py record before --models zoo/*.onnx --tests tests/schedule
    python tools/replay.py record after --models zoo/*.onnx --tests tests/schedule
    python tools/replay.py compare before after

A recording is a folder with one file for each case: its LLVM IR and CUDA C, with the names of
functions replaced by numbers. A model's file also has a hash of its packed weights.
"""

import argparse
import contextlib
import difflib
import hashlib
import itertools
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from unittest import mock

os.environ["TENSORKILN_CACHE"] = "off"

import llvmlite.binding as llvm
import pytest
from cuda.bindings import nvrtc

import tensorkiln as kiln
from tensorkiln.runtime import abi
from tensorkiln.runtime.artifact import Artifact

TARGETS = ("x86-64-v4-bf16", "cuda")
SHOWN_LINES = 30
# A function that a module defines, a kernel that it calls, or a CUDA kernel.
OWN_NAME = re.compile(
    r"^define [^@]*@([\w.-]+)|^declare void @([a-z_]+\d*\.(?:x86|aarch|cuda|opencl)[\w-]*)\("
    r"|__global__ .* (\w+)\(",
    re.MULTILINE,
)


def anonymous(source: str) -> str:
    """Numbers the names that a module gives to its functions."""
    numbers = {"".join(names): f"function{n}" for n, names in enumerate(OWN_NAME.findall(source))}
    return re.sub(r"\w[\w.-]*", lambda word: numbers.get(word[0], word[0]), source)


@contextlib.contextmanager
def recording(path: Path, compiles: bool) -> Iterator[list[str]]:
    """Writes all that is handed to LLVM and NVRTC meanwhile. They get it if it `compiles`."""
    sources: list[str] = []
    parse, create = llvm.parse_assembly, nvrtc.nvrtcCreateProgram

    def parse_assembly(source: str, *rest: object) -> object:
        # The thread pool is compiled once in a process, so it belongs to no case.
        if f"define void @{abi.POOL_LAUNCH}(" in source:
            return parse(source, *rest)
        sources.append(anonymous(source))
        return parse(source if compiles else "", *rest)

    def create_program(source: bytes, *rest: object) -> object:
        sources.append(anonymous(source.decode()))
        return create(source if compiles else b"", *rest)

    with (
        mock.patch.object(llvm, "parse_assembly", parse_assembly),
        mock.patch.object(nvrtc, "nvrtcCreateProgram", create_program),
    ):
        yield sources
    if sources:
        # Modules are compiled on several threads, in any order.
        path.write_text("\n".join(sorted(set(sources))))


def record_model(model: Path, target: str, folder: Path) -> None:
    with (
        recording(folder / f"{model.stem}.{target}", compiles=False) as sources,
        mock.patch.object(Artifact, "variant_for_host", return_value=None),  # nothing is loaded
    ):
        weights = kiln.compile(model, target=target, threads=1)._artifact.weights
        sources.append(f"; weights {hashlib.sha256(weights.data).hexdigest()}")


class TestRecorder:
    """A pytest plugin. A case is named after its test alone, so that test files may move."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Iterator[None]:
        digest = hashlib.sha256(item.name.encode()).hexdigest()[:8]
        with recording(self.folder / f"{item.name.partition('[')[0]}.{digest}", compiles=True):
            return (yield)


def record(
    folder: Path, models: Sequence[Path], targets: Sequence[str], tests: Sequence[str]
) -> int:
    folder.mkdir(parents=True)
    for model, target in itertools.product(models, targets):
        print(model.stem, target, flush=True)
        record_model(model, target, folder)
    return pytest.main(["--quiet", *tests], [TestRecorder(folder)]) if tests else 0


def compare(before: Path, after: Path) -> int:
    """The second recording may hold only some of the first one's cases."""
    names = sorted(path.name for path in after.iterdir() if (before / path.name).exists())
    changed = 0
    for name in names:
        old, new = ((folder / name).read_text().splitlines() for folder in (before, after))
        if old != new:
            changed += 1
            lines = difflib.unified_diff(old, new, f"{before / name}", f"{after / name}", n=1)
            print(*(line.rstrip() for line in itertools.islice(lines, SHOWN_LINES)), sep="\n")
    totals = [len(list(folder.iterdir())) for folder in (before, after)]
    print(
        f"{changed} of {len(names)} cases differ; the recordings hold {totals[0]} and {totals[1]}"
    )
    return 1 if changed or not names else 0


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    recorder = commands.add_parser("record")
    recorder.add_argument("folder", type=Path, help="a new folder")
    recorder.add_argument("--models", type=Path, nargs="+", default=[], help="ONNX files")
    recorder.add_argument("--targets", nargs="+", default=TARGETS, help="for the models")
    recorder.add_argument("--tests", nargs="+", default=[], help="test files or folders")
    comparer = commands.add_parser("compare")
    comparer.add_argument("before", type=Path)
    comparer.add_argument("after", type=Path)
    arguments = vars(parser.parse_args())
    return record(**arguments) if arguments.pop("command") == "record" else compare(**arguments)


if __name__ == "__main__":
    sys.exit(main())
