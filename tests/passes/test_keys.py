"""Tuning keys are a stored format. `released_keys.jsonl` has those of the first release."""

import dataclasses
from pathlib import Path

import pytest

from tensorkiln import te
from tensorkiln.options import tuning_log
from tensorkiln.passes.keys import structure_key
from tests.support.compiling import compilation_of
from tests.support.networks import parse, weights

RECORDS = tuning_log.read(Path(__file__).parent / "released_keys.jsonl")
TARGET = "x86-64-v3"


def sample():
    """Each output has kernels of another kind."""
    text = """(int64[n] ids, float[2,48,32] q, float[2,32,48] k, float[1,64,56,56] image,
               float[1,16,h,w] open_image, float[b,32,h,w] large_image)
        => (float[n,96] rows, float[2,48,32] mixed, float[1,64,56,56] winograd,
            float[1,16,i,j] projected, float[b,32,h,w] strips) {
        embedded = Gather(table, ids)
        product = MatMul(embedded, dense)
        rows = Softmax(product)
        scores = MatMul(q, k)
        shares = Softmax(scores)
        mixed = MatMul(shares, q)
        fast = Conv<pads=[1,1,1,1]>(image, square)
        inner = Relu(fast)
        last = Conv<pads=[1,1,1,1]>(inner, square)
        winograd = Relu(last)
        half = Conv<strides=[2,2]>(open_image, first)
        wide = Conv(half, expand)
        spread = Conv<group=96, pads=[1,1,1,1]>(wide, each)
        projected = Conv(spread, project)
        strips = Conv<pads=[1,1,1,1]>(large_image, narrow)
    }"""
    filters = {"square": (64, 64, 3, 3), "each": (96, 1, 3, 3), "narrow": (32, 32, 3, 3)}
    filters |= {"first": (16, 16, 2, 2), "expand": (96, 16, 1, 1), "project": (16, 96, 1, 1)}
    return parse(text, **weights(table=(50, 64), dense=(64, 96), **filters))


def decisions_with(records, last_pass):
    tuned = tuple((x.key, x.choices) for x in records)
    return compilation_of(sample(), None, TARGET, tuned).run(last_pass).decisions[TARGET]


def in_effect(choices, wanted):
    return all(choices.taken.get(name, choices.offered[name][0]) == x for name, x in wanted)


def records_of(*names):
    return [x for x in RECORDS if x.choices[0][0] in names]


def test_every_released_record_of_a_kernel_takes_effect():
    records = [x for x in RECORDS if x not in records_of("winograd", "chained")]
    # The last tile is the default, which would pass with no effect, so its key gets another.
    [(_, released_tile)] = records[-1].choices
    records[-1] = dataclasses.replace(records[-1], choices=(("tile", "4x2x8"),))
    decisions = decisions_with(records, "schedule")
    # The last three were kernels of their own, and are now the first stages of a strip.
    *kernels, columns, tiles, products = records
    assert [x for x in kernels if not in_effect(decisions[x.key], x.choices)] == []
    [strips] = [x for x in decisions.values() if "2.streamed" in x.offered]
    for prefix, record in (("", columns), ("1.", tiles), ("2.", products)):
        assert in_effect(strips, [(prefix + name, x) for name, x in record.choices])
    assert strips.taken["2.tile"] == "4x2x8" and released_tile in strips.offered["2.tile"]


@pytest.mark.parametrize(("name", "count"), [("winograd", 2), ("chained", 4)])
def test_every_released_record_of_a_rewrite_takes_effect(name, count):
    records = records_of(name)
    decisions = decisions_with(records, "chain_groups")
    assert len(records) == count
    assert all(decisions[x.key].taken == dict(x.choices) for x in records)


def test_sizes_and_literals_are_spelt_as_released():
    n, m = te.var("n"), te.var("m")
    long = te.maximum(n * m - 3 * n + 1000, (m + 1000) // 7) + te.minimum(n % 5, 2 * m - 1000)
    sizes = [long, long // 3 + long % 7 * n, te.where(n < m, n, 2 * m), te.where(n == m, 1, m)]
    literals = [te.var("x", dtype) * 0.1 + 1e20 for dtype in ("float32", "float64")]
    assert (
        structure_key([x.node for x in (*sizes, *literals)]) == "f4e808e1b50a4efe7b3b25c9aed3e4ed"
    )
