"""Small float models in ONNX's text form, and ways to look at what becomes of them."""

import numpy as np
import onnx
from onnx import numpy_helper, parser

import tensorkiln as kiln


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype("float32")


def model_of(text, opset=17, **weights):
    """A weight is an array, or the shape of a random one."""
    header = f'<ir_version: 8, opset_import: ["": {opset}, "own": 1]>'
    model = parser.parse_model(f"{header} {text}")
    for seed, (name, value) in enumerate(weights.items(), 1):
        array = normal(*value, seed=seed) / 4 if isinstance(value, tuple) else value
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def dense(sizes="batch, 8", **weights):
    text = f"g (float[{sizes}] x) => (float[{sizes}] y) {{ [layer] y = Gemm(x, w, b) }}"
    return model_of(text, **{"w": (8, 8), "b": (8,), **weights})


def decibels(exact, rounded):
    exact = exact.astype("float64")
    return 10 * np.log10(np.square(exact).sum() / np.square(exact - rounded).sum())


def agreement(model, path, *inputs):
    return decibels(kiln.compile(model)(*inputs), kiln.compile(path)(*inputs))


class Written:
    def __init__(self, path):
        onnx.checker.check_model(path, full_check=True)
        self.model = onnx.load(path)
        graph = self.model.graph
        self.arrays = {x.name: numpy_helper.to_array(x) for x in graph.initializer}
        self.nodes = {node.name: node for node in graph.node}
        self.producers = {name: node for node in graph.node for name in node.output}
        self.operators = [node.op_type for node in graph.node]

    def operand(self, node, position):
        """The inputs of the DequantizeLinear behind an operand; None for what is computed."""
        source = self.producers[self.nodes[node].input[position]]
        assert source.op_type == "DequantizeLinear"
        return [self.arrays.get(name) for name in source.input]

    def readers(self, node):
        result = self.nodes[node].output[0]
        return [other.op_type for other in self.model.graph.node if result in other.input]
