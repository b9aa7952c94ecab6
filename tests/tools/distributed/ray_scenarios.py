"""Tests that start Ray. test_ray.py runs them in a network namespace, and nothing else may."""

import concurrent.futures
import contextlib
import os
import signal
import socket
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.batch_data import (
    KillsItsActorOnce,
    Sleeps,
    check_results,
    noise,
    onnx_model,
    write_shards,
)
from tests.support.loopback import require_loopback_only

require_loopback_only()

import ray  # noqa: E402
import ray.cluster_utils  # noqa: E402

import tensorkiln as kiln  # noqa: E402
from tensorkiln.tools.cli import main  # noqa: E402
from tensorkiln.tools.distributed import cluster, runners  # noqa: E402
from tensorkiln.tools.distributed.batch import BatchOptions, run_batch  # noqa: E402
from tensorkiln.tools.tuning.runners import RunnerLost  # noqa: E402
from tensorkiln.tools.tuning.session import Session  # noqa: E402

NODE = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "resources": {"TPU": 0}}


def test_local(tmp_path, capfd):
    x, source = noise(500, 6), onnx_model()
    onnx.save(source, tmp_path / "m.onnx")
    write_shards(tmp_path / "in", x, 2)
    before = dict(os.environ), signal.getsignal(signal.SIGTERM)
    with pytest.raises(SystemExit, match="0"):
        main(["batch", *(str(tmp_path / name) for name in ("m.onnx", "in", "out")), "--workers=1"])
    out, err = capfd.readouterr()
    assert out.startswith("Wrote 500 of 500 rows from 2 shards") and not err
    check_results(tmp_path / "out", kiln.compile(source)(x))
    assert (dict(os.environ), signal.getsignal(signal.SIGTERM)) == before
    assert not ray.is_initialized()


class TestCluster:
    """A head node with one CPU, which outlives the worker nodes that the tests add and kill."""

    @pytest.fixture(scope="class")
    @staticmethod
    def nodes():
        with (
            tempfile.TemporaryDirectory(dir="/tmp") as home,
            cluster.private_environment(Path(home)),
        ):
            os.environ["RAY_TMPDIR"] = home  # undone with the rest
            quick = {"health_check_period_ms": 500, "health_check_initial_delay_ms": 0}
            head = {"include_dashboard": False, "_system_config": quick}
            made = ray.cluster_utils.Cluster(True, head_node_args=NODE | head)
            yield made
            made.shutdown()

    @pytest.fixture(scope="class")
    @staticmethod
    def joined(nodes):
        with cluster.connected(nodes.address):
            yield nodes

    def test_a_wrong_address_fails_at_once(self):
        with socket.socket() as server:
            server.bind(("127.0.0.1", 0))
            address = f"127.0.0.1:{server.getsockname()[1]}"
            assert "refused" in failure_to_join(address)
            server.listen()
            threading.Thread(target=answer_in_http, args=[server]).start()
            assert "something else listens" in failure_to_join(address)
        assert "HOST:PORT" in failure_to_join(f"ray://{address}")

    def test_batch_outlives_a_worker_and_a_node(self, joined, tmp_path):
        node, out = joined.add_node(**NODE), tmp_path / "out"
        model, x = kiln.compile(slow_model(), threads=1), noise(4000, 6)
        write_shards(tmp_path / "in", x, 2)
        bad = {"id": [0, 1], "x": [x[0], None]}  # only a worker reads as far as the null
        pq.write_table(pa.table(bad), tmp_path / "in" / "bad.parquet")
        options = BatchOptions(address=joined.address)
        with concurrent.futures.ThreadPoolExecutor() as pool:
            job = pool.submit(run_batch, model._artifact, f"{tmp_path}/in", str(out), options)
            writers = list(pool.map(lambda x: writer_on(x, out, job), [joined.head_node, node]))
            joined.remove_node(node, allow_graceful=False)
            for pid in writers:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            assert str(job.exception()).startswith('shard "bad.parquet": column "x" holds nulls')
        check_results(out, model(x))
        assert not list(out.glob(".*")) and ray.is_initialized()

    def test_a_users_own_pipeline(self, joined):
        model, x = kiln.compile(onnx_model()), noise(100, 6)
        rows = ray.data.from_items([{"id": n, "x": row} for n, row in enumerate(x)], parallelism=2)
        pool = ray.data.ActorPoolStrategy(size=1)
        mapped = rows.map_batches(
            kiln.Predictor, fn_constructor_args=(model,), batch_size=40, compute=pool, num_cpus=1
        )
        found = sorted(mapped.take_all(), key=lambda row: row["id"])
        np.testing.assert_array_equal([row["y"] for row in found], model(x))

    def test_tuning_outlives_a_node(self, joined, tmp_path, monkeypatch):
        node, measured = joined.add_node(**NODE), []
        measure, next_trial = runners.RayRunner.measure, Session.next_trial

        def is_enough():
            return node not in joined.worker_nodes and len(measured) > 6

        def measure_and_kill(runner, trial):
            if node.node_id[:8] in runner.name and measured.count(runner.name) == 1:
                threading.Timer(0.1, joined.remove_node, [node, False]).start()
                trial = Sleeps()
            verdict = measure(runner, trial)
            measured.append(runner.name)
            return verdict

        monkeypatch.setattr(runners.RayRunner, "measure", measure_and_kill)
        # A count of trials ends the search, as a short budget might be gone before it starts.
        monkeypatch.setattr(
            Session, "next_trial", lambda *a: None if is_enough() else next_trial(*a)
        )
        text = "(float[64, 96] x) => (y) { p = MatMul(x, v) y = MatMul(p, w) }"
        source, log = onnx_model(text, v=noise(96, 128), w=noise(128, 80)), tmp_path / "log"
        with pytest.warns(RuntimeWarning, match="tuning goes on without node"):
            report = kiln.tune(source, log, budget=60, threads=1, ray=joined.address)
        assert len(set(measured)) == 2 and report.trials >= len(measured) and not report.dropped
        kiln.compile(source, tuning=log)

    def test_an_actor_is_restarted_and_leaving_unblocks(self, joined, tmp_path):
        with concurrent.futures.ThreadPoolExecutor() as pool:
            with runners.ray_runners(None, 1) as [runner]:
                assert runner.measure(KillsItsActorOnce(tmp_path / "killed")) == "survived"
                waiting = pool.submit(runner.measure, Sleeps())
                time.sleep(0.3)
            with pytest.raises(RunnerLost):
                waiting.result(timeout=1)

    def test_unfit_nodes_are_left_out(self, joined, monkeypatch):
        with pytest.raises(kiln.ClusterError, match="has 1 of the 2 CPUs"):
            runners.ray_runners(None, 2).__enter__()
        monkeypatch.setattr(runners, "cpu_model", lambda: "Z80")
        with pytest.raises(kiln.ClusterError, match=r"no node .* another CPU model"):
            runners.ray_runners(None, 1).__enter__()
        monkeypatch.setattr(runners, "__version__", "0.0")
        with pytest.raises(kiln.ClusterError, match=r"has tensorkiln .*, not 0\.0"):
            runners.ray_runners(None, 1).__enter__()


def slow_model():
    layers = " ".join(f"p{n} = MatMul(t{n}, u) t{n + 1} = Tanh(p{n})" for n in range(12))
    text = f"(float[n, 6] x) => (y) {{ t0 = MatMul(x, v) {layers} y = MatMul(t12, w) }}"
    return onnx_model(text, v=noise(6, 1024), u=noise(1024, 1024) / 16, w=noise(1024, 3))


def writer_on(node, folder, job):
    """Waits until one of the node's workers has a file half written, and stops it there."""
    import psutil  # Ray brings its own

    raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
    while not job.done():
        for worker in raylet.children():
            with contextlib.suppress(psutil.Error, OSError):
                # The file has no name yet, and psutil lists only those that have one.
                links = Path(f"/proc/{worker.pid}/fd").iterdir()
                if any(link.readlink().parent == folder for link in links):
                    worker.suspend()
                    return worker.pid
        time.sleep(0.02)
    pytest.fail(f"the job ended before the node wrote: {job.result()}")


def failure_to_join(address):
    with pytest.raises(kiln.ClusterError, match="cannot join") as caught:
        cluster.connected(address).__enter__()
    return str(caught.value)


def answer_in_http(server):
    with server.accept()[0] as peer:
        peer.recv(100)
        peer.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")
