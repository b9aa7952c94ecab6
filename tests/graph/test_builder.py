"""A repeated call is expanded once, but only where its inputs cannot change its guards."""

import numpy as np

from tensorkiln import te
from tensorkiln.graph.builder import Builder, size_variable
from tensorkiln.graph.ops.gather import gather


def test_equal_layers_are_expanded_once():
    expanded = []

    def scale(x, w):
        expanded.append(x.shape[1])
        return te.compute(x.shape, lambda i, j: x[i, j] * w[j])

    builder = Builder()
    for width in (100, 200):
        x = builder.input("x", "float32", [size_variable("n"), width])
        for layer in range(3):
            x = builder.call(scale, x, builder.constant(np.full(width, layer, "f")))
        assert x.shape[1] == width
    assert expanded == [100, 200]
    weight = builder.constant(np.full(100, 3, "f"))
    for value in (1, 2):
        folded = builder.call(scale, builder.constant(np.full((2, 100), value, "f")), weight)
        np.testing.assert_array_equal(folded.array, np.full((2, 100), 3 * value))


def test_each_table_of_indices_has_its_own_guard():
    builder = Builder()
    x = builder.input("x", "float32", [size_variable("n")])
    for last in (5, 9):
        builder.call(gather, x, builder.constant(np.arange(100) % (last + 1)), axis=0)
    conditions = [repr(guard.condition) for guard in builder.guards]
    assert {"6 <= n", "10 <= n"} <= set(conditions)
