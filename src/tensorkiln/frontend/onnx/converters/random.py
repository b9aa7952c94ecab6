"""Operators that draw random numbers."""

import struct

import numpy as np

from tensorkiln.errors import ModelError
from tensorkiln.frontend.onnx.registry import OnnxNode, converts
from tensorkiln.frontend.onnx.tensors import element_type
from tensorkiln.graph.graph import Value
from tensorkiln.graph.ops import creation, random
from tensorkiln.graph.ops.sizes import Shape
from tensorkiln.ir import dtypes
from tensorkiln.ir.expr import SEED
from tensorkiln.te import Expr


def _stream(node: OnnxNode, seed: float | None) -> random.Stream:
    """One of its own for this node, and for each step of the loops around it."""
    first = Expr(SEED)
    if seed is not None:
        packed = struct.pack("<d" if isinstance(seed, float) else "<q", seed)
        first = random.word(int.from_bytes(packed, "little"))
    return (first, random.word(node.builder.new_number()), *node.builder.steps)


def _float_type(code: int | None, default: str) -> str:
    dtype = default if code is None else element_type(code, "the result")
    if not dtypes.is_float(dtype):
        raise ModelError(f"the result cannot have type {dtype}; set attribute dtype to a float")
    return dtype


@converts("RandomUniformLike", keeps_types=True)
@converts("RandomUniform", keeps_types=True)
def _uniform(
    node: OnnxNode,
    like: Value | None = None,
    *,
    shape: Shape = (),
    dtype: int | None = None,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Value:
    return node.call(
        random.uniform,
        stream=_stream(node, seed),
        shape=like.shape if like else shape,
        dtype=_float_type(dtype, like.dtype if like else "float32"),
        low=low,
        high=high,
    )


@converts("RandomNormalLike", keeps_types=True)
@converts("RandomNormal", keeps_types=True)
def _normal(
    node: OnnxNode,
    like: Value | None = None,
    *,
    shape: Shape = (),
    dtype: int | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Value:
    return node.call(
        random.normal,
        stream=_stream(node, seed),
        shape=like.shape if like else shape,
        dtype=_float_type(dtype, like.dtype if like else "float32"),
        mean=mean,
        scale=scale,
    )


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


def _undropped(node: OnnxNode, x: Value, mask_type: str) -> tuple[Value, Value]:
    return x, node.call(creation.full, node.builder.constant(np.ones((), mask_type)), shape=x.shape)


@converts("Dropout")
def _dropout_7(node: OnnxNode, x: Value, *, ratio: float = 0.5) -> tuple[Value, Value]:
    """These versions have no training mode."""
    return _undropped(node, x, x.dtype if node.opset < 10 else "bool")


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
    ratio = node.scalar(ratio, "ratio") if ratio else node.builder.constant(np.array(0.5, "f4"))
    if training_mode is None or _is_zero(training_mode) or _is_zero(ratio):
        return _undropped(node, x, "bool")
    training = node.scalar(training_mode, "training_mode")
    return node.builder.call_many(random.dropout, x, ratio, training, stream=_stream(node, seed))
