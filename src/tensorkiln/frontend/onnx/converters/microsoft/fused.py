"""Activations with a bias, and products and convolutions with what surrounds them."""

import numpy as np

from tensorkiln.errors import ModelError
from tensorkiln.frontend.onnx.converters.microsoft.checks import (
    check_rank,
    check_shapes,
    contrib_op,
)
from tensorkiln.frontend.onnx.registry import NEWEST_OPSET, OnnxNode, choose, find_converter
from tensorkiln.graph.graph import Value
from tensorkiln.graph.ops import activations, elementwise
from tensorkiln.graph.ops.elementwise import add, multiply
from tensorkiln.graph.ops.matmul import gemm, matmul
from tensorkiln.graph.ops.views import split, transpose

Ints = tuple[int, ...]

# The parameters of each activation that may be fused, in the order of `activation_params`.
_ACTIVATIONS: dict[str, tuple[str, ...]] = {
    "Clip": ("min", "max"),
    "Elu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
    "HardSwish": (),
    "LeakyRelu": ("alpha",),
    "ParametricSoftplus": ("alpha", "beta"),
    "Relu": (),
    "ScaledTanh": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
    "Sigmoid": (),
    "Softplus": (),
    "Softsign": (),
    "Tanh": (),
    "ThresholdedRelu": ("alpha",),
}
_SCALED = {"ParametricSoftplus": activations.softplus, "ScaledTanh": elementwise.tanh}


def biased(node: OnnxNode, x: Value, bias: Value | None) -> Value:
    """`x` plus a vector along its last axis."""
    if bias is None:
        return x
    if not x.ndim:
        raise ModelError("an input with a bias must have at least 1 axis")
    check_shapes(node, x.shape[-1:], bias=bias)
    return node.call(add, x, bias)


def _number(node: OnnxNode, value: float, like: Value) -> Value:
    return node.builder.constant(np.array(value, like.dtype))


def times(node: OnnxNode, x: Value, factor: float) -> Value:
    return x if factor == 1 else node.call(multiply, x, _number(node, factor, x))


def standard(node: OnnxNode, op_type: str, *inputs: Value | None, **attributes: object) -> Value:
    converter = find_converter(op_type, NEWEST_OPSET)
    assert converter is not None
    result = converter(OnnxNode(node.builder, NEWEST_OPSET, (True,)), *inputs, **attributes)
    assert isinstance(result, Value)
    return result


def _parameter_names(activation: str) -> tuple[str, ...]:
    return choose("activation", activation, _ACTIVATIONS) if activation else ()


def _activated(node: OnnxNode, x: Value, activation: str, parameters: dict[str, float]) -> Value:
    if activation == "Clip":
        return standard(node, "Clip", x, *(_number(node, y, x) for y in parameters.values()))
    if activation in _SCALED:
        inner = node.call(_SCALED[activation], times(node, x, parameters["beta"]))
        return times(node, inner, parameters["alpha"])
    return standard(node, activation, x, **parameters) if activation else x


@contrib_op("Gelu")
def _gelu(node: OnnxNode, x: Value) -> Value:
    return node.call(activations.gelu, x)


@contrib_op("BiasGelu")
def _bias_gelu(node: OnnxNode, x: Value, bias: Value) -> Value:
    return node.call(activations.gelu, biased(node, x, bias))


@contrib_op("FastGelu")
def _fast_gelu(node: OnnxNode, x: Value, bias: Value | None = None) -> Value:
    return node.call(activations.gelu_tanh, biased(node, x, bias))


@contrib_op("QuickGelu")
def _quick_gelu(node: OnnxNode, x: Value, *, alpha: float = 1.702) -> Value:
    return node.call(activations.swish, x, alpha=alpha)


@contrib_op("BiasSplitGelu")
def _bias_split_gelu(node: OnnxNode, x: Value, bias: Value) -> Value:
    whole = biased(node, x, bias)
    left, right = node.builder.call_many(split, whole, axis=-1, sizes=(x.shape[-1] // 2,) * 2)
    return node.call(multiply, left, node.call(activations.gelu, right))


@contrib_op("BiasAdd")
def _bias_add(node: OnnxNode, x: Value, bias: Value, skip: Value) -> Value:
    check_shapes(node, x.shape, skip=skip)
    return node.call(add, biased(node, x, bias), skip)


def _rearranged(node: OnnxNode, x: Value, name: str, swap: int, rows_first: int) -> Value:
    """With `rows_first`, the batch axes lie between the rows and the columns."""
    order = list(range(x.ndim))
    if rows_first:
        if x.ndim < 3:
            raise ModelError(f"transBatch{name} needs at least 3 axes, but there are {x.ndim}")
        order.insert(-1, order.pop(0))
    if swap:
        order[-2:] = reversed(order[-2:])
    return node.call(transpose, x, order=tuple(order))


@contrib_op("FusedMatMul")
def _fused_matmul(
    node: OnnxNode,
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    left = _rearranged(node, a, "A", transA, transBatchA)
    right = _rearranged(node, b, "B", transB, transBatchB)
    return times(node, node.call(matmul, left, right), alpha)


@contrib_op("FusedGemm")
def _fused_gemm(
    node: OnnxNode,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    check_rank(a, "A", 2)
    values = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    given = {name: value for name, value in values.items() if value is not None}
    if set(given) != set(names := _parameter_names(activation)):
        raise ModelError(
            f"the parameters of activation {activation or 'none'} are {list(names)},"
            f" but the attributes give {list(given)}"
        )
    product = node.call(
        gemm, a, b, c, alpha=alpha, beta=beta, transpose_a=bool(transA), transpose_b=bool(transB)
    )
    return _activated(node, product, activation, given)


@contrib_op("FusedConv")
def _fused_conv(
    node: OnnxNode,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    activation: str = "",
    activation_params: tuple[float, ...] = (),
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    if len(activation_params) != len(names := _parameter_names(activation)):
        raise ModelError(
            f"the parameters of activation {activation or 'none'} are {list(names)},"
            f" but activation_params has {len(activation_params)}"
        )
    result = standard(
        *(node, "Conv", x, weights, bias),
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    if residual:
        check_shapes(node, result.shape, Z=residual)
        result = node.call(add, result, residual)
    return _activated(node, result, activation, dict(zip(names, activation_params)))
