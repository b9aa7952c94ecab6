"""Random programs under random schedules. TENSORKILN_TEST_SEEDS=N runs more of them.

An accepted schedule must give the unscheduled result. A refused one must break a dependence that
the test finds by itself, by listing every point. `pytest -s` prints the share accepted.
"""

import collections

import pytest

from tests.support.networks import seeds
from tests.support.random_schedules import Trial

SEEDS = seeds(50)
OUTCOMES = collections.Counter()


@pytest.fixture(scope="module", autouse=True)
def report():
    yield
    print(f"\naccepted {OUTCOMES['accepted']} of {OUTCOMES.total()} random schedules")


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("check", [Trial.check_pipeline, Trial.check_recurrence])
def test_a_schedule_is_right_or_breaks_a_dependence(check, seed):
    OUTCOMES[check(Trial(seed))] += 1
