"""Models in huggingface_hub's cache, and from a stand-in for the Hub on this machine."""

import hashlib
import http.server
import os
import subprocess
import sys
import threading
import urllib.parse

import numpy as np
import onnx
import pytest

import tensorkiln as kiln
from tensorkiln.tools.cli import main
from tests.support.networks import parse

X = np.ones(4, "f")


def files_of(factor, location="m.data"):
    model = parse("(float[4] x) => (float[4] y) { y = Mul(x, w) }", w=X * factor)
    [weights] = model.graph.initializer
    data = weights.raw_data
    onnx.external_data_helper.set_external_data(weights, location)
    weights.ClearField("raw_data")
    return {"m.onnx": model.SerializeToString(), location: data}


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(os.path.relpath(target, path.parent))
    return path


def blob(repository, content, is_shared):
    digest = hashlib.sha256(content).hexdigest()
    own = repository / "blobs" / digest
    place = repository.parent / "blobs" / digest[:2] / digest if is_shared else own
    place.parent.mkdir(parents=True, exist_ok=True)
    place.write_bytes(content)
    return link(own, place) if is_shared else own


@pytest.fixture
def repository(tmp_path):
    return tmp_path / "hub" / "models--owner--name"


def snapshot(repository, files, shared):
    folder = repository / "snapshots" / ("a" * 40) / "onnx"
    for name, content in files.items():
        link(folder / name, blob(repository, content, name in shared))
    return folder / "m.onnx"


@pytest.mark.parametrize("shared", [[], ["m.onnx"], ["w/m.data"], ["m.onnx", "w/m.data"]])
def test_data_in_the_shared_store_loads(repository, tmp_path, shared, monkeypatch, compilations):
    monkeypatch.setenv("TENSORKILN_CACHE", str(tmp_path / "cache"))
    path = snapshot(repository, files_of(3, "w/m.data"), shared)
    link(tmp_path / "mine/w/m.data", path.parent / "w/m.data")
    for each in (path, link(tmp_path / "mine/m.onnx", path)):
        assert kiln.compile(each)(X).tolist() == [3] * 4
        assert kiln.InferenceSession(each).run(None, {"x": X})[0].tolist() == [3] * 4
    assert len(compilations) == 1


def test_verify_takes_data_in_the_shared_store(repository):
    path = snapshot(repository, files_of(3), ["m.data"])
    with pytest.raises(SystemExit, match="0"):
        main(["verify", str(path), "--reference", "onnx.reference"])


def test_a_link_from_a_snapshot_to_elsewhere_is_refused(repository, tmp_path):
    files = files_of(3)
    data = files.pop("m.data")
    path, other = snapshot(repository, files, []), repository.with_name("models--other--name")
    (secret := tmp_path / "hub/token").write_bytes(data)
    shared = blob(other, data, True)
    for target in (
        secret,
        link(repository / "blobs/detour", secret),
        blob(other, data * 2, False),
        shared,
        shared.resolve(),
    ):
        link(path.with_name("m.data"), target)
        with pytest.raises(kiln.ModelError, match="outside the model's folder"):
            kiln.compile(path)
        path.with_name("m.data").unlink()


class Hub(http.server.BaseHTTPRequestHandler):
    """Each branch moves on to another commit as soon as it has been read."""

    def do_HEAD(self):
        _, _, _, _, revision, file = map(urllib.parse.unquote, self.path.split("/", 5))
        commit = self.server.branches.get(revision, revision)
        content = files_of(int(commit[0]))[file.removeprefix("onnx/")]
        if self.command == "GET":
            self.server.branches[revision] = "9" * 40 if revision != commit else commit
        self.send_response(200)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", f'"{hashlib.sha256(content).hexdigest()}"')
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())


def test_a_model_and_its_data_come_from_one_commit(tmp_path):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.branches = {"main": "1" * 40, "v2": "2" * 40, "refs/pr/1": "3" * 40, "a/b": "4" * 40}
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    code = """
import sys, tensorkiln as kiln
from tensorkiln.tools.cli.job import Request
for revision in sys.argv[1:]:
    source = Request(f"hf://owner/name{revision}/onnx/m.onnx").source
    print(kiln.compile(source.name)([1, 1, 1, 1])[0])
"""
    settings = {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "TENSORKILN_CACHE": "off",
        "HF_HOME": str(tmp_path),
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    command = [sys.executable, "-c", code, "", "@v2", "@refs/pr/1", "@a%2Fb", "@" + "5" * 40]
    with server:
        done = subprocess.run(command, env=settings, capture_output=True, text=True)
        server.shutdown()
    assert done.stdout.split() == ["1.0", "2.0", "3.0", "4.0", "5.0"], done.stderr
