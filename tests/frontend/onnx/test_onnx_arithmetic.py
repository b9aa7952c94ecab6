"""Element-wise operators, reductions, normalisations, products and attention."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from tensorkiln.graph.expand import expand_graph
from tensorkiln.ir import expr, rewrite
from tests.support.onnx_models import assert_same, check, compiled, feeds, imported, model, noise


def softmax(x, axis):
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def primitives(proto):
    [y] = expand_graph(imported(proto)).outputs
    return {node.name for node in rewrite.nodes(y.body) if isinstance(node, expr.Op)}


@pytest.mark.parametrize(
    ("op", "exact"),
    [
        ("Sigmoid", lambda x: np.exp(-np.logaddexp(0, -x))),
        ("Softplus", lambda x: np.logaddexp(0, x)),
        ("Mish", lambda x: x * np.tanh(np.logaddexp(0, x))),
        ("Elu", lambda x: np.where(x < 0, np.expm1(np.minimum(x, 0)), x)),
        ("Swish", lambda x: x * np.exp(-np.logaddexp(0, -x))),
        ("Relu", lambda x: np.maximum(x, 0)),
    ],
)
def test_activations_are_accurate_at_every_magnitude_without_libm(op, exact):
    proto = model(f"(float[n] x) => (y) {{ y = {op}(x) }}", 24)
    sizes = np.geomspace(1e-20, 1e30, 500)
    x = np.float32([*sizes, *-sizes, 0, np.nan])
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(compiled(proto)(x), exact(np.float64(x)), 2e-6, 1e-35)
    assert not primitives(proto) & {"expm1", "log1p", "power"}


@pytest.mark.parametrize("exponent", [2.0, 3, 0.5, -0.5, -1.0, -2, 0.0])
def test_common_powers_are_products_and_roots(exponent):
    proto = model("(float[n] x) => (y) { y = Pow(x, e) }", e=exponent)
    check(proto, {"x": noise(37) + 1.5}, expect=lambda x: x**exponent)
    assert "power" not in primitives(proto)


def test_integers_round_toward_zero_and_keep_every_bit():
    text = """(int64[4] a, int64[4] b) => (q, m, f) {
        q = Div(a, b) m = Mod(a, b) f = Mod<fmod=1>(a, b)
    }"""
    a, b = np.array([-9, 9, -9, 3 * 2**58 + 16]), np.array([4, -4, -4, 3])
    assert_same(compiled(model(text))(a, b), [[-2, -2, 2, 2**58 + 5], a % b, np.fmod(a, b)])


def test_a_symbolic_size_may_turn_out_to_broadcast():
    proto = model("(float[a,b] x, float[c] z) => (y) { y = Sub(x, z) }")
    pairs = [((2, 3), 3), ((2, 3), 1), ((2, 1), 4), ((2, 0), 1)]
    check(proto, *({"x": noise(*x), "z": noise(z)} for x, z in pairs), breaks_assumptions=True)


def test_softmax_before_opset_13_spans_the_trailing_axes():
    proto = model("(float[a,b,c] x) => (y) { y = Softmax(x) }", 11)
    check(proto, *feeds((2, 3, 5)), expect=lambda x: softmax(x, (1, 2)))


def test_hardmax_before_opset_13_spans_the_trailing_axes():
    proto = model("(float[a,b,c] x) => (y) { y = Hardmax(x) }", 11)
    check(proto, *feeds((2, 3, 5)), expect=lambda x: np.float32(x == x.max((1, 2), keepdims=True)))


@pytest.mark.parametrize(
    "body",
    [
        "y = ReduceMean<keepdims=0>(x, axes)",
        "y = ReduceLogSumExp(x, axes)",
        "y = ReduceL2(x)",
        "y = ArgMin<axis=1, select_last_index=1>(x)",
        "y = LogSoftmax<axis=1>(x)",
        "y = LayerNormalization<axis=1>(x, one, one)",
        "y = InstanceNormalization(x, scale, bias)",
        "y = GroupNormalization<num_groups=2>(x, scale, bias)",
        "y = GlobalAveragePool(x)",
    ],
)
def test_rows_of_symbolic_length(body):
    constants = {"axes": [0, -1], "one": [1.5], "scale": noise(6), "bias": noise(6, seed=1)}
    check(
        model(f"(float[n,6,m] x) => (y) {{ {body} }}", **constants), *feeds((3, 6, 37), (1, 6, 4))
    )


def test_group_norm_before_opset_21_scales_each_group():
    proto = model(
        "(float[n,4,m] x) => (y) { y = GroupNormalization<num_groups=2>(x, s, b) }",
        18,
        s=[2.0, 3.0],
        b=[0.0, 1.0],
    )

    def expect(x):
        rows = x.reshape(len(x), 2, -1)
        rows = (rows - rows.mean(2, keepdims=True)) / np.sqrt(rows.var(2, keepdims=True) + 1e-5)
        return (rows * np.float32([[2], [3]]) + np.float32([[0], [1]])).reshape(x.shape)

    check(proto, *feeds((2, 4, 5)), expect=expect)


def test_layer_norm_survives_a_large_mean():
    proto = model("(float[1,256] x) => (y) { y = LayerNormalization(x, s) }", s=[1.0])
    x = 20000.0 + np.arange(256)[None] * 7 % 32
    assert_same([compiled(proto)(np.float32(x))], [np.float32((x - x.mean()) / x.std())], 1e-3)


def test_reductions_of_nothing():
    text = """(float[n,m] x) => (s, p, top, e, g) {
        s = ReduceSum(x, a) p = ReduceProd(x, a) top = ReduceMax(x, a) e = Softmax(x)
        g = Gemm<transB=1>(x, x)
    }"""
    column = np.ones((3, 1), np.float32)
    expected = [0 * column, column, -np.inf * column, noise(3, 0), np.zeros((3, 3), np.float32)]
    assert_same(compiled(model(text, a=[1]))(noise(3, 0)), expected)


@pytest.mark.parametrize("options", ["exclusive=0", "exclusive=1, reverse=1"])
def test_long_running_sums(options):
    proto = model(f"(int64[2,n] x) => (y) {{ y = CumSum<{options}>(x, axis) }}", axis=1)
    check(proto, *({"x": np.int64(noise(2, n) * 99)} for n in (9001, 1, 64, 4096)))


def test_running_sums_down_columns():
    proto = model("(int32[2,n,c] x) => (y) { y = CumSum<reverse=1>(x, axis) }", axis=1)
    shapes = [(2, 513, 277), (2, 256, 16), (2, 0, 3), (2, 3, 0)]
    check(proto, *({"x": np.int32(noise(*shape) * 99)} for shape in shapes), folds=False)


@pytest.mark.parametrize(
    ("left", "right"),
    [("k", "k"), ("k", "b,k,n"), ("b,m,k", "k"), ("b,1,m,k", "c,k,n"), ("m,k", "b,k,n")],
)
def test_matmul_ranks(left, right):
    proto = model(f"(float[{left}] a, float[{right}] z) => (y) {{ y = MatMul(a, z) }}")

    def feed(**sizes):
        shapes = ([sizes.get(label, 1) for label in dims.split(",")] for dims in (left, right))
        return {name: noise(*shape) for name, shape in zip("az", shapes)}

    check(
        proto,
        feed(b=2, c=3, m=5, k=7, n=19),
        feed(b=1, c=1, m=2, k=0, n=3),
        expect=lambda a, z: a @ z,
    )


@pytest.mark.parametrize(
    ("equation", "operands"),
    [
        ("ij,jk,kl->li", "xxx"),
        ("Ba,aA", "xx"),
        ("ii,jk->j", "xx"),
        ("...i, ...i -> ...", "xx"),
        ("ij,ij,ij,kj->k", "xxxx"),
    ],
)
def test_einsum(equation, operands):
    body = f'y = Einsum<equation="{equation}">({", ".join(operands)})'
    proto = model(f"(float[n,n] x) => (y) {{ {body} }}")
    check(proto, *feeds((5, 5), (0, 0)), expect=lambda x: np.einsum(equation, *[x] * len(operands)))


def test_causal_attention_with_a_growing_cache():
    text = """(float[b,s,32] q, float[b,s,16] k, float[b,2,p,8] old, bool[b,1,1,t] mask)
              => (y, keys, values) {
        y, keys, values = Attention<q_num_heads=4, kv_num_heads=2, is_causal=1>(
            q, k, k, mask, old, old
        )
    }"""

    def feed(s, p):
        mask = np.ones((2, 1, 1, s + p), bool)
        mask[1, ..., 0] = False
        return {"q": noise(2, s, 32), "k": noise(2, s, 16), "old": noise(2, 2, p, 8), "mask": mask}

    proto = model(text, 24)
    run = compiled(proto)
    for s, p in [(5, 0), (1, 5), (3, 6)]:
        given = feed(s, p)
        wide = given | {"mask": np.repeat(given["mask"], s, 2)}
        assert_same(list(run.run(given).values()), ReferenceEvaluator(proto).run(None, wide))


@pytest.mark.parametrize("sizes", ["300,300", "h,w"])
@pytest.mark.parametrize("keepdims", [0, 1])
def test_a_mean_over_a_large_image_keeps_its_digits(sizes, keepdims):
    text = f"(float[{sizes},32] x) => (y) {{ y = ReduceMean<{keepdims=}>(x, axes) }}"
    y = compiled(model(text, axes=np.int64([0, 1])))(np.full((300, 300, 32), 0.1, np.float32))
    assert y.shape == (1, 1, 32)[-1 - 2 * keepdims :]
    np.testing.assert_allclose(y, 0.1, rtol=1e-5)
