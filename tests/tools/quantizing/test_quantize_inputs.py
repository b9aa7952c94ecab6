"""Samples, options, files and the command."""

import os
import tempfile

import numpy as np
import onnx
import pytest

import tensorkiln as kiln
from tensorkiln.tools.cli import main
from tensorkiln.tools.quantizing import writing
from tensorkiln.tools.quantizing.samples import Samples
from tests.support.float_models import Written, dense, model_of, normal

X = normal(2, 8)


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("inputs", "given", "feeds"),
    [
        ("float[2, 8] x", {"x": (6, 8)}, [[(2, 8)]] * 3),
        ("float[2, 8] x", {"x": (3, 2, 8)}, [[(2, 8)]] * 3),
        ("float[time, 8] x", {"x": (6, 8)}, [[(6, 8)]]),
        ("float[batch, 8] x, float rate", {"x": (2, 8), "rate": ()}, [[(1, 8), ()]] * 2),
        ("float[n, 8] x, float[2, n] h", {"x": (2, 8), "h": (2, 2)}, [[(2, 8), (2, 2)]]),
    ],
)
def test_how_a_batch_is_read(inputs, given, feeds):
    graph = model_of(f"g ({inputs}) => (float y) {{ y = Neg(x) }}").graph
    arrays = {name: np.asarray(normal(*shape)) for name, shape in given.items()}
    with tempfile.TemporaryFile() as spool:
        read = [feed for _, feed in Samples(arrays, graph, spool)]
    assert [[array.shape for array in feed.values()] for feed in read] == feeds
    assert np.array_equal(np.ravel([feed["x"] for feed in read]), arrays["x"].ravel())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "no calibration data"),
        ({"samples": []}, "no calibration data"),
        ({"samples": X[:0]}, "no calibration data"),
        ({"samples": "."}, r'folder "\." holds no'),
        ({"samples": "gone.npy"}, 'cannot read "gone.npy"'),
        ({"samples": 3}, "samples takes feeds"),
        ({"samples": [X, X[:, :7]]}, r'sample 1: .*\[2, 7\] does not fit input "x"'),
        ({"samples": [X.astype("float64")]}, 'sample 0: input "x" must be float32'),
        ({"samples": [X, X * np.nan]}, 'sample 1: input "x" holds NaN'),
        ({"samples": X * np.inf}, 'input "x" holds infinity'),
        ({"samples": {"z": X}}, 'input "x" is missing'),
        ({"samples": X, "exclude": ["conv*"]}, r'"conv\*", which matches no node'),
        ({"exclude": [1]}, "exclude takes names"),
        ({"method": "entropy"}, "method must be"),
        ({"method": "percentile", "percentile": 0.999}, "above 50"),
        ({"percentile": 99}, "percentile has no effect"),
        ({"weights": 3}, "4 or 8"),
        ({"weights": 4, "block": 24}, "block must be"),
        ({"weights": 4, "method": "percentile"}, "method has no effect"),
        ({"block": 64}, "block has no effect"),
    ],
)
def test_bad_input_is_refused_by_name(options, message):
    with pytest.raises(kiln.InputError, match=message):
        kiln.quantize(dense(), "out.onnx", **options)
    assert not os.listdir()


def test_models_that_are_refused():
    kiln.quantize(dense(), "out.onnx", weights=4)
    with pytest.raises(kiln.ModelError, match="quantised already"):
        kiln.quantize("out.onnx", "again.onnx", X)
    with pytest.raises(kiln.UnsupportedError, match=r'nothing to quantise: node "layer".*excluded'):
        kiln.quantize(dense(), "again.onnx", X, exclude="*")
    with pytest.raises(kiln.ModelError, match='"w" of node "layer" holds NaN'):
        kiln.quantize(dense(w=normal(8, 8) * np.nan), "again.onnx", X)
    text = "g (float[2, 8] x) => (float[2, 8] y) { root = Sqrt(x) y = MatMul(root, w) }"
    with pytest.raises(kiln.InputError, match='sample 1 makes NaN or infinity in tensor "root"'):
        kiln.quantize(model_of(text, w=(8, 8)), "again.onnx", [abs(X), X])
    assert os.listdir() == ["out.onnx"]


def test_external_data_is_read_written_and_never_replaced(monkeypatch):
    model = dense("2, 33", w=(33, 33), b=(33,))
    onnx.save(model, "m.onnx", save_as_external_data=True, location="q.onnx.data", size_threshold=0)
    kiln.quantize("m.onnx", "whole.onnx", weights=4)
    monkeypatch.setattr(writing, "LARGEST_FILE", 100)
    os.symlink("m.onnx", "link.onnx")
    for output in ("m.onnx", "link.onnx", "q.onnx.data", "q.onnx"):
        with pytest.raises(kiln.InputError, match="a file of the model itself"):
            kiln.quantize("m.onnx", output, weights=4)
    assert list(kiln.quantize("m.onnx", "two.onnx", weights=4).files) == [
        "two.onnx",
        "two.onnx.data",
    ]
    whole, parted = (Written(name).operand("layer", 1)[0] for name in ("whole.onnx", "two.onnx"))
    assert np.array_equal(whole, parted)


def test_the_command(capsys):
    def command(*arguments):
        with pytest.raises(SystemExit) as stopped:
            main(arguments)
        return stopped.value.code, "".join(capsys.readouterr())

    onnx.save(dense(), "m.onnx")
    os.mkdir("data")
    np.save("data/a.npy", X)
    np.savez("data/b.npz", x=X[:1])
    status, text = command("quantize", "m.onnx", "data", "--samples", "data/a.npy", "-o", "q.onnx")
    assert status == 0 and "with 5 samples" in text and "Wrote q.onnx" in text
    status, text = command("quantize", "m.onnx", "-o", "q.onnx", "--weights", "4", "--block", "16")
    assert status == 0 and "4-bit weights in blocks of 16" in text
    assert command("check", "q.onnx")[0] == 0
    np.save("data/c.npy", np.array([{}]))
    status, text = command("quantize", "m.onnx", "data", "-o", "q.onnx")
    assert status == 1 and text.startswith('error: cannot read "data/c.npy": it holds pickled')


def test_calibration_stores_nothing_in_the_cache(monkeypatch, tmp_path):
    """The key would miss the weights, which a draft keeps outside its protobuf."""
    monkeypatch.setenv("TENSORKILN_CACHE", str(tmp_path / "cache"))
    kiln.quantize(dense("2, 33", w=(33, 33), b=(33,)), "q.onnx", np.ones((2, 33), "float32"))
    assert (tmp_path / "cache").is_dir() and not list(tmp_path.rglob("*.kiln"))
