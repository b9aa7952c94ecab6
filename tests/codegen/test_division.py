"""The division of indices rounds down, whatever the dividend's sign."""

import numpy as np

import tensorkiln as kiln
from tensorkiln import te


def test_a_dividend_that_may_be_negative():
    n = te.var("n")
    x = te.placeholder((n,), "float32", "x")
    forms = (lambda i: i // n, lambda i: i % n, lambda i: i // 3, lambda i: i % 7)
    outputs = [te.compute((41,), lambda i, f=f: f(i - 20).astype("int64")) for f in forms]
    model, dividends = kiln.build([x], outputs), np.arange(41) - 20
    for n in (1, 5, 64):
        for got, form in zip(model(np.zeros(n, "f")), forms):
            assert got.tolist() == form(dividends).tolist()
