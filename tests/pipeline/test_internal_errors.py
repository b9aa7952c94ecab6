"""A crash in any pass reaches the user as an InternalError that names the pass and the nodes."""

import functools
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
from tensorkiln.graph import expand, passes
from tensorkiln.lowering.program.weights import Packing
from tensorkiln.passes import planning
from tensorkiln.pipeline import kernels as pipeline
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
        (passes, "fold_batch_norms", "optimize", BOTH),
        (expand, "expand", "expand_graph", 'node "product"'),
        (planning, "fuse", "fuse", BOTH),
        (planning, "choose_layouts", "choose_layouts", BOTH),
        (planning, "group_stages", "group_stages", BOTH),
        (planning, "chain_groups", "chain_groups", BOTH),
        (planning, "cut_kernels", "planning", BOTH),
        (pipeline, "schedule_group", "scheduling", BOTH),
        (pipeline, "lower_schedule", "lowering", BOTH),
        (Packing, "write", "packing", BOTH),
        (pipeline, "assemble", "assembly", BOTH),
        (native, "emit_kernel", "code generation", BOTH),
        (native, "emit_entry", "code generation", BOTH),
        (native, "optimized", "LLVM", BOTH),
        (pipeline, "Artifact", "compilation", ""),
    ],
)
def test_each_level(owner, function, name, nodes, monkeypatch):
    monkeypatch.setattr(owner, function, crash)
    assert_reported(lambda: kiln.compile(model()), name, nodes)


@pytest.mark.parametrize("rewrite", planning.STAGE_PASSES)
def test_each_rewrite_of_the_stages(rewrite, monkeypatch):
    broken = functools.wraps(rewrite)(functools.partial(crash))
    monkeypatch.setattr(planning, "STAGE_PASSES", (broken,))
    assert_reported(lambda: kiln.compile(model()), rewrite.__name__, BOTH)


def test_code_for_a_gpu(monkeypatch):
    monkeypatch.setattr(gpu_program, "kernel_source", crash)
    assert_reported(lambda: kiln.compile(model(), target="opencl"), "code generation", BOTH)


def test_only_the_node_in_hand_is_named(monkeypatch):
    def crash_at_tanh(outputs):
        def change(tensor):
            return crash() if tensor.origins == ("y",) else tensor

        return planning.normalize.each_compute(outputs, change)

    monkeypatch.setattr(planning, "STAGE_PASSES", (crash_at_tanh,))
    assert_reported(lambda: kiln.compile(model()), "crash_at_tanh", 'node "y"')


def test_many_nodes_are_abridged(monkeypatch):
    steps = " ".join(f"x{n + 1} = Exp(x{n})" for n in range(20))
    long = parse(f"(float[4] x0) => (x20) {{ {steps} }}")
    monkeypatch.setattr(planning, "fuse", crash)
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


def test_a_variant_that_crashes_is_no_bad_input(monkeypatch):
    compiled = kiln.compile(parse("(float[n] a, float[n] b) => (y) { y = Add(a, b) }"))
    three, one = np.ones(3, "f"), np.ones(1, "f")
    with monkeypatch.context() as patch:
        patch.setattr(planning, "fuse", crash)
        assert_reported(lambda: compiled(three, one), "fuse", 'node "y"')
    assert compiled(three, one).tolist() == [2, 2, 2]


def test_a_session_that_specialises(monkeypatch):
    text = "(float[2, 3] x, int64[1] axes) => (y) { y = ReduceSum<keepdims=0>(x, axes) }"
    session = kiln.InferenceSession(parse(text).SerializeToString())
    monkeypatch.setattr(planning, "fuse", crash)
    feed = {"x": np.ones((2, 3), "f"), "axes": np.array([1])}
    assert_reported(lambda: session.run(None, feed), "fuse", 'node "y"')


def test_a_users_kernel(monkeypatch):
    x = te.placeholder((8,), "float32", "x")
    y = te.compute((8,), lambda i: x[i] * 2, "doubled")
    monkeypatch.setattr(pipeline, "lower_schedule", crash)
    monkeypatch.setattr(building, "schedule_group", crash)
    assert_reported(lambda: kiln.build([x], y), "lowering", 'node "doubled"')
    assert_reported(lambda: kiln.lower([x], y, te.Schedule(y)), "lowering", 'node "doubled"')
    assert_reported(lambda: kiln.auto_schedule(y), "compilation", 'node "doubled"')


def raising(error):
    def fail(*arguments):
        raise error

    return fail


@pytest.mark.parametrize("kind", [MemoryError, OSError, KeyboardInterrupt, kiln.UnsupportedError])
def test_other_failures_keep_their_meaning(kind, monkeypatch):
    monkeypatch.setattr(planning, "fuse", raising(kind()))
    with pytest.raises(kind):
        kiln.compile(model())


def test_a_refused_automatic_schedule_names_its_nodes(monkeypatch):
    monkeypatch.setattr(pipeline, "schedule_group", raising(kiln.ScheduleError("no such loop")))
    with pytest.raises(kiln.ScheduleError, match=f"{BOTH}: the automatic schedule .* no such loop"):
        kiln.compile(model())


def test_the_search_for_a_delegates_layers(monkeypatch):
    monkeypatch.setattr(kiln.NeuronDelegate, "connect", lambda self: None)
    monkeypatch.setattr(kiln.NeuronDelegate, "refusal", crash)
    with pytest.raises(kiln.InternalError, match='"y": the pass "partitioning" failed'):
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
