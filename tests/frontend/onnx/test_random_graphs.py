"""Random ONNX graphs against onnx.reference. TENSORKILN_TEST_SEEDS=N runs more of them."""

import os
import re

import pytest

from tensorkiln.frontend.onnx.registry import CONVERTERS
from tests.support.networks import seeds
from tests.support.onnx_fuzzer import random_graphs

# Sizes that an If decides, an empty reduction, and a choice that every lane makes alike.
RARE_SEEDS = [147, 1033, 3775]


@pytest.mark.parametrize("seed", sorted({*seeds(30), *RARE_SEEDS}))
def test_random_graphs(seed):
    if failure := random_graphs.report(seed):
        pytest.fail(failure, pytrace=False)


def test_a_seed_always_gives_the_same_graph():
    assert random_graphs.generate(3).model() == random_graphs.generate(3).model()


def test_a_fault_is_found_and_shrunk(monkeypatch):
    def has_tanh(seed):
        return "Tanh" in (x.op_type for x in random_graphs.generate(seed).model().graph.node)

    monkeypatch.setitem(CONVERTERS, ("", "Tanh"), CONVERTERS["", "Atan"])
    failure = next(filter(None, map(random_graphs.report, filter(has_tanh, range(100, 200)))))
    assert re.match("seed [0-9]+: wrong", failure)
    [node] = [line for line in failure.splitlines() if line.startswith("   t")]
    assert "= Tanh (" in node


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_crash_is_only_a_failure(monkeypatch):
    monkeypatch.setattr(random_graphs, "fault", lambda case: os._exit(9))
    assert random_graphs.isolated_fault(None) == "crash: exit status 9"
