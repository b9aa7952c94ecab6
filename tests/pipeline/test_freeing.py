"""A compilation holds the file's weights, so it must not wait for the garbage collector."""

import gc

import tensorkiln as kiln
from tensorkiln.frontend.onnx.wire import ParsedModel
from tensorkiln.ir.expr import Axis
from tensorkiln.ir.memo import memo_scope
from tensorkiln.ir.tensor import Tensor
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


def test_nothing_stays_memoised():
    def alive():
        gc.collect()
        return sum(isinstance(x, Axis | Tensor) for x in gc.get_objects())

    model = parse("(float[n,8] x, int64[m] at) => (y) { p = Tanh(x) y = Gather(p, at) }")
    kiln.compile(model, threads=1)
    before = alive()
    kiln.compile(model, shapes={"at": ["k"]}, threads=1)
    assert alive() == before
    with memo_scope():
        pass
    assert alive() == before


def test_the_collectors_setting_is_restored():
    before = gc.get_threshold()
    kiln.compile(parse("(float[2] x) => (y) { y = Neg(x) }"))
    assert gc.get_threshold() == before and gc.isenabled()
