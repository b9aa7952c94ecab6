"""Row-major outputs of channels-last networks: no stage may store them an element at a time."""

import pytest

import tensorkiln as kiln
from tensorkiln.passes.groups import ROWS
from tests.support.compiling import compilation_of
from tests.support.networks import assert_agrees, parse, weights

SHAPES = [(2, 3, 5, 37), (1, 3, 1, 1)]


def after_a_convolution(body, **constants):
    text = f"(float[n,3,h,w] x) => (y) {{ a = Conv(x, filters) {body} }}"
    return parse(text, **weights(filters=(20, 3, 1, 1)), **constants)


def assert_right(model):
    compiled = kiln.compile(model, threads=2)
    for shape in SHAPES:
        assert_agrees(compiled, model, weights(x=shape))


@pytest.mark.parametrize(
    "body",
    [
        "y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(a)",
        "b = Neg(a) c = Abs(a) y = Concat<axis=1>(a, b, c)",
    ],
)
def test_a_stage_that_cannot_transpose_is_followed_by_a_copy(body):
    model = after_a_convolution(body)
    stages = compilation_of(model).run("choose_layouts").stages
    [output] = stages.partition.outputs
    assert stages.layouts[stages.fused[output].body.source][-1] == 1
    assert_right(model)


@pytest.mark.parametrize("axis", [1, 2])
def test_rows_across_the_layout_of_the_output(axis):
    assert_right(after_a_convolution(f"y = Softmax<axis={axis}>(a)"))


def test_a_part_of_a_concatenation_is_not_computed_for_its_other_rows():
    body = "m = ReduceMax(a, last) k = ReduceMin(x, last) y = Concat<axis=1>(m, k)"
    model = after_a_convolution(body, last=[3])
    groups = compilation_of(model).run("group_stages").stages.groups
    assert ROWS not in [group.kind for group in groups]
    assert_right(model)
