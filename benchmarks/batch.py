"""`tensorkiln batch`: peak memory at N and 10 N rows, and its speed against a plain loop.

Memory is the proportional set size of all the job's processes, Ray's among them. As in the tests,
Ray runs in a network namespace that has only loopback.

    python -m benchmarks.batch
"""

import argparse
import contextlib
import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet as pq

import tensorkiln as kiln
from tests.support import loopback

WIDTHS = (256, 1024, 1024, 16)
SHARDS, BATCH_SIZE = 4, 32


def save_model(path):
    generator, nodes, weights = np.random.default_rng(0), [], []
    for n, shape in enumerate(itertools.pairwise(WIDTHS)):
        values = generator.normal(0, shape[0] ** -0.5, shape).astype(np.float32)
        weights.append(onnx.numpy_helper.from_array(values, f"w{n}"))
        nodes.append(f"p{n} = MatMul(x{n}, w{n}) x{n + 1} = Relu(p{n})")
    text = f"(float[n, {WIDTHS[0]}] x0) => (x{len(nodes)}) {{ {' '.join(nodes)} }}"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> main {text}')
    model.graph.initializer.extend(weights)
    kiln.compile(model).save(path)


def lists(array):
    return pa.FixedSizeListArray.from_arrays(array.ravel(), array.shape[1])


def write_shards(folder, count, rows):
    """Each is one row group, which is the hardest to read in little memory."""
    folder.mkdir()
    x = lists(np.random.default_rng(0).random((rows, WIDTHS[0]), np.float32))
    for n in range(count):
        table = pa.table({"id": np.arange(rows) + n * rows, "x0": x})
        pq.write_table(table, folder / f"{n:03}.parquet", row_group_size=rows, use_dictionary=False)


def loop(model, source, output):
    """What one would write without Ray: read a shard, run it by batches, write it."""
    model, start = kiln.load(model, threads=1), time.perf_counter()
    used = time.process_time()
    output.mkdir()
    for path in sorted(source.iterdir()):
        table = pq.read_table(path, use_threads=False)
        x = table["x0"].combine_chunks().flatten().to_numpy().reshape(len(table), -1)
        y = np.concatenate([model(x[n : n + BATCH_SIZE]) for n in range(0, len(x), BATCH_SIZE)])
        pq.write_table(pa.table({"id": table["id"], "x3": lists(y)}), output / path.name)
    return time.perf_counter() - start, time.process_time() - used


def processes():
    """The bytes and CPU seconds of the others in this network namespace, which are the job's."""
    ours = os.readlink("/proc/self/ns/net")
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):
            if int(path.name) != os.getpid() and os.readlink(path / "ns/net") == ours:
                size = 1024 * int((path / "smaps_rollup").read_text().split("Pss:")[1].split()[0])
                ticks = (path / "stat").read_text().rpartition(")")[2].split()[11:13]
                yield path.name, size, sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")


def job(*arguments):
    start, peak, used = time.perf_counter(), 0, {}
    command = [sys.executable, "-m", "tensorkiln", "batch", *arguments]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            found = list(processes())
            peak = max(peak, sum(size for _, size, _ in found))
            used |= {pid: seconds for pid, _, seconds in found}
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(1)
    assert process.returncode == 0
    return time.perf_counter() - start, sum(used.values()), peak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000, help="N")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.isolated:
        sys.exit(
            subprocess.call(loopback.isolated(sys.executable, *sys.orig_argv[1:], "--isolated"))
        )
    loopback.require_loopback_only()
    size = options.rows // SHARDS
    cases = {"few": (SHARDS, size), "more": (10 * SHARDS, size), "larger": (SHARDS, 10 * size)}
    print("| Run | Rows | Shards | Seconds | CPU seconds | Rows/s | Peak MB |")
    print("|---|--:|--:|--:|--:|--:|--:|")

    def show(name, count, rows, seconds, used, peak=None):
        memory = f"{peak / 1e6:,.0f}" if peak else ""
        figures = f"{seconds:.1f} | {used:.1f} | {count * rows / seconds:,.0f} | {memory}"
        print(f"| {name} | {count * rows:,} | {count} | {figures} |", flush=True)

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        save_model(model := folder / "model.kiln")
        for case, shape in cases.items():
            write_shards(folder / case, *shape)
            show("`batch`", *shape, *job(model, folder / case, folder / f"{case}-out"))
        show("loop, one thread", *cases["more"], *loop(model, folder / "more", folder / "loop"))
        assert pq.read_table(folder / "loop").equals(pq.read_table(folder / "more-out"))


if __name__ == "__main__":
    main()
