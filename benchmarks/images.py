"""Convolutions over images: memory at dynamic sizes, and the cost of the test for outliers."""

import argparse
import concurrent.futures
import functools
import itertools
import multiprocessing
import os
import resource
import statistics
import time
import timeit

import numpy as np
import onnx
import peers

import tensorkiln as kiln
from tensorkiln.frontend.onnx.importer import import_onnx
from tensorkiln.frontend.onnx.source import Source
from tensorkiln.ir.rewrite import map_bodies
from tensorkiln.passes import outliers
from tensorkiln.passes.keys import inputs_of
from tensorkiln.pipeline import driver
from tensorkiln.pipeline.stage_passes import rewriting
from tensorkiln.target.machines import resolve

CHANNELS = (3, 64, 64, 64, 3)
FRAMES = [(1, 1080, 1920), (1, 64, 30_000), (32, 224, 224)]
# The channels and the side of an image.
LAYERS = [(32, 112), (64, 56), (128, 28), (256, 14), (64, 224)]
COPIES, SECONDS = 4, 4


def convolutions(*channels: int) -> bytes:
    """3 x 3 convolutions with ReLU, between two pointwise ones."""
    numbers, lines, weights = np.random.default_rng(0), [], []
    for n, (narrow, wide) in enumerate(itertools.pairwise(channels)):
        side = 3 if 0 < n < len(channels) - 2 else 1
        array = numbers.standard_normal((wide, narrow, side, side), "f") / (side * narrow**0.5)
        weights.append(onnx.numpy_helper.from_array(array, f"w{n}"))
        lines.append(f"t{n} = Conv<pads={[side // 2] * 4}>(x{n}, w{n})  x{n + 1} = Relu(t{n})")
    signature = f"(float[n,{channels[0]},h,w] x0) => (float[n,{channels[-1]},h,w] x{len(lines)})"
    text = f'<ir_version: 9, opset_import: ["" : 17]> images {signature} {{ {" ".join(lines)} }}'
    model = onnx.parser.parse_model(text)
    model.graph.initializer.extend(weights)
    return model.SerializeToString()


def image(count: int, height: int, width: int) -> peers.Feed:
    return {"x0": np.random.default_rng(0).standard_normal((count, 3, height, width), "f")}


def peak_megabytes(is_ours: bool, frame: tuple[int, int, int], threads: int) -> float:
    model, feed = convolutions(*CHANNELS), image(*frame)
    if is_ours:
        call = functools.partial(kiln.compile(model, threads=threads).run, feed)
    else:
        call = peers.onnxruntime_call(model, feed, threads)
    call()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def show_memory(frame: tuple[int, int, int], threads: int) -> None:
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context, max_tasks_per_child=1) as fresh:
        ours, theirs = (
            fresh.submit(peak_megabytes, is_ours, frame, threads).result()
            for is_ours in (True, False)
        )
    print(f"{frame!s:17}{threads:3} threads: {ours:5.0f} MB, {ours / theirs:.2f} of ONNX Runtime's")


def without_test(tensor):
    """A stage's body that no longer reads the verdict on its tile, if it did."""
    body = {tensor: tensor.body}
    tests = list(filter(outliers.is_test, inputs_of(body)))
    return outliers.without_tests(body, tests)[tensor] if tests else tensor.body


def show_cost_of_outliers(channels: int, side: int, threads: int) -> None:
    model, feed = convolutions(3, *[channels] * 5, 3), image(1, side, side)

    def build(has_test: bool) -> kiln.Model:
        graph = import_onnx(Source(model), {"x0": feed["x0"].shape})
        compilation = driver.from_graph(graph, [resolve(None)]).run("winograd")
        if not has_test:
            rewriting(lambda stored: map_bodies(stored, without_test))(compilation)
        return kiln.Model(compilation.run().artifact, threads)

    # Where its memory happens to lie moves a model's time by more than the test costs.
    tested, untested = ([build(has_test) for _ in range(COPIES)] for has_test in (True, False))

    def seconds(compiled: kiln.Model) -> float:
        return timeit.repeat(lambda: compiled.run(feed), number=1, repeat=2)[-1]

    # Call by call, since the host's noise is larger than the difference too.
    ratios, end = [], time.monotonic() + SECONDS
    while time.monotonic() < end:
        ratios += [seconds(a) / seconds(b) for a, b in zip(tested, untested)]
    cost = statistics.median(ratios) - 1
    print(f"{channels:3} x {side:3} x {side:3}, {threads} threads: the test costs {cost:+.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["memory", "outliers"])
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    options = parser.parse_args()
    os.environ["TENSORKILN_CACHE"] = "off"
    for threads in options.threads:
        if options.measure == "memory":
            for frame in FRAMES:
                show_memory(frame, threads)
        else:
            for layer in LAYERS:
                show_cost_of_outliers(*layer, threads)


if __name__ == "__main__":
    main()
