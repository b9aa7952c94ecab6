"""Whole models against ONNX Runtime, and against OpenVINO in float32 if it is installed.

A ratio is the peer's time over tensorkiln's, so above 1 tensorkiln is faster. The error is
relative to ONNX Runtime's result. Compile time and peak memory are those of a fresh process that
compiles the model and runs it once; the memory limit is three times the weights plus 400 MB.
Inputs come from MODEL.npz beside MODEL.onnx, and are random if there is none.
"""

import argparse
import math
import multiprocessing
import os
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import onnx
import peers

import tensorkiln as kiln
from tensorkiln.cli.job import prepare
from tensorkiln.frontend.source import Source

MB = 1e6


def read_feed(path: Path) -> peers.Feed:
    saved = path.with_suffix(".npz")
    return prepare(str(path), [str(saved)] if saved.exists() else [], [], 0, None, None).feed


def weight_bytes(path: Path) -> int:
    graph = Source(path).parse().proto.graph
    constants = [a.t for node in graph.node for a in node.attribute if a.HasField("t")]
    return sum(
        math.prod(tensor.dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
        for tensor in (*graph.initializer, *constants)
    )


def compile_for(path: Path, feed: peers.Feed, threads: int, dynamic: bool) -> kiln.Model:
    shapes = None if dynamic else {name: array.shape for name, array in feed.items()}
    return kiln.compile(path, shapes=shapes, threads=threads)


def compile_cost(path: Path, feed: peers.Feed, threads: int, dynamic: bool) -> tuple[float, int]:
    """Seconds to compile, and this process's peak resident bytes."""
    start = time.perf_counter()
    model = compile_for(path, feed, threads, dynamic)
    seconds = time.perf_counter() - start
    model.run(feed)
    # Unlike getrusage's figure, this one does not inherit the parent's peak.
    status = Path("/proc/self/status").read_text()
    return seconds, int(status.split("VmHWM:")[1].split()[0]) * 1024


def measure(path: Path, options: argparse.Namespace) -> tuple[dict[str, float], bool]:
    """Print a model's figures. Give its ratios, and whether its result is right."""
    feed, threads, dynamic = read_feed(path), options.threads, options.dynamic
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        seconds, peak = fresh.submit(compile_cost, path, feed, threads, dynamic).result()
    limit = 3 * weight_bytes(path) + 400 * MB

    model = compile_for(path, feed, threads, dynamic)
    calls = {
        "tensorkiln": lambda: list(model.run(feed).values()),
        "ONNX Runtime": peers.onnxruntime_call(str(path), feed, threads),
    }
    if peers.has_openvino():
        calls["OpenVINO"] = peers.openvino_call(str(path), feed, threads, dynamic)
    error = peers.relative_error(calls["tensorkiln"](), calls["ONNX Runtime"]())
    times = peers.race(calls, options.rounds, turn_seconds=0.25)
    own = times.pop("tensorkiln")
    if len(times) > 1:
        times["the faster peer"] = min(times.values())

    right = error <= peers.TOLERANCE
    print(f"{path.stem}, {threads} thread(s), {'symbolic' if dynamic else 'pinned'} sizes")
    print(f"  {'tensorkiln':16}{own * 1e3:9.2f} ms  error {error:.1e}{'' if right else '  WRONG'}")
    for name, peer in times.items():
        print(f"  {name:16}{peer * 1e3:9.2f} ms  ratio {peer / own:.2f}")
    print(
        f"  compiled in {seconds:.1f} s; peak memory {peak / MB:.0f} MB,"
        f" {'under' if peak <= limit else 'OVER'} the limit of {limit / MB:.0f} MB",
        flush=True,
    )
    return {name: peer / own for name, peer in times.items()}, right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL.onnx")
    parser.add_argument("--threads", type=int, default=1, help="for every engine (default: 1)")
    parser.add_argument("--dynamic", action="store_true", help="leave symbolic sizes symbolic")
    parser.add_argument("--rounds", type=int, default=7, help="turns for each engine (default: 7)")
    options = parser.parse_args()
    os.environ["TENSORKILN_CACHE"] = "off"
    if min(options.threads, options.rounds) < 1:
        parser.error("--threads and --rounds must be at least 1")
    try:
        ratios, right = zip(*(measure(path, options) for path in options.models))
    except kiln.Error as error:
        sys.exit(f"error: {error}")
    for peer in ratios[0]:
        each = [model[peer] for model in ratios]
        mean = statistics.geometric_mean(each)
        print(f"against {peer}: geometric mean {mean:.2f}, worst {min(each):.2f}")
    if not all(right):
        sys.exit("error: some results are wrong")


if __name__ == "__main__":
    main()
