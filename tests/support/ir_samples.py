"""Nodes of every level. `version1.json` holds `everything()`, as the first format saved it."""

import numpy as np

import tensorkiln as kiln
from tensorkiln import te
from tests.support.onnx_models import imported, model
from tests.support.programs import Program

__all__ = ["Program", "imported", "model"]

WEIGHTS = np.arange(24, dtype="float32").reshape(4, 6) - 7


def product():
    n = te.var("n")
    A, W = te.placeholder((n, 4), name="A"), te.constant(WEIGHTS, "W")
    k = te.reduce_axis(4)
    C = te.compute((n, 6), lambda i, j: te.sum(A[i, k] * W[k, j], axis=k), "C")
    return A, C, te.compute(C.shape, lambda i, j: te.maximum(C[i, j], 0.5), "R")


def scheduled_product():
    A, C, R = product()
    schedule = te.Schedule(R)
    local = schedule.cache_write(C)
    schedule.cache_read(A, [local])
    _, inner = schedule[R].split(schedule[R].axes[1], factor=4)
    schedule[R].vectorize(inner)
    schedule[C].layout(lambda i, j: (j, i))
    return A, R, local, schedule


def graph():
    text = """(float[N, 4] x, float[M, 6] b) => (float[N, 6] y) {
        p = MatMul(x, w)
        q = Add(p, b)
        y = LeakyRelu<alpha = 0.25>(q)
    }"""
    return imported(model(text, w=WEIGHTS))


def everything():
    A, R, _, schedule = scheduled_product()
    return {
        "kernel": [A, R, schedule],
        "expression": te.var("x", "float32") * float("-inf") + te.reduce_axis((2, 5)),
        "graph": graph(),
        "loops": kiln.lower([A], R, schedule, target="x86-64-v3"),
    }
