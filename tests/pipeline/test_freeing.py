"""A compilation holds the file's weights, so it must not wait for the garbage collector."""

import gc

import tensorkiln as kiln
from tensorkiln.frontend.onnx.wire import ParsedModel
from tensorkiln.pipeline.compilation import Compilation
from tests.support.networks import parse, weights


def test_no_reference_cycle_keeps_a_compilation_alive():
    def alive():
        return sum(type(x) in (Compilation, ParsedModel) for x in gc.get_objects())

    model = parse("(float[2,8] x) => (y) { y = Gemm<transB=1>(x, w) }", **weights(w=(8, 8)))
    gc.disable()
    try:
        before = alive()
        kiln.compile(model)
        assert alive() == before
    finally:
        gc.enable()


def test_the_collectors_setting_is_restored():
    before = gc.get_threshold()
    kiln.compile(parse("(float[2] x) => (y) { y = Neg(x) }"))
    assert gc.get_threshold() == before and gc.isenabled()
