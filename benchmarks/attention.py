"""One attention, as PyTorch exports it, at several lengths: its speed and its scratch memory."""

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np
import onnx
import peers

import tensorkiln as kiln

FEATURES = 256
CAUSAL = """size = Shape<start=2>(scores)
    ones = Expand(yes, size)
    lower = Trilu<upper=0>(ones)
    bias = Where(lower, zero, least)
    masked = Add(scores, bias)"""


def attention(head: int, is_causal: bool) -> onnx.ModelProto:
    shape = f"float[batch, length, {FEATURES // head}, {head}]"
    numbers = f"float scale = {{{head**-0.5}}}, float zero = {{0}}, float least = {{-3.4e38}}"
    return onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["" : 20]>
    attention ({shape} q, {shape} k, {shape} v) => ({shape} y)
    <{numbers}, bool yes = {{1}}> {{
        queries = Transpose<perm=[0,2,1,3]>(q)
        keys = Transpose<perm=[0,2,3,1]>(k)
        values = Transpose<perm=[0,2,1,3]>(v)
        scaled = Mul(queries, scale)
        scores = MatMul(scaled, keys)
        {CAUSAL if is_causal else "masked = Identity(scores)"}
        weights = Softmax(masked)
        mixed = MatMul(weights, values)
        y = Transpose<perm=[0,2,1,3]>(mixed)
    }}""")


def measure(path: str, head: int, length: int, options: argparse.Namespace) -> str:
    """The speed-up over the faster peer, and the arena, which holds all of the scratch."""
    shape, numbers = (1, length, FEATURES // head, head), np.random.default_rng(0)
    feed = {name: numbers.standard_normal(shape, "f") for name in "qkv"}
    model = kiln.compile(path, threads=options.threads)
    calls = {"onnxruntime": peers.onnxruntime_call(path, feed, options.threads)}
    if peers.has_openvino():
        calls["openvino"] = peers.openvino_call(path, feed, options.threads, dynamic=True)
    error = peers.relative_error([model.run(feed)["y"]], calls["onnxruntime"]())
    if error > peers.TOLERANCE:
        raise SystemExit(f"heads of {head} at {length} tokens differ by {error:.1e}")
    times = peers.race({"ours": lambda: [model.run(feed)["y"]], **calls}, options.rounds, 0.02)
    [caller] = model._executable._idle
    ours, arena = times.pop("ours"), caller.context.arena_bytes
    return f"{ours * 1e3:9.3f} ms {min(times.values()) / ours:6.2f} x {arena / 1024:7,.0f} KiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--heads", type=int, nargs="+", default=[32, 64, 128], help="their sizes")
    parser.add_argument("--lengths", type=int, nargs="+", default=[11, 200, 1024, 4096])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    os.environ["TENSORKILN_CACHE"] = "off"
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder) / "attention.onnx")
        for is_causal in (False, True):
            for head in options.heads:
                onnx.save(attention(head, is_causal), path)
                for length in options.lengths:
                    case = f"{'causal' if is_causal else 'no mask':8} head {head:3} {length:6,}"
                    print(case, measure(path, head, length, options), flush=True)


if __name__ == "__main__":
    main()
