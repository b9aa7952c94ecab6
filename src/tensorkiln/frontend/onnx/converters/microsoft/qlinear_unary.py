"""Activations and pools from bytes to bytes, each defined by its function of floats."""

from __future__ import annotations

import inspect
from collections.abc import Callable

from tensorkiln.frontend.onnx.converters.microsoft.checks import Bytes, contrib_op, flag
from tensorkiln.frontend.onnx.converters.microsoft.fused import standard
from tensorkiln.frontend.onnx.converters.microsoft.qlinear import on_images, quantized, real
from tensorkiln.frontend.onnx.converters.windows import Ints, pool_geometry
from tensorkiln.frontend.onnx.registry import OnnxNode
from tensorkiln.graph.graph import Value
from tensorkiln.graph.ops import activations
from tensorkiln.graph.ops.normalization import softmax
from tensorkiln.graph.ops.pooling import average_pool
from tensorkiln.graph.ops.reduction import reduce
from tensorkiln.graph.ops.sizes import normalize_axis


def _unary(op_type: str) -> Callable[[Callable[..., Value]], Callable[..., Value]]:
    """Registers a function of a node, one float tensor and attributes as its quantised form."""

    def register(function: Callable[..., Value]) -> Callable[..., Value]:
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

        inputs, attributes = (
            list(inspect.signature(f, eval_str=True).parameters.values())
            for f in (convert, function)
        )
        vars(convert)["__signature__"] = inspect.Signature(inputs[:-1] + attributes[2:])
        contrib_op(op_type)(convert)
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
def _reduce_mean(node: OnnxNode, x: Value, *, axes: Ints = (), keepdims: int = 1) -> Value:
    chosen = axes or tuple(range(x.ndim))
    return node.call(reduce, x, kind="mean", axes=chosen, keepdims=flag("keepdims", keepdims))


@_unary("QLinearGlobalAveragePool")
def _global_average_pool(node: OnnxNode, x: Value, *, channels_last: int = 0) -> Value:
    return on_images(node, x, channels_last, lambda x: standard(node, "GlobalAveragePool", x))


@_unary("QLinearAveragePool")
def _average_pool(
    node: OnnxNode,
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    """Unlike in AveragePool, what a `ceil_mode` window overhangs counts as padding."""
    geometry = pool_geometry(kernel_shape, strides, (), auto_pad, pads, ceil_mode)
    counts = bool(count_include_pad)

    def work(x: Value) -> Value:
        return node.call(average_pool, x, count_padding=counts, count_overhang=counts, **geometry)

    return on_images(node, x, channels_last, work)
