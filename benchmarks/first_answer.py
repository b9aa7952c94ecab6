"""For `models.py --costs`: opens a model in one engine, runs it once, and prints what that took."""

import json
import sys
import time
from pathlib import Path

import numpy as np
import peers


def resident_bytes(field: str) -> int:
    # Unlike getrusage's figures, these do not inherit the parent's peak.
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024


def main(engine: str, path: str, saved: str, threads: str, sizes: str) -> None:
    feed, start = dict(np.load(saved)), time.perf_counter()
    if engine == "tensorkiln":
        import tensorkiln as kiln

        shapes = {name: x.shape for name, x in feed.items()} if sizes == "pinned" else None
        model = kiln.compile(path, shapes, threads=int(threads))
        model.run(feed)
    else:
        call = peers.onnxruntime_call(path, feed, int(threads))
        call()
    print(json.dumps([time.perf_counter() - start, *map(resident_bytes, ("VmHWM", "VmRSS"))]))


if __name__ == "__main__":
    main(*sys.argv[1:])
