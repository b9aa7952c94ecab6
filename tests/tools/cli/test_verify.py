"""`tensorkiln verify`, with faults put into an operator and into each kind of pass."""

import dataclasses
import importlib.util

import numpy as np
import onnx
import pytest

from tensorkiln.frontend.onnx.registry import CONVERTERS
from tensorkiln.ir import scalar
from tensorkiln.ir.expr import Const, is_op
from tensorkiln.ir.rewrite import map_bodies, rewrite
from tensorkiln.passes import fusion
from tensorkiln.pipeline import kernel_passes
from tensorkiln.pipeline.stage_passes import rewriting
from tensorkiln.specialize.recipe import Recipe
from tensorkiln.tools.cli.verifying.tolerance import Tolerance
from tests.support.compiling import compilation_of, follow_pass
from tests.support.text_models import CONTROL, SPECIALISING, noise, save, words

VERIFY = ("verify", "m.onnx", "--reference", "onnx.reference", "--threads", "1")


def save_network(rows=3):
    return save(
        f"""(float[{rows}, 4] x) => (y) {{
            a = MatMul(x, w)
            b = Neg(a)
            c = Tanh(b)
            y = Mul(c, a)
        }}""",
        w=noise(4, 4),
    )


def without_tanh(body):
    return rewrite(body, lambda node: node.args[0] if is_op(node, "tanh") else None)


@pytest.fixture
def cause(cli):
    def call(*options):
        result = cli(*VERIFY, *options)
        assert (result.status, result.err) == (1, "")
        return words(result.out)

    return call


def test_a_match_is_checked_with_pinned_and_symbolic_sizes(succeeds):
    onnx.save(save_network("n"), "m.onnx", save_as_external_data=True, size_threshold=0)
    out = succeeds("verify", "m.onnx", "--shape", "5,4")
    engine = "onnxruntime" if importlib.util.find_spec("onnxruntime") else "onnx.reference"
    assert f"for these sizes, against {engine}" in out and "with symbolic sizes" in out
    assert "The results match" in out


def test_the_reference_rounds_float16_only_where_we_do(succeeds):
    """The squares are beyond float16, and the sum loses its small term there."""
    save(
        """(float16[4] x, float[4] f, bool go) => (y, infinite, lost) {
            squares = Mul(x, x)
            same = Cast<to=10>(squares)
            up = Cast<to=1>(same)
            most = Max(up, f)
            down = Cast<to=10>(most)
            y = If(go) <then_branch = a () => (float16[4] p) { s = Add(down, down) p = Sqrt(s) },
                        else_branch = b () => (float16[4] q) { q = Neg(x) }>
            infinite = IsInf(squares)
            narrow = CastLike(f, squares)
            lost = Sub(narrow, big)
        }""",
        big=np.float16(4096),
    )
    np.savez("in.npz", x=np.float16([300, 30, -60, 3]), f=np.float32([4097] * 4), go=True)
    assert "The results match" in succeeds(*VERIFY, "-i", "in.npz")


def test_a_float16_fault_is_found_after_a_value_that_float16_cannot_hold(cause, monkeypatch):
    save("(float16[2] x) => (y) { s = Mul(x, x) r = Sqrt(s) y = Tanh(r) }")
    np.save("x.npy", np.float16([300, 2]))
    monkeypatch.setitem(CONVERTERS, ("", "Tanh"), CONVERTERS["", "Atan"])
    assert 'First node: "Tanh:y"' in cause("-i", "x.npy")


def test_a_model_that_specialises(succeeds):
    save(SPECIALISING)
    np.savez("in.npz", axes=[1], sizes=[2, -1])
    assert "The results match" in succeeds(*VERIFY, "in.npz")


def test_a_fault_in_an_operator(cause, succeeds, monkeypatch):
    save_network()
    monkeypatch.setitem(CONVERTERS, ("", "Tanh"), CONVERTERS["", "Atan"])
    out = cause()
    assert 'First node: "Tanh:c" (Tanh)' in out and "differs alone" in out
    assert "First pass: the operator's own expression The" in out
    assert "The results match" in succeeds(*VERIFY, "--atol", "1")


def test_a_fault_inside_control_flow(cause, monkeypatch):
    save(CONTROL)
    monkeypatch.setitem(CONVERTERS, ("", "Exp"), CONVERTERS["", "Atan"])
    out = cause("--constant", "trips=2", "--constant", "flag=true")
    assert 'First node: "If:y"' in out and "own expression" in out


def test_a_fault_in_the_graph_passes(cause, monkeypatch):
    weights = {"w": noise(4, 4), "s": noise(4), "v": noise(4) + 2}
    body = "a = Gemm(x, w) b = BatchNormalization(a, s, s, s, v) y = Neg(b)"
    save(f"(float[3, 4] r) => (y) {{ x = Relu(r) {body} }}", **weights)

    def doubled(compilation):
        graph = compilation.graph
        for call in graph.calls():
            if len(call.origins) == 2:
                call.attributes["alpha"] = 2.0

    follow_pass(monkeypatch, "fold_batch_norms", doubled)
    out = cause()
    assert 'First node: "BatchNormalization:b"' in out and '1 node before it: "Gemm:a"' in out
    assert "First pass: the pass fold_batch_norms" in out


@pytest.mark.parametrize("name", ["shrink_tensors", "narrow_weights"])
def test_a_fault_in_a_stage_pass(cause, monkeypatch, name):
    def wrong(outputs):
        return map_bodies(outputs, lambda x: without_tanh(x.body))

    follow_pass(monkeypatch, name, rewriting(wrong))
    save_network()
    out = cause()
    assert 'First node: "Tanh:c"' in out and f"First pass: the pass {name}" in out


def test_a_fault_in_fusion_that_exposed_tensors_would_hide(cause, monkeypatch):
    def wrong(outputs, *options, right=fusion.fuse):
        return {
            tensor: dataclasses.replace(stage, body=without_tanh(stage.body))
            if {"Neg:b", "Tanh:c"} <= set(stage.origins) and "Neg:b" not in kept(outputs)
            else stage
            for tensor, stage in right(outputs, *options).items()
        }

    def kept(outputs):
        return [name for tensor in outputs for name in tensor.origins]

    monkeypatch.setattr(fusion, "fuse", wrong)
    save_network()
    out = cause()
    assert 'First node: "Tanh:c"' in out and '1 node before it: "Neg:b"' in out
    assert "First pass: the pass fuse" in out


def test_a_fault_in_a_schedule(cause, monkeypatch):
    def wrong(group, context, right=kernel_passes.schedule_group):
        kind = right(group, context)
        for stage in context.schedule.stages if kind == "contraction" else ():
            stage.body = scalar.op("add", stage.body, Const(1.0, "float32"))
        return kind

    monkeypatch.setattr(kernel_passes, "schedule_group", wrong)
    save("(float[8, 16] x) => (y) { a = Neg(x) y = MatMul(a, w) }", w=noise(16, 16))
    out = cause()
    assert 'First node: "MatMul:y"' in out and "First pass: the schedule" in out


def test_a_fault_with_symbolic_sizes_alone(cause, monkeypatch):
    def wrong(outputs):
        def change(x):
            return x.body if isinstance(x.shape[0], Const) else without_tanh(x.body)

        return map_bodies(outputs, change)

    follow_pass(monkeypatch, "hoist_operands", rewriting(wrong))
    save_network("n")
    out = cause()
    assert "matches Compiled with symbolic sizes" in out
    assert 'First node: "Tanh:c"' in out and "First pass: the pass hoist_operands" in out


def test_a_mismatch_that_a_new_compilation_lacks(cause, monkeypatch):
    stale = save("(float[3, 4] x) => (y) { y = Neg(x) }").SerializeToString()
    save_network()
    artifact = compilation_of(stale).run().artifact
    monkeypatch.setattr(Recipe, "artifact", lambda *_: artifact)
    assert "TENSORKILN_CACHE=off" in cause()


def test_random_operators_are_not_compared(succeeds, fails):
    body = "r = RandomNormalLike(x) noisy = Add(x, r) quiet = Mul(r, zero)"
    save(f"(float[9] x) => (noisy, quiet) {{ {body} }}", zero=np.float32(0))
    out = words(succeeds(*VERIFY))
    assert "noisy random, so not compared quiet 0.0e+00 matches" in out
    save("(float[9] x) => (y) { y = RandomUniformLike <seed = 1.0> (x) }")
    assert '("RandomUniformLike:y") cannot be compared' in fails(*VERIFY)


def test_what_cannot_be_verified(succeeds, fails):
    save_network()
    succeeds("compile", "m.onnx", "-o", "m.kiln")
    assert "give the ONNX file" in fails("verify", "m.kiln")
    assert "--reference takes" in fails("verify", "m.onnx", "--reference", "tvm")


@pytest.mark.parametrize(
    ("got", "want", "agrees"),
    [
        ([np.nan, np.inf, 1.0005], [np.nan, np.inf, 1], True),
        ([0.001, 100.0], [0.0, 100.0], True),
        ([0.001, -3e38], [0.0, -3e38], False),
        ([np.nan], [1.0], False),
        ([1.0], [np.nan], False),
        ([1e38], [np.inf], False),
        ([-np.inf], [np.inf], False),
        ([1.0], [[1.0]], False),
        ([2**62 + 1], [2**62], False),
        ([], [], True),
    ],
)
def test_tolerances(got, want, agrees):
    assert (not Tolerance(1e-3, None).compare(np.array(got), np.array(want)).problem) == agrees
