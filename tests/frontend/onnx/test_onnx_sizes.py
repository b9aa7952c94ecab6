"""Operators that move elements, with symbolic sizes and empty tensors."""

import random

import numpy as np
import pytest

import tensorkiln as kiln
from tensorkiln.graph.expand import expand_graph
from tensorkiln.ir.tensor import loads
from tensorkiln.passes.fusion import fuse
from tests.support.onnx_models import check, compiled, feeds, imported, model, noise

END = 2**63 - 1


def on_matrix(body, opset=21, **constants):
    return model(f"(float[n,m] x) => (y) {{ {body} }}", opset, **constants)


def test_reshape_divides_sizes_exactly():
    proto = model("(float[b,s,12] x) => (y) { y = Reshape(x, shape) }", shape=[0, 0, -1, 4])
    graph = imported(proto)
    assert (str(graph.outputs["y"].shape), graph.guards) == ("(b, s, 3, 4)", ())
    shapes = feeds((2, 5, 12), (0, 5, 12), (3, 0, 12))
    check(proto, *shapes, expect=lambda x: x.reshape(*x.shape[:2], 3, 4))


def test_reshape_that_may_not_divide():
    proto = on_matrix("y = Reshape(x, shape)", shape=[2, -1, 3])
    check(proto, *feeds((3, 4), (9, 2), (0, 5)))
    with pytest.raises(kiln.InputError, match=r"cannot reshape \(5, 2\) to \(2, -1, 3\)"):
        compiled(proto)(noise(5, 2))


def test_a_symbolic_size_of_zero_copies():
    text = "(float[4,m] x, float[k] z) => (y) { k = Shape(z) s = Concat<axis=0>(k, rest)"
    proto = model(text + " y = Reshape(x, s) }", rest=[-1])
    check(proto, *({"x": noise(4, 6), "z": noise(k)} for k in (3, 0)), breaks_assumptions=True)


def test_sizes_that_pass_through_int32_stay_plain():
    body = """s = Shape(x) narrow = Cast<to=6>(s) scaled = Mul(narrow, factors)
        total = ReduceProd(scaled) wide = Cast<to=7>(total) y = ConstantOfShape(wide)"""
    proto = on_matrix(body, factors=np.int32([1, 2]))
    assert "int32" not in str(imported(proto).outputs["y"].shape)
    check(proto, *feeds((3, 4), (0, 2)))


def test_sizes_that_pass_through_floats():
    body = """s = Shape(x) real = Cast<to=1>(s) scaled = Mul(real, factor) up = Ceil(scaled)
        whole = Cast<to=7>(up) y = Slice(x, zeros, whole)"""
    check(on_matrix(body, factor=0.5, zeros=[0, 0]), *feeds((5, 8), (1, 0)))


@pytest.mark.parametrize("end", [END, 2**31 - 1])
def test_a_slice_to_the_end_keeps_the_size(end):
    graph = imported(on_matrix("y = Slice(x, start, end)", start=[0], end=[end]))
    assert graph.outputs["y"] is graph.inputs["x"]


@pytest.mark.parametrize("step", [1, 3, -1, -2, END, -END])
def test_slices(step):
    bounds = [(0, END), (2, -1), (-3, 4), (4, 1), (-1, -END - 1), (END, 0), (1, 2), (-1, END)]
    body = " ".join(f"y{n} = Slice(x, s{n}, e{n}, axis, step)" for n in range(len(bounds)))
    outputs = ", ".join(f"y{n}" for n in range(len(bounds)))
    ends = {f"{side}{n}": [v] for n, pair in enumerate(bounds) for side, v in zip("se", pair)}
    proto = model(f"(float[2,n] x) => ({outputs}) {{ {body} }}", axis=[1], step=[step], **ends)
    check(proto, *feeds((2, 9), (2, 3), (2, 0)), breaks_assumptions=True)


def test_slice_bounds_of_either_sign():
    text = """(float[6] x, float[n] z) => (head, tail) {
        n = Shape(z) less = Sub(n, two) minus = Neg(n)
        head = Slice(x, zero, less)
        tail = Slice(x, minus, end)
    }"""
    proto = model(text, two=[2], zero=[0], end=[END])
    check(proto, *({"x": noise(6), "z": noise(n)} for n in (4, 9, 1, 0)), breaks_assumptions=True)


def test_a_table_that_is_too_short_for_the_input():
    body = "n = Shape<end=1>(x) rows = Slice(table, zero, n) y = Add(x, rows)"
    proto = on_matrix(body, table=noise(8, 1), zero=[0])
    check(proto, *feeds((8, 3), (1, 2), (0, 2)))
    with pytest.raises(kiln.InputError, match="cannot broadcast sizes 9 and 8"):
        compiled(proto)(noise(9, 3))


@pytest.mark.parametrize(
    ("body", "constants"),
    [
        ("y = Flatten<axis=0>(x)", {}),
        ("t = Unsqueeze(x, a) y = Squeeze(t, b)", {"a": [0, -1], "b": [0]}),
        ("y = Tile(x, r)", {"r": [2, 3]}),
        ("y = Expand(x, s)", {"s": [2, 1, 1]}),
        ("t = Neg(x) y = Concat<axis=1>(x, t, x, x, t)", {}),
        ("a, y = Split<axis=1, num_outputs=2>(x)", {}),
        ("y = Pad(x, p, v)", {"p": [1, 0, 2, 3], "v": 7.0}),
        ("y = Trilu<upper=0>(x, k)", {"k": 1}),
        ("y = EyeLike<k=-1>(x)", {}),
        ("y = Shape(x)", {}),
        ("n = Size(x) y = Range(n, one, step)", {"one": 1, "step": -3}),
        ("n = Size(x) f = Cast<to=1>(n) y = Range(one, f, step)", {"one": 1.0, "step": 2.5}),
        ("y = Gather<axis=1>(x, i)", {"i": [[0, -1], [-2, 1]]}),
    ],
)
def test_one_compiled_model_serves_all_sizes(body, constants):
    check(on_matrix(body, **constants), *feeds((3, 5), (1, 18), (0, 2)))


def test_squeeze_without_axes_depends_on_the_sizes():
    check(on_matrix("y = Squeeze(x)"), *feeds((3, 5), (1, 5)), breaks_assumptions=True)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_pad_crops_first_and_may_be_wider_than_the_input(mode):
    proto = on_matrix(f'y = Pad<mode="{mode}">(x, p)', p=[-1, 7, 2, 1])
    shapes = feeds((5, 9), (2, 3), (4, 1))
    check(proto, *shapes, expect=lambda x: np.pad(x[1:], [(0, 2), (7, 1)], mode))


def test_patches_go_back_into_contiguous_lines():
    text = """(float[n,3,h,w] x) => (patches, y) {
        s = Shape(x)  halves = Div(s, steps)  planes = Slice(halves, zero, two)
        lines = ReduceProd(planes)  rows = Slice(halves, two, three)  all = Mul(lines, rows)
        columns = Slice(halves, three, four)  cut = Concat<axis=0>(all, two, columns, two)
        blocks = Reshape(x, cut)  patches = Transpose<perm=[0,2,1,3]>(blocks)
        negated = Neg(patches)  again = Transpose<perm=[0,2,1,3]>(negated)  y = Reshape(again, s)
    }"""
    proto = model(text, steps=[1, 1, 2, 2], zero=[0], two=[2], three=[3], four=[4])
    check(proto, *feeds((2, 3, 4, 70), (1, 3, 2, 2)))
    with pytest.raises(kiln.InputError, match="cannot reshape"):
        compiled(proto)(noise(1, 3, 5, 4))
    [(y, stage)] = fuse(expand_graph(imported(proto)).outputs[1:]).items()
    assert [load.indices[-1] for load in loads(stage.body)] == [y.axes[-1]]


def test_an_empty_axis_has_no_edge():
    with pytest.raises(kiln.InputError, match="no elements to pad with"):
        compiled(on_matrix('y = Pad<mode="edge">(x, p)', p=[0, 1, 0, 1]))(noise(2, 0))


def test_blocks_move_between_depth_and_space():
    text = """(float[n,8,h,w] x) => (a, b) {
        a = DepthToSpace<blocksize=2, mode="CRD">(x)
        b = SpaceToDepth<blocksize=2>(x)
    }"""
    check(model(text), *feeds((2, 8, 4, 6), (1, 8, 2, 2)))


@pytest.mark.parametrize("op", ["Gather", "GatherElements", "GatherND"])
@pytest.mark.parametrize("bad", [5, -6, END, -END - 1])
def test_indices_from_data_are_checked(op, bad):
    run = compiled(model(f"(float[n,m] x, int64[k,1] i) => (y) {{ y = {op}(x, i) }}"))
    x, i = noise(5, 1), np.array([[4], [-5], [0]] * 7)
    np.testing.assert_array_equal(run(x, i).ravel(), x[i].ravel())
    i[13] = bad
    with pytest.raises(kiln.InputError, match=f"index {bad} is out of range .* size 5"):
        run(x, i)


def test_nothing_can_be_gathered_from_an_empty_axis():
    run = compiled(model("(float[n] x, int32[k] i) => (y) { y = Gather(x, i) }"))
    assert run(noise(0), np.int32([])).shape == (0,)
    with pytest.raises(kiln.InputError, match="size 0"):
        run(noise(0), np.int32([0]))


@pytest.mark.parametrize("seed", range(6))
def test_random_reshapes(seed):
    rng = random.Random(seed)

    def shape():
        sizes = [1] * rng.randint(1, 5)
        for factor in (2, 2, 3, 3, 5):
            sizes[rng.randrange(len(sizes))] *= factor
        return sizes

    old, middle, new = shape(), shape(), shape()
    new[rng.randrange(len(new))] = -1
    dims = ",".join(rng.choice([str(size), f"n{axis}"]) for axis, size in enumerate(old))
    body = "r = Reshape(x, middle) t = Transpose(r) y = Reshape(t, new)"
    check(model(f"(float[{dims}] x) => (y) {{ {body} }}", middle=middle, new=new), *feeds(old))


@pytest.mark.parametrize("colours", [2, 3])
def test_colours_are_interleaved_and_parted_at_any_length(colours):
    text = f"""(double[n,{colours}] x, float[{colours},n] z) => (planes, pixels) {{
        planes = Transpose(x)  pixels = Transpose(z)
    }}"""
    run = compiled(model(text))
    for n in (1, 16, 37):
        x, z = np.float64(noise(n, colours)), noise(colours, n)
        np.testing.assert_equal(run(x, z), (x.T, z.T))
