"""Strings, sequences, maps and optionals as inputs and outputs."""

import pickle

import numpy as np
import onnx
import pytest

import tensorkiln as kiln
from tensorkiln.tools.distributed.predictor import Predictor
from tests.support.boundary import assert_equal, floats, ml_model, strings
from tests.support.onnx_models import compiled, compiled_once, noise

CLASSIFIER = """(string[n, 1] city, float[n, 2] x) => (string[n] label, seq(map(string, float)) p) {
    hot = ml.OneHotEncoder<cats_strings=["Oslo", "Lima"]>(city)
    flat = Flatten(hot)
    scores = Add(flat, x)
    best = ArgMax<axis=1, keepdims=0>(scores)
    label = Gather(classes, best)
    p = ml.ZipMap<classlabels_strings=["cold", "warm"]>(scores)
}"""
FEED = {"city": np.array([["Lima"], ["Rome"]]), "x": floats([0, 0], [0.5, 0.25])}
ANSWER = [strings("warm", "cold"), [{"cold": 0.0, "warm": 1.0}, {"cold": 0.5, "warm": 0.25}]]


def classifier_proto():
    return ml_model(CLASSIFIER, classes=strings("cold", "warm"))


@pytest.fixture(scope="module")
def classifier():
    return compiled(classifier_proto())


def test_a_classifier_is_called_like_any_model(classifier):
    assert "string[n, 1]" in repr(classifier)
    assert [x.dtype for x in classifier.outputs] == ["string", "seq(map(string,float32))"]
    assert_equal(list(classifier(*FEED.values())), ANSWER)
    assert_equal(classifier.run(FEED, ["p"])["p"], ANSWER[1])
    assert classifier.profile(FEED)


def test_it_is_saved_with_its_general_program_and_pickled(classifier, tmp_path):
    classifier.save(tmp_path / "m.kiln")
    for copy in (kiln.load(tmp_path / "m.kiln", 1), pickle.loads(pickle.dumps(classifier))):
        assert (copy.inputs, copy.outputs) == (classifier.inputs, classifier.outputs)
        assert_equal(list(copy.run(FEED).values()), ANSWER)
        assert_equal(copy([["Oslo"]], FEED["x"])[0], strings("cold", "cold"))


def test_it_comes_from_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORKILN_CACHE", str(tmp_path))
    compiled(classifier_proto())
    monkeypatch.setattr("tensorkiln.specialize.recipe.Recipe.compilation", None)
    assert_equal(list(compiled(classifier_proto()).run(FEED).values()), ANSWER)


@pytest.mark.parametrize(
    ("feed", "options", "words"),
    [
        ({"x": FEED["x"]}, {}, '"city" is missing; .*string'),
        (FEED | {"city": np.ones((2, 1))}, {}, "must hold strings, not float64"),
        (FEED | {"city": {"a": 1}}, {}, "no array of strings"),
        (FEED | {"city": [["a"], []]}, {}, "rows differ"),
        (FEED | {"city": ["a", "b"]}, {}, r'\[2\] does not fit "city": string'),
        (FEED, {"out": {"label": strings("", "")}}, "cannot be written to a buffer"),
        (FEED, {"outputs": ["scores"]}, "no output"),
    ],
)
def test_bad_calls(classifier, feed, options, words):
    with pytest.raises(kiln.InputError, match=words):
        classifier.run(feed, **options)


def test_interfaces_of_plain_tensors_refuse_it(classifier, tmp_path):
    with pytest.raises(kiln.UnsupportedError, match='batches of rows, as input "city"'):
        Predictor(classifier)
    with pytest.raises(kiln.UnsupportedError, match='tune the model, as input "city"'):
        kiln.tune(classifier_proto(), tmp_path / "log", 1)


def test_a_session_names_the_types_as_onnx_runtime_does():
    text = """(string[n] s, seq(double[2]) q, map(int64, float) m, optional(float[k, 2]) o,
        optional(seq(int64[j])) p) => (seq(map(int64, float)) z, map(int64, float) m, bool h)
        <float[1, 1] w = {1.0}> {
        z = ml.ZipMap<classlabels_int64s=[7]>(w)
        h = OptionalHasElement(o)
    }"""
    session = kiln.InferenceSession(ml_model(text).SerializeToString())
    assert [(x.type, x.shape) for x in (*session.get_inputs(), session.get_outputs()[0])] == [
        ("tensor(string)", ["n"]),
        ("seq(tensor(double))", []),
        ("map(int64,tensor(float))", []),
        ("optional(tensor(float))", ["k", 2]),
        ("optional(seq(tensor(int64)))", []),
        ("seq(map(int64,tensor(float)))", []),
    ]
    results = session.run(None, {"s": ["a"], "q": [], "m": {2: 0.5, 1: 3}})
    assert_equal(results, [[{7: 1.0}], {1: 3.0, 2: 0.5}, np.array(False)])


def test_a_session_converts_the_outputs_of_plain_inputs():
    text = """(float[n, 2] x, int64[n] best) => (p, label, list, y, label) {
        p = ml.ZipMap<classlabels_strings=["cold", "warm"]>(x)
        label = Gather(classes, best)
        list = SequenceConstruct(x, x)
        y = Neg(x)
    }"""
    session = kiln.InferenceSession(
        ml_model(text, classes=strings("cold", "warm")).SerializeToString()
    )
    x, label = floats([0, 1], [0.5, 0.25]), ANSWER[0]
    feed = {"best": np.array([1, 0]), "x": x}
    assert_equal(session.run(None, feed), [ANSWER[1], label, [x, x], -x, label])
    assert_equal(session.run(["y", "label"], feed), [-x, label])
    with pytest.raises(kiln.InputError, match='"x"'):
        session.run(None, feed | {"x": x[0]})


def test_a_session_may_replace_an_initializer():
    text = "(string[n] s, int64[1] i) => (string[1] y) <int64[1] i = {0}> { y = Gather(s, i) }"
    session = kiln.InferenceSession(ml_model(text).SerializeToString())
    assert_equal(session.run(None, {"s": ["a", "b"], "i": np.array([1])}), [strings("b")])


def test_strings_that_the_model_has_not_seen_keep_their_identity():
    text = """(string[n] a, string[n] b) => (same, y, first) {
        same = Equal(a, b)
        missing = Constant<value_string="nan">()
        is_missing = Equal(a, missing)
        filled = Where(is_missing, b, a)
        y = Pad(filled, pads)
        first = Gather(a, zero)
    }"""
    moved = compiled(ml_model(text, pads=[0, 1], zero=0))
    got = moved(strings("p", "q", np.nan, "t\0"), np.array([b"p", b"r", b"s", b"t"]))
    same = np.array([True, False, False, False])
    assert_equal(got, (same, strings("p", "q", "s", "t\0", ""), np.array("p", object)))


def test_strings_pass_through_control_flow_and_sequences():
    text = """(string[n] x, int64 steps, bool c) => (last, rows, list) {
        empty = SequenceEmpty<dtype=8>()
        last, list, rows = Loop(steps, , x, empty) <body = b (i, go, now, all) => (go, next, more, now) {
            next = If(c) <
                then_branch = t () => (u) { u = ml.LabelEncoder<keys_strings=["a"], values_strings=["b"], default_string="a">(now) },
                else_branch = e () => (v) { v = Identity(now) }>
            more = SequenceInsert(all, next)
        }>
    }"""  # noqa: E501
    loop, flipped = compiled_once(ml_model(text)), [strings("b", "a"), strings("a", "b")]
    assert_equal(loop(["a", "z"], 2, True), (flipped[1], strings(["a", "z"], ["b", "a"]), flipped))
    assert_equal(loop(["z"], 1, False)[2], [strings("z")])


def test_strings_may_have_a_rank_that_data_decides():
    text = """(string[n] x, bool[n] keep) => (y) { some = Compress(x, keep) y = Squeeze(some) }"""
    squeezed = compiled(ml_model(text))
    assert_equal(squeezed(["a", "b"], [True, True]), strings("a", "b"))
    assert_equal(squeezed(["a", "b"], [False, True]), np.array("b", object))


def test_a_string_may_be_pinned():
    text = "(string[n] a, string[1] b) => (y) { y = Concat<axis=0>(a, b) }"
    assert_equal(compiled(ml_model(text), constants={"b": ["end"]})(["a"]), strings("a", "end"))


@pytest.mark.parametrize(
    "node", ["Unique(x)", 'ScatterND<reduction="add">(x, i, x)', "Cast<to=1>(x)"]
)
def test_operators_on_text_are_refused_by_name(node):
    with pytest.raises(kiln.UnsupportedError, match=r':y" .*operators on text'):
        compiled(ml_model(f"(string[1] x) => (y) {{ y = {node} }}", i=[[0]]))


def test_a_model_that_specialises_has_a_boundary_too():
    text = """(float[2, 2] x, int64[k] axes) => (seq(map(int64, float)) y) {
        sums = ReduceSum<keepdims=0>(x, axes)
        y = ml.ZipMap<classlabels_int64s=[5, 4]>(sums)
    }"""
    x = floats([1, 2], [3, 4])
    assert_equal(compiled(ml_model(text))(x, [0]), [{4: 6.0, 5: 4.0}])
    with pytest.raises(kiln.UnsupportedError, match='true type of output "y"'):
        compiled(ml_model(text.replace("seq(map(int64, float)) ", "")))(x, [0])


def test_one_program_takes_sequences_of_any_length():
    text = """(seq(float16[n, 2]) x, float16[2] b) => (y, count) {
        y = SequenceMap(x, b) <body = f (p, q) => (r) { r = Add(p, q) }>
        count = SequenceLength(x)
    }"""
    mapped, b = compiled_once(ml_model(text)), np.float16([1, 2])
    for lengths in ([3, 0, 1], []):
        x = [np.arange(2 * n, dtype="float16").reshape(n, 2) for n in lengths]
        assert_equal(mapped(x, b), ([item + b for item in x], np.array(len(x))))
    for bad, words in (
        (b, "a list of arrays"),
        ([b], r"\[2\] does not fit"),
        ([noise(1, 2)], "16"),
    ):
        with pytest.raises(kiln.InputError, match=words):
            mapped(bad, b)


def test_a_sequence_without_a_rank_specialises_unless_that_is_pinned(tmp_path):
    text = "(seq(float) x, float b) => (seq(float) y) { y = SequenceInsert(x, b) }"
    proto, b = ml_model(text), np.array(1, "f")
    appending = compiled(proto)
    for x in ([noise(2, 3), noise(1, 1)], [noise(2), noise(1, 2, 2), b], []):
        assert_equal(appending(x, b), [*x, b])
    with pytest.raises(kiln.UnsupportedError, match='pin the rank of "x" with `shapes`'):
        appending.save(tmp_path / "m.kiln")
    compiled(proto, shapes={"x": [None]}).save(tmp_path / "m.kiln")
    assert_equal(kiln.load(tmp_path / "m.kiln")([noise(2)], b), [noise(2), b])
    with pytest.raises(kiln.InputError, match="cannot be pinned"):
        compiled(proto, constants={"x": []})


def test_one_program_takes_an_optional_that_is_filled_or_not():
    text = """(float[n] x, optional(float[n]) bias) => (y, optional(float[n]) echo) {
        has = OptionalHasElement(bias)
        y, echo = If(has) <
            then_branch = t () => (u, o) { b = OptionalGetElement(bias) u = Add(x, b) o = Optional(u) },
            else_branch = e () => (v, none) { v = Neg(x) none = Optional() }>
    }"""  # noqa: E501
    biased, x = compiled_once(ml_model(text)), noise(3)
    assert_equal(biased(x, x), (x + x, x + x))
    assert_equal(biased(x, None), (-x, None))
    assert_equal(biased.run({"x": x})["y"], -x)


def test_reading_an_empty_optional_is_an_error():
    reading = compiled(ml_model("(optional(string[2]) x) => (y) { y = OptionalGetElement(x) }"))
    assert_equal(reading(["a", "b"]), strings("a", "b"))
    with pytest.raises(kiln.InputError, match=r'"OptionalGetElement:y".*optional is empty'):
        reading(None)


def test_a_loop_carries_an_optional():
    text = """(optional(seq(int64)) x, int64 steps) => (seq(int64) y) {
        y = Loop(steps, , x) <body = b (i, go, now) => (go, next) {
            has = OptionalHasElement(now)
            list = If(has) <
                then_branch = t () => (u) { u = OptionalGetElement(now) },
                else_branch = e () => (v) { v = SequenceConstruct(steps) }>
            next = SequenceInsert(list, i)
        }>
    }"""
    loop = compiled_once(ml_model(text), shapes={"x": ()})
    assert_equal(loop(None, 2), list(map(np.array, (2, 0, 1))))
    assert_equal(loop([np.array(7)], 1), list(map(np.array, (7, 0))))


def test_a_model_of_plain_tensors_has_no_boundary(tmp_path):
    text = """(int64[n] x) => (y) {
        s = ml.LabelEncoder<keys_int64s=[1], values_strings=["a"]>(x)
        y = ml.LabelEncoder<keys_strings=["a"], values_int64s=[2]>(s)
    }"""
    onnx.save(ml_model(text), tmp_path / "m.onnx")
    plain = compiled(tmp_path / "m.onnx")
    assert plain.origin.boundary is None
    assert_equal(plain([1, 2]), np.array([2, -1]))


def test_a_gpu_looks_up_and_rounds_as_the_cpu_does(cuda_stand_in):
    text = """(string[n] s, seq(float[k]) q) => (label, p, r, narrow) {
        key = ml.LabelEncoder<keys_strings=["a", "b"], values_int64s=[-5, 123456789012]>(s)
        label = ml.LabelEncoder<keys_int64s=[123456789012, -5], values_strings=["B", "A"]>(key)
        hot = ml.OneHotEncoder<cats_strings=["B", "A"]>(label)
        p = ml.ZipMap<classlabels_int64s=[0, 1]>(hot)
        joined = ConcatFromSequence<axis=0>(q)
        r = SequenceInsert(q, joined)
        small = Cast<to=17>(joined)
        narrow = Cast<to=1>(small)
    }"""
    given = ["b", "z", "a"] * 20, [noise(2), noise(3)]
    on_gpu = compiled(ml_model(text), target="cuda-sm_80")
    assert_equal(on_gpu(*given), compiled(ml_model(text))(*given))
