"""The com.microsoft activations, products and normalisations, and what they refuse."""

import math

import numpy as np
import pytest

import tensorkiln as kiln
from tests.support.microsoft_models import ints, one_node, run
from tests.support.onnx_models import assert_same, imported, noise

X, SKIP, BIAS = noise(2, 3, 8) * 3, noise(3, 8), noise(8)
GAMMA, BETA = noise(8, seed=1), noise(8, seed=2)


def gelu(x):
    return x * (1 + np.vectorize(math.erf, ["float32"])(x / 2**0.5)) / 2


def fast_gelu(x):
    return x * (1 + np.tanh((2 / math.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2


def inverse_rms(x, epsilon):
    return 1 / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon)


def layer_norm(x, epsilon):
    mean = x.mean(-1, keepdims=True)
    inverse = inverse_rms(x - mean, epsilon)
    return [(x - mean) * inverse * GAMMA + BETA, mean, inverse]


A, B, IMAGE, FILTERS = noise(4, 2, 3), noise(2, 5, 4), noise(1, 2, 3, 3), noise(2, 2, 1, 1)
CASES = {
    "Gelu": ([X], {}, gelu(X)),
    "BiasGelu": ([X, BIAS], {}, gelu(X + BIAS)),
    "FastGelu": ([X, BIAS], {}, fast_gelu(X + BIAS)),
    "QuickGelu": ([X], {}, X / (1 + np.exp(-1.702 * X))),
    "BiasSplitGelu": ([X, BIAS], {}, (X + BIAS)[..., :4] * gelu((X + BIAS)[..., 4:])),
    "BiasAdd": ([X, BIAS, X * X], {}, X + BIAS + X * X),
    "FusedMatMul": (
        [A, B],
        {"alpha": 0.5, "transA": 1, "transB": 1, "transBatchA": 1},
        np.einsum("kbi,bjk->bij", A, B) / 2,
    ),
    "FusedGemm": (
        [SKIP, SKIP, BIAS],
        {"transA": 1, "activation": "HardSigmoid", "activation_alpha": 2.0, "activation_beta": 0.1},
        np.clip((SKIP.T @ SKIP + BIAS) * 2 + 0.1, 0, 1),
    ),
    "FusedConv": (
        [IMAGE, FILTERS, None, IMAGE],
        {"activation": "Clip", "activation_params": [-0.2, 0.5]},
        np.clip(np.einsum("nchw,ocyx->nohw", IMAGE, FILTERS) + IMAGE, -0.2, 0.5),
    ),
}


@pytest.mark.parametrize("op_type", CASES)
def test_fused_arithmetic(op_type):
    inputs, attributes, expected = CASES[op_type]
    assert_same(run(op_type, inputs, **attributes), [expected])


def test_skip_normalisations():
    total = X + SKIP + BIAS
    got = run("SkipLayerNormalization", [X, SKIP, GAMMA, BETA, BIAS], 4, epsilon=0.1)
    assert_same(got, [*layer_norm(total, 0.1), total])
    inverse = inverse_rms(total, 1e-12)
    got = run("SkipSimplifiedLayerNormalization", [X, SKIP, GAMMA, BIAS], 4)
    assert_same(got, [total * inverse * GAMMA, inverse * 0, inverse, total])


def test_normalisations_that_onnx_runtime_writes_in_the_standard_domain():
    assert_same(run("LayerNormalization", [X, GAMMA, BETA], 3, domain=""), layer_norm(X, 1e-5))
    half, gain = X.astype("float16"), GAMMA.astype("float16")
    inverse = inverse_rms(half.astype("float32"), 1e-5)
    got = run("SimplifiedLayerNormalization", [half, gain], 2, domain="")
    assert_same(got, [(half * inverse * gain).astype("float16"), inverse], 1e-3)


def test_embeddings():
    words, places, segments = noise(9, 8), noise(4, 8), noise(2, 8)
    ids, kinds = ints([[8, 0, 3], [1, 1, 2]]), ints([[0, 1, 1], [1, 0, 0]])
    inputs = [ids, kinds, words, places, segments, GAMMA, BETA, ints([[1, 1, 1], [1, 0, 0]])]
    total = words[ids] + places[:3] + segments[kinds]
    got = run("EmbedLayerNormalization", inputs, 3)
    assert_same(got, [layer_norm(total, 1e-12)[0], ints([3, 1]), total])
    inputs = [ids, None, words, places, None, GAMMA, BETA, None, ints([[3, 3, 0]])]
    got = run("EmbedLayerNormalization", inputs, 2)
    assert_same(got, [layer_norm(words[ids] + places[[3, 3, 0]], 1e-12)[0], ints([0, 0])])
    with pytest.raises(kiln.InputError, match="index 9 is out of range for a table of 9 rows"):
        run("EmbedLayerNormalization", [ids + 1, *inputs[1:]])


GROUPED, HEADS = [X, X, X, None, None, ints([2, 2]), ints(3)], {"num_heads": 2, "kv_num_heads": 2}
INVALID, REFUSED = kiln.ModelError, kiln.UnsupportedError


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "error", "message"),
    [
        ("Gelu", [ints([1])], {}, INVALID, "cannot have type int32"),
        ("Gelu", [X], {"fast": 1}, INVALID, "no attribute .fast"),
        ("QuickGelu", [X], {"alpha": "big"}, INVALID, "alpha. must have type float, not string"),
        ("BiasGelu", [X], {}, INVALID, "at least 2, but is 1; the inputs are x, bias"),
        ("FusedGemm", [SKIP, SKIP.T], {"transA": 1.0}, INVALID, "transA. must have type int"),
        ("Attention", [X, noise(8, 24)], {"num_heads": 0}, INVALID, "num_heads must be positive"),
        ("Attention", [X, noise(8, 24)], {"num_heads": 2, "unidirectional": 2}, REFUSED, "one of"),
        ("BiasGelu", [X, None], {}, INVALID, "bias. is required"),
        ("BiasGelu", [X, BIAS.astype("float16")], {}, INVALID, "the same type"),
        ("BiasGelu", [X, BIAS[:1]], {}, INVALID, "input bias must have size 8"),
        ("FastGelu", [X], {"bias": 1.0}, INVALID, "must be an input"),
        ("FusedGemm", [SKIP, SKIP.T], {"activation": "Exp"}, REFUSED, "activation is .Exp"),
        ("FusedConv", [IMAGE, FILTERS], {"activation": "Clip"}, INVALID, "activation_params"),
        ("Attention", [X, noise(8, 24)], {}, INVALID, "num_heads. is required"),
        ("Attention", [X, noise(8, 24)], {"num_heads": 3}, INVALID, "into 3 heads"),
        ("Attention", [X, noise(8, 24), None, ints([1] * 3)], {"num_heads": 2}, INVALID, "3 len"),
        ("MultiHeadAttention", [X, *[None] * 8, ints(0)], {"num_heads": 2}, REFUSED, "indirect"),
        ("GroupQueryAttention", GROUPED, HEADS | {"k_quant_type": "PER_TENSOR"}, REFUSED, "k_q"),
        ("GroupQueryAttention", GROUPED, HEADS | {"do_rotary": 1}, INVALID, "needs inputs cos"),
        ("GroupQueryAttention", GROUPED, HEADS | {"local_window_size": 0}, INVALID, "local_win"),
        ("RotaryEmbedding", [X, ints([0]), SKIP, SKIP], {"scale": 2.0}, REFUSED, "scale is"),
    ],
)
def test_bad_nodes_are_named(op_type, inputs, attributes, error, message):
    with pytest.raises(error, match=f"node .it. .{op_type}.: .*{message}"):
        imported(one_node(op_type, inputs, **attributes)[0])
