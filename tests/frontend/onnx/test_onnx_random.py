"""The random operators: their distributions, and which numbers a seed decides."""

import math

import numpy as np
import pytest

import tensorkiln as kiln
from tests.support.onnx_models import assert_same, compiled, model, noise

COUNT = 200_000


def like(op_type, attributes="", dtype="float", **options):
    text = f"({dtype}[n] x) => ({dtype}[] y) {{ y = {op_type}{attributes}(x) }}"
    run = kiln.compile(model(text, 22), **{"threads": 1, **options})
    blank = np.zeros(COUNT, run.inputs[0].dtype)
    return lambda seed=0: run.run({"x": blank}, seed=seed)["y"].astype(np.float64)


def assert_uniform(shares):
    """Kolmogorov and Smirnov's test, which true samples fail once in 100,000 times."""
    distance = abs(np.sort(shares) - (np.arange(len(shares)) + 0.5) / len(shares)).max()
    assert distance * math.sqrt(len(shares)) < 2.5


def assert_unrelated(a, b):
    for lag in (0, 1, 2, 16):
        assert abs(np.corrcoef(a, np.roll(b, lag))[0, 1]) * math.sqrt(len(a)) < 4.5
    assert np.isin(a[:100] + 1j * a[1:101], b[:-1] + 1j * b[1:]).sum() == 0


def assert_share(flags, chance):
    assert abs(flags.mean() - chance) <= 4.5 * math.sqrt(chance * (1 - chance) / flags.size)


@pytest.mark.parametrize("dtype", ["float", "double"])
def test_distributions(dtype):
    assert_uniform((like("RandomUniformLike", "<low = -2.0, high = 6.0>", dtype)() + 2) / 8)
    standard = (like("RandomNormalLike", "<mean = 3.0, scale = 0.5>", dtype)() - 3) / 0.5
    assert_uniform((1 + np.vectorize(math.erf)(standard / math.sqrt(2))) / 2)
    assert_share(abs(standard) > 3, math.erfc(3 / math.sqrt(2)))
    assert_unrelated(standard[: COUNT // 2], standard[COUNT // 2 :])
    assert abs(np.corrcoef(standard[1:], standard[:-1])[0, 1]) < 0.01


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_rounding_never_reaches_the_upper_end(dtype):
    numbers = like("RandomUniformLike", dtype=dtype)()
    assert 0 <= numbers.min() < 0.01 and 0.99 < numbers.max() < 1


def test_the_seed_decides_and_threads_do_not():
    draw = like("RandomNormalLike")
    np.testing.assert_array_equal(draw(7), like("RandomNormalLike", threads=2)(7))
    for a, b in ((0, 1), (1, 2), (5, 5 + 2**32)):
        assert_unrelated(draw(a), draw(b))
    fixed = like("RandomNormalLike", "<seed = 1.5>")
    np.testing.assert_array_equal(fixed(1), fixed(2))
    assert_unrelated(fixed(), like("RandomNormalLike", "<seed = 1.25>")())


def test_nodes_and_steps_have_streams_of_their_own():
    text = """(int64 n) => (float[] a, float[] b, float[] twice, float[] rows) {
        a = RandomUniform<shape = [5000]>()
        b = RandomUniform<shape = [5000]>()
        twice = Add(a, a)
        rows = Loop(n, "") <body = step(int64 i, bool go) => (bool again, float[] row) {
            again = Identity(go)
            row = RandomUniform<shape = [5000], seed = 3.0>() }> }"""
    a, b, twice, rows = compiled(model(text)).run({"n": np.array(2)}, seed=4).values()
    np.testing.assert_array_equal(twice, a + a)
    assert_unrelated(a, b)
    assert_unrelated(*rows)


def test_a_few_numbers_are_not_frozen_when_compiling():
    run = compiled(model("() => (float[] y) { r = RandomNormal<shape = [8, 8]>() y = Tanh(r) }"))
    assert len({*run.run({}, seed=1)["y"].flat, *run.run({}, seed=2)["y"].flat}) == 128


def test_bernoulli():
    chances = np.array([0, 0.01, 0.5, 1], np.float32)
    run = compiled(model("(float[n, 4] p) => (bool[] y) { y = Bernoulli<dtype = 9>(p) }"))
    flags = run.run({"p": np.tile(chances, (COUNT, 1))}, seed=0)["y"]
    assert flags.dtype == bool
    for column, chance in zip(flags.T, chances):
        assert_share(column, chance)


def test_multinomial():
    text = "(float[b, c] x) => (int32[] y) { y = Multinomial<sample_size = 50000>(x) }"
    run = compiled(model(text))
    chances = np.array([[0.1, 0, 0.6, 0.3, 0], [0, 0.25, 0.25, 0.25, 0.25]], np.float32)
    with np.errstate(divide="ignore"):
        drawn = run.run({"x": np.log(chances) + 100}, seed=0)["y"]
    assert drawn.dtype == np.int32
    for (row, outcome), chance in np.ndenumerate(chances):
        assert_share(drawn[row] == outcome, chance)
    for bad in (-np.inf, np.nan):
        with pytest.raises(kiln.InputError, match="row 1 of the input"):
            run(np.array([[0, 0], [bad, -np.inf]], np.float32))


def test_dropout_takes_its_mode_and_ratio_from_data():
    text = "(float[n] x, float r, bool t) => (float[] y, bool[] m) { y, m = Dropout(x, r, t) }"
    run, x = compiled(model(text)), noise(COUNT)
    y, mask = run.run({"x": x, "r": np.float32(0.2), "t": np.array(True)}, seed=0).values()
    assert_share(mask, 0.8)
    assert_same([y], [x * mask * np.float32(1.25)])
    for ratio, training in ((0, True), (7, False)):
        assert_same(run(x, np.float32(ratio), np.array(training)), [x, np.ones(COUNT, bool)], 0)
    with pytest.raises(kiln.InputError, match=r"Dropout.*ratio must be"):
        run(x, np.float32(1), np.array(True))


def test_random_integers_are_refused():
    with pytest.raises(kiln.ModelError, match="cannot have type int32; set attribute dtype"):
        like("RandomUniformLike", dtype="int32")
