"""What a model compiles after its first program: when, from which weights, and at whose cost."""

import gc
import os
import pickle
import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import tensorkiln as kiln
from tensorkiln.errors import ModelError
from tensorkiln.frontend.onnx.source import Source
from tensorkiln.options import Options
from tensorkiln.pipeline.compilation import DEFAULT_HOOKS
from tensorkiln.specialize.recipe import Recipe
from tensorkiln.specialize.specializer import Specializer
from tensorkiln.specialize.table import MOST_PROGRAMS, ProgramTable
from tensorkiln.target.machines import resolve
from tests.support.compiling import decisions_of
from tests.support.onnx_models import assert_same, compiled, model, noise
from tests.support.saving import reloaded

W = noise(64, 64)
A, ROW = noise(3, 64), noise(1, 64)
PRODUCT = "(float[n,64] a, float[n,64] b) => (y) { s = Add(a, b) y = MatMul(s, w) }"
REDUCED = """(float[n,64] a, int64[1] axes) => (y) { p = MatMul(a, w) y = ReduceSum(p, axes) }"""


def write(folder, weights=W, text=PRODUCT):
    (folder / "data").unlink(missing_ok=True)
    onnx.save(
        model(text, w=weights), folder / "m.onnx", save_as_external_data=True, location="data"
    )
    return folder / "m.onnx"


def assert_broadcasts(built):
    assert_same([built(A, ROW)], [(A + ROW) @ W], 1e-4)


@pytest.fixture
def passes():
    """The name of each pass that has run."""
    names = []
    DEFAULT_HOOKS.append(hook := lambda compilation, done: names.append(done.name))
    yield names
    DEFAULT_HOOKS.remove(hook)


@pytest.fixture(params=["off", "hit"])
def opened(request, tmp_path_factory, monkeypatch):
    """Compiles a file, or finds it in the cache, which reads none of its weights."""
    if request.param == "hit":
        monkeypatch.setenv("TENSORKILN_CACHE", str(tmp_path_factory.mktemp("cache")))
    return lambda path: [compiled(path) for _ in range(2 if request.param == "hit" else 1)][-1]


def test_files_may_be_touched_rewritten_alike_replaced_or_deleted(tmp_path, opened):
    built = opened(write(tmp_path))
    for path in list(tmp_path.iterdir()):
        os.utime(path, (0, 0))
        path.write_bytes(path.read_bytes())
        path.chmod(0)
        path.rename(path.with_suffix(".old"))
    write(tmp_path, 2 * W)
    shutil.rmtree(tmp_path)
    assert_broadcasts(built)


@pytest.mark.parametrize("name", ["m.onnx", "data"])
def test_a_rewritten_file_is_refused_until_it_is_put_back(tmp_path, opened, name):
    built, path = opened(write(tmp_path)), tmp_path / name
    content, times = path.read_bytes(), (path.stat().st_atime_ns, path.stat().st_mtime_ns)
    path.write_bytes(content.replace(b"Add", b"Sub") if name == "m.onnx" else (2 * W).tobytes())
    os.utime(path, ns=times)
    with pytest.raises(kiln.InputError, match=f'{name}" has changed'):
        built(A, ROW)
    with pytest.raises(kiln.ModelError, match=f'{name}" has changed'):
        built.save(tmp_path / "m.kiln")
    assert_same([built(A, A)], [2 * A @ W], 1e-4)
    path.write_bytes(content)
    assert_broadcasts(built)


def test_data_that_no_program_has_read_yet_is_pinned_too(tmp_path):
    text = "(float[n,64] a, int64[1] axes) => (y) { p = ReduceSum(a, axes) y = MatMul(p, w) }"
    built = compiled(write(tmp_path, text=text))
    (tmp_path / "data").write_bytes((2 * W).tobytes())
    with pytest.raises(kiln.InputError, match='"data" has changed'):
        built(A, [0])


def test_data_that_only_one_arm_reads_must_exist(tmp_path):
    text = """(float[n,64] a, bool c) => (y) { y = If(c) <
        then_branch = yes () => (t) { t = MatMul(a, w) },
        else_branch = no () => (t) { t = Neg(a) }> }"""
    path = write(tmp_path, text=text)
    (tmp_path / "data").unlink()
    with pytest.raises(kiln.ModelError, match='"data" does not exist'):
        compiled(path)


def test_a_complete_model_and_its_pickle_need_no_source(tmp_path):
    def held():
        links = (f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd"))
        return [x for x in map(os.path.realpath, links) if x.startswith(str(tmp_path))]

    built = compiled(write(tmp_path))
    assert len(held()) == 2
    content = pickle.dumps(built)
    gc.collect()
    assert not held() and b"m.onnx" not in content and len(content) < 4 * W.nbytes
    shutil.rmtree(tmp_path)
    assert_broadcasts(pickle.loads(content))


def test_bad_sizes_compile_nothing_and_read_the_model_once(passes, compilations):
    built = compiled(model(PRODUCT, w=W))
    for rows in (2, 4, 5):
        with pytest.raises(kiln.InputError, match=rf'"b" \({rows}\) must match .*"Add:s"'):
            built(A, noise(rows, 64))
    assert passes.count("import") == 2 and len(compilations) == 1
    assert_broadcasts(built)
    del passes[:]
    with pytest.raises(kiln.InputError, match=r'"b" \(6\) must match .*"Add:s"'):
        built(A, noise(6, 64))
    assert not passes


def test_no_request_waits_for_a_compilation_that_it_does_not_need():
    built, started, resume = compiled(model(PRODUCT, w=W)), threading.Event(), threading.Event()

    def pause(compilation, done):
        if done.name == "expand_operators":
            started.set()
            assert resume.wait(60)

    DEFAULT_HOOKS.append(pause)
    with ThreadPoolExecutor(2) as pool:
        try:
            waiting = [pool.submit(assert_broadcasts, built) for _ in range(2)]
            assert started.wait(60)
            assert built(A, A).shape == A.shape
            with pytest.raises(kiln.InputError, match="cannot broadcast"):
                built(A, A[:2])
        finally:
            resume.set()
            DEFAULT_HOOKS.remove(pause)
    assert [call.result() for call in waiting] == [None, None]


def test_a_refusal_is_remembered_and_evicts_nothing():
    table, tried = ProgramTable(), []

    def refuse():
        tried.append(1)
        raise ModelError("no")

    for key in range(MOST_PROGRAMS):
        table.get(key, lambda key=key: (key, 0))
    for _ in range(2):
        with pytest.raises(ModelError, match="no"):
            table.get("bad", refuse)
    assert [table.get(key, refuse) for key in reversed(range(MOST_PROGRAMS))][-1] == 0
    assert len(tried) == 1
    table.get("new", lambda: (None, 0))
    assert (
        table.get(0, refuse) == 0 and table.get(MOST_PROGRAMS - 1, lambda: ("again", 0)) == "again"
    )


def test_programs_for_pinned_inputs_share_their_weights_and_go_with_their_model():
    built = compiled(model(REDUCED, w=W))
    programs = [built.specialized([A, [axis]])[0] for axis in (0, 1)]
    for axis in (0, 1):
        assert_same([built(A, [axis])], [(A @ W).sum(axis, keepdims=True)], 1e-4)
    assert programs[1]._artifact.borrowed[0] is programs[0]._artifact.weights
    assert not programs[1]._artifact.weights.size
    block = weakref.ref(programs[0]._artifact.weights)
    del built, programs
    gc.collect()
    assert block() is None


def test_an_input_that_decides_an_axis_cannot_be_large():
    built = compiled(model(REDUCED.replace("int64[1]", "int64[k]"), w=W))
    with pytest.raises(kiln.InputError, match=r'"axes" decides .* at most 4096 elements'):
        built(A, np.zeros(5000, "int64"))


def test_the_general_program_packs_weights_as_the_tuned_one_does():
    """The product's epilogue may broadcast there, so the log's key is not that kernel's."""
    w = noise(64, 256)
    proto = model("(float[n,64] a, float[n,256] b) => (y) { p = MatMul(a, w) y = Add(p, b) }", w=w)
    [(key, choices)] = [x for x in decisions_of(proto).items() if "tile" in x[1].offered]
    usual, *others = choices.offered["tile"]
    tile = next(x for x in others if x.split("x")[1:] != usual.split("x")[1:] and "t" not in x)
    target = resolve(None)
    options = Options(tuned=((target.name, ((key, (("tile", tile),)),)),))
    tuned = reloaded(Specializer(Recipe(Source(proto), None, [target], options), 1).open())
    assert not np.array_equal(tuned._artifact.weights, compiled(proto)._artifact.weights)
    assert not tuned._artifact.general.weights.size
    assert_same([tuned(A, w[:1])], [A @ w + w[:1]], 1e-4)


def test_a_session_shares_the_weights_that_a_caller_does_not_replace():
    text = "(float[n,64] a, float[64] b) => (y) { s = Add(a, b) y = MatMul(s, w) }"
    session = kiln.InferenceSession(model(text, w=W, b=ROW[0]).SerializeToString())
    assert_same(session.run(None, {"a": A, "b": A[0]}), [(A + A[0]) @ W], 1e-4)
    opened = session._InferenceSession__opened
    other, _ = opened.replacing({opened.model.origin.defaults[0]: A[0]}, {"a": A})
    assert other._artifact.weights.size == A[0].nbytes


def test_a_fed_initializer_that_does_not_fit_is_a_bad_input():
    session = kiln.InferenceSession(model(REDUCED, w=W, axes=[0]).SerializeToString())
    with pytest.raises(kiln.InputError, match="axis 7 is out of range"):
        session.run(None, {"a": A, "axes": np.array([7])})


def test_the_general_program_takes_every_argument_of_a_run():
    text = """(float[n] a, float[n] b) => (y, drawn) {
        y = Add(a, b) drawn = RandomUniformLike(y) }"""
    loaded, feed = reloaded(compiled(model(text))), {"a": noise(5), "b": noise(1)}
    out = {"y": np.empty(5, "f")}
    results = loaded.run(feed, out=out, seed=7)
    assert results["y"] is out["y"] and (out["y"] == feed["a"] + feed["b"]).all()
    usual = loaded.run(feed | {"b": noise(5)}, seed=7)
    assert results["drawn"].tolist() == usual["drawn"].tolist()
    assert "Add:y" in {node for step in loaded.profile(feed) for node in step.nodes}


def test_terminate_stops_the_general_program(tmp_path):
    text = """(float[n] a, float[n] b, int64 steps) => (y) {
        y = Loop(steps, "", a) <body = step (int64 i, bool c, float[n] v) => (bool d, float[n] w) {
            d = Identity(c) w = Add(v, b) }> }"""
    compiled(model(text)).save(tmp_path / "m.kiln")
    session, options = kiln.InferenceSession(tmp_path / "m.kiln"), kiln.RunOptions()
    feed = {"a": noise(5), "b": noise(1), "steps": np.array(2**40)}
    threading.Timer(0.05, setattr, (options, "terminate", True)).start()
    with pytest.raises(kiln.Error, match="terminate"):
        session.run(None, feed, options)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_compiles_its_own_general_program(tmp_path):
    built = compiled(write(tmp_path))
    if not (child := os.fork()):
        try:
            assert_broadcasts(built)
            os._exit(0)
        finally:
            os._exit(1)
    assert_broadcasts(built)
    assert os.waitpid(child, 0)[1] == 0
