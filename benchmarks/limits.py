"""How near one core comes to the machine's limits: in products, and in the cost of a call.

Each product is one of a chain whose weights together overflow every cache, so they come cold.
"""

import argparse
import statistics

import numpy as np
import peers
from onnx import TensorProto, helper

import tensorkiln as kiln
from tensorkiln import te
from tensorkiln.codegen.llvm.peak import measure_peak
from tensorkiln.runtime.os import host
from tensorkiln.target.machines import resolve

COLD_BYTES = 200e6
# Rows, and the two widths that the chain goes back and forth between.
SHAPES = [(128, 768, 3072), (197, 768, 768), (49, 512, 2048), (512, 1024, 1024), (1, 1024, 4096)]


def product(x, weights):
    w, k = te.constant(weights), te.reduce_axis(len(weights))
    return te.compute((x.shape[0], w.shape[1]), lambda i, j: te.sum(x[i, k] * w[k, j], axis=k))


def show_products(rows: int, narrow: int, wide: int, target: str) -> None:
    numbers = np.random.default_rng(0)
    x = y = te.placeholder((rows, narrow), name="x")
    for _ in range(round(COLD_BYTES / (8 * narrow * wide))):
        for shape in ((narrow, wide), (wide, narrow)):
            y = product(y, numbers.standard_normal(shape, "f") / np.float32(shape[0] ** 0.5))
    chain = kiln.build([x], y, target=target, threads=1)
    feed, rates, shares = {"x": numbers.standard_normal((rows, narrow), "f")}, [], []
    for _ in range(7):
        steps = chain.profile(feed)
        rates.append(statistics.median(step.flops / step.seconds for step in steps))
        shares.append(rates[-1] / measure_peak(resolve(target), 1))
    rate = statistics.median(rates)
    print(
        f"{target:11}{rows:4} x {narrow:4} x {wide:4}{rate / 1e9:7.1f} GFLOP/s"
        f"{statistics.median(shares):5.0%} of peak; weights at {2 * rate / rows / 1e9:.1f} GB/s",
        flush=True,
    )


def show_overhead() -> None:
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, (1, 8)) for name in "xy")
    graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "tiny", [x], [y])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    compiled, feed = kiln.compile(model), {"x": np.ones((1, 8), "f")}
    calls = {
        "tensorkiln": lambda: compiled.run(feed),
        "ONNX Runtime": peers.onnxruntime_call(model.SerializeToString(), feed, 1),
    }
    for name, seconds in peers.race(calls, 7, turn_seconds=0.05).items():
        print(f"a call of a tiny model: {name} {seconds * 1e6:.1f} microseconds")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", default=host.levels()[-2:], metavar="TARGET")
    for target in parser.parse_args().targets:
        for shape in SHAPES:
            show_products(*shape, target)
    show_overhead()


if __name__ == "__main__":
    main()
