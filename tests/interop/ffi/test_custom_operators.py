"""Custom ONNX operators of each kind: compiled, saved, loaded and run from the command line."""

import re
import types

import numpy as np
import onnx
import pytest

import tensorkiln as kiln
from tensorkiln import te
from tensorkiln.tools.cli import main
from tests.support.native import python

DEFINITIONS = """
import tensorkiln as kiln
from tensorkiln import te

@kiln.register_op("test", "Shift")
def shift(x, bias=None, *, by=1.0):
    return te.compute(x.shape, lambda *at: x[at] + by + (0 if bias is None else bias[at[-1]]))

@kiln.register_op("test", "Cube")
def cube(x):
    return te.compute(x.shape, lambda *at: te.call_extern("float32", "probe_cube", x[at]))
"""
exec(DEFINITIONS, {})
SEEN = {}


@kiln.register_op("test", "Record")
def record(x, skipped, last=None, **attributes):
    SEEN.update(attributes, skipped=skipped, last=last)
    return x, te.compute(x.shape, lambda i: -x[i])


@kiln.register_op("test", "Take")
def take(x, places):
    return te.compute(places.shape, lambda i: x[places[i]])


@kiln.register_op("test", "Faulty")
def faulty(x, *, fault):
    return {
        "raises": lambda: 1 / 0,
        "number": lambda: 3,
        "overrun": lambda: te.compute(x.shape, lambda i: x[i + 1]),
        "third": lambda: te.compute((), lambda: x[2]),
        "placeholder": lambda: te.placeholder((2,), name="stray"),
        "variable": lambda: te.compute(x.shape, lambda i: x[i] + te.var("stray")),
    }[fault]()


def model(nodes, inputs="float[n] x", outputs="float[n] y"):
    imports = '"" : 21, "test" : 1, "probe" : 1'
    return onnx.parser.parse_model(
        f"<ir_version: 10, opset_import: [{imports}]> main ({inputs}) => ({outputs}) {{ {nodes} }}"
    )


@pytest.fixture(scope="module")
def mixed(probe, tmp_path_factory):
    """A model with each kind of operator, in files, with an example."""
    nodes = """
        [product] p = MatMul(x, w)
        [shift] s = test.Shift<by = 0.5>(p)
        [relu] r = Relu(s)
        [sum] t = probe.RunningSum<start = -20.0>(r)
        [double] d = probe.Doubled(t)
        [cube] y = test.Cube(d)"""
    source = model(nodes, "float[n, 8] x, float[8, 4] w", "float[n, 4] y")
    random, folder = np.random.default_rng(0), tmp_path_factory.mktemp("mixed")
    feed = {"x": random.integers(-2, 3, (3, 8)), "w": random.integers(-2, 3, (8, 4))}
    expected = (2 * (np.maximum(feed["x"] @ feed["w"] + 0.5, 0).cumsum().reshape(3, 4) - 20)) ** 3
    feed = {name: array.astype(np.float32) for name, array in feed.items()}
    compiled = kiln.compile(source)
    compiled.save(folder / "m.kiln")
    onnx.save(source, folder / "m.onnx")
    np.savez(folder / "feed.npz", **feed)
    (folder / "definitions.py").write_text(DEFINITIONS)
    return types.SimpleNamespace(model=compiled, feed=feed, expected=expected, folder=folder)


def test_each_kind_is_right_and_expressions_fuse(mixed):
    np.testing.assert_array_equal(mixed.model.run(mixed.feed)["y"], mixed.expected)
    kernels = [set(call.nodes) for call in mixed.model.profile(mixed.feed)]
    assert all(group in kernels for group in [{"product", "shift", "relu"}, {"sum"}])
    assert {"double", "cube"} in kernels


def test_a_c_function_fails_by_the_name_of_its_node(mixed):
    with pytest.raises(kiln.InputError, match=r'"sum".*a running sum takes no NaN'):
        mixed.model(mixed.feed["x"] * np.nan, mixed.feed["w"])


def test_a_saved_model_needs_the_library_and_no_definition(probe, mixed):
    script = f"""
import numpy as np, sys, tensorkiln as kiln
try:
    kiln.load("m.kiln")
except kiln.ArtifactError as error:
    print(error)
kiln.load_library({probe.library.path!r})
np.save("loaded.npy", kiln.load("m.kiln").run(dict(np.load("feed.npz")))["y"])
assert "tensorkiln.te" not in sys.modules
"""
    done = python("-c", script, cwd=mixed.folder)
    assert done.returncode == 0, done.stderr
    assert "probe (libprobe.so)" in done.stdout and re.search("probe_(cube|running)", done.stdout)
    np.testing.assert_array_equal(np.load(mixed.folder / "loaded.npy"), mixed.expected)


def test_the_command_line(probe, mixed):
    def cli(*arguments):
        return python("-m", "tensorkiln", *arguments, cwd=mixed.folder)

    library = ["--extension", probe.library.path]
    bare = cli("compile", "m.onnx", "-o", "cli.kiln", *library)
    assert bare.returncode == 1 and '"test.Shift"' in bare.stderr and "probe." not in bare.stderr
    done = cli("compile", "m.onnx", "-o", "cli.kiln", *library, "--extension", "definitions")
    assert done.returncode == 0, done.stderr
    done = cli("run", "cli.kiln", "feed.npz", "-o", "cli.npy", *library)
    assert done.returncode == 0, done.stderr
    np.testing.assert_array_equal(np.load(mixed.folder / "cli.npy"), mixed.expected)


def run_cli(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main(list(map(str, arguments)))
    return stop.value.code, capsys.readouterr()


def test_an_operator_gets_float16_as_the_model_declares_it():
    proto = model("s = Mul(x, x) t = test.Shift(s) y = Sqrt(t)", "float16[n] x", "y")
    y = kiln.compile(proto)(np.float16([300, 0]))
    assert (y.dtype, y.tolist()) == (np.float16, [np.inf, 1])


def test_the_command_line_takes_a_python_file(tmp_path, capsys):
    (tmp_path / "os.py").write_text(
        "import tensorkiln as kiln\nkiln.register_op('test', 'Same')(lambda x: x)"
    )
    onnx.save(model("y = test.Same(x)"), tmp_path / "m.onnx")
    twice = ["--extension", tmp_path / "os.py"] * 2
    status, printed = run_cli(capsys, "run", tmp_path / "m.onnx", *twice)
    assert (status, printed.err) == (0, "")


@pytest.mark.parametrize(
    ("command", "extension", "message"),
    [
        (["run"], "absent.so", 'cannot load the extension "absent.so": No such file'),
        (["bench"], "absent.module", '"absent.module": there is no such module'),
        (["compile", "-o", "m.kiln"], "absent.py", 'cannot import the extension "absent.py"'),
        (["export", "-o", "out"], "", 'cannot import the extension ""'),
    ],
)
def test_a_bad_extension_is_one_line(capsys, command, extension, message):
    status, printed = run_cli(capsys, *command, "m.onnx", "--extension", extension)
    assert status == 1 and message in printed.err and printed.err.count("\n") == 1


def test_inputs_attributes_and_several_outputs():
    attributes = 'i = 2, f = 0.5, s = "a", many = [1, 2], words = ["b"], t = int64[2] {3, 4}'
    nodes = f'y, z = test.Record<{attributes}>(x, "", "")'
    y, z = kiln.compile(model(nodes, outputs="float[n] y, float[n] z"))([1, 2])
    assert (y.tolist(), z.tolist(), SEEN.pop("t").tolist()) == ([1, 2], [-1, -2], [3, 4])
    plain = {"i": 2, "f": 0.5, "s": "a", "many": (1, 2), "words": ("b",)}
    assert plain | {"skipped": None, "last": None} == SEEN


def test_constant_inputs_of_each_kind(probe):
    nodes = """
        c = Constant<value = float[2] {1, 2}>()
        s = test.Shift(c, c)
        t = probe.RunningSum(s)
        u = test.Cube(s)
        y = Sum(x, t, u)"""
    assert kiln.compile(model(nodes, "float[2] x"))([0, 0]).tolist() == [3 + 27, 8 + 125]


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("y = test.Shift(x, x, x)", "the number of inputs must be at most 2, but is 3"),
        ("y = test.Take(x)", "input 1 (places) is required"),
        ("y, z = test.Shift(x)", "the number of outputs must be at most 1, but is 2"),
        ("y = test.Shift<bye = 1.0>(x, x)", 'no attribute "bye"; the attributes are by'),
        ("y = test.Shift<by = 1.0, by = 2.0>(x)", 'attribute "by" is given twice'),
        ("y = test.Faulty(x)", 'attribute "fault" is required'),
        (
            'y = test.Faulty<fault = "raises">(x)',
            f"ZeroDivisionError: division by zero, at {__file__}",
        ),
        (
            'y = test.Faulty<fault = "number">(x)',
            "must give a te.Tensor or a list of them, not int",
        ),
        ('y = test.Faulty<fault = "overrun">(x)', 'reads "input 0" at index 4'),
        ('y = test.Faulty<fault = "placeholder">(x)', 'reads the placeholder "stray"'),
        ('y = test.Faulty<fault = "variable">(x)', 'uses the variable "stray"'),
        ("y = probe.RunningSum(x, x)", "the number of inputs must be at most 1"),
        ("y = probe.RunningSum<stop = 1>(x)", 'no attribute "stop"; the attributes are start'),
        ('y = probe.RunningSum<start = "a">(x)', 'argument "start" must be float, not str'),
        ("y = test.Absent(x)", 'unsupported operator "test.Absent"'),
    ],
)
def test_mistakes_name_the_node(probe, node, message):
    with pytest.raises(kiln.Error, match=re.escape(message)) as caught:
        kiln.compile(model(f"[culprit] {node}", "float[4] x"))
    assert str(caught.value).count('node "culprit"') == 1


def test_reads_are_checked_when_the_model_runs():
    nodes = """
        r = Neg(x)
        [take] t = test.Take(r, places)
        [third] s = test.Faulty<fault = "third">(x)
        y = Add(t, s)"""
    compiled = kiln.compile(model(nodes, "float[n] x, int64[m] places", "float[m] y"))
    assert compiled([1, 2, 10], [1, 0]).tolist() == [8, 9]
    for place in (3, -1, 2**40):
        with pytest.raises(kiln.InputError, match=f'node "take".* at index {place} on axis 0'):
            compiled([1, 2, 10], [0, place])
    with pytest.raises(kiln.InputError, match=r'node "third".* at index 2 on axis 0'):
        compiled([1, 2], [0])


@pytest.mark.parametrize(
    ("domain", "name", "definition", "message"),
    [
        ("", "Relu", abs, "standard domain"),
        ("ai.onnx", "New", abs, "standard domain"),
        ("test", "Take", abs, 'operator "test.Take" is already registered'),
        ("test", "", abs, "not empty"),
        (None, "Op", abs, "named by text"),
        ("test", "Three", 3, "must be defined by a function"),
    ],
)
def test_bad_registrations(domain, name, definition, message):
    with pytest.raises(kiln.ExtensionError, match=message):
        kiln.register_op(domain, name)(definition)


def test_the_cache_never_holds_a_custom_operator(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORKILN_CACHE", str(tmp_path))
    version = {}
    kiln.register_op("test", "Changing")(lambda x: te.compute((1,), lambda i: x[i] * version["is"]))
    # The operator is folded away, so the graph no longer shows that it was there.
    source = model("c = Constant<value = float[1] {1}>()\n d = test.Changing(c)\n y = Add(x, d)")
    for version["is"] in (2, 3):
        assert kiln.compile(source)([0]).tolist() == [version["is"]]
    assert not list(tmp_path.rglob("*.kiln"))
    kiln.compile(model("y = Neg(x)"))
    assert list(tmp_path.rglob("*.kiln"))
