"""`tensorkiln inspect`."""

import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest

from tensorkiln.pipeline import driver
from tensorkiln.tools.cli.inspecting import picture
from tensorkiln.tools.cli.inspecting.rows import KERNEL, Row
from tests.support.compiling import replace_pass
from tests.support.text_models import CONTROL, SPECIALISING, noise, save, words


@pytest.fixture
def network():
    body = "a = MatMul(x, w) b = Relu(a) y = Softmax(b)"
    return save(f"(float[rows, 16] x) => (y) {{ {body} }}", w=noise(16, 32))


def drawn(page):
    """The picture, and the texts of each of its rows."""
    svg = ElementTree.fromstring(re.search("<svg.*</svg>", page, re.DOTALL)[0])
    steps = svg.findall("g[@class='step']")
    return svg, [[text.text or "" for text in step.findall("text")] for step in steps]


def test_the_signature_and_the_groups(succeeds, network):
    out = words(succeeds("inspect", "m.onnx"))
    assert "input x float32 [rows, 16] output y float32 [rows, 32]" in out
    assert "MatMul:a, Relu:b" in out and "Softmax:y" in out and "vectorize" not in out
    assert words(succeeds("inspect", "m.onnx", "--shape", "5,16")) == out
    assert "y float32 [5, 32]" in words(succeeds("inspect", "m.onnx", "--shape", "5,16", "--pin"))


def test_schedules_loops_and_assembly_for_any_target(succeeds, fails, network):
    options = ("inspect", "m.onnx", "--shape", "5,16", "--target", "aarch64")
    out = succeeds(*options, "--schedules", "--loops", "--assembly", "--kernel", "contraction0")
    assert ".vectorize(" in out and "def contraction0(" in out and "fmla" in out
    assert "Softmax" not in out
    assert 'no kernel "absent"' in fails(*options, "--kernel", "absent")


@pytest.mark.parametrize("target", ["aarch64", "opencl"])
def test_the_program_after_each_pass(succeeds, target):
    save(CONTROL)
    out = succeeds("inspect", "m.onnx", "--after", "all", "--verify-each", "--target", target)
    sections = dict(part.split("\n", 1) for part in out.split("# after ")[1:])
    assert list(sections) == [x.name for x in driver.PASSES] and " object at " not in out
    assert "    %0 = exp(x: float32[4])  # Exp:a" in sections["import"]
    assert "lambda i0: exp(x'1[i0])" in sections["fuse"]
    assert "while " in sections["assemble"]
    assert ("__kernel" if target == "opencl" else "define void") in sections["generate_code"]


def test_what_came_before_a_crash_is_shown(cli, fails, network, monkeypatch):
    assert "use all, or import, " in fails("inspect", "m.onnx", "--after", "fusion")
    replace_pass(monkeypatch, "fuse", lambda _: 1 / 0)
    done = cli("inspect", "m.onnx", "--after", "hoist_operands", "--after", "fuse")
    assert done.status == 1 and 'the pass "fuse" failed' in done.err
    assert "# after hoist_operands" in done.out and "# after fuse" not in done.out


def test_the_time_of_each_pass(succeeds, network):
    times = dict(
        re.findall(r"^(\w+) +([\d.]+) +\d+%$", succeeds("inspect", "m.onnx", "--times"), re.M)
    )
    assert list(times) == [*(x.name for x in driver.PASSES), "all"]
    total = float(times.pop("all"))
    assert sum(map(float, times.values())) == pytest.approx(total, abs=0.05 * (len(times) + 1))


def test_why_kernels_are_not_fused(succeeds):
    body = "a = MatMul(x, w) b = MatMul(a, w) c = MatMul(a, v) d = Add(b, c) y, i = TopK(d, k)"
    save(f"(float[4, 16] x) => (y) {{ {body} }}", w=noise(16, 16), v=noise(16, 16), k=[2])
    out = words(succeeds("inspect", "m.onnx", "--fusion"))
    assert re.search(r"Step 0 \(\w+\) is not fused with 1 \(\w+\), 2 \(\w+\): [^:]*different", out)
    assert "an opaque operation reads it" in out
    assert "not fused" not in succeeds("inspect", "m.onnx")


def test_a_model_that_specialises(succeeds):
    save(SPECIALISING)
    np.savez("in.npz", axes=[1], sizes=[2, -1])
    assert "Specialised for axes=[1]" in succeeds("inspect", "m.onnx", "in.npz")


def test_the_picture_shows_control_flow_and_what_never_ran(succeeds):
    save(CONTROL)
    np.savez("in.npz", flag=True, trips=5)
    succeeds("inspect", "m.onnx", "in.npz", "--html", "m.html")
    _, rows = drawn(Path("m.html").read_text())
    control = ["if", "else", "end if", "loop", "end loop"]
    assert [title for title, *_ in rows if title in control] == control
    times = {nodes.split()[0]: time for _, time, _, nodes in rows if nodes}
    assert times["Neg:b"] == "not run" and "%" in times["Exp:a"] and "%" in times["Add:t"]


def test_names_in_the_picture_stay_text(succeeds, network):
    name = '</text><script src="//a">&\x1b'
    network.graph.node[0].name = network.graph.input[0].name = name
    network.graph.node[0].input[0] = name
    onnx.save(network, "<b>.onnx")
    succeeds("inspect", "<b>.onnx", "--html", "m.html")
    page = Path("m.html").read_text()
    assert not re.search(r'<script|<b>|src="|href="[^#]|url\(|\x1b', page)
    assert '</text><script src="//a">&\\x1b' in drawn(page)[0].find("g/title").text


def test_a_large_picture_stays_narrow_and_is_coloured_by_time():
    rows = [
        Row(KERNEL, f"k{n}", ["a" * 300], sources=range(max(n - 80, 0), n, 79)) for n in range(500)
    ]
    svg, texts = drawn(picture.page("m", "", rows, [1e-6] * 499 + [1.0]))
    assert len(texts) == 500 and int(svg.get("width")) < 1600
    fills = [step.findall("rect")[1].get("fill") for step in svg.findall("g[@class='step']")]
    assert len(set(fills[:-1])) == 1 and fills[-1] < fills[0]


def test_a_saved_model(succeeds, fails, network):
    onnx.helper.set_model_props(network, {"author": "somebody"})
    onnx.save(network, "m.onnx")
    succeeds("compile", "m.onnx", "-o", "m.kiln")
    out = words(succeeds("inspect", "m.kiln", "--html", "m.html"))
    for text in ("[rows, 16]", "runs here", "author = somebody", "MatMul:a, Relu:b", "undamaged"):
        assert text in out
    assert "Softmax:y" in Path("m.html").read_text()
    assert "--loops cannot apply" in fails("inspect", "m.kiln", "--loops")
    assert "the model itself" in fails("inspect", "m.kiln", "--html", "m.kiln")
    assert "folder does not exist" in fails("inspect", "m.onnx", "--html", "absent/m.html")


def test_precision_reaches_the_code_or_says_why_not(succeeds, fails):
    save("(float[8, 64] x) => (y) { y = MatMul(x, w) }", w=noise(64, 32))
    options = ("m.onnx", "--target", "x86-64-v4-bf16")
    assert "vdpbf16ps" in succeeds("inspect", *options, "--assembly", "--precision", "bfloat16")
    assert "vdpbf16ps" not in succeeds("inspect", *options, "--assembly")
    assert "half" in fails("run", "m.onnx", "--precision", "half")
    succeeds("compile", *options, "--precision", "bfloat16", "-o", "m.kiln")
    assert "--precision cannot apply" in fails("inspect", "m.kiln", "--precision", "bfloat16")
