"""A compilation holds the file's weights, so it must not wait for the garbage collector."""

import gc

import tensorkiln as kiln
from tensorkiln.pipeline.compilation import Compilation
from tests.support.networks import parse, weights


def test_no_reference_cycle_keeps_a_compilation_alive():
    def alive():
        return sum(type(x) is Compilation for x in gc.get_objects())

    model = parse("(float[2,8] x) => (float[2,8] y) { y = MatMul(x, w) }", **weights(w=(8, 8)))
    gc.disable()
    try:
        before = alive()
        kiln.compile(model)
        assert alive() == before
    finally:
        gc.enable()
