"""What the general program costs: in the size of a saved model, in saving, and in a run.

Each MODEL.onnx has its inputs beside it, in MODEL.npz. Times are CPU time, on one thread.
"""

import argparse
import os
import tempfile
import time
import timeit
from pathlib import Path

import numpy as np

import tensorkiln as kiln
from tensorkiln.runtime import container


def seconds(work, repeat=1):
    return min(timeit.repeat(work, timer=time.process_time, number=1, repeat=repeat))


def measure(path, saved):
    start = time.process_time()
    model = kiln.compile(path, threads=1)
    compiling = time.process_time() - start
    alone = sum(map(len, container.encode(model._artifact)))
    saving = seconds(lambda: model.save(saved))
    growth = 100 * (saved.stat().st_size / alone - 1)
    row = f"{path.stem:16}{growth:7.2f}%{compiling:8.1f} s{saving:8.1f} s"
    feed = dict(np.load(path.with_suffix(".npz")))
    for artifact in container.load(saved, verify=False).programs():
        program = kiln.Model(artifact, 1)
        row += f"{seconds(lambda own=program: own.run(feed), repeat=5) * 1e3:8.1f} ms"
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL.onnx")
    paths = parser.parse_args().models
    os.environ["TENSORKILN_CACHE"] = "off"
    print(f"{'':16}{'growth':>8}{'compile':>10}{'save':>10}{'first':>11}{'general':>11}")
    with tempfile.TemporaryDirectory() as folder:
        for path in paths:
            print(measure(path, Path(folder) / "model.kiln"), flush=True)


if __name__ == "__main__":
    main()
