"""`te.recurrence`, with and without a schedule, against plain Python loops."""

import numpy as np
import pytest

import tensorkiln as kiln
from tensorkiln import te

n, m = te.var("n"), te.var("m")


def noise(*shape):
    return np.random.default_rng(sum(shape)).integers(-3, 4, shape).astype("int32")


def calls(outputs):
    return {step.primitive for step in kiln.auto_schedule(outputs).trace}


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("step", [1, -1])
def test_prefix_sums(axis, step):
    X = te.placeholder((n, m), "int32")

    def total(own, *at):
        before = [i - step * (place == axis) for place, i in enumerate(at)]
        return X[at] + te.where(
            (before[axis] >= 0) & (before[axis] < X.shape[axis]), own(*before), 0
        )

    kernel = kiln.build([X], te.recurrence((n, m), total, "int32"), threads=2)
    for shape in [(1, 1), (0, 4), (3, 70), (301, 517)]:
        x, flipped = noise(*shape), [axis] if step < 0 else []
        np.testing.assert_array_equal(kernel(x), np.flip(np.flip(x, flipped).cumsum(axis), flipped))


def edit_costs():
    A, B = te.placeholder((n,), "int32", "A"), te.placeholder((m,), "int32", "B")

    def cost(d, i, j):
        swap = d[i - 1, j - 1] + (A[i - 1] != B[j - 1]).astype("int32")
        return te.where(
            (i == 0) | (j == 0), i + j, te.minimum(te.minimum(d[i - 1, j], d[i, j - 1]) + 1, swap)
        )

    return [A, B], te.recurrence((n + 1, m + 1), cost, "int32", "cost")


def edit_table(a, b):
    table = np.add.outer(np.arange(len(a) + 1), np.arange(len(b) + 1))
    for i in range(1, len(a) + 1):
        table[i, 1:] = np.minimum(table[i - 1, 1:] + 1, table[i - 1, :-1] + (a[i - 1] != b))
        table[i] = np.minimum.accumulate(table[i] - table[0]) + table[0]
    return table


@pytest.mark.parametrize("part", ["table", "corner", "row"])
def test_edit_distance(part):
    inputs, table = edit_costs()
    output, pick, expected_calls = {
        "table": (table, lambda t: t, {"skew", "split", "parallel"}),
        "corner": (
            te.compute((), lambda: table[n, m]),
            lambda t: t[-1, -1],
            {"fold_storage", "vectorize"},
        ),
        "row": (te.compute((m + 1,), lambda j: table[n, j]), lambda t: t[-1], {"fold_storage"}),
    }[part]
    assert expected_calls <= calls(output)
    kernel = kiln.build(inputs, output, threads=2)
    for sizes in [(0, 0), (0, 5), (1, 1), (40, 3), (333, 1301)]:
        a, b = map(noise, sizes)
        np.testing.assert_array_equal(kernel(a, b), pick(edit_table(a, b)))


def heat(steps, size):
    start = te.placeholder((size, size), "int32")

    def step(u, t, i, j):
        inside = (t > 0) & (i > 0) & (i < size - 1) & (j > 0) & (j < size - 1)
        around = (
            u[t - 1, i - 1, j] + u[t - 1, i + 1, j] * 3 + u[t - 1, i, j - 1] - u[t - 1, i, j + 1]
        )
        return te.where(inside, around, start[i, j])

    u = te.recurrence((steps + 1, size, size), step, "int32", "u")
    return start, u, te.compute((size, size), lambda i, j: u[steps, i, j])


def heated(x, steps):
    for _ in range(steps):
        old, x = x, x.copy()
        x[1:-1, 1:-1] = old[:-2, 1:-1] + old[2:, 1:-1] * 3 + old[1:-1, :-2] - old[1:-1, 2:]
    return x


@pytest.mark.parametrize(("steps", "size"), [(3, 5), (37, 131), (21, 1100)])
def test_a_stencil_in_time_keeps_two_steps(steps, size):
    start, _, last = heat(steps, size)
    x = noise(size, size)
    np.testing.assert_array_equal(kiln.build([start], last, threads=2)(x), heated(x, steps))
    assert kiln.lower([start], last).functions[0].scratch.high <= 2 * x.nbytes + 2**13
    assert ("skew" in calls(last)) == (size > 1000)


def test_the_number_of_steps_may_be_given_at_run_time():
    start, _, last = heat(m, n)
    kernel = kiln.build([start, m], last, threads=2)
    for steps, size in [(0, 3), (1, 1), (50, 70)]:
        np.testing.assert_array_equal(
            kernel(noise(size, size), steps), heated(noise(size, size), steps)
        )


def test_a_reduction_over_earlier_steps():
    w, x = noise(19, 19), noise(6, 19)
    W, X, k = te.constant(w), te.placeholder((n, 19), "int32"), te.reduce_axis(19)
    H = te.recurrence(
        (n, 19),
        lambda h, t, j: X[t, j] + te.where(t > 0, te.sum(h[t - 1, k] * W[k, j], axis=k), 0),
        "int32",
    )
    expected = x.copy()
    for t in range(1, 6):
        expected[t] += expected[t - 1] @ w
    np.testing.assert_array_equal(kiln.build([X], H)(x), expected)


def test_intervals_are_filled_from_the_diagonal():
    S = te.placeholder((n + 1,), "int64")

    def cheapest(c, i, j):
        k = te.reduce_axis((i, j))
        return te.where(
            i < j, te.min(c[i, k] + c[k + 1, j] + S[i] * S[k + 1] * S[j + 1], axis=k), 0
        )

    kernel = kiln.build([S], te.recurrence((n, n), cheapest, "int64"))
    assert kernel([30, 35, 15, 5, 10, 20, 25])[0, -1] == 15125


def test_an_index_may_come_from_data():
    weights, values = te.placeholder((n,), "int64"), te.placeholder((n,), "int32")

    def best(b, i, room):
        taken = te.where(weights[i - 1] <= room, b[i - 1, room - weights[i - 1]] + values[i - 1], 0)
        return te.where(i > 0, te.maximum(b[i - 1, room], taken), 0)

    table = te.recurrence((n + 1, 51), best, "int32")
    kernel = kiln.build([weights, values], te.compute((), lambda: table[n, 50]))
    assert kernel([10, 20, 30], [60, 100, 120]) == 220
    with pytest.raises(kiln.InputError, match="index"):
        kernel([10, -20, 30], [60, 100, 120])


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda r, i: r[i] + 1, kiln.ModelError, r"cyclic: r\[i\] reads r\[i\]"),
        (
            lambda r, i: te.where((i > 0) & (i < 9), r[i - 1] + r[i + 1], 0),
            kiln.ModelError,
            r"r\[\d\] depends on itself",
        ),
        (lambda r, i: r[(i + 1) % 10], kiln.ModelError, "cyclic"),
        (lambda r, i: r[i - 1], kiln.ModelError, "index -1"),
        (
            lambda r, i: te.compute((10,), lambda j: r[j])[i],
            kiln.ModelError,
            "while that is being defined",
        ),
        (
            lambda r, i: te.where(i < 5, r[i + 1], te.where(i > 5, r[i - 1], 0)),
            kiln.UnsupportedError,
            "own direction",
        ),
    ],
)
def test_definitions_that_cannot_be_computed(function, error, message):
    with pytest.raises(error, match=message):
        kiln.build([], te.recurrence((10,), function, name="r"))


def test_a_refusal_names_the_loop_the_accesses_and_a_way_out():
    inputs, table = edit_costs()
    s = te.Schedule(table)
    i, j = s[table].axes
    s[table].parallel(i)
    with pytest.raises(
        kiln.ScheduleError,
        match=r'loop i of "cost" in parallel: cost\[i, j\] reads cost\[i - 1, j.*Skew j by i',
    ):
        kiln.build(inputs, table, s)
    i, diagonal = s[table].skew(i, j, 1)
    s[table].reorder(diagonal, i)
    a, b = noise(30), noise(41)
    np.testing.assert_array_equal(kiln.build(inputs, table, s, threads=2)(a, b), edit_table(a, b))


@pytest.mark.parametrize(("kept", "fault"), [(1, "overwrites what"), (2, None), (3, None)])
def test_folding_is_proved(kept, fault):
    start, u, last = heat(6, 9)
    s = te.Schedule(last)
    s[u].fold_storage(s[u].axes[0], kept)
    if fault:
        with pytest.raises(kiln.ScheduleError, match=fault):
            kiln.build([start], last, s)
    else:
        np.testing.assert_array_equal(
            kiln.build([start], last, s)(noise(9, 9)), heated(noise(9, 9), 6)
        )


def test_a_step_that_is_read_later_is_not_folded_away():
    start, u, _ = heat(6, 9)
    early = te.compute((9, 9), lambda i, j: u[2, i, j], "early")
    np.testing.assert_array_equal(kiln.build([start], early)(noise(9, 9)), heated(noise(9, 9), 2))
    s = te.Schedule(early)
    s[u].fold_storage(s[u].axes[0], 2)
    with pytest.raises(kiln.ScheduleError, match=r"early\[i, j\] reads u\[2, i, j\]"):
        kiln.build([start], early, s)
