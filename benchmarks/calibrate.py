"""Compares the cost model, `target/costs.py`, with timed kernels.

Each row gives the model's cycles, the measured ones, and their ratio. A cycle is what the peak rate
of multiply-adds implies, so the clock need not be known.
"""

import argparse
import dataclasses
import statistics
from collections.abc import Callable, Iterator

import numpy as np

import tensorkiln as kiln
from tensorkiln import te
from tensorkiln.codegen.llvm.peak import measure_peak
from tensorkiln.target.machines import Target, resolve

RANDOM = np.random.default_rng(0)
Row = tuple[str, float, float]


@dataclasses.dataclass(frozen=True)
class Bench:
    target: Target
    hertz: float

    def cycles(self, x: te.Tensor, y: te.Tensor, schedule=None, threads: int = 1) -> float:
        """Those of all the kernels that make `y` from `x`."""
        kernel = kiln.build([x], y, schedule, target=self.target.name, threads=threads)
        feed = {x.name: RANDOM.uniform(0.5, 1.5, x.shape).astype(x.dtype)}
        runs = [sum(step.seconds for step in kernel.profile(feed)) for _ in range(15)]
        return statistics.median(runs[3:]) * self.hertz


def microkernels(bench: Bench) -> Iterator[Row]:
    """Panels come from the second-level cache, as they do in a model."""
    target, depth, tiles = bench.target, 512, 200
    lanes = target.lanes("float32")
    for rows, vectors in [(1, 4), (2, 2), (2, 4), (3, 4), (4, 3), (6, 2), (8, 2), (8, 3), (6, 4)]:
        if (rows + 1) * vectors >= target.registers + (rows == 1):
            continue
        x = te.placeholder((rows, depth), name="x")
        w = te.constant(RANDOM.random((2, depth, vectors * lanes), "f"))
        k = te.reduce_axis(depth)
        y = te.compute(
            (tiles, rows, vectors * lanes),
            lambda t, i, j, x=x, w=w, k=k: te.sum(x[i, k] * w[t % 2, k, j], axis=k),
        )
        s = te.Schedule(y)
        tile, row, column, k = s[y].axes
        vector, lane = s[y].split(column, lanes)
        s[y].reorder(tile, k, row, vector, lane)
        s[y].unroll(row)
        s[y].unroll(vector)
        s[y].vectorize(lane)
        measured = bench.cycles(x, y, s) / (tiles * depth)
        yield (
            f"a step of a {rows} x {vectors} tile",
            target.costs.microkernel_step(rows, vectors),
            measured,
        )


def repeated(size: int, times: int, term: Callable, bench: Bench) -> float:
    """The cycles of one pass that adds up `term` of each element, in eight vectors at once."""
    width = 8 * bench.target.lanes("float32")
    x, k = te.placeholder((size // width, width), name="x"), te.reduce_axis(size // width)
    # The pass's number is a part of each term, or LLVM would make only one pass.
    y = te.compute((times, width), lambda t, j: te.sum(term(x[k, j] + t.astype("float32")), axis=k))
    s = te.Schedule(y)
    turn, column, k = s[y].axes
    vector, lane = s[y].split(column, width // 8)
    s[y].reorder(turn, k, vector, lane)
    s[y].unroll(vector)
    s[y].vectorize(lane)
    return bench.cycles(x, y, s) / times


def streams(bench: Bench) -> Iterator[Row]:
    costs = bench.target.costs
    levels = {"the second-level cache": costs.l2_bytes // 2}
    levels |= {"the shared cache": costs.shared_cache_bytes // 2, "memory": 2**28}
    for name, size in levels.items():
        measured = repeated(size // 4, max(2**24 // size, 1), lambda x: x, bench)
        yield f"a KB from {name}", costs.stream(1024, size), measured * 1024 / size


def operations(bench: Bench) -> Iterator[Row]:
    size, target = 4096, bench.target
    plain = repeated(size, 50, lambda x: x, bench)
    terms = {name: getattr(te, name) for name in ("exp", "log", "tanh", "erf", "sin", "sqrt")}
    for name, term in (terms | {"div": lambda x: 3 / x}).items():
        measured = (repeated(size, 50, term, bench) - plain) * target.lanes("float32") / size
        yield f"{name} of a vector", target.costs.operation(name), measured


def barriers(bench: Bench) -> Iterator[Row]:
    """Each of many short parallel loops reads what the other thread wrote in the one before."""
    count, size = 40, 2**12
    x = y = te.placeholder((2, size), name="x")
    stages = []
    for _ in range(count):
        stages.append(y := te.compute(x.shape, lambda i, j, y=y: y[1 - i, j] + 1))
    s = te.Schedule(y)
    for stage in stages:
        row, column = s[stage].axes
        s[stage].parallel(row)
        s[stage].vectorize(s[stage].split(column, bench.target.lanes("float32"))[1])
    alone, together = (bench.cycles(x, y, s, threads) / count for threads in (1, 2))
    yield "a parallel loop on two threads", bench.target.costs.barrier, together - alone / 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", help="default: this machine's")
    target = resolve(parser.parse_args().target)
    peak = max(measure_peak(target, 1) for _ in range(3))
    bench = Bench(target, peak / 2 * target.costs.multiply_adds(1))
    print(f"{target.name} at {bench.hertz / 1e9:.2f} GHz")
    ratios = []
    for table in (microkernels, streams, operations, barriers):
        for name, modelled, measured in table(bench):
            ratios.append(measured / modelled)
            print(f"{name:40}{modelled:9.1f}{measured:9.1f}{ratios[-1]:7.2f}", flush=True)
    print(f"measured over modelled: {min(ratios):.2f} to {max(ratios):.2f}")


if __name__ == "__main__":
    main()
