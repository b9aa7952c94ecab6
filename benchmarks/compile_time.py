"""How compile time grows with the size of a graph.

The graphs are seeded and mix operators and shapes, so that few kernels repeat. The last column is
the time for each node over that of the first graph: 1 means linear growth.
"""

import argparse
import math
import os
import time

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import tensorkiln as kiln

INPUT_SHAPE = (1, 8, 16)


class RandomNetwork:
    """A chain of blocks on a tensor of shape (1, channels, length), with skip connections."""

    def __init__(self, seed: int) -> None:
        self.generator = np.random.default_rng(seed)
        self.nodes, self.weights = [], []
        self.value, self.shape = "x", INPUT_SHAPE
        self.earlier = {}

    def pick(self, *choices):
        return choices[self.generator.integers(len(choices))]

    def size(self) -> int:
        return int(self.generator.integers(4, 65))

    def constant(self, array: np.ndarray) -> str:
        self.weights.append(numpy_helper.from_array(array, f"w{len(self.weights)}"))
        return self.weights[-1].name

    def weight(self, *shape: int) -> str:
        values = self.generator.standard_normal(shape) / math.sqrt(math.prod(shape))
        return self.constant(values.astype(np.float32))

    def apply(self, operator: str, *others: str, shape=None, **attributes) -> None:
        name = f"n{len(self.nodes)}"
        inputs = [self.value, *others]
        self.nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        self.earlier[self.shape] = self.value
        self.value, self.shape = name, shape or self.shape

    def dense(self) -> None:
        (_, channels, length), width = self.shape, self.size()
        self.apply("MatMul", self.weight(length, width), shape=(1, channels, width))
        self.apply("Add", self.weight(width))

    def convolution(self) -> None:
        (_, channels, length), filters, taps = self.shape, self.size(), self.pick(1, 3, 5)
        weights = self.weight(filters, channels, taps), self.weight(filters)
        self.apply("Conv", *weights, pads=[taps // 2] * 2, shape=(1, filters, length))

    def activation(self) -> None:
        self.apply(self.pick("Relu", "Sigmoid", "Tanh", "Erf", "Abs", "LeakyRelu", "HardSwish"))

    def arithmetic(self) -> None:
        operand = self.weight(*self.pick((self.shape[1], 1), (self.shape[2],), (1,)))
        self.apply(self.pick("Add", "Sub", "Mul", "Max"), operand)

    def skip(self) -> None:
        self.apply("Add", self.earlier.get(self.shape, self.value))

    def softmax(self) -> None:
        self.apply("Softmax", axis=self.pick(1, 2))

    def normalization(self) -> None:
        self.apply("LayerNormalization", self.weight(self.shape[2]), self.weight(self.shape[2]))

    def pooling(self) -> None:
        self.apply(self.pick("MaxPool", "AveragePool"), kernel_shape=[3], pads=[1, 1])

    def transpose(self) -> None:
        self.apply("Transpose", perm=[0, 2, 1], shape=(1, self.shape[2], self.shape[1]))

    def shuffle(self) -> None:
        _, channels, length = shape = self.shape
        groups = self.pick(*(n for n in range(1, channels + 1) if channels % n == 0))
        split = (groups, channels // groups, length)
        self.apply("Reshape", self.constant(np.array(split)), shape=split)
        self.apply("Transpose", perm=[1, 0, 2], shape=(split[1], groups, length))
        self.apply("Reshape", self.constant(np.array(shape)), shape=shape)

    def grow(self, count: int) -> onnx.ModelProto:
        single = (self.activation, self.arithmetic, self.skip, self.convolution, self.softmax)
        single += (self.normalization, self.pooling, self.transpose, self.activation)
        while (left := count - len(self.nodes)) > 0:
            self.pick(*single, *((self.dense, self.dense, self.shuffle) if left >= 3 else ()))()
        graph = helper.make_graph(
            self.nodes,
            "random",
            [helper.make_tensor_value_info("x", TensorProto.FLOAT, INPUT_SHAPE)],
            [helper.make_tensor_value_info(self.value, TensorProto.FLOAT, self.shape)],
            self.weights,
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "nodes", nargs="*", type=int, default=[500, 5000], help="graph sizes (default: 500 5000)"
    )
    parser.add_argument("--seed", type=int, default=0, help="of the graphs (default: 0)")
    options = parser.parse_args()
    os.environ["TENSORKILN_CACHE"] = "off"
    if min(options.nodes) < 1 or options.seed < 0:
        parser.error("a graph needs a node, and the seed cannot be negative")

    # Imports and LLVM's start-up would count against the first graph, and flatter the ratio.
    kiln.compile(RandomNetwork(options.seed + 1).grow(5), threads=1)
    print("  nodes  seconds  kernel calls  distinct kernels  ms a node  ratio")
    first = None
    for count in options.nodes:
        network = RandomNetwork(options.seed).grow(count)
        start = time.perf_counter()
        model = kiln.compile(network, threads=1)
        seconds = time.perf_counter() - start
        calls = model.profile({"x": np.ones(INPUT_SHAPE, np.float32)})
        distinct, each = len({call.kernel for call in calls}), seconds / count
        first = first or each
        print(
            f"{count:7}{seconds:9.2f}{len(calls):14}{distinct:18}{each * 1e3:11.2f}"
            f"{each / first:7.2f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
