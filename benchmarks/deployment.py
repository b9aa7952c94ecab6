"""What it costs to deploy a model: start-up, speed once loaded or exported, and memory.

Start-up is from the start of a fresh process to its first answer, against ONNX Runtime's, with the
files in the page cache. Inputs come from MODEL.npz beside MODEL.onnx, and are random if there is
none. The export needs a C compiler and a linker.
"""

import argparse
import concurrent.futures
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import peers
from models import MB, read_feed

import tensorkiln as kiln
from tensorkiln.codegen.export.header import TYPE_CODES

STARTS = {
    "ONNX Runtime": "import onnxruntime as o; s = o.SessionOptions();"
    " s.intra_op_num_threads = {threads}; o.InferenceSession({source!r}, s).run(None, feed)",
    "kiln.load": "import tensorkiln as k; k.load({saved!r}, {threads}).run(feed)",
    "cached kiln.compile": "import tensorkiln as k;"
    " k.compile({source!r}, threads={threads}).run(feed)",
}

# Runs once for each character that it reads, and prints the time that took.
TIMER = r"""
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include "model.h"
static double now(void) {
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return t.tv_sec + t.tv_nsec * 1e-9;
}
static void *slurp(const char *path, size_t size) {
  void *data = malloc(size + 1);
  if (fread(data, 1, size, fopen(path, "rb")) != size) exit(1);
  return data;
}
int main(void) {
  tensorkiln_tensor inputs[] = {INPUTS}, outputs[64];
  model_context *context;
  if (model_create(NULL, THREADS, &context)) return 1;
  while (getchar() != EOF) {
    double start = now();
    if (model_run(context, inputs, outputs)) return 1;
    printf("%.9f\n", now() - start);
    fflush(stdout);
  }
}
"""


def resident() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def start_up(source: Path, folder: Path, threads: int, rounds: int) -> None:
    settings = {"TENSORKILN_CACHE": str(folder / "cache"), "ORT_DISABLE_TELEMETRY": "1"}
    prelude = f"import numpy, os; feed = dict(numpy.load({str(folder / 'feed.npz')!r})); "
    times = {name: [] for name in STARTS}
    for _ in range(rounds + 1):
        for name, code in STARTS.items():
            code = code.format(source=str(source), saved=str(folder / "m.kiln"), threads=threads)
            command = [sys.executable, "-c", f"{prelude}{code}; print(flush=True)"]
            start = time.perf_counter()
            with subprocess.Popen(command, env=os.environ | settings, stdout=subprocess.PIPE) as p:
                if not p.stdout.readline():
                    sys.exit(f"error: {name} gave no answer")
                times[name].append(time.perf_counter() - start)
    medians = {name: statistics.median(each[1:]) for name, each in times.items()}
    for name, seconds in medians.items():
        share = seconds / medians["ONNX Runtime"]
        print(f"  first answer, {name:20}{seconds:6.2f} s, {share:.2f} of ONNX Runtime's time")


def c_program(folder: Path, feed: peers.Feed, threads: int) -> subprocess.Popen:
    export = ["export", "m.kiln", "-o", ".", "--name", "model"]
    subprocess.run(
        [sys.executable, "-m", "tensorkiln", *export],
        cwd=folder,
        check=True,
        stdout=subprocess.DEVNULL,
    )
    inputs = []
    for number, array in enumerate(feed.values()):
        array.tofile(folder / f"input{number}")
        shape = ", ".join(map(str, [*array.shape, 0]))
        inputs.append(
            f'{{slurp("input{number}", {array.nbytes}), (int64_t[]){{{shape}}}, {array.ndim},'
            f" {TYPE_CODES[array.dtype.name]}}}"
        )
    (folder / "timer.c").write_text(
        TIMER.replace("INPUTS", ", ".join(inputs)).replace("THREADS", str(threads))
    )
    subprocess.run(
        ["cc", "-O2", "timer.c", "-L.", "-lmodel", "-Wl,-rpath,$ORIGIN"], cwd=folder, check=True
    )
    return subprocess.Popen(
        ["./a.out"], cwd=folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
    )


def speed(fresh: kiln.Model, folder: Path, feed: peers.Feed, rounds: int) -> None:
    loaded = kiln.load(folder / "m.kiln", fresh.threads)
    with c_program(folder, feed, fresh.threads) as program:

        def from_c() -> list[np.ndarray]:
            program.stdin.write(b"\n")
            float(program.stdout.readline())
            return []

        calls = {
            "fresh": lambda: fresh.run(feed),
            "loaded": lambda: loaded.run(feed),
            "from C": from_c,
        }
        times = peers.race(calls, rounds, turn_seconds=0.25)
    for name, seconds in times.items():
        print(f"  latency, {name:8}{seconds * 1e3:9.2f} ms, ratio {seconds / times['fresh']:.3f}")
    print(f"  libmodel.so has {(folder / 'libmodel.so').stat().st_size / MB:.2f} MB")


def memory(folder: Path, feed: peers.Feed, calls: int, loads: int) -> None:
    """Calls are on ever shorter parts of each symbolic axis, from 8 threads."""
    model = kiln.load(folder / "m.kiln")

    def cut(most: int) -> peers.Feed:
        return {
            x.name: feed[x.name][
                tuple(slice(most if isinstance(s, str) else None) for s in x.shape)
            ]
            for x in model.inputs
        }

    feeds = [cut(most) for most in (1, 2, 3, 5, 8, 13, 21)]
    alone = kiln.load(folder / "m.kiln", threads=1)
    expected = [[a.tobytes() for a in alone.run(part).values()] for part in feeds]

    def is_right(n: int) -> bool:
        n %= len(feeds)
        return [a.tobytes() for a in model.run(feeds[n]).values()] == expected[n]

    right, sizes = 0, []
    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        for _ in range(10):
            right += sum(threads.map(is_right, range(calls // 10)))
            sizes.append(resident() / MB)
    print(
        f"  {right} of {calls // 10 * 10} concurrent calls right;"
        f" resident {sizes[0]:.1f} MB after a tenth, {sizes[-1]:.1f} MB after all"
    )
    sizes = []
    for _ in range(loads):
        kiln.load(folder / "m.kiln").run(feeds[0])
        sizes.append(resident() / MB)
    print(
        f"  {loads} loads: resident {sizes[loads // 10]:.1f} MB after a tenth,"
        f" {sizes[-1]:.1f} MB after all"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, metavar="MODEL.onnx")
    parser.add_argument("--threads", type=int, default=2, help="for every engine (default: 2)")
    parser.add_argument("--rounds", type=int, default=9, help="turns for each (default: 9)")
    parser.add_argument(
        "--memory", action="store_true", help="only watch 10,000 calls and 200 loads"
    )
    options = parser.parse_args()
    os.environ["TENSORKILN_CACHE"] = "off"
    fresh = kiln.compile(options.model, threads=options.threads)
    feed = read_feed(options.model)
    print(f"{options.model.stem}, {options.threads} thread(s)")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        fresh.save(folder / "m.kiln")
        np.savez(folder / "feed.npz", **feed)
        if options.memory:
            memory(folder, feed, 10_000, 200)
        else:
            start_up(options.model.absolute(), folder, options.threads, options.rounds)
            speed(fresh, folder, feed, options.rounds)


if __name__ == "__main__":
    main()
