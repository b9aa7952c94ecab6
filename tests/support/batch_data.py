import dataclasses
import os
import signal
import time
from pathlib import Path

import numpy as np
import onnx
import pytest

LINEAR = "(float[n, 6] x) => (y) { p = MatMul(x, w) y = Tanh(p) }"


def noise(*shape):
    return np.random.default_rng(shape).uniform(-1, 1, shape).astype(np.float32)


def onnx_model(text=LINEAR, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> main {text}')
    for name, value in (weights or ({"w": noise(6, 3)} if "w)" in text else {})).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(value, name))
    return model


def write_shards(folder, x, count):
    pa, pq = map(pytest.importorskip, ["pyarrow", "pyarrow.parquet"])
    folder.mkdir()
    for number, ids in enumerate(np.array_split(np.arange(len(x)), count)):
        pq.write_table(pa.table({"id": ids, "x": list(x[ids])}), folder / f"{number}.parquet")


def check_results(folder, expected):
    """Every row once, in order, and bit for bit."""
    table = pytest.importorskip("pyarrow.parquet").read_table(folder)
    np.testing.assert_array_equal(table["id"], np.arange(len(expected)))
    np.testing.assert_array_equal(np.stack(table["y"].to_numpy()), expected, strict=True)


@dataclasses.dataclass
class KillsItsActorOnce:
    """Stands in for a trial."""

    mark: Path
    seconds = 60

    def run(self):
        if not self.mark.exists():
            self.mark.touch()
            os.kill(os.getppid(), signal.SIGKILL)
            time.sleep(self.seconds)
        return "survived"


class Sleeps:
    seconds = 60

    def run(self):
        time.sleep(self.seconds)
