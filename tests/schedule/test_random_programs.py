"""Random programs under automatic schedules. TENSORKILN_TEST_SEEDS=N runs more of them."""

import pytest

import tensorkiln as kiln
from tensorkiln.runtime.os import host
from tests.support.networks import seeds
from tests.support.programs import Program

SEEDS = seeds(60)


@pytest.mark.parametrize("seed", SEEDS)
def test_automatic_schedules(seed):
    target = host.levels()[seed // 2 % len(host.levels())]
    Program(seed).check(lambda i, o: kiln.build(i, o, target=target, threads=2))


@pytest.mark.parametrize("seed", SEEDS[::3])
def test_replayed_automatic_schedules(seed):
    Program(seed + 10_000, 4).check(lambda i, o: kiln.build(i, o, kiln.auto_schedule(o), threads=2))
