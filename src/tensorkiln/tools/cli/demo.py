"""`tensorkiln demo`: a small residual image classifier, from ONNX to checked native code."""

from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from tensorkiln.errors import Error
from tensorkiln.frontend.onnx.source import Source
from tensorkiln.tools.cli.job import Job, Request, show_compiled
from tensorkiln.tools.cli.terminal import say
from tensorkiln.tools.text import counted
from tensorkiln.tools.timing import measure_latency

_IMAGE = (1, 3, 32, 32)
_CHANNELS, _CLASSES = 32, 10
_TOLERANCE = 1e-4


def _network(generator: np.random.Generator) -> onnx.ModelProto:
    nodes: list[onnx.NodeProto] = []
    weights: list[TensorProto] = []

    def weight(*shape: int) -> str:
        values = generator.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))
        weights.append(numpy_helper.from_array(values.astype(np.float32), f"w{len(weights)}"))
        return str(weights[-1].name)

    def node(operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"{operator.lower()}{len(nodes)}"
        nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def convolve(x: str, channels: int, stride: int = 1) -> str:
        filters, bias = weight(_CHANNELS, channels, 3, 3), weight(_CHANNELS)
        return node("Conv", x, filters, bias, pads=[1] * 4, strides=[stride] * 2)

    x = node("Relu", convolve("image", _IMAGE[1], stride=2))
    for _ in range(2):
        inner = node("Relu", convolve(x, _CHANNELS))
        x = node("Relu", node("Add", x, convolve(inner, _CHANNELS)))
    x = node("Flatten", node("GlobalAveragePool", x))
    x = node("Softmax", node("Gemm", x, weight(_CLASSES, _CHANNELS), weight(_CLASSES), transB=1))
    image = helper.make_tensor_value_info("image", TensorProto.FLOAT, _IMAGE)
    scores = helper.make_tensor_value_info(x, TensorProto.FLOAT, (1, _CLASSES))
    graph = helper.make_graph(nodes, "demo", [image], [scores], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])


def run_demo(request: Request) -> None:
    request.check_machine()
    generator = np.random.default_rng(0)
    network = _network(generator)
    feed = {"image": generator.standard_normal(_IMAGE, np.float32)}
    say(f"Built a residual network of {len(network.graph.node)} nodes, on input {list(_IMAGE)}.")

    model, seconds = Job(request, Source(network), feed).compile()
    show_compiled(model, seconds)
    say(f"The nodes run as {counted(len(model.profile(feed)), 'kernel call')}.")

    [expected] = ReferenceEvaluator(network).run(None, feed)
    error = np.abs(model(feed["image"]) - expected).max() / np.abs(expected).max()
    if not error <= _TOLERANCE:
        raise Error(f"the result differs from onnx.reference by {error:.1e}, which is a bug")
    say(f"The result matches onnx.reference, with a relative error of {error:.1e}.")
    say(f"Latency: {measure_latency(model, feed, None)}.")
