"""What is saved loads as the same thing, and can be used again."""

import gc
import json
import re
import struct
import weakref
from pathlib import Path

import numpy as np
import pytest

import tensorkiln as kiln
from tensorkiln import te
from tensorkiln.graph.ops.matmul import matmul
from tensorkiln.ir import Array, load_json, save_json, structural_equal
from tensorkiln.ir.tensor import producers_first
from tensorkiln.pipeline.driver import from_graph
from tensorkiln.runtime.model import Model
from tensorkiln.target.machines import resolve
from tensorkiln.te.tensor import view_as_constant
from tests.support import REPOSITORY, networks
from tests.support import ir_samples as samples

X = np.arange(12, dtype="float32").reshape(3, 4)


def again(node):
    text = save_json(node)
    json.loads(text, parse_constant=pytest.fail)
    loaded = load_json(text)
    assert structural_equal(loaded, node)
    assert save_json(loaded) == text
    return loaded


def run(graph, feed):
    return Model(from_graph(graph, [resolve(None)]).run().artifact, 1).run(feed)


@pytest.mark.parametrize("seed", range(20))
def test_random_programs_lower_to_the_same_loops(seed):
    program = samples.Program(seed)
    inputs, outputs = ([p.tensor for p in part] for part in (program.inputs, program.outputs))
    loops = kiln.lower(inputs, outputs)
    assert structural_equal(kiln.lower(*again([inputs, outputs])), loops)
    assert repr(again(loops)) == repr(loops)


@pytest.mark.parametrize("seed", range(6))
def test_loaded_schedules_give_the_right_answer(seed):
    def build(inputs, outputs):
        schedule = kiln.auto_schedule(outputs)
        loaded = again([inputs, outputs, schedule])
        assert str(loaded[2]) == str(schedule)
        assert repr(kiln.lower(*loaded)) == repr(kiln.lower(inputs, outputs, schedule))
        return kiln.build(*loaded, threads=1)

    samples.Program(seed + 10_000, 4).check(build)


def test_a_loaded_schedule_can_be_taken_further():
    A, R, local, schedule = again(samples.scheduled_product())
    assert A in schedule.tensors
    schedule[local].unroll(schedule[local].axes[-1])
    result = kiln.build([A], R, schedule)(X)
    np.testing.assert_array_equal(result, np.maximum(X @ samples.WEIGHTS, 0.5))


def test_loaded_wrappers_build_new_tensors():
    A, k, n = again((te.placeholder((te.var("n"), 4)), te.reduce_axis((1, 4)), te.var("n")))
    total = te.compute(n, lambda i: te.sum(A[i, k], axis=k))
    np.testing.assert_array_equal(kiln.build([A], total)(X), X[:, 1:].sum(1))


def test_a_gradient_that_sums_over_a_dynamic_size_loads():
    A, W = te.placeholder((te.var("n"), 4)), te.placeholder(4)
    scaled = te.compute(A.shape, lambda i, j: A[i, j] * W[j])
    inputs, gradients = again([[A, W], te.grad(scaled, [W])])
    np.testing.assert_array_equal(kiln.build(inputs, gradients)(X, X[0])[0], X.sum(0))


def test_a_recurrence_keeps_reading_itself():
    A = te.placeholder(5)
    S = again(te.recurrence(5, lambda S, i: A[i] + te.where(i > 0, S[i - 1], 0)))
    assert len(S.node.inputs) == 1


@pytest.mark.parametrize("network", [networks.convolutional, networks.transformer])
def test_networks(network):
    graph = samples.imported(network())
    assert str(again(graph)) == str(graph)


def test_a_loaded_graph_compiles():
    graph = again(samples.graph())
    assert graph.calls()[0].op is matmul
    y = X @ samples.WEIGHTS + 1
    result = run(graph, {"x": X, "b": np.ones((3, 6), "float32")})["y"]
    np.testing.assert_array_equal(result, np.where(y < 0, y / 4, y))


@pytest.mark.parametrize(
    "bits", ["8000000000000000", "0000000000000001", "fff0000000000000", "fff8000000000abc"]
)
def test_floats_keep_their_bits(bits):
    [value] = struct.unpack(">d", bytes.fromhex(bits))
    loaded = again(te.var("x", "float64") + value)
    assert struct.pack(">d", loaded.node.args[1].value).hex() == bits


@pytest.mark.parametrize(
    "array",
    [
        np.array([0x7F800001, 0xFFC00123, 0x80000000], "uint32").view("float32"),
        X[::-1, ::2].T,
        np.broadcast_to(X, (5, 3, 4)),
        np.array(2**64 - 1, "uint64"),
        np.zeros((0, 3), "int8"),
        X > 4,
    ],
)
def test_constants_keep_their_bytes(array):
    loaded, tensor = again([array, view_as_constant(array, "c")])
    assert (loaded.dtype, loaded.shape) == (array.dtype, array.shape)
    assert loaded.tobytes() == array.tobytes()
    assert tensor.shape == array.shape


def test_containers_keep_their_kinds_and_sharing():
    A, twin = te.placeholder(3), te.placeholder(3)
    loaded = again([A, (A, twin), Array([A]), {"n": np.int8(3), "none": None}])
    assert list(map(type, loaded)) == [te.Tensor, tuple, Array, dict]
    assert loaded[0] == loaded[1][0] == loaded[2][0] != loaded[1][1]
    assert type(loaded[3]["n"]) is np.int8


def test_global_objects_load_as_themselves():
    combiner = samples.product()[1].node.body.combiner
    for thing in (matmul, combiner, np.dtype("float32")):
        assert again(thing) is thing


def test_the_same_structure_gives_the_same_text():
    assert save_json(samples.everything()) == save_json(samples.everything())


def test_axes_keep_their_ages():
    young_first = [te.reduce_axis(4, name) for name in "ab"][::-1]
    b, a = again(young_first)
    assert repr(b + a) == "a + b"


def test_reads_of_namesakes_keep_their_order():
    A, B = te.placeholder(1, "int32"), te.placeholder(1, "int32")
    table = te.placeholder(9)
    older, younger = (te.Expr(table[x[0]].node.indices[0]) for x in (A, B))
    loaded = again([younger, older + 2 * younger])
    assert [scale for _, scale in loaded[1].node.terms] == [1, 2]


@pytest.mark.parametrize(
    "dress",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: json.dumps(json.loads(text), sort_keys=True, indent="\t"),
    ],
)
def test_text_as_other_tools_leave_it(dress):
    text = save_json(samples.scheduled_product())
    assert save_json(load_json(dress(text))) == text


def test_version_1_still_opens():
    saved = load_json((Path(__file__).parent / "version1.json").read_bytes())
    y = X @ samples.WEIGHTS
    A, R, schedule = saved["kernel"]
    np.testing.assert_array_equal(kiln.build([A], R, schedule)(X), np.maximum(y, 0.5))
    result = run(saved["graph"], {"x": X, "b": np.zeros((3, 6), "float32")})["y"]
    np.testing.assert_array_equal(result, np.where(y < 0, y / 4, y))
    assert repr(saved["expression"]) == "(x * -inff) + float32(k + 2)"
    assert [function.name for function in saved["loops"].functions] == ["kernel"]


def test_a_version_1_graph_opens_though_its_operators_have_changed():
    """An operator may change its guards, types or shapes only behind a new attribute."""
    graph = load_json((Path(__file__).parent / "version1_graph.json").read_bytes())
    x, signal, table = X.reshape(1, 1, 12), np.ones((1, 32, 1), "float32"), X.reshape(6, 2)
    half = np.array([1, 2], "float16")
    results = run(graph, {"x": x, "signal": signal, "table": table, "half": half, "flag": True})
    np.testing.assert_array_equal(results["pooled"].ravel(), [2, 4, 6, 8, 10])
    np.testing.assert_allclose(results["spectrum"][0, :, :, 0], [[8, 0, 0, 0, 0]] * 7, atol=1e-6)
    np.testing.assert_array_equal(results["scattered"], [table[0], [0, 0], *table[2:]])
    np.testing.assert_array_equal(results["chosen"], 2 * half)
    np.testing.assert_array_equal(results["doubled"], 16 * table)


def test_version_1_s_dot_products_and_tensor_cores_still_open():
    function = load_json((Path(__file__).parent / "version1_instructions.json").read_bytes())
    called = re.findall(r"= (\w+)\(words", repr(function))
    tensor_cores, dots = ["bf16", "f16", "u8_s8"], ["u8_s8", "s8_s8", "bf16", "f16"]
    assert called == [f"dot_{types}" for types in (*tensor_cores, *dots)]


def test_a_deep_expression():
    chain = x = te.var("x", "float32")
    for _ in range(100_000):
        chain = chain + x
    text, top = save_json(chain), weakref.ref(chain.node)
    del chain
    gc.collect()
    is_freed = top() is None
    assert is_freed
    loaded = load_json(text)
    assert len(text.splitlines()) > 100_000
    assert not structural_equal(loaded, x)


def test_a_deep_chain_of_tensors():
    chain = te.placeholder(2)
    for _ in range(5_000):
        chain = te.compute(2, lambda i, last=chain: last[i] + 1)
    tensors = producers_first([again(chain).node])
    assert len(tensors) == 5_001
    first = weakref.ref(tensors[0])
    del tensors
    gc.collect()
    assert first() is None


def test_a_guard_on_many_sizes_loads_and_reports_them():
    text = "(float[n, 2, 1, 1, m] x) => (y) { y = Reshape(x, shape) }"
    graph = again(samples.imported(samples.model(text, shape=[1, 2, 3, 2, 2])))
    with pytest.raises(kiln.InputError, match=r"reshape \(3, 2, 1, 1, 5\) to \(1, 2, 3, 2, 2\)"):
        run(graph, {"x": np.zeros((3, 2, 1, 1, 5), "float32")})


def test_the_manual_runs():
    page = (REPOSITORY / "docs/ir.md").read_text()
    names = {"__name__": __name__}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    [sample] = re.findall(r"```json\n(.*?)```", page, re.DOTALL)
    assert sample == save_json(te.var("x", "float32") * float("inf"))
