"""Random programs against numpy. TENSORKILN_TEST_SEEDS=N runs more of them."""

import contextlib
import os
import random

import pytest
from programs import Program

import tensorkiln as kiln
from tensorkiln import te
from tensorkiln.runtime import host

SEEDS = range(int(os.environ.get("TENSORKILN_TEST_SEEDS", "120")))


@pytest.mark.parametrize("seed", SEEDS)
def test_automatic_schedules(seed):
    target = host.levels()[seed // 2 % len(host.levels())]
    Program(seed).check(lambda i, o: kiln.build(i, o, target=target, threads=2))


@pytest.mark.parametrize("seed", SEEDS[::3])
def test_replayed_automatic_schedules(seed):
    Program(seed + 10_000, 4).check(lambda i, o: kiln.build(i, o, kiln.auto_schedule(o), threads=2))


def scrambled(outputs, choose):
    schedule = te.Schedule(outputs)
    stages = list(schedule.stages)
    for stage in stages:
        if stage.tensor not in schedule.outputs and choose.random() < 0.25:
            stage.inline()
    stages = schedule.live_stages()
    for stage in stages:
        for _ in range(choose.randrange(5) if stage.axes else 0):
            place = choose.randrange(len(stage.axes))
            with contextlib.suppress(kiln.ScheduleError):
                match choose.randrange(3):
                    case 0:
                        tail = choose.choice(["guard", "guard", "peel"])
                        stage.split(stage.axes[place], choose.choice([2, 3, 4, 16]), tail=tail)
                    case 1:
                        stage.fuse(stage.axes[place - 1], stage.axes[place])
                    case 2:
                        stage.reorder(*choose.sample(stage.axes, len(stage.axes)))
        for axis in stage.axes:
            mark = choose.choice(
                [None, None, stage.parallel, stage.vectorize, stage.unroll, stage.partition]
            )
            if mark and (mark != stage.unroll or axis.extent.high <= 4):
                with contextlib.suppress(kiln.ScheduleError):
                    mark(axis)
    for stage in stages:
        readers = [other for other in stages if stage.tensor in other.inputs and other.axes]
        if readers and stage.tensor not in schedule.outputs and choose.random() < 0.6:
            stage.compute_at(readers[0], choose.choice(readers[0].axes))
    return schedule


@pytest.mark.parametrize("seed", SEEDS)
def test_random_schedules(seed):
    """Some random schedules are refused. The first that is not must give numpy's result."""
    choose = random.Random(seed)

    def build(inputs, outputs):
        for _ in range(50):
            with contextlib.suppress(kiln.ScheduleError):
                return kiln.build(inputs, outputs, scrambled(outputs, choose), threads=2)
        raise AssertionError("every schedule was refused")

    Program(seed + 20_000, 3).check(build)
