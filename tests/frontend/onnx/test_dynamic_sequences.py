"""Sequences that loops and branches change, at any length on one compilation."""

import numpy as np
import pytest

import tensorkiln as kiln
from tensorkiln import ir
from tests.support.onnx_models import assert_same, compiled, imported, model, noise

CONSTANTS = {"zero": 0, "one": 1, "two": 2, "back": -1, "first": [0], "yes": True, "nought": 0.0}
ROW = "row = Gather(x, i)"
# The first i rows, as columns.
PREFIX = "end = Unsqueeze(i, first) rows = Slice(x, first, end) prefix = Transpose(rows)"
STACK = "y = ConcatFromSequence<axis=0, new_axis=1>(all)"


def loop(step, after, start="SequenceEmpty()", ends="n, yes", outputs="y", kind="float"):
    """A loop over the rows of `x`, whose step turns the sequence `old` into `new`."""
    condition = "" if "again =" in step else "again = Identity(go)"
    text = f"""({kind}[?,4] x) => ({outputs}) {{
        shape = Shape(x)
        n = Gather(shape, zero)
        start = {start}
        all = Loop({ends}, start) <body = step (int64 i, bool go, seq({kind}[]) old)
                => (bool again, seq({kind}[]) new) {{ {step} {condition} }}>
        {after}
    }}"""
    return model(text, **CONSTANTS)


@pytest.fixture
def saved(tmp_path):
    """One compilation, which cannot make another."""

    def save(proto):
        compiled(proto).save(tmp_path / "m.kiln")
        return kiln.load(tmp_path / "m.kiln", threads=1)

    return save


def test_appending_serves_every_length(saved):
    proto = loop(f"{ROW} new = SequenceInsert(old, row)", STACK)
    run = saved(proto)
    for x in (noise(600, 4), noise(1, 4), noise(500_000, 4), noise(3, 4)):
        assert_same([run(x)], [x])
    with pytest.raises(kiln.InputError, match=r'"ConcatFromSequence:y".*sequence is empty'):
        run(noise(0, 4))
    graph = imported(proto)
    assert ir.structural_equal(ir.load_json(ir.save_json(graph)), graph)
    assert imported(proto, {"x": (30, 4)}).outputs["y"].shape == (30, 4)


def test_tensors_of_differing_lengths(saved):
    step = f"{PREFIX} half = SequenceInsert(old, prefix) new = SequenceInsert(half, whole)"
    after = """y = ConcatFromSequence<axis=-1>(all)
        length = SequenceLength(all)
        middle = Div(length, two)
        z = SequenceAt(all, middle)"""
    start = "SequenceConstruct(whole) whole = Transpose(x)"
    run = saved(loop(step, after, start, outputs="y, length, z"))
    for x in (noise(40, 4), noise(0, 4), noise(1, 4), noise(3, 4)):
        items = [x.T, *(part.T for i in range(len(x)) for part in (x[:i], x))]
        assert_same(run(x), [np.concatenate(items, 1), len(items), items[len(items) // 2]])


@pytest.mark.parametrize("options", ["axis=0", "axis=1, new_axis=1"])
def test_sizes_that_must_agree_are_checked(saved, options):
    after = f"y = ConcatFromSequence<{options}>(all)"
    run = saved(loop(f"{PREFIX} new = SequenceInsert(old, prefix)", after))
    with pytest.raises(kiln.InputError, match="sizes of axis 1 must be equal, but are 0 and 2"):
        run(noise(3, 4))


def test_appending_under_an_if_what_the_last_tensor_decides(saved):
    step = f"""{ROW}
        lead = Gather(row, zero)
        wanted = Greater(lead, nought)
        new = If(wanted) <
            then_branch = yes () => (seq(float[]) longer) {{
                last = SequenceAt(old, back)
                next = Max(last, row)
                longer = SequenceInsert(old, next) }},
            else_branch = no () => (seq(float[]) same) {{ same = Identity(old) }}>"""
    run = saved(loop(step, STACK, "SequenceConstruct(top) top = Gather(x, zero)"))
    for x in (noise(300_000, 4), -abs(noise(5, 4)), noise(9, 4)):
        assert_same([run(x)], [np.maximum.accumulate(np.concatenate([x[:1], x[x[:, 0] > 0]]))])


def test_a_loop_that_ends_on_the_length_of_its_list(saved):
    step = "new = SequenceInsert(old, x) length = SequenceLength(new) again = Less(length, n)"
    after = "y = ConcatFromSequence<axis=1>(all)"
    run = saved(loop(step, after, "SequenceEmpty<dtype=10>()", '"", yes', kind="float16"))
    for x in (np.float16(noise(5, 4)), np.float16(noise(1, 4))):
        assert_same([run(x)], [np.tile(x, len(x))])


def test_nested_loops_append_to_one_list(saved):
    step = """new = Loop(i, yes, old) <body = inner (int64 j, bool on, seq(float[]) before)
            => (bool on, seq(float[]) after) {
        row = Gather(x, j)
        after = SequenceInsert(before, row) }>"""
    run, x = saved(loop(step, STACK)), noise(30, 4)
    assert_same([run(x)], [np.concatenate([x[:i] for i in range(30)])])


def test_inserting_and_erasing_anywhere(saved):
    step = f"""{PREFIX}
        middle = Div(i, two)
        longer = SequenceInsert(old, prefix, middle)
        longest = SequenceInsert(longer, prefix, back)
        new = SequenceErase(longest, i)"""
    run = saved(loop(step, "y = ConcatFromSequence<axis=1>(all)"))
    x, items = noise(11, 4), []
    for i in range(len(x)):
        items.insert(i // 2, x[:i].T)
        items.insert(-1, x[:i].T)
        del items[i]
    assert_same([run(x)], [np.concatenate(items, 1)])


def test_a_list_of_constant_length_may_mix_ranks(saved):
    step = f"""{ROW}
        total = SequenceAt(old, zero)
        next = Add(total, row)
        rest = SequenceErase(old, zero)
        new = SequenceInsert(rest, next, zero)"""
    start = "SequenceConstruct(top, x) top = Gather(x, zero)"
    run, x = saved(loop(step, "y = SequenceAt(all, zero)", start)), noise(600, 4)
    assert_same([run(x)], [x[0] + x.sum(0)], 1e-4)


def test_appending_another_rank_writes_the_loop_out():
    step = f"{ROW} new = SequenceInsert(old, row)"
    run = compiled(loop(step, "y = SequenceAt(all, back)", "SequenceConstruct(x)"))
    assert_same([run(noise(6, 4)), run(noise(0, 4))], [noise(6, 4)[-1], noise(0, 4)])


def test_mapping_what_torch_unbinds(saved):
    text = """(float[3,?] x) => (y) {
        columns = SplitToSequence<axis=1, keepdims=0>(x, one)
        negated = SequenceMap(columns) <body = each (float[] a) => (float[] b) { b = Neg(a) }>
        y = ConcatFromSequence<axis=0, new_axis=1>(negated) }"""
    run = saved(model(text, one=1))
    for x in (noise(3, 5), noise(3, 1)):
        assert_same([run(x)], [-x.T])
