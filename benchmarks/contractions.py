"""Contractions written in `te`, with no schedule, against ONNX Runtime's matching operators.

A ratio is ONNX Runtime's time over tensorkiln's, so above 1 tensorkiln is faster. An operand that
is a constant for one engine is a constant for the other.
"""

import argparse
import dataclasses
import statistics
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import peers
from onnx import TensorProto, helper, numpy_helper

import tensorkiln as kiln
from tensorkiln import te


def matmul(a, b):
    k = te.reduce_axis(a.shape[1])
    return te.compute((a.shape[0], b.shape[1]), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k))


def matmul_at(a, b):
    k = te.reduce_axis(a.shape[0])
    return te.compute((a.shape[1], b.shape[1]), lambda i, j: te.sum(a[k, i] * b[k, j], axis=k))


def matmul_bt(a, b):
    k = te.reduce_axis(a.shape[1])
    return te.compute((a.shape[0], b.shape[0]), lambda i, j: te.sum(a[i, k] * b[j, k], axis=k))


def matmul_at_bt(a, b):
    k = te.reduce_axis(a.shape[0])
    return te.compute((a.shape[1], b.shape[0]), lambda i, j: te.sum(a[k, i] * b[j, k], axis=k))


def batched(a, b):
    k = te.reduce_axis(a.shape[2])
    shape = (*a.shape[:2], b.shape[2])
    return te.compute(shape, lambda n, i, j: te.sum(a[n, i, k] * b[n, k, j], axis=k))


def conv1d(x, w):
    (batch, channels, length), (filters, _, taps) = x.shape, w.shape
    c, t = te.reduce_axis(channels), te.reduce_axis(taps)
    return te.compute(
        (batch, filters, length - taps + 1),
        lambda n, f, i: te.sum(x[n, c, i + t] * w[f, c, t], axis=[c, t]),
    )


def conv1d_padded(x, w):
    (batch, channels, length), (filters, _, taps) = x.shape, w.shape
    c, t = te.reduce_axis(channels), te.reduce_axis(taps)

    def element(n, f, i):
        at = i + t - taps // 2
        padded = te.where((at >= 0) & (at < length), x[n, c, at], 0)
        return te.sum(padded * w[f, c, t], axis=[c, t])

    return te.compute((batch, filters, length), element)


def conv2d(x, w):
    (batch, channels, height, width), (filters, _, rows, columns) = x.shape, w.shape
    c, r, s = te.reduce_axis(channels), te.reduce_axis(rows), te.reduce_axis(columns)
    return te.compute(
        (batch, filters, height - rows + 1, width - columns + 1),
        lambda n, f, i, j: te.sum(x[n, c, i + r, j + s] * w[f, c, r, s], axis=[c, r, s]),
    )


# For each definition, the ONNX operator and attributes that compute the same.
OPERATORS = {
    matmul: ("MatMul", {}),
    matmul_at: ("Gemm", {"transA": 1}),
    matmul_bt: ("Gemm", {"transB": 1}),
    matmul_at_bt: ("Gemm", {"transA": 1, "transB": 1}),
    batched: ("MatMul", {}),
    conv1d: ("Conv", {}),
    conv1d_padded: ("Conv", {"auto_pad": "SAME_UPPER"}),
    conv2d: ("Conv", {}),
}


@dataclasses.dataclass(frozen=True)
class Case:
    """`constant` is about the second operand, and `symbolic` about the first one's first axis."""

    name: str
    define: Callable[..., Any]
    first: tuple[int, ...]
    second: tuple[int, ...]
    constant: bool = False
    symbolic: bool = False


CASES = [
    Case("matmul-constant", matmul, (128, 768), (768, 3072), constant=True),
    Case("matmul-runtime", matmul, (512, 512), (512, 512)),
    Case("odd-constant", matmul, (197, 389), (389, 1001), constant=True),
    Case("odd-runtime", matmul, (251, 509), (509, 127)),
    Case("small-runtime", matmul, (37, 61), (61, 53)),
    Case("transposed-a", matmul_at, (383, 255), (383, 321)),
    Case("transposed-b", matmul_bt, (255, 383), (321, 383)),
    Case("transposed-b-constant", matmul_bt, (100, 768), (1000, 768), constant=True),
    Case("transposed-both", matmul_at_bt, (383, 255), (321, 383)),
    Case("batched", batched, (12, 128, 64), (12, 64, 128)),
    Case("batched-odd", batched, (7, 97, 131), (7, 131, 45)),
    Case("symbolic-constant", matmul, (333, 384), (384, 1536), constant=True, symbolic=True),
    Case("symbolic-runtime", matmul, (77, 500), (500, 300), symbolic=True),
    Case("one-row-constant", matmul, (1, 1024), (1024, 1000), constant=True),
    Case("one-row-runtime", matmul, (1, 1024), (1024, 1000)),
    Case("one-row-transposed-b", matmul_bt, (1, 1024), (1000, 1024)),
    Case("conv1d-valid", conv1d, (1, 80, 1003), (192, 80, 3), constant=True),
    Case("conv1d-padded", conv1d_padded, (2, 64, 501), (100, 64, 5), constant=True),
    Case("conv1d-runtime", conv1d, (1, 48, 777), (50, 48, 7)),
    Case("conv2d", conv2d, (1, 64, 30, 30), (96, 64, 3, 3), constant=True),
]


def tensorkiln_call(case: Case, a: np.ndarray, b: np.ndarray, threads: int) -> peers.Call:
    first = te.placeholder((te.var("n"), *a.shape[1:]) if case.symbolic else a.shape, name="a")
    second = te.constant(b) if case.constant else te.placeholder(b.shape, name="b")
    inputs, arrays = ([first], [a]) if case.constant else ([first, second], [a, b])
    kernel = kiln.build(inputs, [case.define(first, second)], threads=threads)
    return lambda: kernel(*arrays)


def onnxruntime_call(case: Case, a: np.ndarray, b: np.ndarray, threads: int) -> peers.Call:
    operator, attributes = OPERATORS[case.define]
    feed = {"a": a} if case.constant else {"a": a, "b": b}
    shapes = {"a": ("n", *a.shape[1:]) if case.symbolic else a.shape, "b": b.shape}
    graph = helper.make_graph(
        [helper.make_node(operator, ["a", "b"], ["c"], **attributes)],
        case.name,
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, shapes[name]) for name in feed],
        [helper.make_tensor_value_info("c", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(b, "b")] if case.constant else [],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    return peers.onnxruntime_call(model.SerializeToString(), feed, threads)


def measure(case: Case, threads: int, rounds: int) -> tuple[float, bool]:
    """Print a case's row. Give its ratio, and whether its result is right."""
    generator = np.random.default_rng(0)
    a, b = (generator.standard_normal(shape, np.float32) for shape in (case.first, case.second))
    own, peer = tensorkiln_call(case, a, b, threads), onnxruntime_call(case, a, b, threads)
    error = peers.relative_error(own(), peer())
    times = peers.race({"own": own, "peer": peer}, rounds, turn_seconds=0.03)
    ratio, right = times["peer"] / times["own"], error <= peers.TOLERANCE
    print(
        f"{case.name:24}{times['own'] * 1e3:14.3f}{times['peer'] * 1e3:17.3f}{ratio:7.2f}"
        f"{error:9.1e}{'' if right else '  WRONG'}",
        flush=True,
    )
    return ratio, right


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=f"Cases: {', '.join(case.name for case in CASES)}."
    )
    parser.add_argument("filters", nargs="*", metavar="TEXT", help="only names that hold one")
    parser.add_argument("--threads", type=int, default=1, help="for both engines (default: 1)")
    parser.add_argument("--rounds", type=int, default=9, help="turns for each engine (default: 9)")
    options = parser.parse_args()
    if min(options.threads, options.rounds) < 1:
        parser.error("--threads and --rounds must be at least 1")
    cases = [case for case in CASES if any(text in case.name for text in options.filters or [""])]
    if not cases:
        parser.error("no case has such a name; --help lists them")
    print(f"{'case':24}{'tensorkiln ms':>14}{'ONNX Runtime ms':>17}{'ratio':>7}{'error':>9}")
    ratios, right = zip(*(measure(case, options.threads, options.rounds) for case in cases))
    print(f"geometric mean {statistics.geometric_mean(ratios):.2f}, worst {min(ratios):.2f}")
    if not all(right):
        sys.exit("error: some results are wrong")


if __name__ == "__main__":
    main()
