"""AKG's composite kernels."""

import copy
import json
import pickle

import numpy as np
import pytest

import tensorkiln as kiln
from tensorkiln.tools.cli import main


def tensor(name, array, **more):
    return {"tensor_name": name, "shape": list(array.shape), "data_type": array.dtype.name, **more}


def step(name, operands, result, **attributes):
    listed = [{"name": key, "value": value} for key, value in attributes.items()] or None
    return {
        "name": name,
        "input_desc": [[x] for x in operands],
        "output_desc": [result],
        "attr": listed,
    }


def single(name, arrays, expected, **attributes):
    inputs, result = [tensor(f"x{n}", x) for n, x in enumerate(arrays)], tensor("y", expected)
    steps = [step(name, inputs, result, **attributes)]
    return {"input_desc": [[x] for x in inputs], "output_desc": [result], "op_desc": steps}


def noise(*shape, dtype="float32"):
    return np.random.default_rng(shape).uniform(0.5, 2, shape).astype(dtype)


def convolved(image, filters, stride):
    windows = np.lib.stride_tricks.sliding_window_view(image, filters.shape[1:3], (1, 2))
    return np.einsum("nhwcij,oijc->nhwo", windows[:, ::stride, ::stride], filters, dtype="d")


A, B, H = noise(3, 4), noise(4), noise(5, 3000, dtype="float16")
IMAGE, FILTERS = noise(2, 9, 8, 16, dtype="float16"), noise(24, 3, 2, 16, dtype="float16")
Z, PICKS, ODD = (
    (A + 1j * B).astype("complex64"),
    np.int32([[3, -1], [0, 4]]),
    np.float32([0, np.nan, -np.inf]),
)
CASES = [
    *[
        (name, [A, B], function(A, B), {})
        for name, function in {
            **{"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "RealDiv": np.divide},
            **{"Pow": np.power, "Maximum": np.maximum, "Minimum": np.minimum, "Less": np.less},
            **{"LessEqual": np.less_equal, "Greater": np.greater, "GreaterEqual": np.greater_equal},
            **{"Equal": np.equal, "NotEqual": np.not_equal},
        }.items()
    ],
    *[
        (name, [H], function(H.astype("f")).astype("float16"), {})
        for name, function in {
            **{"Neg": np.negative, "Abs": np.abs, "Exp": np.exp, "Log": np.log, "Tanh": np.tanh},
            **{"Sqrt": np.sqrt, "Rsqrt": lambda x: x**-0.5, "Reciprocal": np.reciprocal},
        }.items()
    ],
    ("AddN", [A, A * 2, A * 4], A * 7, {}),
    ("IsInf", [ODD], np.isinf(ODD), {}),
    ("IsNan", [ODD], np.isnan(ODD), {}),
    ("LogicalOr", [A > 1, B > 1], (A > 1) | (B > 1), {}),
    ("LogicalAnd", [A > 1, B > 1], (A > 1) & (B > 1), {}),
    ("LogicalNot", [A > 1], A <= 1, {}),
    ("Select", [A > 1, A, B], np.where(A > 1, A, B), {}),
    ("Cast", [np.uint32([2**32 - 1])], np.int32([-1]), {"dst_type": "int32"}),
    ("BroadcastTo", [B], B + 0 * A, {"shape": [3, 4]}),
    ("Reshape", [A], A.reshape(2, 6), {"shape": [2, -1]}),
    ("Transpose", [IMAGE], IMAGE.transpose(2, 0, 3, 1), {"perm": [2, 0, 3, 1]}),
    ("ReduceSum", [H], H.sum(1, "d").astype("float16"), {"axis": -1, "keep_dims": False}),
    ("ReduceMax", [A], A.max().reshape(1), {"axis": [], "keep_dims": False}),
    ("ElemAny", [A > 1], np.float32([1]), {"dst_type": "float32"}),
    ("MatMul", [H, H], (H.astype("d") @ H.T).astype("float16"), {"transpose_b": True}),
    *[
        (
            "Conv2D",
            [IMAGE, FILTERS],
            convolved(IMAGE, FILTERS, n).astype("float16"),
            {"stride": [1, 1, n, n]},
        )
        for n in (1, 2)
    ],
    (
        "PadAkg",
        [A],
        np.pad(A, [(1, 0), (0, 2)], constant_values=7),
        {"head": [1, 0], "tail": [0, 2], "pad_val": 7},
    ),
    ("UnPadAkg", [A], A[:2, :1], {"tail": [1, 3]}),
    (
        "OneHot",
        [PICKS, B[:1], B[1:2]],
        np.where(PICKS[..., None] == np.arange(4), B[0], B[1]),
        {"depth": 4, "axis": -1},
    ),
    ("Gather", [A, PICKS], A[:, PICKS % 4] * np.eye(2, dtype="f")[[0, 0]], {"axis": 1}),
    ("CReal", [Z], A, {}),
    ("CImag", [Z], Z.imag, {}),
    ("Complex", [A, B], Z, {}),
]


@pytest.mark.parametrize(
    ("name", "arrays", "expected", "attributes"), CASES, ids=[x[0] for x in CASES]
)
def test_operators(name, arrays, expected, attributes):
    [result] = kiln.from_composite(single(name, arrays, expected, **attributes))(*arrays)
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    np.testing.assert_allclose(result, expected, 1e-3 if expected.itemsize == 2 else 1e-6)


def momentum():
    """`speed = speed * 0.5 + push`, `total = sum(speed)`, and the old speed doubled."""
    speed, push, half, new, old, kept = (
        tensor(x, A) for x in ["speed", "push", "half", "new", "old", "kept"]
    )
    total, added, fake = (tensor(name, B) for name in ("total", "added", "fake"))
    steps = [
        step("Mul", [speed, tensor("c", B[:1], value=0.5)], half),
        step("Add", [half, push], new),
        step("Add", [speed, speed], old),
        step("Assign", [speed, new], kept),
        step("ReduceSum", [new], added, axis=[0], keep_dims=False),
        step("InplaceAssign", [total, added, added], fake, fake_output=True),
    ]
    return {
        "input_desc": [[push], [total], [speed]],
        "output_desc": [fake, kept, old],
        "op_desc": steps,
    }


def test_assignments_overwrite_their_inputs(tmp_path):
    kernel = pickle.loads(pickle.dumps(kiln.from_composite(momentum())))
    for total, speed in ((B * 0, A.copy()), (np.zeros(8, "f")[::2], np.asfortranarray(A))):
        _, kept, old = kernel(A, total, speed)
        for got, wanted in (
            (speed, A * 1.5),
            (kept, A * 1.5),
            (old, A * 2),
            (total, A.sum(0) * 1.5),
        ):
            np.testing.assert_allclose(got, wanted, 1e-6)
    with pytest.raises(kiln.InputError, match='"total" is assigned to'):
        kernel(A, np.broadcast_to(B, 4), A.copy())
    with pytest.raises(kiln.InputError, match=r'\[5\] does not fit "total"'):
        kernel(A, np.zeros(5, "f"), A.copy())
    with pytest.raises(kiln.UnsupportedError, match="assignments"):
        kernel.save(tmp_path / "m.kiln")


@pytest.mark.parametrize("nothing", [None, [], {}])
def test_every_spelling_of_no_attributes(nothing):
    description = single("Neg", [A], -A)
    description["op_desc"][0]["attr"] = nothing
    np.testing.assert_array_equal(kiln.from_composite(description)(A)[0], -A)


@pytest.mark.parametrize("command", ["run", "bench"])
def test_files_as_windows_writes_them(command, tmp_path, capsys):
    text = json.dumps(momentum(), indent=1, sort_keys=True).replace("\n", "\r\n")
    (tmp_path / "k.json").write_bytes(text.encode("utf-8-sig"))
    with pytest.raises(SystemExit) as stopped:
        main([command, str(tmp_path / "k.json"), *(["--runs", "2"] * (command == "bench"))])
    printed = capsys.readouterr().out
    assert stopped.value.code == 0 and "speed" in printed and "Compiled in" in printed


@pytest.mark.parametrize(
    ("path", "value", "words"),
    [
        (["op_desc"], 3, "op_desc must be a list"),
        (["op_desc", 1, "name"], "Frob", r'unknown operator "Frob" at op_desc\[1\]'),
        (["op_desc", 1, "input_desc", 1, 0, "tensor_name"], "z", r'input_desc\[1\]\[0\] names "z"'),
        (
            ["op_desc", 0, "output_desc", 0, "shape"],
            [3, 5],
            r"op_desc\[0\] \(Mul\): it gives shape",
        ),
        (["op_desc", 0, "input_desc", 1, 0, "value"], "x", "value must be a number"),
        (["op_desc", 4, "attr"], None, r'\(ReduceSum\): attribute "axis" is missing'),
        (["input_desc", 0, 0, "shape"], [-1, 4], r"input_desc\[0\]\[0\].shape must hold fixed"),
        (["input_desc", 0, 0, "format"], "FRACTAL_NZ", "only row-major"),
    ],
)
def test_errors_say_where(path, value, words):
    description = place = json.loads(json.dumps(momentum()))
    for key in path[:-1]:
        place = place[key]
    place[path[-1]] = value
    with pytest.raises(kiln.Error, match=words):
        kiln.from_composite(description)


def test_no_damage_to_a_description_gives_a_foreign_error(monkeypatch):
    class Accepted(Exception):
        pass

    def stop(*_):
        raise Accepted

    monkeypatch.setattr("tensorkiln.api.composite.from_graph", stop)
    rng, junk = (
        np.random.default_rng(0),
        [None, [], {}, "", "bool", -1, 0, 2**70, 1.5, [[]], [0], [9, 9], True],
    )
    samples = [momentum(), *(single(*case[:3], **case[3]) for case in CASES)]
    for _ in range(1500):
        description = place = copy.deepcopy(samples[rng.integers(len(samples))])
        while True:
            keys = list(place) if isinstance(place, dict) else range(len(place))
            key = keys[rng.integers(len(keys))]
            if not isinstance(place[key], dict | list) or not place[key] or rng.random() < 0.15:
                break
            place = place[key]
        place[key] = junk[rng.integers(len(junk))]
        with pytest.raises((kiln.Error, Accepted)):
            kiln.from_composite(description)
