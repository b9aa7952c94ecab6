"""Convolutions and pools."""

from typing import Any

from tensorkiln.errors import ModelError
from tensorkiln.frontend.onnx.registry import (
    Ints,
    OnnxNode,
    Positive,
    choose,
    converts,
    forwards_attributes,
)
from tensorkiln.graph.graph import Value
from tensorkiln.graph.ops import activations, convolution, pooling, reduction
from tensorkiln.graph.ops.sizes import require_rank
from tensorkiln.graph.ops.windows import Padding


def _padding(auto_pad: str, pads: Ints) -> Padding:
    modes: dict[str, Padding] = {
        "NOTSET": pads,
        "VALID": (),
        "SAME_UPPER": "upper",
        "SAME_LOWER": "lower",
    }
    padding = choose("auto_pad", auto_pad or "NOTSET", modes)
    if any(pads) and padding != pads:
        raise ModelError("attributes auto_pad and pads exclude each other; remove one")
    return padding


def conv_geometry(
    weights: Value,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> dict[str, Any]:
    """From the attributes that ONNX's convolutions share to those of our operators."""
    actual = weights.shape[2:]
    differs = any(isinstance(a, int) and a != b for a, b in zip(actual, kernel_shape))
    if kernel_shape and (differs or len(actual) != len(kernel_shape)):
        raise ModelError(
            f"kernel_shape is {list(kernel_shape)}, but the weights have {list(actual)}"
        )
    padding = _padding(auto_pad, pads)
    return {"strides": strides, "dilations": dilations, "padding": padding, "groups": group}


@converts("Conv")
@forwards_attributes(conv_geometry)
def convert_conv(
    node: OnnxNode, x: Value, weights: Value, bias: Value | None = None, **window: Any
) -> Value:
    return node.call(convolution.conv, x, weights, bias, **conv_geometry(weights, **window))


@converts("ConvTranspose")
@forwards_attributes(conv_geometry)
def _conv_transpose(
    node: OnnxNode,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    output_padding: Ints = (),
    output_shape: Ints = (),
    **window: Any,
) -> Value:
    geometry = conv_geometry(weights, **window)
    if output_shape and geometry["padding"] != "upper":
        geometry["padding"] = "lower"  # the shape decides the widths, and overrides `pads`
    geometry["output_padding"] = output_padding
    geometry["output_shape"] = output_shape[2:] if len(output_shape) == x.ndim else output_shape
    return node.call(convolution.conv_transpose, x, weights, bias, **geometry)


def pool_geometry(
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> dict[str, Any]:
    """From the attributes that ONNX's pools share to those of our operators."""
    return {
        "kernel": kernel_shape,
        "strides": strides,
        "dilations": dilations,
        "padding": _padding(auto_pad, pads),
        "round_up": bool(ceil_mode) and auto_pad != "VALID",
        "may_exceed": True,
    }


@converts("MaxPool")
@forwards_attributes(pool_geometry)
def _max_pool(
    node: OnnxNode, x: Value, *, storage_order: int = 0, **window: Any
) -> Value | tuple[Value, Value]:
    geometry = pool_geometry(**window)
    maxima = node.call(pooling.max_pool, x, **geometry)
    if not node.wants(1):
        return maxima
    by_column = choose("storage_order", storage_order, {0: False, 1: True})
    return maxima, node.call(
        pooling.max_pool_indices, x, maxima, column_major=by_column, **geometry
    )


@converts("AveragePool")
@forwards_attributes(pool_geometry)
def _average_pool(node: OnnxNode, x: Value, *, count_include_pad: int = 0, **window: Any) -> Value:
    geometry = pool_geometry(**window)
    if count_include_pad and not geometry["round_up"] and node.opset < 19:
        # As in ONNX Runtime. This shows only where a window exceeds its input.
        geometry["count_overhang"] = True
    return node.call(pooling.average_pool, x, count_padding=bool(count_include_pad), **geometry)


@converts("LpPool")
@forwards_attributes(pool_geometry)
def _lp_pool(node: OnnxNode, x: Value, *, p: Positive = 2, **window: Any) -> Value:
    return node.call(pooling.lp_pool, x, p=p, **pool_geometry(**window))


def _spatial_axes(x: Value) -> Ints:
    require_rank(x.tensor, "the input", 2)
    return tuple(range(2, x.ndim))


@converts("GlobalAveragePool")
def global_average_pool(node: OnnxNode, x: Value) -> Value:
    return node.call(reduction.reduce, x, kind="mean", axes=_spatial_axes(x), keepdims=True)


@converts("GlobalMaxPool")
def _global_max_pool(node: OnnxNode, x: Value) -> Value:
    return node.call(reduction.reduce, x, kind="max", axes=_spatial_axes(x), keepdims=True)


@converts("GlobalLpPool")
def _global_lp_pool(node: OnnxNode, x: Value, *, p: Positive = 2) -> Value:
    return node.call(reduction.lp_norm, x, p=p, axes=_spatial_axes(x))


@converts("Col2Im")
def _col2im(
    node: OnnxNode,
    x: Value,
    image_shape: Value,
    block_shape: Value,
    *,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    return node.call(
        convolution.fold_patches,
        x,
        image=node.builder.named_shape(node.sizes(image_shape, "image_shape")),
        kernel=node.builder.named_shape(node.sizes(block_shape, "block_shape")),
        strides=strides,
        dilations=dilations,
        padding=pads,
    )


# ONNX has a body only for a fixed number of channels.
@converts("CausalConvWithState", since=27)
def _causal_conv_with_state(
    node: OnnxNode,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    past: Value | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> tuple[Value, Value]:
    is_gated = choose("activation", activation, {"none": False, "silu": True, "swish": True})
    y, state = node.builder.call_many(
        convolution.causal_conv, x, weights, bias, past, dilation=dilation
    )
    return node.call(activations.swish, y, alpha=1.0) if is_gated else y, state
