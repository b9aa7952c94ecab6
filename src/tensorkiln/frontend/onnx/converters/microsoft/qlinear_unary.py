"""Quantised activations and pools, each defined by its function of floats."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tensorkiln.frontend.onnx.converters.microsoft.contrib import Bytes, contrib_op
from tensorkiln.frontend.onnx.converters.microsoft.qlinear import on_images, quantized, real
from tensorkiln.frontend.onnx.converters.windows import global_average_pool, pool_geometry
from tensorkiln.frontend.onnx.registry import Flag, Ints, OnnxNode, forwards_attributes
from tensorkiln.graph.graph import Value
from tensorkiln.graph.ops import activations
from tensorkiln.graph.ops.normalization import softmax
from tensorkiln.graph.ops.pooling import average_pool
from tensorkiln.graph.ops.reduction import reduce
from tensorkiln.graph.ops.sizes import normalize_axis


def _unary(op_type: str) -> Callable[[Callable[..., Value]], Callable[..., Value]]:
    """Registers a function of a node, one float tensor and attributes as its quantised form."""

    def register(function: Callable[..., Value]) -> Callable[..., Value]:
        @contrib_op(op_type)
        @forwards_attributes(function)
        def convert(
            node: OnnxNode,
            x: Bytes,
            x_scale: Value,
            x_zero: Bytes | None,
            y_scale: Value,
            y_zero: Bytes | None = None,
            **attributes: object,
        ) -> Value:
            y = function(node, real(node, x, x_scale, x_zero), **attributes)
            return quantized(node, y, y_scale, y_zero, x.dtype)

        return function

    return register


@_unary("QLinearSigmoid")
def _sigmoid(node: OnnxNode, x: Value) -> Value:
    return node.call(activations.sigmoid, x)


@_unary("QLinearLeakyRelu")
def _leaky_relu(node: OnnxNode, x: Value, *, alpha: float = 0.01) -> Value:
    return node.call(activations.leaky_relu, x, alpha=alpha)


@_unary("QLinearSoftmax")
def _softmax(node: OnnxNode, x: Value, *, opset: int, axis: int = -1) -> Value:
    first = normalize_axis(axis, x.ndim)
    return node.call(softmax, x, axes=(first,) if opset >= 13 else tuple(range(first, x.ndim)))


@_unary("QLinearReduceMean")
def _reduce_mean(node: OnnxNode, x: Value, *, axes: Ints = (), keepdims: Flag = 1) -> Value:
    chosen = axes or tuple(range(x.ndim))
    return node.call(reduce, x, kind="mean", axes=chosen, keepdims=bool(keepdims))


@_unary("QLinearGlobalAveragePool")
def _global_average_pool(node: OnnxNode, x: Value, *, channels_last: Flag = 0) -> Value:
    return on_images(node, x, channels_last, lambda x: global_average_pool(node, x))


@_unary("QLinearAveragePool")
@forwards_attributes(pool_geometry, without="dilations")
def _average_pool(
    node: OnnxNode, x: Value, *, channels_last: Flag = 0, count_include_pad: int = 0, **window: Any
) -> Value:
    """Unlike in AveragePool, what a `ceil_mode` window overhangs counts as padding."""
    geometry = pool_geometry(**window)
    counts = bool(count_include_pad)

    def work(x: Value) -> Value:
        return node.call(average_pool, x, count_padding=counts, count_overhang=counts, **geometry)

    return on_images(node, x, channels_last, work)
