"""float16 and bfloat16 models: what rounds, what does not, and how their weights are stored."""

import ml_dtypes
import numpy as np
import onnx
import pytest

from tensorkiln.runtime.os import host
from tests.support.onnx_models import assert_same, compiled, imported, model, noise

X = np.float16([[300, 30, -60, 3]])
INTEGERS = {"zero": 0, "one": 1, "two": 2, "first": [0], "last": [-1], "order": [0, 1, 2, 3]}
STEP = "step (int64 i, bool go, float16[1,4] a) => (bool on, float16[1,4] b"
ARM = "arm () => (float16[1,4] r)"

# Ways from the squares `s`, of which one is beyond float16, to the same values `t`.
WAYS = {
    "views": "a = Transpose(s) b = Squeeze(a, last) c = Unsqueeze(b, first) t = Flatten(c)",
    "concat": "a = Concat<axis=0>(x, s) b, t = Split<axis=0, num_outputs=2>(a)",
    "where": "a = Equal(x, x) t = Where(a, s, x)",
    "gather": "t = Gather<axis=1>(s, order)",
    "scatter": "a = Unsqueeze(order, first) t = ScatterElements<axis=1>(x, a, s)",
    "sort": "a = Shape<start=1>(s) b, c = TopK(s, a) t = ScatterElements<axis=1>(x, c, b)",
    "cast to the same type": "a = Cast<to=10>(s) t = CastLike(a, x)",
    "casts around Max": "a = Cast<to=1>(s) b = Max(a, a) t = Cast<to=10>(b)",
    "sequence": """a = SequenceConstruct(x) b = SequenceInsert(a, s) c = SequenceErase(b, zero)
        d = ConcatFromSequence<axis=0>(c) e = SplitToSequence(d) t = SequenceAt(e, zero)""",
    "appended list": """a = SequenceEmpty<dtype=10>() b = ReduceMin<keepdims=0>(x) c = Abs(b)
        n = Cast<to=7>(c) d = Loop(n, , a) <body = step (int64 i, bool go, e) => (bool on, f) {
            on = Identity(go) f = SequenceInsert(e, s) }> t = SequenceAt(d, one)""",
    "function": "t = local.Turned(s)",
    "com.microsoft": "a = com.microsoft.FastGelu(s) t = com.microsoft.QuickGelu(a)",
    "if": f"""a = ReduceMax<keepdims=0>(x) b = Cast<to=9>(a)
        t = If(b) <then_branch = {ARM} {{ r = Identity(s) }},
                   else_branch = {ARM} {{ r = Identity(x) }}>""",
    "loop from it": f"t = Loop(two, , s) <body = {STEP}) {{ on = Identity(go) b = Identity(a) }}>",
    "loop to it": f"""a, c = Loop(two, , x) <body = {STEP}, float16[1,4] row) {{
        on = Identity(go) b = Mul(x, x) row = Identity(a) }}> t = Gather(c, one)""",
    "scan": """a, t = Scan(x, s) <num_scan_inputs=1, scan_input_axes=[1], scan_output_axes=[1],
        body = step (float16[1,4] b, float16[1] c) => (float16[1,4] d, float16[1] e) {
            d = Identity(b) e = Abs(c) }>""",
    "recurrent": """a = Unsqueeze(s, first) w = Constant<value = float16[1,4,4] {
        15360,0,0,0, 0,15360,0,0, 0,0,15360,0, 0,0,0,15360}>()
        b, c = RNN<hidden_size=4, activations=["Relu"]>(a, w, w) t = Squeeze(c, first)""",
}


def with_domains(proto):
    text = """<domain: "local", opset_import: ["" : 21]>
        Turned (a) => (c) { b = Transpose(a) c = Transpose(b) }"""
    proto.functions.append(onnx.parser.parse_function(text))
    proto.opset_import.extend(onnx.helper.make_opsetid(x, 1) for x in ("local", "com.microsoft"))
    return proto


def run_and_folded(proto, **feed):
    """The results, which folding must give too wherever it gives any."""
    results = list(compiled(proto).run(feed).values())
    for value, result in zip(imported(proto, constants=feed).outputs.values(), results):
        if value.array is not None:
            assert_same([value.array], [result], 0)
    return results


@pytest.mark.parametrize("way", WAYS)
def test_a_value_is_not_rounded_on_its_way(way):
    text = f"(float16[1,4] x) => (y) {{ s = Mul(x, x) {WAYS[way]} y = Sqrt(t) }}"
    assert_same(run_and_folded(with_domains(model(text, **INTEGERS)), x=X), [np.abs(X)], 0)


def test_a_norm_and_a_mask_that_are_written_out():
    text = """(float16[n,4] x, float16[n,4] m) => (y, z) {
        p = Pow(x, two) v = ReduceMean(p, last) s = Sqrt(v) y = Div(x, s)
        a = Add(y, m) z = Softmax(a)
    }"""
    y = X / np.sqrt(np.mean(np.float64(X) ** 2))
    proto = model(text, two=np.float16(2), last=[-1])
    got = run_and_folded(proto, x=X, m=np.full_like(X, -65504))
    assert_same(got, [np.float16(y), np.float16(np.exp(y) / np.exp(y).sum())], 2e-3)


@pytest.mark.parametrize(("dtype", "code"), [("float16", 10), ("bfloat16", 16)])
def test_only_a_cast_and_an_output_round(dtype, code):
    text = f"""({dtype}[2] x, float[2] f) => (sum, back, wide, narrowed, like) {{
        sum = Add(x, big) back = Sub(sum, big) wide = Cast<to=1>(sum)
        a = Cast<to={code}>(f) narrowed = Sub(a, big)
        b = CastLike(f, sum) like = Sub(b, big)
    }}"""
    x, big = np.array([1, 0.5], dtype), np.array(4096, dtype)
    f = np.float32([4097, 4096.5])
    got = run_and_folded(model(text, big=big), x=x, f=f)
    assert_same(got, [np.full(2, big), x, f, np.zeros_like(x), np.zeros_like(x)], 0)


def test_operators_that_depend_on_the_type_see_float16():
    text = """(float16[1,4] x) => (bits, infinite, eye, random, steps, clipped) {
        s = Mul(x, x) bits = BitCast<to=5>(s) infinite = IsInf(s) eye = EyeLike(s)
        random = RandomUniformLike<low=2.0, high=2.0>(s) clipped = Clip(s)
        a = Add(x, big) steps = QuantizeLinear(a, unit, origin)
    }"""
    proto = model(text, 26, big=np.float16(4096), unit=np.float16(1), origin=np.int16(0))
    s = np.float16([[np.inf, 900, 3600, 9]])
    wanted = [s.view("int16"), np.isinf(s), np.eye(1, 4, dtype="f2"), np.full_like(X, 2)]
    assert_same(run_and_folded(proto, x=X), [*wanted, np.int16(X + np.float16(4096)), s], 0)


def test_a_cache_that_takes_a_computed_value_is_updated_in_place():
    text = """(float16[1,3,4] past, float16[1,1,4] x, int64[1] at) => (present) {
        new = Add(x, x) present = TensorScatter(past, new, at)
    }"""
    cache = np.ones((1, 3, 4), "float16")
    feed = {"past": cache, "x": X[None], "at": np.int64([1])}
    compiled(model(text, 24)).run(feed, out={"present": cache})
    np.testing.assert_array_equal(cache[0], [[1] * 4, 2 * X[0], [1] * 4])


def test_a_cache_that_grows_is_read_as_the_next_step_will_find_it():
    text = """(float16[n] past, float16[1] x) => (present, y) {
        new = Add(x, big) present = Concat<axis=0>(past, new) y = Sub(present, big)
    }"""
    big = np.float16(4096)
    got = run_and_folded(model(text, big=big), past=np.float16([4100]), x=np.float16([1]))
    assert_same(got, [np.float16([4100, 4096]), np.float16([4, 0])], 0)


def test_grouped_attention_writes_computed_keys_into_float16_caches():
    text = """(float16[1,1,8] x, float16[1,1,3,8] keys, float16[1,1,3,8] values) => (y, k, v) {
        a = Add(x, x)
        y, k, v = com.microsoft.GroupQueryAttention<num_heads=1, kv_num_heads=1>(
            a, a, a, keys, values, last, total)
    }"""
    proto = with_domains(model(text, last=np.int32([0]), total=np.int32(1)))
    x, (keys, values) = np.float16(noise(1, 1, 8)), np.zeros((2, 1, 1, 3, 8), "float16")
    got = compiled(proto).run(
        {"x": x, "keys": keys, "values": values}, out={"k": keys, "v": values}
    )
    assert_same([got["y"], keys[:, :, 0], values[:, :, 0]], [2 * x] * 3, 0)


def test_sums_of_a_scatter_and_dequantised_values_are_not_rounded():
    text = """(float16[1] x, float16[2] u, int16[1] q) => (y, z) {
        a = ScatterElements<reduction="add">(x, at, u) y = Sub(a, x)
        b = DequantizeLinear(q, unit) z = Sub(b, x)
    }"""
    proto = model(text, at=[0, 0], unit=np.float16(1))
    got = run_and_folded(proto, x=np.float16([4096]), u=np.float16([1, 2]), q=np.int16([4097]))
    assert_same(got, [np.float16([3]), np.float16([1])], 0)


LAYERS = {
    "product": ((5, 128), (128, 256), "y = MatMul(x, w)"),
    "moved": ((5, 128), (32768,), "a = Reshape(w, rows) b = Transpose(a) y = MatMul(x, b)"),
    "convolution": ((1, 64, 9, 9), (64, 64, 3, 3), "y = Conv<strides=[2,2]>(x, w)"),
    "normalised": (
        (1, 512, 3, 3),
        (64, 512, 1, 1),
        "a = Conv(x, w) y = BatchNormalization(a, gains, gains, gains, gains)",
    ),
    "table": ((2, 64), (512, 64), "a = ArgMax<axis=1>(x) b = Gather(w, a) y = Add(x, b)"),
    "recurrent": ((3, 1, 64), (1, 256, 64), "y = LSTM<hidden_size=64>(x, w, w)"),
}


@pytest.mark.skipif(host.levels()[-1] == "x86-64-v2", reason="needs instructions for float16")
@pytest.mark.parametrize("layer", LAYERS)
def test_weights_stay_narrow_and_give_what_float32_does(layer):
    shape, weights, body = LAYERS[layer]
    dtype = ml_dtypes.bfloat16 if layer == "moved" else np.float16
    x, w, gains = (a.astype(dtype) for a in (noise(*shape), noise(*weights) / 8, noise(64) + 2))
    narrow, wide = (
        compiled(
            model(
                f"({name}{list(shape)} x) => (y) {{ {body} }}",
                **{"w": w.astype(kind), "gains": gains.astype(kind), "rows": [256, 128]},
            )
        )
        for name, kind in ((x.dtype.name, dtype), ("float", np.float32))
    )
    assert_same([narrow(x)], [wide(np.float32(x)).astype(dtype)], ml_dtypes.finfo(dtype).eps)
    assert narrow._artifact.weights.size < 0.6 * wide._artifact.weights.size


def test_folded_weights_that_float16_cannot_hold_stay_wide():
    text = "(float16[2,128] x) => (y) { a = Add(w, big) b = MatMul(x, a) y = Sub(b, big) }"
    w, x = np.float16(np.rint(noise(128, 128) * 8) / 8), np.eye(2, 128, dtype="float16")
    assert_same([compiled(model(text, w=w, big=np.float16(4096)))(x)], [w[:2]], 0)
