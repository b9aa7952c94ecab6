"""float16 and bfloat16: stored in 16 bits, computed in float32."""

import ml_dtypes
import numpy as np
import pytest

import tensorkiln as kiln
from tensorkiln import ir, te
from tensorkiln.runtime.os import host

HALVES = ["float16", "bfloat16"]


def converter(source, result, target=None):
    X = te.placeholder((te.var("n"),), source)
    return kiln.build([X], te.compute(X.shape, lambda i: X[i].astype(result)), target=target)


def assert_identical(got, wanted):
    bits = f"u{wanted.itemsize}"
    assert got.dtype == wanted.dtype and (np.isnan(got) == np.isnan(wanted)).all()
    assert (got.view(bits) == wanted.view(bits))[~np.isnan(wanted)].all()


@pytest.mark.parametrize("target", host.levels())
@pytest.mark.parametrize("half", HALVES)
@np.errstate(all="ignore")
def test_every_value_and_every_tie(half, target):
    every = np.arange(2**16, dtype="uint16").view(half)
    assert_identical(converter(half, "float32", target)(every), every.astype("f"))
    ties = (every[:-1].astype("d") / 2 + every[1:].astype("d") / 2).astype("f")
    others = np.random.default_rng(0).integers(0, 2**32, 2**18, "uint32").view("f")
    x = np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), others])
    x = np.append(x, np.array([65519.996, 65520, np.finfo("f").max], "f"))
    assert_identical(converter("float32", half, target)(x), x.astype(half))


def test_float64_is_rounded_once():
    x = np.array([1 + 2.0**-11 + 2.0**-40, 1 + 3 * 2.0**-11 - 2.0**-40, 1e300, -1e-300, np.nan])
    with np.errstate(over="ignore"):
        assert_identical(converter("float64", "float16")(x), x.astype("float16"))


@pytest.mark.parametrize("half", HALVES)
def test_arithmetic_rounds_and_sums_are_wide(half):
    A, k = te.placeholder((3, 5000), half, "A"), te.reduce_axis(5000)
    W = te.constant(np.full(5000, 0.5, half))
    outputs = [
        te.compute(A.shape, lambda i, j: te.where(A[i, j] > 1, A[i, j] * 3 + 0.1, -W[j])),
        te.compute((3,), lambda i: te.sum(A[i, k] * W[k], axis=k)),
        te.compute((3,), lambda i: te.argmax(A[i, k], axis=k)),
    ]
    A, outputs = ir.load_json(ir.save_json([A, outputs]))
    a = np.random.default_rng(0).uniform(0, 2, (3, 5000)).astype(half)
    chosen, total, place = kiln.build([A], outputs)(a)
    three, tenth = np.array([3, 0.1], half)
    assert_identical(chosen, np.where(a > 1, a * three + tenth, np.array(-0.5, half)))
    tolerance = float(ml_dtypes.finfo(half).eps)
    np.testing.assert_allclose(total.astype("f"), a.astype("f").sum(1) / 2, tolerance)
    assert place.tolist() == a.astype("f").argmax(1).tolist()
