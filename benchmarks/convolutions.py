"""Convolutions of every kind, with dynamic sizes, against ONNX Runtime and OpenVINO.

A ratio is the faster peer's time over tensorkiln's, so above 1 tensorkiln is faster. A layer from
the middle of a network stands between two thin pointwise ones, so each engine picks its layout.
"""

import dataclasses
import math

import numpy as np
import onnx
import peers
import sweep
from onnx import TensorProto, helper, numpy_helper

THIN = 16


@dataclasses.dataclass(frozen=True)
class Layer:
    """`pad` is on both sides; left out, it keeps the size. `groups` of 0 means depthwise."""

    filters: int
    window: int | tuple[int, ...] = 1
    stride: int = 1
    dilation: int = 1
    groups: int = 1
    pad: int | None = None
    transposed: bool = False
    shuffle: int = 1


def alone(shape, *layers):
    return shape, layers


def inner(shape, *layers):
    return (shape[0], THIN, *shape[2:]), (Layer(shape[1]), *layers, Layer(THIN))


def last(shape, *layers):
    return (shape[0], THIN, *shape[2:]), (Layer(shape[1]), *layers)


def up(filters, window, stride, **others):
    return Layer(filters, window, stride, pad=(window - stride) // 2, transposed=True, **others)


CASES = {
    "first-7x7": alone((1, 3, 224, 224), Layer(64, 7, 2), Layer(THIN)),
    "first-3x3": alone((1, 3, 320, 320), Layer(32, 3, 2), Layer(THIN)),
    "first-9x9": alone((1, 3, 128, 128), Layer(32, 9), Layer(THIN)),
    "first-grey": alone((1, 1, 192, 192), Layer(64, 5), Layer(THIN)),
    "first-patches": alone((1, 3, 224, 224), Layer(384, 16, 16, pad=0)),
    "first-small-patches": alone((1, 3, 224, 224), Layer(96, 4, 4, pad=0)),
    "first-audio": alone((1, 1, 16000), Layer(512, 10, 5, pad=0), Layer(512, 3, 2, pad=0)),
    "first-filter-bank": alone((1, 1, 64000), Layer(258, 256, 128, pad=0)),
    "first-sinc": alone((1, 1, 16000), Layer(80, 251, pad=0)),
    "first-mel": alone((1, 80, 1000), Layer(384, 3), Layer(384, 3, 2)),
    "first-volume": alone((1, 1, 32, 48, 48), Layer(16, 3), Layer(THIN)),
    "first-video": alone((1, 3, 8, 112, 112), Layer(64, (3, 7, 7), 2), Layer(THIN)),
    "last-1x1": last((1, 32, 256, 256), Layer(2)),
    "last-mask": last((1, 32, 192, 192), Layer(1, 3)),
    "last-rgb": last((1, 64, 192, 192), Layer(3, 3)),
    "last-9x9": last((1, 32, 128, 128), Layer(3, 9)),
    "last-shuffle": last((1, 64, 128, 192), Layer(12, 3, shuffle=2)),
    "last-shuffle-4": last((1, 64, 96, 128), Layer(48, 3, shuffle=4)),
    "last-wave": last((1, 32, 32000), Layer(1, 7)),
    "last-volume": last((1, 16, 32, 48, 48), Layer(2, 3)),
    "last-transposed": last((1, 64, 96, 96), up(3, 4, 2)),
    "last-overlap-add": last((1, 256, 2000), up(1, 16, 8)),
    "plain-3x3": alone((1, 64, 56, 56), Layer(64, 3)),
    "plain-strided": inner((1, 128, 56, 56), Layer(128, 3, 2)),
    "plain-5x5": inner((1, 64, 56, 56), Layer(64, 5)),
    "plain-1x7": inner((1, 128, 35, 35), Layer(128, (1, 7)), Layer(128, (7, 1))),
    "plain-narrow": inner((1, 16, 160, 160), Layer(16, 3), Layer(24, 3)),
    "plain-shuffle": inner((1, 64, 48, 48), Layer(256, 3, shuffle=2)),
    "plain-1d-3": inner((1, 256, 1000), Layer(256, 3)),
    "plain-1d-11": inner((1, 64, 8000), Layer(64, 11)),
    "plain-3d": inner((1, 32, 16, 32, 32), Layer(32, 3)),
    "plain-3d-strided": inner((1, 32, 16, 48, 48), Layer(64, 3, 2)),
    "grouped-4": inner((1, 128, 56, 56), Layer(128, 3, groups=32)),
    "grouped-8": inner((1, 256, 28, 28), Layer(256, 3, groups=32)),
    "grouped-16": inner((1, 512, 28, 28), Layer(512, 3, 2, groups=32)),
    "grouped-24": inner((1, 240, 28, 28), Layer(240, 3, groups=10)),
    "grouped-64": inner((1, 256, 28, 28), Layer(256, 3, groups=4)),
    "grouped-1x1": inner((1, 240, 28, 28), Layer(240, groups=3)),
    "grouped-positions": inner((1, 768, 150), Layer(768, 128, groups=16)),
    "depthwise-3x3": inner((1, 144, 56, 56), Layer(144, 3, groups=0)),
    "depthwise-5x5": inner((1, 240, 28, 28), Layer(240, 5, groups=0)),
    "depthwise-strided": inner((1, 144, 56, 56), Layer(144, 5, 2, groups=0)),
    "depthwise-7x7": inner((1, 96, 56, 56), Layer(96, 7, groups=0)),
    "depthwise-small": inner((1, 768, 7, 7), Layer(768, 7, groups=0)),
    "depthwise-31x31": inner((1, 64, 32, 32), Layer(64, 31, groups=0)),
    "depthwise-dilated": inner((1, 256, 33, 33), Layer(256, 3, dilation=6, groups=0)),
    "depthwise-doubling": inner((1, 64, 56, 56), Layer(128, 3, groups=0)),
    "depthwise-1d": inner((1, 256, 500), Layer(256, 31, groups=0)),
    "depthwise-3d": inner((1, 48, 8, 28, 28), Layer(48, 3, groups=0)),
    "depthwise-blur": alone((1, 3, 256, 256), Layer(3, 11, groups=0)),
    "dilated-2": inner((1, 128, 40, 40), Layer(128, 3, dilation=2)),
    "dilated-12": inner((1, 256, 33, 33), Layer(128, 3, dilation=12)),
    "dilated-1d": inner((1, 128, 2000), Layer(128, 7, dilation=3)),
    "dilated-1d-far": inner((1, 64, 8000), Layer(128, 3, dilation=128)),
    "transposed-2x2": inner((1, 128, 48, 48), up(64, 2, 2)),
    "transposed-4x4": inner((1, 128, 32, 32), up(64, 4, 2)),
    "transposed-3x3": inner((1, 128, 32, 32), up(64, 3, 2)),
    "transposed-1d": inner((1, 256, 200), up(128, 16, 8)),
    "transposed-1d-odd": inner((1, 128, 1000), up(64, 7, 3)),
    "transposed-3d": inner((1, 64, 8, 16, 16), up(32, 2, 2)),
    "transposed-depthwise": inner((1, 64, 48, 48), up(64, 4, 2, groups=0)),
}


def build(shape, layers) -> tuple[onnx.ModelProto, peers.Feed]:
    """The layers with a ReLU between them, and an input. All sizes but the channels are dynamic."""
    numbers, rank = np.random.default_rng(0), len(shape) - 2
    nodes, constants, channels = [], [], shape[1]

    def add(operator, *arrays, **attributes):
        name = f"{operator}{len(nodes)}"
        own = [numpy_helper.from_array(x, f"{name}_{n}") for n, x in enumerate(arrays)]
        inputs = [nodes[-1].name if nodes else "x", *(x.name for x in own)]
        nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        constants.extend(own)

    for layer in layers:
        if nodes:
            add("Relu")
        window = layer.window if isinstance(layer.window, tuple) else (layer.window,) * rank
        groups = layer.groups or channels
        pads = [n // 2 * layer.dilation if layer.pad is None else layer.pad for n in window]
        outer, each = (channels, layer.filters) if layer.transposed else (layer.filters, channels)
        weights = numbers.standard_normal((outer, each // groups, *window), np.float32)
        add(
            "ConvTranspose" if layer.transposed else "Conv",
            weights / math.sqrt(channels // groups * math.prod(window)),
            numbers.standard_normal(layer.filters, np.float32) / 4,
            strides=[layer.stride] * rank,
            dilations=[layer.dilation] * rank,
            pads=pads * 2,
            group=groups,
        )
        channels = layer.filters // layer.shuffle**2
        if layer.shuffle > 1:
            add("DepthToSpace", blocksize=layer.shuffle, mode="CRD")
    sizes = ["batch", shape[1], *(f"size{n}" for n in range(rank))]
    graph = helper.make_graph(
        nodes,
        "convolutions",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, sizes)],
        [helper.make_tensor_value_info(nodes[-1].name, TensorProto.FLOAT, None)],
        constants,
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    return model, {"x": numbers.standard_normal(shape, np.float32)}


if __name__ == "__main__":
    sweep.main(__doc__, CASES, lambda name: build(*CASES[name]))
