"""Operators other than products, with dynamic sizes, against ONNX Runtime and OpenVINO.

A ratio is the faster peer's time over tensorkiln's, so above 1 tensorkiln is faster. An `inner`
case stands between two thin pointwise convolutions, so each engine picks its layout. A `last` one
follows such a convolution and gives the model's output.
"""

import dataclasses
import math

import numpy as np
import onnx
import peers
import sweep

THIN = 16


class Random(tuple[int, ...]):
    """The shape of a constant, which is drawn when its case is built."""


@dataclasses.dataclass(frozen=True)
class Case:
    """Nodes from `x` to `y`. The axes of `x` that are named in `fixed` are not dynamic."""

    shape: tuple[int, ...]
    nodes: str
    constants: dict[str, object]
    fixed: tuple[int, ...] = (1,)


def alone(shape, nodes, fixed=(1,), **constants):
    return Case(shape, nodes, constants, fixed)


def last(channels, side, nodes, **constants):
    """`nodes` go from `a` to `y`."""
    constants["first"] = Random((channels, THIN, 1, 1))
    return Case((1, THIN, side, side), f"a = Conv(x, first) {nodes}", constants)


def inner(channels, side, nodes, results=None, **constants):
    """`nodes` go from `a` to `b`, which has `results` channels."""
    final = Random((THIN, results or channels, 1, 1))
    return last(channels, side, f"{nodes} y = Conv(b, final)", final=final, **constants)


def group_norm(channels, groups, side):
    nodes = """g = Reshape(a, grouped) i = InstanceNormalization(g, ones, ones) s = Shape(a)
        r = Reshape(i, s) m = Mul(r, gain) b = Add(m, gain)"""
    constants = {"grouped": [0, groups, -1], "ones": [1.0] * groups}
    return inner(channels, side, nodes, gain=Random((channels, 1, 1)), **constants)


def recurrent(kind, steps, batch, hidden, directions=1):
    gates, depth = {"RNN": 1, "GRU": 3, "LSTM": 4}[kind] * hidden, min(hidden, 128)
    direction = "forward" if directions == 1 else "bidirectional"
    nodes = f'y = {kind}<hidden_size={hidden}, direction="{direction}">(x, w, r)'
    w, r = (Random((directions, gates, n)) for n in (depth, hidden))
    return alone((steps, batch, depth), nodes, (2,), w=w, r=r)


def top_k(rows, length, k):
    return alone((rows, length), "y, positions = TopK(x, k)", k=[k])


def warp(side):
    """A grid that moves each pixel a little."""
    line = np.linspace(-1, 1, side, dtype=np.float32)
    jitter = np.random.default_rng(0).standard_normal((1, side, side, 2), np.float32) / 32
    return np.stack(np.meshgrid(line, line), -1) + jitter


def pool(kind, window, stride):
    return (
        f"{kind}Pool<kernel_shape={[window] * 2}, strides={[stride] * 2}, pads={[window // 2] * 4}>"
    )


def resize(mode):
    return f'Resize<mode="{mode}">'


TWICE, BORDER = [1.0, 1.0, 2.0, 2.0], [0, 0, 3, 3] * 2
CASES = {
    "norm-few-groups": group_norm(32, 8, 256),
    "norm-many-groups": group_norm(320, 32, 32),
    "norm-instance": inner(64, 128, "b = InstanceNormalization(a, g, g)", g=Random((64,))),
    "norm-last": last(256, 64, "y = LpNormalization<axis=1>(a)"),
    "concat-inner": inner(64, 96, "r = Relu(a) b = Concat<axis=1>(a, r)", 128),
    "concat-last": last(64, 64, "r = Relu(a) s = Sigmoid(a) y = Concat<axis=1>(a, r, s)"),
    "concat-alone": alone((1, 64, 64, 64), "y = Concat<axis=1>(x, x)"),
    "resize-nearest": inner(64, 64, f'b = {resize("nearest")}(a, "", s)', s=TWICE),
    "resize-linear": inner(64, 64, f'b = {resize("linear")}(a, "", s)', s=TWICE),
    "resize-logits": last(21, 64, f'y = {resize("linear")}(a, "", s)', s=[1.0, 1.0, 8.0, 8.0]),
    "resize-photo": alone(
        (1, 3, 720, 1280), f'y = {resize("linear")}(x, "", "", s)', (0, 1), s=[1, 3, 224, 224]
    ),
    "lstm-small": recurrent("LSTM", 200, 1, 32),
    "lstm-both-ways": recurrent("LSTM", 100, 1, 128, 2),
    "lstm-few-rows": recurrent("LSTM", 50, 4, 256, 2),
    "lstm-large": recurrent("LSTM", 50, 1, 512),
    "gru-short": recurrent("GRU", 5, 1, 256),
    "gru-large": recurrent("GRU", 30, 2, 1024),
    "rnn": recurrent("RNN", 100, 1, 128, 2),
    "grid-inner": inner(64, 64, "b = GridSample(a, grid)", grid=warp(64)),
    "grid-photo": alone((1, 3, 256, 256), "y = GridSample(x, grid)", grid=warp(256)),
    "topk-tokens": top_k(1, 50000, 50),
    "topk-boxes": top_k(1, 20000, 5000),
    "topk-experts": top_k(4096, 8, 2),
    "topk-neighbours": top_k(1024, 1024, 20),
    "topk-sort": top_k(64, 1000, 1000),
    "dft-power-of-two": alone((8, 4096, 1), "y = DFT(x)", (2,)),
    "dft-any-length": alone((8, 100, 1), "y = DFT(x)", (2,)),
    "stft": alone((1, 48000, 1), "y = STFT(x, hop, w)", (2,), hop=256, w=Random((1024,))),
    "pool-stem": inner(64, 112, f"b = {pool('Max', 3, 2)}(a)"),
    "pool-wide": inner(128, 56, f"b = {pool('Max', 13, 1)}(a)"),
    "pool-average": inner(128, 56, f"b = {pool('Average', 3, 1)}(a)"),
    "pool-last": last(64, 64, f"y = {pool('Max', 3, 1)}(a)"),
    "pool-alone": alone((1, 64, 56, 56), f"y = {pool('Max', 3, 2)}(x)"),
    "pad-inner": inner(64, 64, 'b = Pad<mode="reflect">(a, p)', p=BORDER),
    "pad-alone": alone((1, 32, 128, 128), 'y = Pad<mode="reflect">(x, p)', p=BORDER),
    "softmax-rows": alone((1024, 500), "y = Softmax(x)", ()),
    "softmax-channels": last(21, 128, "y = Softmax<axis=1>(a)"),
    "argmax-channels": last(21, 128, "y = ArgMax<axis=1>(a)"),
    "cumsum-rows": alone((64, 2000), "y = CumSum(x, axis)", (), axis=1),
    "cumsum-columns": alone((4, 500, 64), "y = CumSum(x, axis)", (2,), axis=1),
    "transpose-to-pixels": alone((1, 3, 480, 640), "y = Transpose<perm=[0,2,3,1]>(x)"),
    "transpose-to-planes": alone((1, 480, 640, 3), "y = Transpose<perm=[0,3,1,2]>(x)", (3,)),
}


def build(name: str) -> tuple[onnx.ModelProto, peers.Feed]:
    case, numbers = CASES[name], np.random.default_rng(0)
    sizes = [str(n) if axis in case.fixed else f"size{axis}" for axis, n in enumerate(case.shape)]
    header = '<ir_version: 9, opset_import: ["" : 20]>'
    model = onnx.parser.parse_model(
        f"{header} main (float[{','.join(sizes)}] x) => (y) {{ {case.nodes} }}"
    )
    for label, value in case.constants.items():
        if isinstance(value, Random):
            value = numbers.standard_normal(value) / math.sqrt(max(value[-1], THIN))
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, label))
    return model, {"x": numbers.standard_normal(case.shape, np.float32)}


if __name__ == "__main__":
    sweep.main(__doc__, CASES, build)
