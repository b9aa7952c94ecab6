"""Sequences and optionals, which leave nothing of themselves in the compiled model."""

import numpy as np
import pytest

import tensorkiln as kiln
from tests.support.onnx_models import (
    assert_same,
    check,
    compiled,
    compiled_once,
    feeds,
    model,
    noise,
)


def test_editing_a_sequence():
    text = """(float[n, 5] x) => (float[] y) {
        parts = SplitToSequence<axis = -1>(x, two)
        last = SequenceAt(parts, back)
        shorter = SequenceErase(parts)
        longer = SequenceInsert(shorter, last, back)
        count = SequenceLength(longer)
        longest = SequenceInsert(longer, x, count)
        y = ConcatFromSequence<axis = 1>(longest) }"""
    columns = [0, 1, 4, 2, 3, *range(5)]
    check(model(text, two=2, back=-1), *feeds((3, 5), (0, 5)), expect=lambda x: x[:, columns])


def test_unbinding_an_open_axis():
    text = """(float16[n, 2] x) => (float16[] y) {
        rows = SplitToSequence<keepdims = 0>(x)
        y = ConcatFromSequence<axis = -1, new_axis = 1>(rows) }"""
    run = compiled_once(model(text))
    for x in (noise(3, 2).astype(np.float16), noise(1, 2).astype(np.float16)):
        assert_same([run(x)], [x.T])


def test_a_position_and_the_parts_may_come_from_data():
    text = """(float[n, 3] x, int64[3] sizes, int32 i) => (float[] y) {
        parts = SplitToSequence(x, sizes)
        y = SequenceAt(parts, i) }"""
    run, x, sizes = compiled_once(model(text)), noise(7, 3), np.array([5, 0, 2])
    for i in range(-3, 3):
        assert_same([run(x, sizes, np.int32(i))], [np.split(x, [5, 5])[i]])
    for i in (-4, 3):
        with pytest.raises(kiln.InputError, match=f"SequenceAt.*position {i} is out of range"):
            run(x, sizes, np.int32(i))


def test_a_loop_walks_a_sequence():
    text = """(float[a] x, float[b] z, int64 n) => (float[] y) {
        both = SequenceConstruct(x, z, x)
        y = Loop(n, "") <body = step(int64 i, bool go) => (bool again, float total) {
            again = Identity(go)
            item = SequenceAt(both, i)
            total = ReduceSum<keepdims = 0>(item) }> }"""
    run, x, z = compiled_once(model(text)), noise(40), noise(3)
    assert_same([run(x, z, np.array(3))], [[x.sum(), z.sum(), x.sum()]])
    with pytest.raises(kiln.InputError, match="position 3 is out of range"):
        run(x, z, np.array(4))


def test_a_loop_fills_a_sequence():
    text = """(float[n] x) => (float[] y) {
        none = SequenceEmpty()
        all = Loop(three, "", none) <body = step(int64 i, bool go, seq(float[]) old)
                => (bool again, seq(float[]) new) {
            again = Identity(go)
            new = SequenceInsert(old, x) }>
        y = ConcatFromSequence<axis = 0>(all) }"""
    check(model(text, three=3), *feeds((2,)), expect=lambda x: np.tile(x, 3))


@pytest.mark.parametrize(("given", "sign"), [("(x)", 1), ("<type = float[2]>()", -1)])
def test_an_optional_decides_a_branch(given, sign):
    text = f"""(float[2] x) => (float[] y) {{
        maybe = Optional{given}
        has = OptionalHasElement(maybe)
        y = If(has) <then_branch = yes() => (float[] a) {{ a = OptionalGetElement(maybe) }},
                     else_branch = no() => (float[] b) {{ b = Neg(x) }}> }}"""
    check(model(text), *feeds((2,)), expect=lambda x: x * sign)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("s = SequenceConstruct(x) y = SequenceAt(s, one)", "position 1 is out of range"),
        ("s = SequenceEmpty() y = ConcatFromSequence<axis = 0>(s)", "sequence is empty"),
        ("s = SplitToSequence(x, zero) y = SequenceAt(s, zero)", "split must be positive"),
        ("s = SequenceEmpty() t = SequenceInsert(s, one) y = SequenceAt(t, zero)", "cannot hold"),
        ("o = Optional<type = float[2]>() y = OptionalGetElement(o)", "optional is empty"),
    ],
)
def test_misuse_is_named(body, message):
    with pytest.raises(kiln.ModelError, match=message):
        compiled(model(f"(float[2] x) => (float[] y) {{ {body} }}", zero=0, one=1))
