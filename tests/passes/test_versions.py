"""Versions of a product of run-time operands, for one row or column and for a few."""

import itertools

import numpy as np
import onnx
import pytest

import tensorkiln as kiln
from tests.support.compiling import compilation_of


def model_of(inputs, body="y = MatMul(a, b)", **weights):
    text = f'<ir_version: 10, opset_import: ["" : 20]> g ({inputs}) => (float y) {{ {body} }}'
    model = onnx.parser.parse_model(text)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, n) for n, x in weights.items())
    return model


def whole_numbers(*shape):
    return np.random.default_rng(shape).integers(-4, 5, shape).astype("f")


def calls_that_run(model, feed):
    return [number for number, step in enumerate(model.profile(feed)) if step.flops]


def test_each_size_takes_one_version_and_all_are_right():
    model, taken = kiln.compile(model_of("float[m, k] a, float[k, n] b")), set()
    for m, k, n in itertools.product([0, 1, 2, 4, 8, 9, 16, 17, 40], [0, 1, 37], [0, 1, 3, 16, 70]):
        a, b = whole_numbers(m, k), whole_numbers(k, n)
        np.testing.assert_array_equal(model(a, b), a @ b)
        if m * k * n:
            [call] = calls_that_run(model, {"a": a, "b": b})
            taken.add(call)
    assert taken == set(range(5))


def test_the_general_program_has_versions_of_its_own_sizes():
    model = kiln.compile(model_of("float[s, m, 8] a, float[s, 8, 24] b"))
    for batches, m in itertools.product([(1, 3), (3, 1), (2, 2)], [1, 3, 33]):
        a, b = whole_numbers(batches[0], m, 8), whole_numbers(batches[1], 8, 24)
        np.testing.assert_array_equal(model(a, b), a @ b)


def test_a_version_that_is_not_called_reserves_little_scratch():
    body = "t = Transpose(b) y = MatMul(a, t)"
    model = kiln.compile(model_of("float[m, 64] a, float[n, 64] b", body), threads=1)
    a, b = whole_numbers(20, 64), whole_numbers(20_000, 64)
    np.testing.assert_array_equal(model(a, b), a @ b.T)
    [caller] = model._executable._idle
    assert caller.context.arena_bytes < b.nbytes / 10


@pytest.mark.parametrize(
    "inputs, weights",
    [
        ("float[m, 64] a", {"b": whole_numbers(64, 64)}),
        ("float[8, k] a, float[k, 8] b", {}),
        ("float[n, 8] a, float[8, n] b", {}),
    ],
)
def test_a_product_that_would_not_gain_has_none(inputs, weights):
    plan = compilation_of(model_of(inputs, **weights)).run("version_kernels").plan
    assert len(plan.steps) == 1
