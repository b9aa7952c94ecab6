"""If, Loop and Scan, and functions."""

import numpy as np
import onnx
import pytest

import tensorkiln as kiln
from tensorkiln import ir
from tests.support.onnx_models import (
    assert_same,
    check,
    compiled,
    compiled_once,
    imported,
    model,
    noise,
)


def f32(*values):
    return np.array(values, "f")


def test_an_arm_that_data_chooses_may_have_any_size():
    proto = model(
        """(float[n,4] x) => (float[a,b] y, int64[2] shape, float[n,4] z) {
        total = ReduceSum<keepdims=0>(x)
        cond = Greater(total, zero)
        y, z = If(cond) <
            then_branch = yes () => (float[a,b] p, float[n,4] q) {
                p = MatMul(x, w)
                q = Identity(x)
            },
            else_branch = no () => (float[a,b] r, float[n,4] s) {
                r = Concat<axis=0>(x, x)
                s = Neg(x)
            }>
        shape = Shape(y)
    }""",
        zero=0.0,
        w=noise(4, 70),
    )
    feeds = [{"x": sign * (1 + noise(n, 4))} for n in (3, 0, 50) for sign in (1, -1)]
    check(proto, *feeds, folds=False)
    graph = imported(proto)
    assert ir.structural_equal(ir.load_json(ir.save_json(graph)), graph)


def test_a_state_that_passes_through_is_not_carried():
    proto = model(
        """(float[n,6] x, float[n,6] shift) => (float[6,6] same, float[n,6] y, float[n,6] kept) {
        same, y, kept = Loop(steps, "", w, x, shift) <body = step(int64 i, bool c, float[?,?] v,
                float[?,?] s, float[?,?] b)
                => (bool more, float[?,?] u, float[?,?] t, float[?,?] d) {
            more = Identity(c)  u = Identity(v)  d = Identity(b)
            p = MatMul(s, v)  t = Add(p, b)
        }>
    }""",
        steps=3,
        w=noise(6, 6),
    )
    [loop] = [call for call in imported(proto).calls() if call.op.__name__ == "repetition"]
    assert loop.attributes["carried"] == 1
    x, shift, w = noise(5, 6), noise(5, 6, seed=1), noise(6, 6)
    y = ((x @ w + shift) @ w + shift) @ w + shift
    assert_same(compiled_once(proto)(x, shift), [w, y, shift])


def choosing(condition, other, signature="float[n,3] x, bool flag"):
    return model(
        f"""({signature}) => (float[?,?] y) {{
        rows = Shape<start=1>(x)
        fits = Equal(rows, three)
        y = If({condition}) <
            then_branch = yes () => (float[?,?] p) {{ p = Relu(x) }},
            else_branch = no () => (float[?,?] q) {{ q = {other} }}>
    }}""",
        three=[3],
        w=noise(5, 2),
    )


@pytest.mark.parametrize("other", ["MatMul(x, w)", "StringConcat(x, x)", "nobody.Knows(x)"])
def test_an_arm_that_shapes_rule_out_is_never_checked(other):
    x = noise(2, 3)
    assert_same([compiled(choosing("fits", other))(x, True)], [x.clip(0)])


def test_an_invalid_arm_fails_only_when_it_is_taken():
    built, x = compiled(choosing("flag", "MatMul(x, w)")), noise(2, 3)
    with pytest.raises(kiln.InputError, match=r'"MatMul:q".* 3 and 5'):
        built(x, False)
    assert_same([built(x, True)], [x.clip(0)])
    with pytest.raises(kiln.UnsupportedError, match=r'"If:y".*"nobody\.Knows"'):
        compiled(choosing("flag", "nobody.Knows(x)"))


def test_arms_of_different_ranks_specialise(tmp_path):
    built, x = compiled(choosing("flag", "ReduceSum<keepdims=0>(x)")), noise(2, 3)
    assert_same([built(x, True), built(x, False)], [x.clip(0), x.sum()])
    with pytest.raises(kiln.UnsupportedError, match='pin "flag" with `constants`'):
        built.save(tmp_path / "m.kiln")
    by_size = compiled(choosing("fits", "ReduceSum<keepdims=0>(x)", "float[n,m] x, bool flag"))
    assert_same([by_size(x, True), by_size(x[:, :2], True)], [x.clip(0), x[:, :2].sum()])
    with pytest.raises(kiln.UnsupportedError, match='pin axis 1 of "x" with `shapes`'):
        by_size.save(tmp_path / "m.kiln")


def test_a_broken_assumption_in_an_arm_is_no_error_after_it():
    proto = model(
        """(float[n] x, float[m] z, bool flag) => (float[?,?] y) {
        one = If(flag) <
            then_branch = yes () => (float[?] p) { p = Slice(x, two, three) },
            else_branch = no () => (float[?] q) { q = ReduceMax(x) }>
        a = Unsqueeze(one, first)
        b = Unsqueeze(z, first)
        y = Concat<axis=0>(a, b)
    }""",
        **{"two": [2], "three": [3], "first": [0]},
    )
    assert compiled(proto)(f32(1, 2), f32(), True).shape == (2, 0)


GROWING = """(float[n] x, int64 trips, bool go) => (float[?] all, float[?,n] rows, float[n] a) {
    all, a, b, rows = Loop(trips, go, x, x, one) <body = step
        (int64 i, bool on, float[?] old, float[n] a0, float[?] b0)
        => (bool again, float[?] new, float[?] b0, float[n] a0, float[n] row) {
        number = Cast<to=1>(i)
        row = Add(x, number)
        new = Concat<axis=0>(old, row)
        size = Size(new)
        again = Less(size, most)
    }>
}"""


@pytest.mark.parametrize(("trips", "go"), [(0, 1), (-3, 1), (5, 0), (1, 1), (4, 1), (2**63 - 1, 1)])
def test_states_grow_and_swap_and_a_loop_may_end_early(trips, go, tmp_path):
    compiled(model(GROWING, one=f32(1), most=3000)).save(tmp_path / "m.kiln")
    x, count = f32(1, 2, 3), min(max(trips, 0), 999) * go
    rows = x + np.arange(count, dtype="f")[:, None]
    expected = [np.concatenate([x, rows.ravel()]), rows, f32(1) if count % 2 else x]
    assert_same(kiln.load(tmp_path / "m.kiln")(x, trips, bool(go)), expected)


def test_nested_loops_index_by_their_steps():
    proto = model(
        """(float[n,m] x) => (float[n,m] y) {
        n = Shape<end=1>(x)
        y = Loop(n, "") <body = outer (int64 i, bool c) => (bool c, float[m] sums) {
            row = Gather(x, i)
            m = Size(row)
            last, sums = Loop(m, "", zero) <body = inner (int64 j, bool d, float total)
                                            => (bool d, float next, float next) {
                value = Gather(row, j)
                next = Add(total, value)
            }>
        }>
    }""",
        zero=0.0,
    )
    built = compiled_once(proto)
    for x in (noise(3, 5), noise(1, 1), noise(40, 30), noise(2, 0)):
        assert_same([built(x)], [x.cumsum(1)])
    assert all(step.seconds > 0 for step in built.profile({"x": noise(2, 2)}))


def test_a_failure_in_a_step_stops_the_loop_and_names_its_node():
    proto = model("""(float[4] x, int64 trips) => (float[?] y) {
        y = Loop(trips, "") <body = step (int64 i, bool c) => (bool c, float v) {
            v = Gather(x, i)
        }>
    }""")
    built = compiled(proto)
    with pytest.raises(kiln.InputError, match=r'"Gather:v": index 4 is out of range'):
        built(noise(4), 1000)
    assert_same([built(noise(4), 3)], [noise(4)[:3]])


def test_rows_of_a_stack_must_agree():
    proto = model(
        """(int64[?] lengths) => (int64[?,?] y) {
        trips = Size(lengths)
        y = Loop(trips, "") <body = step (int64 i, bool c) => (bool c, int64[?] v) {
            length = Gather(lengths, i)
            v = Range(zero, length, one)
        }>
    }""",
        zero=0,
        one=1,
    )
    built = compiled(proto)
    assert built([2, 2, 2]).tolist() == [[0, 1]] * 3
    with pytest.raises(kiln.InputError, match="changes a size from 2 to 3"):
        built([2, 3])


def test_a_loop_without_an_end_is_refused():
    proto = model("""(float x) => (float y) {
        y = Loop("", "", x) <body = step (int64 i, bool c, float a) => (bool c, float b) {
            b = Neg(a)
        }>
    }""")
    with pytest.raises(kiln.ModelError, match="never ends"):
        compiled(proto)


@pytest.mark.parametrize("ends", ['"", yes', '"", ""', 'many, ""'])
def test_a_loop_may_end_on_the_size_of_its_state(ends):
    text = f"""(int64[1] x) => (y, sizes) {{
        y, sizes = Loop({ends}, x) <body = step (int64 i, bool c, int64[?] old)
                => (bool again, int64[?] new, int64 size) {{
            new = Concat<axis=0>(old, two)
            size = Size(new)
            again = Less(size, four)
        }}>
    }}"""
    built = compiled(model(text, yes=True, many=9, two=[2], four=4))
    assert_same(built([7]), [[7, 2, 2, 2], [2, 3, 4]])


def test_the_counter_and_the_condition_may_be_vectors():
    text = """(float[3,4] x) => (y, flags) {
        y, flags = Loop(n, yes) <body = step (int64[1] i, bool[1] c)
                => (bool[1] c, float[1,4] row, bool[1] c) { row = Gather(x, i) }>
    }"""
    built, x = compiled(model(text, n=[3], yes=[True])), noise(3, 4)
    assert_same(built(x), [x[:, None], np.full((3, 1), True)])


def test_a_state_may_change_its_rank_at_any_number_of_steps():
    text = """(int64 n) => (y) {
        y = Loop(n, "", zero) <body = step (int64[1] i, bool c, int64[] old)
                => (bool c, int64[] new) { new = Add(old, i) }>
    }"""
    built = compiled(model(text, zero=0))
    assert_same([built(1000), built(0), built(1)], [[499500], 0, [0]])
    growing = model(text.replace("Add(old, i)", "Unsqueeze(old, first)"), zero=0, first=[0])
    assert compiled(growing)(5).shape == (1,) * 5


def test_scan_along_any_axis_in_either_direction():
    proto = model(
        """(float[b,t] x, float[t,b] z, float[b] h) => (float[b] last, float[b,t] y) {
        last, y = Scan(h, x, z) <num_scan_inputs=2, scan_input_axes=[-1,0],
            scan_input_directions=[1,0], scan_output_axes=[1], scan_output_directions=[1],
            body = step (float[b] s, float[b] p, float[b] q) => (float[b] u, float[b] u) {
                r = Mul(p, q)
                u = Add(s, r)
            }>
    }"""
    )
    built = compiled_once(proto)
    for steps in (4, 1, 0):
        x, z, h = noise(3, steps), noise(steps, 3), noise(3)
        terms = x[:, ::-1] * z.T
        assert_same(built(x, z, h), [h + terms.sum(1), (h[:, None] + terms.cumsum(1))[:, ::-1]])


def test_scan_of_opset_8_has_a_batch_and_lengths():
    proto = model(
        """(int64[2] lengths, float[2,3] h, float[2,4,3] x) => (float[2,3] last, float[2,4,3] y) {
        last, y = Scan(lengths, h, x) <num_scan_inputs=1,
            body = step (float[3] s, float[3] p) => (float[3] u, float[3] u) { u = Add(s, p) }>
    }""",
        opset=8,
    )
    h, x = noise(2, 3), noise(2, 4, 3)
    sums = h[:, None] + x.cumsum(1)
    last = np.stack([sums[0, 3], sums[1, 1]])
    sums[1, 2:] = 0
    assert_same(compiled(proto)([4, 2], h, x), [last, sums])


def with_functions(main, *functions):
    imports = 'opset_import: ["" : 21, "own" : 1]'
    bodies = "".join(f'<domain: "own", {imports}> {text}' for text in functions)
    return onnx.parser.parse_model(f"<ir_version: 10, {imports}> main {main} {bodies}")


def test_local_functions_take_attributes_and_optional_inputs():
    proto = with_functions(
        """(float[n] x, float top) => (float[n] y, float[n] z) {
            y = own.Twice<slope=0.5>(x, top)
            z = own.Twice(x)
        }""",
        "Twice <slope: float = 0.25> (x, t) => (y) { a = own.Once<s: float = @slope>(x, t)\n"
        "y = own.Once(a, t) }",
        'Once <s> (x, t) => (y) { a = LeakyRelu<alpha: float = @s>(x)\ny = Clip(a, "", t) }',
    )
    assert_same(compiled(proto)(f32(-8, 3), 2.0), [f32(-0.04, 2), f32(-0.02, 3)])


def test_an_error_in_a_function_names_the_way_to_it():
    main = "(float[2] x) => (float[2] y) { y = own.Bad(x) }"
    with pytest.raises(kiln.ModelError, match=r'"Bad:y/Softmax:b".*axis 5'):
        compiled(with_functions(main, "Bad (a) => (b) { b = Softmax<axis=5>(a) }"))


def test_endless_and_enormous_functions_are_refused_at_once():
    main = "(float[2] x) => (float[2] y) { y = own.F0(x) }"
    with pytest.raises(kiln.UnsupportedError, match="nest over 32 deep"):
        compiled(with_functions(main, "F0 (a) => (b) { b = own.F0(a) }"))
    doubling = [
        f"F{n} (a) => (c) {{ b = own.F{n + 1}(a)\nc = own.F{n + 1}(b) }}" for n in range(30)
    ]
    with pytest.raises(kiln.UnsupportedError, match="the limit is 262144"):
        compiled(with_functions(main, *doubling, "F30 (a) => (b) { b = Neg(a) }"))
