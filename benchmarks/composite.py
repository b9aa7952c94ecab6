"""Composite kernels against the same operators in eager PyTorch, and under torch.compile.

The corpus is a .jsonl.gz with a {"name": ..., "kernel": DESCRIPTION} on each line. The kernels are
a seeded draw from those whose largest tensor has 2^20 to 2^24 elements.
"""

import argparse
import functools
import gzip
import json
import math
import random
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import peers
import torch

import tensorkiln as kiln
from tensorkiln.frontend.composite.description import Description, OperatorEntry, parse

PLAIN = {
    **{"Add": "add", "Sub": "sub", "Mul": "mul", "RealDiv": "div", "Pow": "pow", "Neg": "neg"},
    **{"Maximum": "maximum", "Minimum": "minimum", "Abs": "abs", "Exp": "exp", "Log": "log"},
    **{"Tanh": "tanh", "Sqrt": "sqrt", "Rsqrt": "rsqrt", "Reciprocal": "reciprocal"},
    **{"Greater": "gt", "GreaterEqual": "ge", "Less": "lt", "LessEqual": "le", "Equal": "eq"},
    **{"IsInf": "isinf", "IsNan": "isnan", "LogicalOr": "logical_or", "Select": "where"},
}


def _axes(step: OperatorEntry) -> list[int]:
    return np.ravel(step.attributes["axis"]).tolist()


def _assign(target: torch.Tensor, value: torch.Tensor, *result: torch.Tensor) -> torch.Tensor:
    target.copy_(value)
    return result[0] if result else value


def torch_step(step: OperatorEntry) -> Callable[..., torch.Tensor]:
    """Raises KeyError for the few operators that this does not translate."""
    shape, dtype = step.result.shape, getattr(torch, step.result.dtype)
    if step.name in PLAIN:
        return getattr(torch, PLAIN[step.name])
    if step.name in ("ReduceSum", "ReduceMax"):
        reduce, axes = torch.sum if step.name == "ReduceSum" else torch.amax, _axes(step)
        return lambda x: reduce(x, axes).reshape(shape)
    order = step.attributes.get("perm")
    return {
        "AddN": lambda *x: functools.reduce(torch.add, x),
        "Cast": lambda x: x.to(dtype),
        "BroadcastTo": lambda x: x.expand(shape),
        "Reshape": lambda x: x.reshape(shape),
        "Transpose": lambda x: x.permute(order),
        "ElemAny": lambda x: x.any().to(dtype).reshape(1),
        "Assign": _assign,
        "InplaceAssign": _assign,
    }[step.name]


def in_torch(kernel: Description) -> Callable[..., tuple[torch.Tensor, ...]]:
    """Its results are contiguous, as ours are. Each intermediate is freed after its last use."""
    constants, program = {}, []
    last_use = {x.name: step.place for step in kernel.steps for x in step.operands}
    kept = [tensor.name for tensor in kernel.outputs]
    for step in kernel.steps:
        for x in (x for x in step.operands if x.value is not None):
            constants[x.place] = torch.tensor(x.value, dtype=getattr(torch, x.dtype))
        names = [x.name if x.value is None else x.place for x in step.operands]
        dead = {name for name in names if last_use.get(name) == step.place and name not in kept}
        program.append((torch_step(step), names, step.result.name, sorted(dead)))
    given = [tensor.name for tensor in kernel.inputs]

    def run(*inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        values = {**constants, **dict(zip(given, inputs))}
        for function, names, result, dead in program:
            values[result] = function(*[values[name] for name in names])
            for name in dead:
                del values[name]
        return tuple(values[name].contiguous() for name in kept)

    return run


def is_candidate(kernel: Description) -> bool:
    tensors = [*kernel.inputs, *(step.result for step in kernel.steps)]
    try:
        list(map(torch_step, kernel.steps))
    except KeyError:
        return False
    is_usual = all(x.dtype != "uint32" for x in tensors)
    return is_usual and 2**20 <= max(math.prod(x.shape) for x in tensors) <= 2**24


def measure(case: dict[str, Any], options: argparse.Namespace) -> list[float]:
    kernel, rng = parse(case["kernel"]), np.random.default_rng(0)
    arrays = [
        rng.random(x.shape) < 0.5
        if x.dtype == "bool"
        else rng.uniform(0.5, 1.5, x.shape).astype(x.dtype)
        for x in kernel.inputs
    ]
    own, eager = kiln.from_composite(case["kernel"], threads=options.threads), in_torch(kernel)
    engines = {"eager": eager}
    if not options.eager_only:
        torch.compiler.reset()
        engines["torch.compile"] = torch.compile(eager)
    calls = {"tensorkiln": functools.partial(own, *(x.copy() for x in arrays))}
    for name, engine in engines.items():
        calls[name] = functools.partial(engine, *(torch.from_numpy(x.copy()) for x in arrays))
    times = peers.race(calls, 3, turn_seconds=0.08)
    print(
        f"{case['name'][:60]:60}", *(f"{k} {x * 1e3:7.2f} ms" for k, x in times.items()), flush=True
    )
    return [times[name] / times["tensorkiln"] for name in engines]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--count", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--eager-only", action="store_true", help="leave torch.compile out")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    with gzip.open(options.corpus, "rt") as lines:
        cases = [case for case in map(json.loads, lines) if is_candidate(parse(case["kernel"]))]
    drawn = random.Random(options.seed).sample(cases, options.count)
    for peer, ratios in zip(("eager", "torch.compile"), zip(*(measure(x, options) for x in drawn))):
        mean = statistics.geometric_mean(ratios)
        print(f"against {peer}: geometric mean {mean:.2f}, worst {min(ratios):.2f}")


if __name__ == "__main__":
    main()
