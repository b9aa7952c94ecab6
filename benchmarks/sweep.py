"""Races small models against ONNX Runtime and OpenVINO, and prints a row for each."""

import argparse
import statistics
import sys
import tempfile
from collections.abc import Callable, Collection
from pathlib import Path

import onnx
import peers

import tensorkiln as kiln

# Gives the model of a named case, and an input for it.
Build = Callable[[str], tuple[onnx.ModelProto, peers.Feed]]


def measure(
    name: str, build: Build, folder: Path, options: argparse.Namespace
) -> tuple[float, bool]:
    """Print a case's row. Give its ratio, and whether its result is right."""
    model, feed = build(name)
    onnx.save(model, path := str(folder / f"{name}.onnx"))
    compiled = kiln.compile(path, threads=options.threads, target=options.target)
    calls = {
        "own": lambda: list(compiled.run(feed).values()),
        "onnxruntime": peers.onnxruntime_call(path, feed, options.threads),
    }
    if peers.has_openvino():
        calls["openvino"] = peers.openvino_call(path, feed, options.threads, dynamic=True)
    error = peers.relative_error(calls["own"](), calls["onnxruntime"]())
    times = peers.race(calls, options.rounds, turn_seconds=0.03)
    own, peer = times.pop("own"), min(times.values())
    right = error <= peers.TOLERANCE
    print(
        f"{name:24}{own * 1e3:14.3f}{peer * 1e3:16.3f}{peer / own:7.2f}"
        f"{error:9.1e}{'' if right else '  WRONG'}",
        flush=True,
    )
    return peer / own, right


def main(description: str, cases: Collection[str], build: Build) -> None:
    parser = argparse.ArgumentParser(description=description, epilog=f"Cases: {', '.join(cases)}.")
    parser.add_argument("filters", nargs="*", metavar="TEXT", help="only names that hold one")
    parser.add_argument("--threads", type=int, default=2, help="for all engines (default: 2)")
    parser.add_argument("--rounds", type=int, default=5, help="turns for each engine (default: 5)")
    parser.add_argument("--target", help="tensorkiln's target (default: this machine)")
    options = parser.parse_args()
    if min(options.threads, options.rounds) < 1:
        parser.error("--threads and --rounds must be at least 1")
    names = [name for name in cases if any(text in name for text in options.filters or [""])]
    if not names:
        parser.error("no case has such a name; --help lists them")
    print(f"{'case':24}{'tensorkiln ms':>14}{'faster peer ms':>16}{'ratio':>7}{'error':>9}")
    with tempfile.TemporaryDirectory() as folder:
        ratios, right = zip(*(measure(name, build, Path(folder), options) for name in names))
    print(f"geometric mean {statistics.geometric_mean(ratios):.2f}, worst {min(ratios):.2f}")
    if not all(right):
        sys.exit("error: some results are wrong")
