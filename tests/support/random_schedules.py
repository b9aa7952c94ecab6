"""Random schedules, and the means to tell by listing points whether one breaks a dependence."""

import itertools
import random
import re

import numpy as np

import tensorkiln as kiln
from tensorkiln import te
from tests.support.programs import Program


class Loops:
    """Reshapes a stage's loops at random, and follows where each point goes, with numpy."""

    def __init__(self, stage, choose):
        self.stage, self.choose, self.moves, self.marks = stage, choose, [], {}

    def scramble(self, count, longest_skew):
        stage, choose = self.stage, self.choose
        for _ in range(count if stage.axes else 0):
            axes = stage.axes
            a, b = choose.randrange(len(axes)), choose.randrange(len(axes))
            name = choose.choice(
                ["split", "split", "fuse", "reorder", "reorder", "skew", "reverse"]
            )
            if name == "split":
                factor = choose.choice([2, 3, 4, 16])
                self.split(a, factor, choose.choice(["guard", "guard", "peel"]))
            elif name == "fuse" and a:
                stage.fuse(axes[a - 1], axes[a])
                self.moves.append((name, a - 1, None))
            elif name == "reorder":
                self.reorder(choose.sample(range(len(axes)), len(axes)))
            elif name == "skew" and a != b and axes[a].extent.high <= longest_skew:
                factor = choose.choice([1, 1, 2, -1])
                stage.skew(axes[a], axes[b], factor)
                self.moves.append((name, b, (a, factor)))
            elif name == "reverse" and choose.random() < 0.5:
                stage.reverse(axes[a])
                self.moves.append((name, a, None))
        self.mark_all()

    def split(self, place, factor, tail):
        self.stage.split(self.stage.axes[place], factor, tail=tail)
        self.moves.append(("split", place, factor))

    def reorder(self, order):
        self.stage.reorder(*(self.stage.axes[n] for n in order))
        self.moves.append(("reorder", 0, order))

    def mark_all(self):
        for place in range(len(self.stage.axes)):
            self.mark(place)

    def mark(self, place):
        axis = self.stage.axes[place]
        mark = self.choose.choice([None] * 5 + ["parallel", "vectorize", "unroll", "partition"])
        if mark and (mark != "unroll" or not 4 < axis.extent.high < 600):
            getattr(self.stage, mark)(axis)
            self.marks[place] = mark

    def marked(self, *prefixes):
        return [place for place, mark in self.marks.items() if mark.startswith(prefixes)]

    def times(self, shape):
        """For each point of a box, in row-major order, the step of each loop."""
        loops = [(grid.ravel(), size) for grid, size in zip(np.indices(shape), shape)]
        for name, place, detail in self.moves:
            value, size = loops[place]
            if name == "split":
                loops[place : place + 1] = (
                    (value // detail, -(-size // detail)),
                    (value % detail, detail),
                )
            elif name == "fuse":
                inner, count = loops.pop(place + 1)
                loops[place] = (value * count + inner, size * count)
            elif name == "reorder":
                loops = [loops[n] for n in detail]
            elif name == "skew":
                (along, count), factor = loops[detail[0]], detail[1]
                shift = factor * along - min(0, factor * (count - 1))
                loops[place] = (value + shift, size + abs(factor) * (count - 1))
            else:
                loops[place] = (size - 1 - value, size)
        return np.stack([value for value, _ in loops], 1)

    def breaks(self, shape, first, second):
        """Whether some of these pairs of points, by their row-major numbers, run out of order."""
        times = self.times(shape)
        gaps = times[np.array(second, int)] - times[np.array(first, int)]
        deciding = np.argmax(gaps != 0, 1)
        at_once = np.isin(deciding, self.marked("parallel", "vectorize", "block", "thread"))
        return bool(np.any(at_once | (gaps[np.arange(len(gaps)), deciding] < 0)))

    def shares_an_accumulator(self, shape, kept):
        """Whether two steps of a parallel loop go to one element."""
        times, elements = self.times(shape), np.indices(shape).reshape(len(shape), -1)[:kept].T
        threads = ["thread"] * self.stage.has_mixed_loops  # otherwise they combine their parts
        for place in self.marked("parallel", "block", *threads):
            counts = [
                len(np.unique(np.hstack([elements, times[:, :n], 0 * times[:, :1]]), axis=0))
                for n in (place, place + 1)
            ]
            if counts[0] < counts[1]:
                return True
        return False


def sizes_in(message):
    return {name: int(size) for name, size in re.findall(r"(\w+) is (\d+)", message)}


def concrete(axes, sizes):
    names = {"min": min, "max": max, **sizes}
    return [eval(repr(axis.extent), names) for axis in axes]


def is_inside(reader, host, place, hosts):
    """Whether a stage runs within a loop of another."""
    while reader is not host and reader in hosts:
        reader, depth = hosts[reader]
        if reader is host:
            return depth >= place
    return reader is host


class Recurrence:
    """Each element mixes an input with a few elements that some order puts before it."""

    def __init__(self, choose):
        rank = choose.choice([1, 2, 2, 2, 3])
        self.shape = [choose.choice([2, 5, 9, 19, 37][: 8 - 2 * rank + 1]) for _ in range(rank)]
        self.weights = [
            choose.choice([-1, 1, 1, 1]) * 5**n for n in choose.sample(range(rank), rank)
        ]
        earlier = [
            d
            for d in itertools.product([-2, -1, 0, 0, 1], repeat=rank)
            if np.dot(d, self.weights) < 0
        ]
        self.offsets = choose.sample(earlier, min(choose.randint(1, 3), len(earlier)))
        sizes = [
            te.var(f"n{n}") if choose.random() < 0.3 else size for n, size in enumerate(self.shape)
        ]
        self.input = te.placeholder(sizes, "int32", "X")

        def element(own, *at):
            value = self.input[at]
            for offset in self.offsets:
                source = tuple(i + d for i, d in zip(at, offset))
                inside = True
                for i, size in zip(source, sizes):
                    inside = inside & (i >= 0) & (i < size)
                value = value * 3 + te.where(inside, own[source], 1)
            return value

        self.table = te.recurrence(sizes, element, "int32", "T")
        self.end = choose.randrange(rank)
        self.is_last = self.weights[self.end] > 0
        last = sizes[self.end] - 1 if self.is_last else 0
        self.edge = te.compute(
            sizes[: self.end] + sizes[self.end + 1 :],
            lambda *at: self.table(*at[: self.end], last, *at[self.end :]),
            "edge",
        )

    def sources(self, shape, at):
        shifted = (tuple(i + d for i, d in zip(at, offset)) for offset in self.offsets)
        return [x if all(0 <= i < size for i, size in zip(x, shape)) else None for x in shifted]

    def expected(self, x):
        table = {}
        for at in sorted(
            np.ndindex(x.shape), key=lambda at: sum(i * w for i, w in zip(at, self.weights))
        ):
            value = int(x[at])
            for source in self.sources(x.shape, at):
                value = (value * 3 + (1 if source is None else table[source])) % 2**32
            table[at] = value
        return (
            np.array([table[at] for at in np.ndindex(x.shape)], "uint32")
            .view("int32")
            .reshape(x.shape)
        )

    def dependences(self, shape):
        pairs = [
            (s, at) for at in np.ndindex(*shape) for s in self.sources(shape, at) if s is not None
        ]
        return [[np.ravel_multi_index(pair[side], shape) for pair in pairs] for side in (0, 1)]


class Trial:
    """One seed on the CPU. Another target overrides the choices that come before the checks."""

    shaper, scopes = Loops, ("local", "global")

    def __init__(self, seed):
        self.seed, self.choose, self.loops, self.hosts = seed, random.Random(seed), {}, {}

    def stage_more(self, schedule):
        pass

    def stage_input(self, schedule, stage):
        pass

    def attaches(self, stage):
        return self.choose.random() < 0.6

    def place(self, stage, host):
        return self.choose.randrange(len(host.axes))

    def build(self, inputs, outputs, schedule):
        return kiln.build(inputs, outputs, schedule, threads=2)

    def passes_a_limit(self, message):
        return False

    def check_unscheduled(self, source, output, x, expected):
        np.testing.assert_array_equal(self.build([source], output, None)(x), expected)

    def check_pipeline(self):
        seed, choose = self.seed, self.choose
        program = Program(seed + 20_000, 3)
        schedule = te.Schedule([pair.tensor for pair in program.outputs])
        for stage in schedule.stages:
            chance = choose.random()
            if chance < 0.2 and stage.tensor not in schedule.outputs:
                stage.inline()
            elif chance > 0.9:
                schedule.cache_write(stage, choose.choice(self.scopes))
            elif chance > 0.8 and stage.inputs:
                schedule.cache_read(choose.choice(stage.inputs), stage)
            elif chance > 0.55 and stage.reduced_loops:
                schedule.rfactor(stage, choose.choice(stage.split(stage.reduced_loops[0], 5)))
        self.stage_more(schedule)
        stages = schedule.live_stages()
        loops = self.loops = {stage: self.shaper(stage, choose) for stage in stages}
        hosts, misplaced = self.hosts, False
        for stage in stages:
            loops[stage].scramble(choose.randrange(5), 2**50 if seed % 4 == 1 else 70)
            if stage.tensor not in schedule.outputs and stage.tensor.axes and choose.random() < 0.3:
                stage.layout(lambda *at: (at[-1] // 3, *at[-2::-1], at[-1] % 3))
        for stage in reversed(stages):
            if stage.axes and stage.inputs and seed % 5 == 0:
                stage.prefetch(stage.inputs[0], stage.axes[seed // 5 % len(stage.axes)])
            readers = [other for other in stages if stage.tensor in other.inputs]
            if (
                readers
                and readers[0].axes
                and stage.tensor not in schedule.outputs
                and self.attaches(stage)
            ):
                host, place = hosts[stage] = readers[0], self.place(stage, readers[0])
                stage.compute_at(host, host.axes[place])
                misplaced |= not all(is_inside(reader, host, place, hosts) for reader in readers)
                is_in_reduction = host.has_mixed_loops or any(
                    x in host.reduced_loops for x in host.axes[: place + 1]
                )
                misplaced |= (
                    is_in_reduction
                    and re.search(rf"\b{stage.tensor.name}\[", repr(host.body)) is not None
                )
        pasted = te.Schedule(schedule.outputs)
        exec(str(schedule), {"s": pasted, "te": te})
        try:
            program.check(lambda inputs, outputs: self.build(inputs, outputs, pasted))
        except kiln.ScheduleError as error:
            given = {f"n{size}": size for size in program.symbolic}
            larger = {name: max(size, 2) for name, size in given.items()}
            assert (
                misplaced
                or self.passes_a_limit(str(error))
                or any(
                    own.shares_an_accumulator(concrete(stage.roots, sizes), len(stage.tensor.axes))
                    for stage, own in loops.items()
                    if stage.reduction and f'"{stage.tensor.name}"' in str(error)
                    for sizes in (given, larger, larger | sizes_in(str(error)))
                )
            ), error
            return "refused"
        return "accepted"

    def check_recurrence(self):
        seed, choose = self.seed, self.choose
        recurrence = Recurrence(choose)
        x = np.random.default_rng(seed).integers(-9, 9, recurrence.shape, "int32")
        table = recurrence.expected(x)
        edge = table.take(-recurrence.is_last, recurrence.end)
        output, expected = choose.choice([(recurrence.table, table), (recurrence.edge, edge)])
        self.check_unscheduled(recurrence.input, output, x, expected)
        schedule = te.Schedule(output)
        loops = self.shaper(schedule[recurrence.table], choose)
        self.loops[loops.stage] = loops
        if choose.random() < 0.7:  # start from a legal order
            order = np.argsort(np.abs(recurrence.weights))[::-1].tolist()
            for place in np.flatnonzero(np.array(recurrence.weights) < 0):
                loops.stage.reverse(loops.stage.axes[place])
                loops.moves.append(("reverse", place, None))
            loops.reorder(order)
        loops.scramble(choose.randrange(4), 2**50)
        self.stage_input(schedule, loops.stage)
        try:
            kernel = self.build([recurrence.input], output, schedule)
        except kiln.ScheduleError as error:
            if self.passes_a_limit(str(error)):
                return "refused"
            assert re.search(r'loop \w+ of "T".*T\[.*\] reads T\[', str(error))
            named = sizes_in(str(error))
            trials = [
                {f"n{n}": size + more for n, size in enumerate(recurrence.shape)}
                for more in (0, 1, 2, 17)
            ]
            shapes = [concrete(loops.stage.roots, sizes) for sizes in (trials[0] | named, *trials)]
            assert any(loops.breaks(shape, *recurrence.dependences(shape)) for shape in shapes), (
                error
            )
            return "refused"
        np.testing.assert_array_equal(kernel(x), expected)
        return "accepted"
