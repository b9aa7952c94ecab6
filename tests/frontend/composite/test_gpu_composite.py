"""Composite kernels with the GPU targets."""

import json

import numpy as np
import pytest

import tensorkiln as kiln
from tensorkiln.tools.cli import main

pytestmark = pytest.mark.gpu

X = np.linspace(-1, 1, 256, dtype="float32").reshape(4, 64)


def description(assigns=False):
    x, y, z = ({"tensor_name": n, "shape": [4, 64], "data_type": "float32"} for n in "xyz")
    steps = [{"name": "Neg", "input_desc": [[x]], "output_desc": [y]}]
    steps += [{"name": "Assign", "input_desc": [[x], [y]], "output_desc": [z]}] * assigns
    outputs = [z if assigns else y]
    return {"process": "cuda", "input_desc": [[x]], "output_desc": outputs, "op_desc": steps}


def test_a_composite_kernel(gpu, tmp_path, capsys):
    kernel = kiln.from_composite(description(), gpu)
    [result] = kernel(kiln.to_device(X, gpu))
    assert ((result.get() if gpu == "opencl" else result.numpy()) == -X).all()
    (path := tmp_path / "k.json").write_text(json.dumps(description()))
    for command in (("run",), ("bench", "--runs", "1")):
        with pytest.raises(SystemExit, match=r"^0$"):
            main([*command, str(path), "--target", gpu])
        text = "".join(capsys.readouterr())
        assert f"for {gpu}, " in text and "warning" not in text


def test_a_composite_kernel_assigns_only_in_main_memory(gpu):
    kernel, x = kiln.from_composite(description(assigns=True), gpu), X.copy()
    kernel(x)
    assert (x == -X).all()
    with pytest.raises(kiln.InputError, match="only arrays in main memory"):
        kernel(kiln.to_device(X, gpu))


def test_a_description_for_cuda_does_not_go_to_the_cpu_silently():
    with pytest.warns(UserWarning, match="compiled for the CPU"):
        assert (kiln.from_composite(description())(X)[0] == -X).all()
