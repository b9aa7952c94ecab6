"""Weights in blocks, and the opset that they need."""

import numpy as np
import pytest

import tensorkiln as kiln
from tensorkiln.tools.quantizing.rounding import by_block
from tests.support.float_models import Written, agreement, decibels, model_of, normal


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.onnx"


@pytest.mark.parametrize(("bits", "least"), [(4, 19), (8, 44)])
def test_a_tied_embedding_with_a_short_last_block(out, bits, least):
    text = """g (int64[n] ids) => (float[n, 21] y) {
        x = Gather(table, ids) w = Transpose(table) [head] y = MatMul(x, w) }"""
    table = normal(21, 41)
    table[3] = 0
    report = kiln.quantize(model_of(text, table=table), out, weights=bits, block=16)
    file = Written(out)
    numbers, steps = file.operand("head", 1)
    assert (numbers.dtype.name, steps.shape) == (f"int{bits}", (3, 21)) and (steps > 0).all()
    assert file.operators == ["Gather", "DequantizeLinear", "MatMul"]
    weight = numbers.astype("float32") * steps.repeat(16, 0)[:41]
    [layer] = report.layers
    assert layer.snr is None and not report.outputs
    assert least < layer.weight_snr == pytest.approx(decibels(table.T, weight))
    assert kiln.compile(out)(np.arange(21)) == pytest.approx(table @ weight, abs=1e-4)


def test_the_search_beats_plain_rounding():
    weight = normal(32, 500)
    steps = np.abs(weight).max(0) / 7
    plain = decibels(weight, np.rint(weight / steps) * steps)
    assert by_block(weight, 4, 32).noise.decibels > plain + 0.7


def test_every_form_of_gemm(out):
    text = """g (float[8, 3] x) => (float[3, 8] y) {
        a = Gemm<transA = 1, transB = 1, alpha = 2.0, beta = 0.5>(x, w, whole)
        b = Gemm<beta = 3.0>(a, w, row) c = Relu(b) y = Gemm(c, w) }"""
    model, x = model_of(text, w=(8, 8), whole=(3, 8), row=(1, 8)), normal(8, 3)
    for options in [{"weights": 8}, {}]:
        report = kiln.quantize(model, out, x, **options)
        assert len(report.layers) == 3 and Written(out)
        assert 30 < agreement(model, out, x) == pytest.approx(report.outputs["y"], abs=0.1)


def test_products_in_branches_and_functions(out):
    text = """g (float16[2, 8] x, bool which) => (float16[2, 8] y) {
        a = own.Project(x, w)
        y = If(which) <then_branch = t () => (float16[2, 8] p) { p = MatMul(a, w) },
                       else_branch = e () => (float16[2, 8] q) { q = MatMul(x, w) }> }
        <domain: "own", opset_import: ["": 17]> Project (u, v) => (z) { z = MatMul(u, v) }"""
    model, x = model_of(text, w=normal(8, 8).astype("float16")), normal(2, 8).astype("float16")
    report = kiln.quantize(model, out, {"x": x, "which": True}, weights=8)
    assert [layer.snr is None for layer in report.layers].count(True) == 2
    assert "w" not in Written(out).arrays
    assert agreement(model, out, x, np.array(False)) > 35


OLD_FORMS = [
    (7, "b = Upsample<scales = [1.0, 1.0, 1.5, 2.0]>(a) y = Slice<starts = [1], ends = [2]>(b)"),
    (9, "b = Clip<max = 0.5>(a) y = Pad<pads = [0, 0, 1, 0, 0, 0, 0, 2], value = 3.0>(b)"),
    (9, "b, c = TopK<k = 2>(a) d = Scatter<axis = 3>(a, c, b) y = Dropout<ratio = 0.3>(d)"),
    (10, "s = Constant<value = float[4] {1, 1, 0.6, 0.4}>() y = Resize(a, s)"),
    (11, "b = Softmax(a) c = LogSoftmax<axis = 3>(b) d = Hardmax<axis = 2>(a) y = Add(c, d)"),
    (11, "b = ReduceSum<axes = [1]>(a) c = Squeeze<axes = [1]>(b) y = Unsqueeze<axes = [0]>(c)"),
    (12, "b, c = Split<axis = 1, split = [1, 3]>(a) d, e = Split(c) y = ReduceMax<axes = [1]>(e)"),
    (16, "s = Constant<value = float[2, 1, 1, 2] {0.1, 0.2, 0.3, 0.4}>() y = GridSample(a, s)"),
    (18, "s = Constant<value = float[2] {2, 3}>() y = GroupNormalization<num_groups = 2>(a, s, s)"),
]


@pytest.mark.parametrize(("opset", "body"), OLD_FORMS)
def test_raising_the_opset_changes_no_result(out, opset, body):
    text = "g (float[2, 4, 5, 8] a) => (float[?, ?, ?, ?] y, float[2, 4, 5, 8] z)"
    model, a = (
        model_of(f"{text} {{ z = MatMul(a, w) {body} }}", opset, w=(8, 8)),
        normal(2, 4, 5, 8),
    )
    kiln.quantize(model, out, weights=4)
    assert Written(out).model.opset_import[0].version == 21
    assert kiln.compile(out)(a)[0] == pytest.approx(kiln.compile(model)(a)[0], abs=1e-5)


def test_a_form_that_cannot_be_raised_is_refused(out):
    text = """g (float[8, 8] x, float[2] s) => (float[?, ?] y) {
        a = MatMul(x, w) [grow] y = Resize(a, s) }"""
    with pytest.raises(kiln.UnsupportedError, match=r'"grow".*opset 21'):
        kiln.quantize(model_of(text, 10, w=(8, 8)), out, weights=4)
