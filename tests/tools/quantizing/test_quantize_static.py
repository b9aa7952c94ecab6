"""Weights and activations in 8 bits."""

import tracemalloc

import numpy as np
import onnx
import pytest

import tensorkiln as kiln
from tensorkiln.tools.quantizing.rounding import by_channel, scale_and_zero_point
from tests.support.float_models import Written, agreement, decibels, dense, model_of, normal


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.onnx"


def residual():
    text = """g (float[n, 3, 8, 8] x) => (float[n, 5] y) <float low = {0.0}, float high = {6.0}> {
        [stem] a = Conv<pads = [1, 1, 1, 1]>(x, w1)
        b = BatchNormalization(a, gain, shift, mean, variance)
        c = Relu(b)
        [pool] d = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(c)
        [inner] e = Conv(d, w2, b2)
        [join] f = Add(e, d)
        g = Clip(f, low, high)
        h = Flatten(g)
        [head] y = Gemm<transB = 1, alpha = 0.5, beta = 2.0>(h, w3, b3) }"""
    weights = dict.fromkeys(["gain", "shift", "mean", "b2"], (4,))
    weights |= {"w1": (4, 3, 3, 3), "w2": (4, 4, 1, 1), "w3": (5, 64), "b3": (5,)}
    return model_of(text, 12, variance=np.float32([0.1, 0.2, 0.3, 0.4]), **weights)


def test_pairs_stand_where_engines_fuse_them(out):
    model, x = residual(), normal(6, 3, 8, 8)
    model.metadata_props.add(key="labels", value="a,b")
    before = model.SerializeToString()
    report, file = kiln.quantize(model, out, x), Written(out)
    assert model.SerializeToString() == before
    assert file.model.metadata_props == model.metadata_props
    assert "BatchNormalization" not in file.operators
    readers = [file.readers(name) for name in ("stem", "inner", "join", "head")]
    assert readers == [["Relu"], ["QuantizeLinear"], ["Clip"], []]
    assert file.operand("pool", 0) == file.operand("inner", 0) == file.operand("join", 1)
    for name, channels in [("stem", 4), ("inner", 4), ("head", 5)]:
        (_, step, zero), (weight, steps, zeros), (bias, bias_steps, _) = (
            file.operand(name, position) for position in range(3)
        )
        assert (zero.dtype, weight.dtype, bias.dtype) == ("uint8", "int8", "int32")
        assert steps.shape == (channels,) and not zeros.any()
        assert np.array_equal(bias_steps, step * steps)
    assert report.samples == 6 and report.outputs["y"] > 30
    assert report.outputs["y"] == pytest.approx(agreement(model, out, x), abs=0.5)
    assert {layer.name for layer in report.layers} == {"stem", "inner", "join", "head"}


def test_an_excluded_layer_keeps_its_floats_and_is_no_candidate_for_fusion(out):
    model = residual()
    report, file = kiln.quantize(model, out, normal(2, 3, 8, 8), exclude="inn*"), Written(out)
    x, weight, _ = file.nodes["inner"].input
    assert np.array_equal(file.arrays[weight], normal(4, 4, 1, 1, seed=7) / 4)
    assert file.producers[x].op_type == "Sum"
    assert report.kept == {"inner": "it is excluded"} and report.outputs["y"] > 30


def test_the_report_finds_the_sensitive_layer(out):
    text = """g (float[n, 2, 8] x) => (float[n, 2, 8] y) {
        [first] a = MatMul(x, w) [bias] b = Add(c, a) [second] y = MatMul(b, v) }"""
    offset, v, x = np.float32([300] + [0] * 7), normal(8, 8), normal(9, 2, 8)
    v[0] = 0  # so the outlier takes the range, and adds nothing to the signal
    model = model_of(text, w=(8, 8), c=offset, v=v)
    report, file = kiln.quantize(model, out, x), Written(out)
    assert [layer.name for layer in report.layers] == ["second", "first"]
    assert file.operand("bias", 1)[0].dtype == "int32"
    (_, step, zero), (numbers, steps, _) = file.operand("first", 0), file.operand("first", 1)
    rounded = ((np.rint(x / step) + zero).clip(0, 255) - zero) * step @ (numbers * steps)
    exact = x @ (normal(8, 8, seed=1) / 4)
    assert report.layers[1].snr == pytest.approx(decibels(exact, rounded), abs=0.01)
    assert str(report).splitlines()[1].startswith("second")
    assert kiln.quantize(model, out, x, exclude=["second"]).outputs["y"] > report.outputs["y"] + 15


def test_percentiles_clip_both_tails(out):
    x = normal(20, 100, 8)
    x[0, 0, :2] = 1000, -500
    kiln.quantize(dense("rows, 8"), out, x, method="percentile", percentile=99)
    _, step, zero = Written(out).operand("layer", 0)
    ends = (np.array([0, 255]) - int(zero)) * step
    assert ends == pytest.approx(np.percentile(x, [1, 99]), rel=0.02)


def test_a_convolution_that_is_an_output_ends_in_a_pair(out):
    text = """g (float[1, 2, 5] x) => (float[1, 2, 5] a, float[1, 2, 5] y) {
        [conv] a = Conv(x, w) y = Relu(a) }"""
    report = kiln.quantize(model_of(text, w=(2, 2, 1)), out, normal(1, 2, 5))
    assert Written(out).readers("conv") == ["QuantizeLinear"]
    assert min(report.outputs.values()) > 30


@pytest.mark.parametrize("value", [0, 1e-30, 3])
def test_constant_data_and_channels_get_valid_scales(out, value):
    w, b = normal(8, 8), normal(8)
    w[:, 0], w[:, 1], w[:, 2], b[1] = 0, 1e-20, 0.5, 1e6
    x = np.full((1, 8), value, "float32")
    kiln.quantize(dense(w=w, b=b), out, x)
    for position in range(3):
        steps = Written(out).operand("layer", position)[1]
        assert np.isfinite(steps).all() and (steps >= np.finfo("float32").tiny).all()
    assert kiln.compile(out)(x) == pytest.approx(x @ w + b, rel=0.01, abs=0.1)


def test_no_input_takes_a_sum_past_int32():
    rounded = by_channel(np.ones((100_000, 1), "float32"), 1, np.float32([1e3]), 0.01)
    assert 255 * rounded.numbers.sum(dtype="int64") + 1e3 / 0.01 / rounded.scales[0] < 2**31


def test_a_grid_stays_within_its_clip():
    scale, zero = scale_and_zero_point(-1, 1, -1, 1)
    assert -1 <= -zero * scale < -0.99 and 0.99 < (255 - zero) * scale <= 1


def test_memory_does_not_grow_with_the_samples(out):
    def peak(count):
        tracemalloc.start()
        feeds = (normal(4096, 8, seed=seed) for seed in range(count))
        report = kiln.quantize(dense("rows, 8"), out, feeds, method="percentile")
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert report.samples == count
        return most

    assert peak(2) + 2**21 > peak(100)


def test_weights_of_an_old_file_are_no_longer_inputs(out):
    text = "g (float[2, 8] x, float[8, 8] w, float[8] c) => (float[2, 8] y)"
    model = model_of(text + "{ a = MatMul(x, w) y = Sub(a, c) }", 7, w=(8, 8), c=(8,))
    model.ir_version = 3
    kiln.quantize(model, out, normal(2, 8))
    assert [info.name for info in onnx.load(out).graph.input] == ["x"]
