"""Strings, maps and large vocabularies, in both engines' InferenceSession on one thread.

The models compute next to nothing, so the times are those of the boundary and the look-ups.
"""

import argparse
import functools
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from onnx import helper
from peers import onnxruntime_session, race

import tensorkiln as kiln

RANDOM = np.random.default_rng(0)

# A name, a model, and rows of its input.
Case = tuple[str, bytes, np.ndarray]


def one_node(op_type: str, x: np.ndarray, **attributes: Any) -> bytes:
    code = helper.np_dtype_to_tensor_dtype(x.dtype)
    node = helper.make_node(op_type, ["x"], ["y"], domain="ai.onnx.ml", **attributes)
    given = helper.make_tensor_value_info("x", code, ["rows", *x.shape[1:]])
    graph = helper.make_graph([node], op_type, [given], [onnx.ValueInfoProto(name="y")])
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("ai.onnx.ml", 4)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()


def words(count: int) -> list[str]:
    return [f"category {number}" for number in range(count)]


def cases(rows: int, vocabulary: int) -> Iterator[Case]:
    def case(name: str, op_type: str, x: np.ndarray, **attributes: Any) -> Case:
        return name, one_node(op_type, x, **attributes), x

    def drawn(choices: list[str]) -> np.ndarray:
        return np.array([choices[n] for n in RANDOM.integers(0, len(choices), rows)], object)

    for count in (3, 100):
        x = RANDOM.random((rows, count), np.float32)
        yield case(f"ZipMap, {count} names", "ZipMap", x, classlabels_strings=words(count))
    x = RANDOM.random((rows, 10), np.float32)
    yield case("ZipMap, 10 numbers", "ZipMap", x, classlabels_int64s=range(10))
    x = RANDOM.integers(0, 3, rows)
    yield case("string labels", "LabelEncoder", x, keys_int64s=range(3), values_strings=words(3))
    yield case("one-hot, 30 strings", "OneHotEncoder", drawn(words(30)), cats_strings=words(30))
    half_unseen = drawn(words(60))
    yield case("one-hot, half unseen", "OneHotEncoder", half_unseen, cats_strings=words(30))
    numbers, names = range(vocabulary), words(vocabulary)
    tables = {"keys_strings": names, "values_int64s": numbers}
    yield case(f"{vocabulary:,} string keys", "LabelEncoder", drawn(names), **tables)
    keys = RANDOM.integers(0, 2**62, vocabulary)
    tables = {"keys_int64s": keys.tolist(), "values_int64s": numbers}
    yield case(f"{vocabulary:,} int64 keys", "LabelEncoder", RANDOM.choice(keys, rows), **tables)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000)
    parser.add_argument("--vocabulary", type=int, default=1_000_000)
    options = parser.parse_args()

    settings = kiln.SessionOptions()
    settings.intra_op_num_threads = 1
    for name, model, x in cases(options.rows, options.vocabulary):
        start = time.perf_counter()
        ours = kiln.InferenceSession(model, settings)
        line = f"{name:24} opens in {time.perf_counter() - start:4.1f} s"
        sessions = {"ours": ours, "peer": onnxruntime_session(model, 1)}
        for rows in (1, options.rows):
            feed = {"x": x[:rows]}
            calls = {key: functools.partial(s.run, None, feed) for key, s in sessions.items()}
            assert np.array_equal(calls["ours"]()[0], calls["peer"]()[0]), name
            times = race(calls, 5, 0.03)
            ratio = times["peer"] / times["ours"]
            line += f"; {rows:,} rows: {times['ours'] * 1e6:8.1f} us, {ratio:5.2f} x the peer"
        print(line, flush=True)


if __name__ == "__main__":
    main()
