"""Mistakes in tensor expressions and schedules are named, and never reach memory."""

import numpy as np
import pytest

import tensorkiln as kiln
from tensorkiln import te

n, m = te.var("n"), te.var("m")
A, B = te.placeholder((n,), name="A"), te.placeholder((m,), name="B")
FIXED = te.placeholder((8,), name="fixed")
k = te.reduce_axis(8)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: te.compute((n,), lambda i: A[i] if A[i] > 0 else 0), "te.where"),
        (lambda: te.compute((n,), lambda i: A[i, i]), '"A" has 1 axes but 2 indices'),
        (lambda: te.compute((n,), lambda i: A[A[i]]), "must be an integer"),
        (lambda: te.compute((n,), lambda i: A), "index it first"),
        (lambda: te.compute((n,), lambda i, j: 0), "function takes 2"),
        (lambda: te.compute((n,), lambda i: FIXED[k]), 'axis "k"'),
        (lambda: te.compute((n,), lambda i: te.sum(A[i], axis=i)), "te.reduce_axis"),
        (lambda: te.compute((n,), lambda i: te.where(A[i], 1, 0)), "must be bool"),
        (lambda: te.placeholder((-1,)), "negative size"),
        (lambda: kiln.build([A], te.compute((m,), lambda i: 0.0)), 'value to "m"'),
        (lambda: kiln.build([], te.compute((8,), lambda i: FIXED[i])), '"fixed" is read'),
        (lambda: kiln.build([A, A], A), "twice"),
        (lambda: kiln.build([FIXED], te.compute((8,), lambda i: FIXED[i + 1])), "index 8"),
        (lambda: kiln.build([FIXED], te.compute((8,), lambda i: FIXED[i - 1])), "index -1"),
        (lambda: kiln.build([A], te.compute((n,), lambda i: A[i + 1])), "index 1 .* where n is 1"),
        (lambda: kiln.build([FIXED], te.compute((8,), lambda i: FIXED[i * 3 % 10])), "index [89]"),
        (
            lambda: kiln.build([A], te.compute((n,), lambda i: te.where(i > 0, A[i - 2], 0))),
            "index -1",
        ),
    ],
)
def test_malformed_expressions(make, message):
    with pytest.raises(kiln.ModelError, match=message):
        make()


@pytest.mark.parametrize(
    "make",
    [
        lambda: te.placeholder((1,), "complex64"),
        lambda: te.placeholder((1,) * 33),
        lambda: kiln.build([], te.compute((2**30, 2**30), lambda i, j: 0)),
        lambda: kiln.build([A], A, target="pentium"),
    ],
)
def test_limits(make):
    with pytest.raises(kiln.UnsupportedError):
        make()


def test_a_read_that_depends_on_sizes_is_guarded():
    kernel = kiln.build([A, B], te.compute((n,), lambda i: A[i] + B[i], name="sum"))
    assert kernel(np.ones(3, "f"), np.ones(5, "f")).tolist() == [2, 2, 2]
    assert kernel(np.ones(0, "f"), np.ones(0, "f")).shape == (0,)
    with pytest.raises(kiln.InputError, match=r'"sum" reads "B" at index 4 .* size 3'):
        kernel(np.ones(5, "f"), np.ones(3, "f"))


def test_a_size_may_not_come_out_negative():
    kernel = kiln.build([A], te.compute((n - 2,), lambda i: A[i + 2], name="tail"))
    with pytest.raises(kiln.InputError, match='"tail" would have size -1'):
        kernel(np.ones(1, "f"))


@pytest.mark.parametrize("bad", [-1, 8, 2**40, -(2**63)])
def test_an_index_from_data_is_checked(bad):
    picks = te.placeholder((n,), "int64")
    kernel = kiln.build([FIXED, picks], te.compute((n,), lambda i: FIXED[picks[i]]), threads=2)
    x, chosen = np.arange(8, dtype="f"), np.arange(100_003) % 8
    chosen[99_001] = bad
    with pytest.raises(kiln.InputError, match=f"index {bad} "):
        kernel(x, chosen)
    assert kernel(x, chosen[:21]).tolist() == chosen[:21].tolist()


def test_where_guards_reads_and_divisions():
    picks = te.placeholder((n,), "int64")
    read = te.compute((n,), lambda i: te.where((picks[i] >= 0) & (picks[i] < m), B[picks[i]], -1))
    ratio = te.compute((n,), lambda i: te.where(picks[i] != 0, 12 // picks[i], 0))
    last = te.compute((n,), lambda i: te.where(i < m, B[m - 1], 7))
    kernel, chosen = kiln.build([picks, B], [read, ratio, last]), np.array([0, 2**50, -5, 1, 3])
    results = kernel(chosen, np.array([4, 5], "f"))
    assert [r.tolist() for r in results] == [[4, -1, -1, 5, -1], [0, 0, -3, 12, 4], [5, 5, 7, 7, 7]]
    assert kernel(chosen, np.ones(0, "f"))[2].tolist() == [7] * 5


def test_division_by_zero_is_an_error():
    X, d = te.placeholder((n,), "int32"), te.var("d")
    by_data = kiln.build([X], te.compute((n,), lambda i: 6 // X[i], name="ratio"))
    assert by_data(np.array([1, 2, 3], "int32")).tolist() == [6, 3, 2]
    with pytest.raises(kiln.InputError, match=r'"ratio".* zero'):
        by_data(np.array([1, 0, 3], "int32"))
    with pytest.raises(kiln.InputError, match="zero"):
        kiln.build([X, d], te.compute((n,), lambda i: i // d))(np.ones(3, "int32"), 0)


@pytest.mark.parametrize("size", [2**20, 2**31, 2**47])
def test_a_size_too_large_to_allocate_is_an_error(size):
    kernel = kiln.build([n], te.compute((n, n), lambda i, j: i + j))
    with pytest.raises(kiln.InputError, match=r"elements|allocate"):
        kernel(size)


def two_stages():
    doubled = te.compute((8,), lambda i: FIXED[i] * 2, name="doubled")
    total = te.compute((n,), lambda i: te.sum(doubled[k] * A[i], axis=k), name="total")
    other = te.compute((8,), lambda i: doubled[i] + 1, name="other")
    return doubled, total, other


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda s, d, t: s[t].parallel(k), "in parallel"),
        (lambda s, d, t: s[t].split(s[t].axes[0], 0), "cannot split"),
        (lambda s, d, t: s[t].split(s[d].axes[0], 2), "is not a loop"),
        (lambda s, d, t: s[t].fuse(*reversed(s[t].axes)), "cannot fuse"),
        (lambda s, d, t: s[t].reorder(k, k), "twice"),
        (lambda s, d, t: s[t].inline(), "is an output"),
        (
            lambda s, d, t: s[d].layout(lambda i: i // 2),
            r"doubled\[\d\] and doubled\[\d\] get the same",
        ),
        (lambda s, d, t: s[d].fold_storage(s[d].axes[0], 4), "cannot fold axis i"),
        (lambda s, d, t: s[t].layout(lambda i: i), "is an output"),
        (lambda s, d, t: s.rfactor(t, s[t].axes[0]), "only reduced"),
        (lambda s, d, t: s.cache_write(t, scope="shared"), "no scope"),
        (lambda s, d, t: s[d].compute_with(t, s[d].axes[0]), r"cannot share loop .* reads doubled"),
        (lambda s, d, t: s[d].compute_at(t, k), '"other" reads it outside'),
        (lambda s, d, t: s[A], "not computed"),
        (lambda s, d, t: s.cache_read(d, t, axes=s[t].axes[:1]), "lacks loop k"),
    ],
)
def test_schedules_that_cannot_be_applied(spoil, message):
    doubled, total, other = two_stages()
    schedule = te.Schedule([total, other])
    with pytest.raises(kiln.ScheduleError, match=message):
        spoil(schedule, doubled, total)
        kiln.build([A, FIXED], [total, other], schedule)


def test_a_scratch_buffer_too_large_to_count_is_an_error():
    square = te.compute((n, n), lambda i, j: i + j, name="square")
    corner = te.compute((), lambda: square[n - 1, n - 1])
    kernel = kiln.build([n], corner, te.Schedule(corner))
    assert kernel(3) == 4
    with pytest.raises(kiln.InputError, match="elements"):
        kernel(2**32)


def test_a_step_given_at_run_time_does_not_defeat_a_guard():
    X, step = te.placeholder((n, m)), te.var("step")
    flat = te.compute((n * m,), lambda i: X[i // m, i % m])
    taps, r = te.constant(np.ones((4, 15), "f")), te.reduce_axis(15)

    def element(f, i):
        at = i + r * step
        return te.sum(te.where((at >= 0) & (at < n * m), flat[at], 0) * taps[f, r], axis=r)

    kernel = kiln.build([X, step], te.compute((4, n * m), element))
    for by in (0, 3, -2, 2**40):
        inside = [sum(0 <= i + tap * by < 60 for tap in range(15)) for i in range(60)]
        assert kernel(np.ones((6, 10), "f"), by).tolist() == [inside] * 4
