"""Reading models: kinds of source, external data, and files that are no model."""

import os
import pickle
import random
import tracemalloc

import numpy as np
import onnx
import pytest

import tensorkiln as kiln
from tensorkiln.frontend.onnx.importer import import_onnx
from tensorkiln.frontend.onnx.source import Source
from tests.support.onnx_models import assert_same, compiled, imported, model, noise

WEIGHTS = noise(40, 50)


def product():
    return model("(float[n,40] x) => (float[n,50] y) { y = MatMul(x, w) }", w=WEIGHTS)


def assert_is_product(source):
    x = noise(3, 40)
    assert_same([compiled(source)(x)], [x @ WEIGHTS])


def save_external(folder, **entries):
    proto = product()
    (folder / "weights.bin").write_bytes(b"abc" + WEIGHTS.tobytes())
    [tensor] = proto.graph.initializer
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in ({"location": "weights.bin", "offset": "3"} | entries).items():
        tensor.external_data.add(key=key, value=value)
    (folder / "model.onnx").write_bytes(proto.SerializeToString())
    return folder / "model.onnx"


def test_every_kind_of_source(tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(product(), path)
    for source in (path, str(path), path.read_bytes(), product()):
        assert_is_product(source)
    with pytest.raises(kiln.InputError, match=r"a path, bytes or an onnx\.ModelProto, not int"):
        Source(3)


def test_a_proto_is_a_snapshot():
    proto = product()
    source = Source(proto)
    proto.graph.node[0].op_type = "Nonsense"
    assert import_onnx(source).outputs["y"].shape[1] == 50


def test_a_relative_path_survives_a_change_of_directory(tmp_path, monkeypatch):
    onnx.save(product(), tmp_path / "model.onnx")
    monkeypatch.chdir(tmp_path)
    source = Source("model.onnx")
    monkeypatch.chdir("/")
    assert list(import_onnx(source).outputs) == ["y"]


@pytest.mark.parametrize("name", ["model.onnx", "weights.bin"])
def test_a_changed_file_is_not_read_again(tmp_path, name):
    source = Source(save_external(tmp_path))
    import_onnx(source)
    os.utime(tmp_path / name, ns=(0, 0))
    import_onnx(source)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes() + b" ")
    with pytest.raises(kiln.ModelError, match=f'{name}" has changed'):
        import_onnx(source)


def test_weights_are_not_copied(tmp_path):
    big = np.ones((1024, 1024), np.float32)
    proto = model("(float[1,1024] x) => (y) { t = MatMul(x, w) y = MatMul(t, c) }", w=big)
    value = onnx.numpy_helper.from_array(big * 2)
    proto.graph.node.append(onnx.helper.make_node("Constant", [], ["c"], value=value))
    onnx.save(proto, tmp_path / "model.onnx")
    source = Source(tmp_path / "model.onnx")
    assert source.parse().proto.ByteSize() < 1000
    tracemalloc.start()
    graph = import_onnx(source)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2.3 * big.nbytes
    assert [call.inputs[1].array[5, 7] for call in graph.calls()] == [1, 2]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"),
        (b"PK\x03\x04" + bytes(60), r"PyTorch checkpoint.*torch\.onnx\.export"),
        (pickle.dumps({"weight": 1}, 2), "pickle"),
        ((16).to_bytes(8, "little") + b'{"w":{"a":"b"}} ', "safetensors"),
        (b"\n<!DOCTYPE html><html></html>", "HTML"),
        (b'{"error": "not found"}', "JSON"),
        (b"\x1c\0\0\0TFL3" + bytes(20), "TensorFlow Lite"),
        (b"just some text", "not an ONNX model"),
        (product().SerializeToString()[:3000], "truncated after 3000 bytes"),
        (onnx.numpy_helper.from_array(WEIGHTS).SerializeToString(), "no graph"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_are_named_for_what_they_are(tmp_path, content, cause):
    (tmp_path / "bad.onnx").write_bytes(content)
    with pytest.raises(kiln.ModelError, match=rf'bad\.onnx" is .*{cause}'):
        compiled(tmp_path / "bad.onnx")


def test_paths_that_are_no_file(tmp_path):
    with pytest.raises(kiln.ModelError, match=r'gone\.onnx" does not exist'):
        compiled(tmp_path / "gone.onnx")
    with pytest.raises(kiln.ModelError, match="is a directory"):
        compiled(tmp_path)
    with pytest.raises(kiln.ModelError, match="cannot read"):
        compiled("a\0b")


def test_external_data(tmp_path):
    assert_is_product(save_external(tmp_path))


def test_external_data_in_a_download_cache(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "main"
    blobs.mkdir()
    snapshot.mkdir(parents=True)
    save_external(blobs)
    for number, name in enumerate(["model.onnx", "weights.bin"]):
        (blobs / name).rename(blobs / str(number))
        (snapshot / name).symlink_to(f"../../blobs/{number}")
    assert_is_product(snapshot / "model.onnx")


def test_external_data_must_stay_in_the_folder(tmp_path):
    inner, outside = tmp_path / "inner", tmp_path / "outside.bin"
    inner.mkdir()
    outside.write_bytes(bytes(10000))
    (inner / "link.bin").symlink_to(outside)
    for location in ("../outside.bin", str(outside), "link.bin"):
        with pytest.raises(kiln.ModelError, match="outside the model's folder"):
            imported(save_external(inner, location=location))


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"location": "other.bin"}, r'other\.bin" does not exist'),
        ({"offset": "4"}, "truncated"),
        ({"offset": "-1"}, "no valid place"),
        ({"length": "12"}, "holds 12 bytes"),
    ],
)
def test_bad_external_data(tmp_path, entries, cause):
    with pytest.raises(kiln.ModelError, match=cause):
        imported(save_external(tmp_path, **entries))


def test_external_data_needs_a_path(tmp_path):
    with pytest.raises(kiln.ModelError, match="pass the model's path"):
        imported(save_external(tmp_path).read_bytes())


@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "uint16", "uint32", "int64", "uint64", "float64"]
)
def test_tensors_in_typed_fields(dtype):
    values = np.array([0, 1, -3, 2**62 + 1]).astype(dtype)
    proto = model("() => (w) { unused = Identity(w) }")
    code = onnx.helper.np_dtype_to_tensor_dtype(values.dtype)
    proto.graph.initializer.append(onnx.helper.make_tensor("w", code, [4], values.tolist()))
    assert_same([imported(proto).outputs["w"].array], [values], tolerance=0)


def test_sparse_initializers():
    proto = model("() => (y) { y = Neg(w) }")
    values = onnx.numpy_helper.from_array(np.float32([5, 7]), "w")
    places = onnx.numpy_helper.from_array(np.array([[0, 1], [1, 0]]))
    proto.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, places, [2, 2]))
    assert_same([compiled(proto)()], [np.float32([[0, -5], [-7, 0]])])


def test_data_must_fit_the_shape():
    proto = product()
    proto.graph.initializer[0].dims[1] = 51
    with pytest.raises(kiln.ModelError, match=r'"w" holds 8000 bytes .* needs 8160'):
        imported(proto)


def test_damaged_bytes_raise_only_our_errors():
    text = """(float[n,2,h,5] x, int64[3] i) => (float[n,3] y) {
        c = Conv<pads=[1,1,1,1], strides=[2,1], auto_pad="NOTSET">(x, w)
        p = MaxPool<kernel_shape=[1,2]>(c)
        r = Reshape(p, shape)
        y = Gather<axis=1>(r, i)
    }"""
    data = model(text, w=noise(1, 2, 1, 1), shape=[0, -1]).SerializeToString()
    rng, refused = random.Random(0), 0
    damaged = [data[:end] for end in range(len(data))]
    for at in list(range(len(data))) * 4:
        damaged.append(data[:at] + rng.randbytes(1) + data[at + 1 :])
    for content in damaged:
        try:
            imported(content)
        except kiln.Error:
            refused += 1
    assert refused > len(damaged) // 2
