"""Draws the steps of a random graph, and has those that hold other steps: If, Loop and Scan."""

import contextlib

import numpy as np

from tests.support.onnx_fuzzer import random_arithmetic as arithmetic
from tests.support.onnx_fuzzer import random_layers as layers
from tests.support.onnx_fuzzer import random_movement as movement
from tests.support.onnx_fuzzer.random_builder import Builder, Rejected, need


def grow(g, count, steps=None):
    """Take so many steps, as far as any fit."""
    steps = steps or STEPS
    for _ in range(8 * count):
        if not count:
            break
        with contextlib.suppress(Rejected):
            g.choices(list(steps), list(steps.values()))[0](g)
            count -= 1


def _evolved(g, x, steps=None):
    """A tensor of the same type and rank, a few steps on."""
    g.pool.append(x)
    grow(g, g.randint(1, 3), steps)
    return next(y for y in reversed(g.pool) if (y.dtype, y.ndim) == (x.dtype, x.ndim))


def _next_state(g, state):
    """A body is checked on its first step only, so it takes steps that suit any values."""
    y = _evolved(g, state, _IN_LOOPS)
    y = y if y.shape == state.shape else state
    y = g.add(g.choice(("Add", "Sub", "Max")), y, g.weight(state.shape[-1:], state.dtype))
    return g.add("Tanh", y) if y.is_float else y


def branch(g):
    need(g.depth < 2)
    x = g.pick()
    with g.aside():
        if x.ndim and g.chance(0.4):
            size = g.add("Squeeze", movement.size_of(g, x, -1), g.constant([0]))
            condition = g.add("Less", size, g.constant(max(x.shape[-1])))
        else:
            condition = g.fed(g.sample((True, False), 2))
    unchanged = [x] * g.randint(0, 1)
    arms = {
        name: g.subgraph([], lambda: [_evolved(g, x), *unchanged])
        for name in ("then_branch", "else_branch")
    }
    return g.add("If", condition, outputs=len(arms["then_branch"].output), **arms)


def _state(g):
    need(g.depth < 2)
    return g.pick(lambda x: arithmetic.is_number(x) and x.ndim and x.is_finite and x.size < 5000)


def loop(g):
    x, true = _state(g), g.constant(True, "bool")
    step, going, state = map(g.parameter, (g.constant(0), true, x))
    kind = g.choice(("plain", "stacks", "grows", "swaps"))
    other = [g.parameter(x)] * (kind == "swaps")

    def body():
        again = g.add("Less", step, g.constant(g.randint(0, 3))) if g.chance(0.4) else going
        y = g.add("Add", _next_state(g, state), arithmetic.cast_to(g, step, x.dtype))
        if kind == "grows":
            return [again, g.add("Concat", state, g.add("Neg" if x.is_float else "Abs", x), axis=0)]
        return [again, *other, y, *[_next_state(g, y)] * (kind == "stacks")]

    graph = g.subgraph([step, going, state, *other], body)
    counts = [g.randint(0, 4) for _ in range(2)]
    trips = g.fed(map(np.int64, counts)) if g.chance(0.5) else g.constant(counts[0])
    initial = [x, *[g.weight(x.shape, x.dtype) for _ in other]]
    return g.add("Loop", trips, true, *initial, body=graph, outputs=len(graph.output) - 1)


def scan(g):
    x = _state(g)
    axis = g.randrange(x.ndim)
    need(x.is_filled and max(x.shape[axis]) < 20)
    with g.aside():
        first = g.add("Gather", x, g.constant(0), axis=axis)
    state, row = g.parameter(first), g.parameter(first)

    def body():
        y = _next_state(g, g.add("Add", state, row))
        return [y, g.add("Mul", y, row)]

    return g.add(
        "Scan",
        g.choice((first, g.weight(first.shape, x.dtype))),
        x,
        body=g.subgraph([state, row], body),
        num_scan_inputs=1,
        scan_input_axes=[axis],
        scan_input_directions=[g.randint(0, 1)],
        scan_output_axes=[g.randrange(x.ndim)],
        scan_output_directions=[g.randint(0, 1)],
        outputs=2,
    )


def fresh(g):
    dtype = g.choice(arithmetic.FLOATS if g.chance(0.8) else (*arithmetic.INTEGERS, "bool"))
    shape = [g.size() for _ in range(g.choice((0, 1, 2, 2, 2, 3, 3, 3, 3, 4, 4)))]
    if g.is_large:
        rows = tuple(g.sample(range(100, 700), 2)) if g.symbols else g.randrange(100, 700)
        shape = [g.randint(1, 3), rows, g.choice((24, 64, 100))][g.randint(0, 1) :]
    g.pool.append(g.input(shape, dtype))


STEPS = arithmetic.STEPS | layers.STEPS | movement.STEPS | {branch: 2, loop: 2, scan: 1, fresh: 1}
_IN_LOOPS = {
    arithmetic.binary: 4,
    arithmetic.where: 1,
    arithmetic.reduction: 2,
    layers.feed_forward: 2,
    movement.from_sizes: 1,
    loop: 1,
}
_WHEN_LARGE = STEPS | layers.LARGE_STEPS


def build(seed):
    g = Builder(seed)
    while not any(x.name.startswith("t") for x in g.pool):
        grow(g, 1, {fresh: 1})
        grow(g, g.randint(2, 5 if g.is_large else 10), _WHEN_LARGE if g.is_large else STEPS)
    return g
