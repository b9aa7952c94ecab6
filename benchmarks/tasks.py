"""How a model's kernels would be split among more threads than this machine has.

Nothing is run: the tasks are counted in the loops. The bound is the speed-up that the split allows
if time goes by arithmetic and all the tasks of a kernel are equally long.
"""

import argparse
import math
from pathlib import Path

from models import read_feed

from tensorkiln.frontend.onnx.importer import import_onnx
from tensorkiln.frontend.onnx.source import Source
from tensorkiln.lowering.kernel.passes import count_tasks
from tensorkiln.lowering.program.steps import KernelCall
from tensorkiln.pipeline.driver import from_graph
from tensorkiln.target.machines import resolve

LARGE_FLOPS = 50e6


def split(path: Path, threads: int) -> list[tuple[str, int, int]]:
    """Each step's kernel, operations and tasks."""
    shapes = {name: array.shape for name, array in read_feed(path).items()}
    graph = import_onnx(Source(path), shapes, None)
    [plan] = from_graph(graph, [resolve(None)]).run("lower").lowered.values()
    kernels = (step for step in plan.steps if isinstance(step, KernelCall))
    return [(x.function.name, x.flops.low, count_tasks(x.function, threads).low) for x in kernels]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL.onnx")
    parser.add_argument("--threads", type=int, default=64)
    parser.add_argument("--kernels", action="store_true", help="list every kernel")
    options = parser.parse_args()
    for path in options.models:
        steps = split(path, options.threads)
        longest = sum(flops * math.ceil(n / options.threads) / n for _, flops, n in steps)
        large = [tasks for _, flops, tasks in steps if flops >= LARGE_FLOPS]
        print(
            f"{path.stem}: {len(steps)} steps; the {len(large)} of {LARGE_FLOPS / 1e6:.0f} MFLOP"
            f" or more have at least {min(large, default='-')} tasks;"
            f" bound {sum(flops for _, flops, _ in steps) / longest:.0f} of {options.threads}"
        )
        for name, flops, tasks in dict.fromkeys(steps) if options.kernels else ():
            print(f"  {name:16}{flops / 1e6:10.1f} MFLOP{tasks:7} tasks")


if __name__ == "__main__":
    main()
