"""Tensors whose rank depends on data: a Squeeze of however many hits there are."""

import numpy as np
import pytest

import tensorkiln as kiln
from tests.support.onnx_models import assert_same, compiled, compiled_once, model

CONSTANTS = {"nought": 0.0, "first": [0], "one": [1], "flat": [-1]}
FOUND = "wanted = Greater(x, nought) found = NonZero(wanted) column = Transpose(found)"
HITS = f"{FOUND} at = Squeeze(column) hits = Gather(x, at)"


def scores(hits):
    return np.float32(np.where(np.arange(100)[::-1] < hits, np.arange(100), -1))


def detector(body, outputs="y"):
    return model(f"(float[100] x) => ({outputs}) {{ {body} }}", **CONSTANTS)


def test_ranks_that_agree_again_need_one_compilation():
    body = f"""{HITS}
        shape = Shape(at)
        zeros = Expand(nought, shape)
        negated = Sub(zeros, hits)
        y = Reshape(negated, flat)"""
    run = compiled_once(detector(body))
    for x in map(scores, (1, 2, 0, 1)):
        assert_same([run(x)], [-x[x > 0]])


def test_an_output_has_the_rank_that_the_data_gives_it():
    run = compiled(detector(f"{HITS} shape = Shape(hits)", "hits, wanted, shape"))
    for x in map(scores, (1, 3, 0, 1)):
        hits = x[x > 0].squeeze()
        assert_same(run(x), [hits, x > 0, np.int64(hits.shape)])
    assert run.run({"x": scores(1)}).keys() == {"hits", "wanted", "shape"}
    assert run.profile({"x": scores(1)})


def test_the_if_that_torch_exports_for_one_axis():
    body = f"""{FOUND}
        count = Shape<end=1>(column)
        is_one = Equal(count, one)
        y = If(is_one) <then_branch = yes () => (int64[] a) {{ a = Squeeze(column, first) }},
                        else_branch = no () => (int64[] b) {{ b = Identity(column) }}>"""
    run = compiled(detector(body))
    assert [run(scores(hits)).tolist() for hits in (2, 1, 0)] == [[[98], [99]], [99], []]


def test_a_long_way_and_two_axes():
    steps = " ".join(f"t{n + 1} = Neg(t{n})" for n in range(14))
    text = f"""(int64[2] shape) => (t14) {{
        ones = ConstantOfShape<value = float[1] {{1}}>(shape)
        t0 = Squeeze(ones)
        {steps} }}"""
    run = compiled(model(text))
    for shape in ([2, 3], [1, 3], [1, 1], [2, 1], [0, 1]):
        assert_same([run(shape)], [np.ones(shape, np.float32).squeeze()])


def test_each_step_of_a_loop_finds_its_own_number_of_hits():
    text = f"""(float[4,100] rows) => (y) {{
        y = Scan(rows) <num_scan_inputs=1, body = step (float[100] x) => (float total) {{
            {HITS}
            total = ReduceSum<keepdims=0>(hits) }}> }}"""
    rows = np.stack([scores(hits) for hits in (1, 0, 5, 1)])
    assert_same([compiled_once(model(text, **CONSTANTS))(rows)], [rows.clip(0).sum(1)])


def test_a_rank_that_a_node_cannot_take_fails_only_when_it_comes():
    run = compiled_once(
        detector(f"{HITS} lifted = Unsqueeze(hits, first) y = Concat<axis=0>(lifted, x)")
    )
    assert_same([run(scores(1))], [np.float32([99, *scores(1)])])
    with pytest.raises(kiln.InputError, match=r'"Concat:y".*must have 2 axes'):
        run(scores(2))


def test_a_node_that_takes_no_rank_is_refused():
    with pytest.raises(kiln.ModelError, match=r'^node "Softmax:y" \(Softmax\): axis 3'):
        compiled(detector(f"{HITS} y = Softmax<axis=3>(hits)"))


def test_a_sequence_takes_only_the_highest_rank():
    body = f"{HITS} all = SequenceConstruct(hits) y = ConcatFromSequence<axis=0, new_axis=1>(all)"
    run = compiled(detector(body))
    assert run(scores(2)).tolist() == [[98, 99]]
    with pytest.raises(kiln.InputError, match=r'"SequenceConstruct:all".*reshape it to one rank'):
        run(scores(1))
