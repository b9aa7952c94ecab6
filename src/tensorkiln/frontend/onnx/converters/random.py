"""Operators that draw random numbers."""

import struct
from typing import Any

from tensorkiln.errors import ModelError
from tensorkiln.frontend.onnx.registry import Ints, OnnxNode, converts, forwards_attributes
from tensorkiln.frontend.onnx.tensors import element_type
from tensorkiln.graph.graph import Value
from tensorkiln.graph.ops import random
from tensorkiln.graph.ops.registry import Operator
from tensorkiln.ir import dtypes
from tensorkiln.ir.expr import SEED
from tensorkiln.te import Expr


def _stream(node: OnnxNode, seed: float | None) -> random.Stream:
    """A random stream that is unique to this node and to each step of the loops around it."""
    first = Expr(SEED)
    if seed is not None:
        packed = struct.pack("<d" if isinstance(seed, float) else "<q", seed)
        first = random.word(int.from_bytes(packed, "little"))
    return (first, random.word(node.builder.new_number()), *node.builder.steps)


def _drawn(
    node: OnnxNode,
    op: Operator,
    like: Value | None,
    parameters: dict[str, float],
    *,
    shape: Ints = (),
    dtype: int | None = None,
    seed: float | None = None,
) -> Value:
    """Floats from the distribution `op`. `like` gives their shape and their default type."""
    result = like.dtype if like else "float32"
    if dtype is not None:
        result = element_type(dtype, "the result")
    if not dtypes.is_float(result):
        raise ModelError(f"the result cannot have type {result}; set attribute dtype to a float")
    sizes = like.shape if like else shape
    return node.call(op, stream=_stream(node, seed), shape=sizes, dtype=result, **parameters)


@converts("RandomUniformLike", keeps_types=True)
@converts("RandomUniform", keeps_types=True)
@forwards_attributes(_drawn)
def _uniform(
    node: OnnxNode, like: Value | None = None, *, low: float = 0.0, high: float = 1.0, **rest: Any
) -> Value:
    return _drawn(node, random.uniform, like, {"low": low, "high": high}, **rest)


@converts("RandomNormalLike", keeps_types=True)
@converts("RandomNormal", keeps_types=True)
@forwards_attributes(_drawn)
def _normal(
    node: OnnxNode, like: Value | None = None, *, mean: float = 0.0, scale: float = 1.0, **rest: Any
) -> Value:
    return _drawn(node, random.normal, like, {"mean": mean, "scale": scale}, **rest)


@converts("Bernoulli", keeps_types=True)
def _bernoulli(
    node: OnnxNode, chances: Value, *, dtype: int | None = None, seed: float | None = None
) -> Value:
    result = chances.dtype if dtype is None else element_type(dtype, "the result")
    return node.call(random.bernoulli, chances, stream=_stream(node, seed), dtype=result)


@converts("Multinomial")
def _multinomial(
    node: OnnxNode,
    logits: Value,
    *,
    dtype: int | None = None,
    sample_size: int = 1,
    seed: float | None = None,
) -> Value:
    result = "int32" if dtype is None else element_type(dtype, "the result")
    if result not in ("int32", "int64"):
        raise ModelError(f"attribute dtype must be int32 or int64, not {result}")
    stream = _stream(node, seed)
    return node.call(random.multinomial, logits, stream=stream, samples=sample_size, dtype=result)


@converts("Dropout")
def _dropout_7(node: OnnxNode, x: Value, *, ratio: float = 0.5) -> tuple[Value, Value]:
    """These versions have no training mode."""
    return x, node.full(x.shape, 1, x.dtype if node.opset < 10 else "bool")


def _is_zero(value: Value) -> bool:
    return value.array is not None and not value.array.any()


@converts("Dropout", since=12)
def _dropout(
    node: OnnxNode,
    x: Value,
    ratio: Value | None = None,
    training_mode: Value | None = None,
    *,
    seed: int | None = None,
) -> tuple[Value, ...]:
    ratio = node.scalar(ratio, "ratio") if ratio else node.constant(0.5, "float32")
    if training_mode is None or _is_zero(training_mode) or _is_zero(ratio):
        return x, node.full(x.shape, 1, "bool")
    training = node.scalar(training_mode, "training_mode")
    return node.builder.call_many(random.dropout, x, ratio, training, stream=_stream(node, seed))
