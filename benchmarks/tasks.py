"""How a model's work and data would be split among any number of threads.

Nothing is run. Each thread gets the range of each parallel loop that the pool gives it before any
stealing, and keeps every cache line that it has touched until another thread writes it. A Loop's
body counts once, a test of data passes, and a size that data decides has its estimate.

moved     bytes that a thread reads and another wrote
claimed   bytes that a thread writes while another holds them
weights   bytes of weights that the busiest thread reads, added up from barrier to barrier
balance   the mean thread's stores over the busiest one's, likewise
"""

import argparse
import dataclasses
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from footprints import THREAD_STRIDE, Footprint, Values, evaluate, expanded, footprint
from models import read_feed

from tensorkiln.frontend.onnx.source import Source
from tensorkiln.ir import bounds, index, loops
from tensorkiln.ir import program as ir
from tensorkiln.ir.expr import SPATIAL, THREADS, Axis, Expr
from tensorkiln.ir.loops import Buffer, For, Statement
from tensorkiln.ir.tensor import loads
from tensorkiln.lowering.program.regions import SLICES_PER_THREAD
from tensorkiln.lowering.program.teams import team_size
from tensorkiln.runtime.abi import CACHE_LINE
from tensorkiln.runtime.artifact import Array
from tensorkiln.specialize.recipe import Recipe
from tensorkiln.target.machines import Target, resolve

_HEADER = "{:22}{:>9}{:>9}{:>11}{:>12}{:>12}{:>9}"
_ROW = "{:22}{:9}{:9}{:11.2f}{:12.2f}{:12.2f}{:9.0%}"
_COLUMNS = ("steps", "barriers", "moved MB", "claimed MB", "weights MB", "balance")
_ONCE = Axis("once", index.ONE, SPATIAL)
# A buffer's block of memory, and its first cache line there.
_Places = dict[Buffer, tuple[Hashable, int]]


class _Nest(NamedTuple):
    """A loop of so many `steps`, as it runs once."""

    loop: For
    values: Values
    places: _Places
    steps: int
    team: int


@dataclasses.dataclass
class Totals:
    """`work` is that of all threads, and `longest` that of the busiest between two barriers."""

    steps: int = 0
    barriers: int = 0
    moved: int = 0
    claimed: int = 0
    weights: int = 0
    work: float = 0
    longest: float = 0

    def row(self, name: str, threads: int) -> str:
        sizes = (x / 1e6 for x in (self.moved, self.claimed, self.weights))
        balance = self.work / (threads * self.longest) if self.longest else 1
        return _ROW.format(name, self.steps, self.barriers, *sizes, balance)


class Caches:
    """Which threads hold each line of a block of memory, and whether any has written it."""

    def __init__(self, threads: int) -> None:
        self.held, self.is_written = np.zeros((0, threads), bool), np.zeros(0, bool)

    def _include(self, lines: Array) -> None:
        if (more := lines.max(initial=0) + 1 - len(self.held)) > 0:
            self.held = np.pad(self.held, [(0, more), (0, 0)])
            self.is_written = np.pad(self.is_written, (0, more))

    def read(self, threads: Array, lines: Array) -> int:
        """Gives the bytes that come from another thread."""
        self._include(lines)
        count = np.count_nonzero(self.is_written[lines] & ~self.held[lines, threads])
        self.held[lines, threads] = True
        return int(count) * CACHE_LINE

    def write(self, threads: Array, lines: Array) -> int:
        """Gives the bytes that are taken from other threads."""
        self._include(lines)
        count = np.count_nonzero(self.held[lines].sum(1) > self.held[lines, threads])
        self.held[lines] = False
        self.held[lines, threads] = self.is_written[lines] = True
        return int(count) * CACHE_LINE


def owners(count: int, team: int) -> Array:
    """The thread of each step of a loop, as in `codegen/llvm/pool.py`."""
    return np.arange(count) * min(team, count) // max(count, 1)


class Split:
    """Follows a program for the shapes of its inputs. `kernels` has the totals of each."""

    def __init__(self, target: Target, threads: int, shapes: Sequence[Sequence[int]]) -> None:
        self.target, self.threads, self.shapes = target, threads, shapes
        self.kernels: dict[str, Totals] = defaultdict(Totals)
        self._values: dict[Expr, Any] = {THREADS: threads}
        self._memory: dict[Hashable, Caches] = defaultdict(lambda: Caches(threads))
        self._footprints: dict[Hashable, Footprint] = {}

    def follow(self, instructions: Sequence[ir.Instruction]) -> None:
        for instruction in instructions:
            match instruction:
                case ir.Bind(variable, value):
                    self._values[variable] = self._bound(value, bounds.estimate(variable))
                case ir.Branch(condition, then, otherwise):
                    self.follow(then if self._bound(condition, 1) else otherwise)
                case ir.Repeat(_, body):
                    self.follow(body)
                case ir.Invoke():
                    self._invoke(instruction)
                case ir.Region(calls, grains):
                    self._region(calls, grains)

    def _bound(self, value: Expr, estimate: int) -> Any:
        values = dict(self._values)
        for load in loads(value):
            if not isinstance(load.source, ir.Argument) or not load.source.is_shape:
                return estimate
            values[load] = self.shapes[load.source.position][load.indices[0].low]
        return evaluate(value, values)

    def _place(self, address: ir.Address, offset: int = 0) -> tuple[Hashable, int]:
        if address.space in (ir.INPUT, ir.OUTPUT):
            return (address.space, address.place), 0
        start = int(evaluate(address.place, self._values)) + offset
        return (address.space, address.number), start // CACHE_LINE

    def _call(self, call: ir.Invoke) -> Iterator[_Nest]:
        places = dict(zip(call.function.buffers, map(self._place, call.buffers)))
        sizes = {x: self._values[x] for x in (THREADS, *call.function.variables)}
        for loop, values, team in self._nests(call.function.body, sizes, places, call.scratch):
            count = max(int(evaluate(index.sub(loop.extent, loop.start), values)), 0)
            yield _Nest(loop, values, places, count, min(team, count))

    def _invoke(self, call: ir.Invoke) -> None:
        totals = self.kernels[call.function.name]
        totals.steps += 1
        for nest in self._call(call):
            self._count(totals, [(nest, owners(nest.steps, nest.team))], nest.team > 1)

    def _region(self, calls: Sequence[ir.Invoke], grains: Sequence[int]) -> None:
        """As in `codegen/llvm/regions.py`."""
        nests = [nest for call in calls for nest in self._call(call)]
        team = min(1 + sum(nest.team - 1 for nest in nests), self.threads)
        lengths = [-(-nest.steps // max(grain, 1)) for nest, grain in zip(nests, grains)]
        is_uneven = any(
            grain > 1 and length < SLICES_PER_THREAD * nest.team
            for nest, grain, length in zip(nests, grains, lengths)
        )
        if team < 2 or is_uneven:
            self.follow(calls)
            return
        shares = []
        for turn, (nest, grain, length) in enumerate(zip(nests, grains, lengths)):
            phase = 0 if grain else turn * team // len(nests)
            cuts = (np.arange(1, team) * length + phase) // team * max(grain, 1)
            shares.append((nest, np.searchsorted(cuts, np.arange(nest.steps), side="right")))
        totals = self.kernels[f"{calls[0].function.name} + {len(calls) - 1}"]
        totals.steps += len(calls)
        self._count(totals, shares, has_barrier=True)

    def _nests(
        self, statement: Statement, values: Values, places: _Places, scratch: ir.Address
    ) -> Iterator[tuple[For, Values, int]]:
        """Each parallel loop with its team, and what is between them as loops of one step."""
        match statement:
            case For(kind=loops.PARALLEL):
                team = evaluate(team_size(statement, self.target.costs), values)
                yield statement, values, int(team)
            case _ if all(x.kind != loops.PARALLEL for x in loops.find(statement, For)):
                yield For(_ONCE, index.ONE, loops.SERIAL, statement), values, 1
            case For(axis, extent, _, body, start):
                for step in range(int(evaluate(start, values)), int(evaluate(extent, values))):
                    yield from self._nests(body, {**values, axis: step}, places, scratch)
            case loops.If(condition, then, otherwise):
                taken = then if condition.reads or evaluate(condition, values) else otherwise
                yield from self._nests(taken, values, places, scratch)
            case loops.Allocate(buffer, body, offset):
                start = None if offset is None else int(evaluate(offset, values))
                places[buffer] = (buffer, 0) if start is None else self._place(scratch, start)
                yield from self._nests(body, values, places, scratch)
            case _:
                for inner in loops.inner_statements(statement):
                    yield from self._nests(inner, values, places, scratch)

    def _footprint(self, nest: _Nest, threads: Array) -> Footprint:
        key = nest.loop.body, tuple(map(int, nest.values.values())), threads.tobytes()
        if key not in self._footprints:
            found = footprint(nest.loop, nest.values, nest.places, threads, self.threads)
            self._footprints[key] = found
        return self._footprints[key]

    def _count(
        self, totals: Totals, shares: Sequence[tuple[_Nest, Array]], has_barrier: bool
    ) -> None:
        """Adds what happens between two barriers: some loops, with the thread of each step."""
        weights, work = np.zeros(self.threads), np.zeros(self.threads)
        for nest, split in shares:
            found, places = self._footprint(nest, split), nest.places
            work += found.work
            for buffer, (starts, ends) in found.reads.items():
                block, first = places[buffer]
                if block == (ir.WEIGHTS, 0):
                    weights += np.bincount(starts // THREAD_STRIDE, ends - starts, self.threads)
                elif buffer not in found.writes:
                    threads, lines = np.divmod(expanded(starts, ends), THREAD_STRIDE)
                    totals.moved += self._memory[block].read(threads, first + lines)
            for buffer, runs in found.writes.items():
                block, first = places[buffer]
                threads, lines = np.divmod(expanded(*runs), THREAD_STRIDE)
                totals.claimed += self._memory[block].write(threads, first + lines)
        totals.barriers += has_barrier
        totals.weights += int(weights.max()) * CACHE_LINE
        totals.work += work.sum()
        totals.longest += work.max()


def _sum(parts: Sequence[Totals]) -> Totals:
    return Totals(*map(sum, zip(*map(dataclasses.astuple, parts))))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL.onnx")
    parser.add_argument("--threads", type=int, nargs="+", default=[16])
    parser.add_argument("--target", help="default: this machine")
    parser.add_argument("--pin", action="store_true", help="compile for the inputs' shapes")
    parser.add_argument("--kernels", action="store_true", help="list every kernel")
    options = parser.parse_args()
    target = resolve(options.target)
    print(_HEADER.format("model, threads", *_COLUMNS))
    for path in options.models:
        shapes = {name: array.shape for name, array in read_feed(path).items()}
        recipe = Recipe(Source(path), None, [target], shapes=shapes if options.pin else None)
        compilation = recipe.compilation().run("drop_barriers")
        given = [shapes[x.name] for x in compilation.interface.inputs]
        for threads in options.threads:
            split = Split(target, threads, given)
            split.follow(compilation.programs[target].instructions)
            print(_sum([*split.kernels.values()]).row(f"{path.stem}, {threads}", threads))
            for name, totals in split.kernels.items() if options.kernels else ():
                print(totals.row(f"  {name}", threads))


if __name__ == "__main__":
    main()
