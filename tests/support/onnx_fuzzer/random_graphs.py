"""Random ONNX graphs, compiled once and run at two sets of sizes, against onnx.reference.

    python -m tests.support.onnx_fuzzer.random_graphs FIRST END

runs a range of seeds, each in a process of its own so that a crash is only a failure. A failure
prints its seed and the smallest graph found that still fails.
"""

import ctypes
import dataclasses
import itertools
import multiprocessing
import sys
import traceback

import numpy as np
import onnx
from onnx import helper, numpy_helper

import tensorkiln as kiln
from tensorkiln.frontend.onnx.topology import names_read
from tensorkiln.runtime.os import host
from tests.support.onnx_fuzzer.random_builder import needed
from tests.support.onnx_fuzzer.random_oracle import OPSET
from tests.support.onnx_fuzzer.random_steps import build
from tests.support.saving import saved_programs

_MOST_OUTPUTS, _SHOWN_ELEMENTS, _SECONDS = 4, 16, 120
_M_PERTURB = -6
# One seed in so many is saved and loaded, and also runs its general program by itself.
_SAVED_EVERY = 5


@dataclasses.dataclass(frozen=True)
class Case:
    """Whatever the nodes read and do not make is a constant or an input, with a known value."""

    tensors: dict
    constants: set
    nodes: list
    outputs: list
    target: str
    feeds: tuple = (0, 1)
    is_pinned: bool = False
    is_saved: bool = False

    def model(self):
        nodes = needed(self.nodes, self.outputs)
        made = {name for node in nodes for name in node.output}
        read = dict.fromkeys(
            [*(name for node in nodes for name in names_read(node)), *self.outputs]
        )
        leaves = [self.tensors[name] for name in read if name not in made]
        inputs = [
            x.info([(size[self.feeds[0]],) * 2 for size in x.shape] if self.is_pinned else None)
            for x in leaves
            if x.name not in self.constants
        ]
        weights = [
            numpy_helper.from_array(x.arrays[0], x.name) for x in leaves if x.name in self.constants
        ]
        outputs = [self.tensors[name].info() for name in self.outputs]
        graph = helper.make_graph(nodes, "main", inputs, outputs, weights)
        return helper.make_model(
            graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=10
        )

    def __str__(self):
        model = self.model()
        for weight in model.graph.initializer:
            array = numpy_helper.to_array(weight)
            if array.size > _SHOWN_ELEMENTS:
                weight.ClearField("raw_data")
        lines = [onnx.printer.to_text(model.graph), f"target {self.target}"]
        for feed in self.feeds:
            for info in model.graph.input:
                array = self.tensors[info.name].arrays[feed]
                shown = array.tolist() if array.size <= _SHOWN_ELEMENTS else "..."
                lines.append(f"feed {feed}: {info.name} {list(array.shape)} = {shown}")
        return "\n".join(lines)


def generate(seed):
    g = build(seed)
    made = list(dict.fromkeys(x.name for x in g.pool if x.name.startswith("t")))
    read = {name for node in needed(g.nodes, made) for name in names_read(node)}
    outputs = [name for name in made if name not in read][-_MOST_OUTPUTS:]
    outputs += g.sample(made, min(len(made), g.choice((0, 0, 1, 2))))
    levels = host.levels()
    target = levels[seed // 2 % len(levels) if seed % 2 else -1]
    outputs = list(dict.fromkeys(outputs))
    return Case(g.tensors, g.constants, g.nodes, outputs, target, is_saved=seed % _SAVED_EVERY == 0)


def _difference(got, tensor, feed):
    want = tensor.arrays[feed]
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return f"{got.dtype}{list(got.shape)}, not {want.dtype}{list(want.shape)}"
    is_wrong = got != want
    if tensor.is_float:
        wide = got.astype(np.float64), want.astype(np.float64)
        is_wrong = ~np.isclose(*wide, rtol=0, atol=tensor.tolerance(feed), equal_nan=True)
    if not is_wrong.any():
        return None
    at = tuple(np.argwhere(is_wrong)[0].tolist())
    return (
        f"{got[at]} at {list(at)}, not {want[at]} (within {tensor.tolerance(feed):.1e});"
        f" {is_wrong.sum()} of {want.size} elements differ"
    )


def fault(case):
    """What goes wrong, if anything. Its first word gives the kind."""
    try:
        built = kiln.compile(case.model(), target=case.target, threads=2)
        models = saved_programs(built) if case.is_saved else [built]
        for model, feed in itertools.product(models, case.feeds):
            results = model.run({x.name: case.tensors[x.name].arrays[feed] for x in model.inputs})
            for name, got in results.items():
                if difference := _difference(got, case.tensors[name], feed):
                    return f"wrong: in feed {feed}, {name} is {difference}"
    except Exception as error:
        place = (
            ""
            if isinstance(error, kiln.Error)
            else "".join(traceback.format_tb(error.__traceback__)[-3:])
        )
        return f"{type(error).__name__}: {error}\n{place}".strip()
    return None


def _fault_with_dirty_memory(case):
    """Fresh pages hold zeros, which an element that nothing writes would often get right."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_PERTURB, 1)
    return fault(case)


def isolated_fault(case):
    """As `fault`, for a case that may crash or hang."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=lambda: sender.send(_fault_with_dirty_memory(case)))
    child.start()
    sender.close()
    try:
        return receiver.recv() if receiver.poll(_SECONDS) else f"hang: no end in {_SECONDS} s"
    except EOFError:
        child.join()
        return f"crash: exit status {child.exitcode}"
    finally:
        child.kill()
        child.join()


def _smaller(case):
    """Fewer outputs, earlier outputs, inputs in place of nodes, one feed, and fixed sizes."""
    nodes = needed(case.nodes, case.outputs)
    if len(case.outputs) > 1:
        for name in case.outputs:
            yield dataclasses.replace(case, outputs=[name])
        for name in case.outputs if len(case.outputs) > 2 else ():
            yield dataclasses.replace(case, outputs=[x for x in case.outputs if x != name])
    for node in nodes[:-1]:
        yield dataclasses.replace(case, outputs=list(node.output))
    for node in nodes[-2::-1]:
        yield dataclasses.replace(case, nodes=[other for other in nodes if other is not node])
    if len(case.feeds) > 1:
        yield from (dataclasses.replace(case, feeds=(feed,)) for feed in case.feeds)
    elif not case.is_pinned:
        yield dataclasses.replace(case, is_pinned=True)


def shrink(case, problem, find=fault):
    """A smaller case with the same kind of problem, and that problem."""
    kind = problem.split(":")[0]
    while kind != "hang":
        for smaller in _smaller(case):
            if (found := find(smaller)) and found.split(":")[0] == kind:
                case, problem = smaller, found
                break
        else:
            break
    return case, problem


def report(seed, find=fault):
    """The text of a seed's failure, or None."""
    case = generate(seed)
    if not (problem := find(case)):
        return None
    case, problem = shrink(case, problem, find)
    return f"seed {seed}: {problem}\n{case}\n"


def main(first, end):
    # The children inherit a compiler that is loaded already.
    kiln.compile(onnx.parser.parse_model(_WARM_UP), threads=1)
    failed = []
    for seed in range(first, end):
        if text := report(seed, isolated_fault):
            failed.append(seed)
            print(text, flush=True)
        if (seed + 1) % 100 == 0:
            print(f"done up to seed {seed}", flush=True)
    print(f"{len(failed)} of {end - first} seeds failed", *failed)
    return bool(failed)


_WARM_UP = '<ir_version: 10, opset_import: ["" : 21]> m (float[2] x) => (float[2] y) {y = Exp(x)}'

if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
