"""A crash in any pass reaches the user as an InternalError that names the pass and the nodes."""

import pickle

import numpy as np
import pytest

import tensorkiln as kiln
from tensorkiln import te
from tensorkiln.api import kernels as building
from tensorkiln.codegen.gpu import program as gpu_program
from tensorkiln.codegen.llvm import native
from tensorkiln.frontend.onnx import importer
from tensorkiln.frontend.onnx.registry import CONVERTERS
from tensorkiln.graph import expand
from tensorkiln.ir.rewrite import map_bodies
from tensorkiln.lowering.program.weights import Packing
from tensorkiln.passes import fusion
from tensorkiln.pipeline import driver, kernel_passes
from tensorkiln.pipeline.stage_passes import rewriting
from tensorkiln.specialize import recipe
from tests.support.compiling import replace_pass
from tests.support.networks import parse, weights

BOTH = 'nodes "product", "y"'


def model():
    text = "(float[n, 40] x) => (y) { product = MatMul(x, w) y = Tanh(product) }"
    return parse(text, **weights(w=(40, 48)))


def crash(*arguments, **options):
    raise KeyError("injected")


def assert_reported(work, name, nodes):
    with pytest.raises(kiln.InternalError) as raised:
        work()
    error, start = raised.value, f"{nodes}: " if nodes else ""
    assert str(error).startswith(f'{start}the pass "{name}" failed at ')
    assert "KeyError: 'injected'; this is a fault of tensorkiln" in str(error)
    assert isinstance(error.__cause__, KeyError) and not isinstance(error, kiln.ModelError)
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


@pytest.mark.parametrize(
    ("owner", "function", "name", "nodes"),
    [
        (importer, "declare_inputs", "import", ""),
        (expand, "expand", "expand_operators", 'node "product"'),
        (fusion, "fuse", "fuse", BOTH),
        (kernel_passes, "schedule_group", "schedule", BOTH),
        (kernel_passes, "lower_schedule", "lower", BOTH),
        (Packing, "write", "pack_weights", BOTH),
        (native, "emit_kernel", "generate_code", BOTH),
        (native, "emit_entry", "generate_code", BOTH),
        (native, "optimized", "LLVM", BOTH),
        (recipe, "cached", "compilation", ""),
    ],
)
def test_each_level(owner, function, name, nodes, monkeypatch):
    monkeypatch.setattr(owner, function, crash)
    assert_reported(lambda: kiln.compile(model()), name, nodes)


@pytest.mark.parametrize("name", [x.name for x in driver.PASSES[1:]])
def test_each_pass(name, monkeypatch):
    replace_pass(monkeypatch, name, crash)
    assert_reported(lambda: kiln.compile(model()), name, BOTH)


def test_code_for_a_gpu(monkeypatch):
    monkeypatch.setattr(gpu_program, "kernel_source", crash)
    assert_reported(lambda: kiln.compile(model(), target="opencl"), "generate_code", BOTH)


def test_only_the_node_in_hand_is_named(monkeypatch):
    def crash_at_tanh(outputs):
        def change(tensor):
            return crash() if tensor.origins == ("y",) else tensor.body

        return map_bodies(outputs, change)

    replace_pass(monkeypatch, "hoist_operands", rewriting(crash_at_tanh))
    assert_reported(lambda: kiln.compile(model()), "hoist_operands", 'node "y"')


def test_many_nodes_are_abridged(monkeypatch):
    steps = " ".join(f"x{n + 1} = Exp(x{n})" for n in range(20))
    long = parse(f"(float[4] x0) => (x20) {{ {steps} }}")
    monkeypatch.setattr(fusion, "fuse", crash)
    shown = ", ".join(f'"x{n}"' for n in range(1, 9))
    assert_reported(lambda: kiln.compile(long), "fuse", f"nodes {shown} and 12 more")


BRANCHING = """(float[4] x, bool flag) => (y) {
    y = If (flag) <
        then_branch = yes () => (a) { a = Tanh(x) },
        else_branch = no () => (b) { b = Neg(x) }
    >
}"""


def test_the_import_of_a_node_even_in_a_branch(monkeypatch):
    monkeypatch.setitem(CONVERTERS, ("", "Tanh"), {1: crash})
    assert_reported(lambda: kiln.compile(model()), "import", 'node "y"')
    assert_reported(lambda: kiln.compile(parse(BRANCHING)), "import", 'node "Tanh:a"')


def test_a_general_program_that_crashes_is_no_bad_input(monkeypatch):
    compiled = kiln.compile(parse("(float[n] a, float[n] b) => (y) { y = Add(a, b) }"))
    three, one = np.ones(3, "f"), np.ones(1, "f")
    with monkeypatch.context() as patch:
        patch.setattr(fusion, "fuse", crash)
        assert_reported(lambda: compiled(three, one), "fuse", 'node "y"')
    assert compiled(three, one).tolist() == [2, 2, 2]


def test_a_session_that_specialises(monkeypatch):
    text = "(float[2, 3] x, int64[1] axes) => (y) { y = ReduceSum<keepdims=0>(x, axes) }"
    session = kiln.InferenceSession(parse(text).SerializeToString())
    monkeypatch.setattr(fusion, "fuse", crash)
    feed = {"x": np.ones((2, 3), "f"), "axes": np.array([1])}
    assert_reported(lambda: session.run(None, feed), "fuse", 'node "y"')


def test_a_users_kernel(monkeypatch):
    x = te.placeholder((8,), "float32", "x")
    y = te.compute((8,), lambda i: x[i] * 2, "doubled")
    monkeypatch.setattr(kernel_passes, "lower_schedule", crash)
    monkeypatch.setattr(building, "schedule_group", crash)
    assert_reported(lambda: kiln.build([x], y), "lower", 'node "doubled"')
    assert_reported(lambda: kiln.lower([x], y, te.Schedule(y)), "lower", 'node "doubled"')
    assert_reported(lambda: kiln.auto_schedule(y), "compilation", 'node "doubled"')


def raising(error):
    def fail(*arguments):
        raise error

    return fail


@pytest.mark.parametrize("kind", [MemoryError, OSError, KeyboardInterrupt, kiln.UnsupportedError])
def test_other_failures_keep_their_meaning(kind, monkeypatch):
    monkeypatch.setattr(fusion, "fuse", raising(kind()))
    with pytest.raises(kind):
        kiln.compile(model())


def test_a_refused_automatic_schedule_names_its_nodes(monkeypatch):
    monkeypatch.setattr(
        kernel_passes, "schedule_group", raising(kiln.ScheduleError("no such loop"))
    )
    with pytest.raises(kiln.ScheduleError, match=f"{BOTH}: the automatic schedule .* no such loop"):
        kiln.compile(model())


def test_the_search_for_a_delegates_layers(monkeypatch):
    monkeypatch.setattr(kiln.NeuronDelegate, "connect", lambda self: None)
    monkeypatch.setattr(kiln.NeuronDelegate, "refusal", crash)
    with pytest.raises(kiln.InternalError, match='"y": the pass "partition" failed'):
        kiln.compile(model(), shapes={"x": [2, 40]}, delegate="neuron")


def test_the_users_own_code_fails_as_it_did():
    class Faulty(kiln.Delegate):
        name, refusal, prepare = "faulty", crash, crash

        def connect(self):
            pass

    class Lazy:
        __array__ = crash

    with pytest.raises(KeyError, match="injected"):
        kiln.compile(model(), shapes={"x": [2, 40]}, delegate=Faulty())
    with pytest.raises(KeyError, match="injected"):
        kiln.compile(model(), constants={"x": Lazy()})
