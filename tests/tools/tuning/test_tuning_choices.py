"""Whatever a search may choose must be right. TENSORKILN_TEST_SEEDS=N tries more settings."""

import random

import numpy as np
import pytest

import tensorkiln as kiln
from tensorkiln.options.tuning_log import setting
from tensorkiln.runtime.model import Model
from tests.support import networks
from tests.support.compiling import compilation_of, decisions_of
from tests.support.faulty_trials import dense
from tests.support.networks import parse, seeds, weights


def bottleneck():
    text = """(float[n,16,h,w] x) => (float[n,32,h,w] y, float[n,32] means) {
        wide = Conv(x, expand)
        spread = Conv<group=96, pads=[1,1,1,1]>(wide, each)
        narrow = Conv(spread, project)
        y = Conv<pads=[1,1,1,1]>(narrow, dense)
        means = ReduceMean<keepdims=0>(y, places)
    }"""
    shapes = {"expand": (96, 16, 1, 1), "each": (96, 1, 3, 3), "project": (32, 96, 1, 1)}
    return parse(text, **weights(**shapes, dense=(32, 32, 3, 3)), places=np.int64([2, 3]))


CASES = [
    (bottleneck, lambda: weights(x=(1, 16, 56, 56))),
    (networks.transformer, lambda: networks.tokens(2, 60)),
    (networks.convolutional, lambda: weights(image=(2, 3, 37, 30))),
]


def at_random(decisions, choose):
    return {
        key: setting({x: choose.choice(y) for x, y in own.offered.items() if choose.random() < 0.7})
        for key, own in decisions.items()
    }


@pytest.mark.parametrize("seed", seeds(3))
def test_any_choices_give_the_same_result(seed):
    (model, feed), choose = (make() for make in CASES[seed % 3]), random.Random(seed)
    shapes = None if seed % 2 else {name: x.shape for name, x in feed.items()}
    # The rewrites decide which kernels there are, so a second round chooses for those.
    tuned = at_random(decisions_of(model, shapes), choose)
    tuned = at_random(decisions_of(model, shapes, tuple(tuned.items())), choose) | tuned
    chosen = Model(compilation_of(model, shapes, tuned=tuple(tuned.items())).run().artifact, 2)
    default = kiln.compile(model, shapes)
    assert chosen._artifact.variants[0].code != default._artifact.variants[0].code
    for got, want in zip(chosen.run(feed).values(), default.run(feed).values()):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4 * np.abs(want).max())


def test_what_is_offered():
    decisions = decisions_of(bottleneck(), {"x": (1, 16, 56, 56)})
    names = {name.rpartition(".")[2] for own in decisions.values() for name in own.offered}
    assert {"winograd", "chained", "tile", "block", "unroll", "tasks"} <= names


@pytest.mark.parametrize("width", [28, 55, 112])
def test_a_shallow_tile_stays_within_a_line(width):
    text = """(float[1,3,h,w] x) => (float[1,32,a,b] y) {
        shallow = Conv<strides=[2,2]>(x, stem)
        y = Conv(shallow, mix)
    }"""
    model = parse(text, **weights(stem=(32, 3, 2, 2), mix=(32, 32, 1, 1)))
    decisions = decisions_of(model, {"x": (1, 3, 60, 2 * width)}, level="x86-64-v3")
    tile = next(own.offered["tile"][0] for own in decisions.values() if "tile" in own.offered)
    height = int(tile.partition("x")[0])
    assert height > 1 and width % height == 0


def test_a_key_follows_structure_and_not_names():
    def keys(*arguments):
        return set(decisions_of(dense(*arguments)))

    assert keys(96) == keys(96, "other") != keys(97)
    assert keys("batch") == keys("rows") != keys(96)


def test_a_choice_that_is_not_offered_is_not_taken():
    [key] = decisions_of(dense())
    decisions = decisions_of(dense(), tuned=((key, (("tile", "99x9x9"), ("unroll", 8))),))
    assert decisions[key].taken == {"unroll": 8}
