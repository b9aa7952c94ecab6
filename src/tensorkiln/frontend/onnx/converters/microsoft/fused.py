"""Activations with a bias, and GEMMs and convolutions with a fused epilogue."""

from typing import Any

from tensorkiln.errors import ModelError
from tensorkiln.frontend.onnx.converters.microsoft.contrib import check_rank, contrib_op
from tensorkiln.frontend.onnx.converters.products import convert_gemm
from tensorkiln.frontend.onnx.converters.windows import convert_conv
from tensorkiln.frontend.onnx.registry import OnnxNode, choose, forwards_attributes
from tensorkiln.graph.graph import Value
from tensorkiln.graph.ops import activations, elementwise
from tensorkiln.graph.ops.elementwise import add, multiply
from tensorkiln.graph.ops.matmul import matmul
from tensorkiln.graph.ops.registry import Operator
from tensorkiln.graph.ops.sizes import require_rank
from tensorkiln.graph.ops.views import split, transpose

# The activations that may be fused, with their parameters in the order of `activation_params`.
# ParametricSoftplus and ScaledTanh are `alpha * f(beta * x)` of the function that is listed.
_ACTIVATIONS: dict[str, tuple[Operator, tuple[str, ...]]] = {
    "Clip": (activations.clamp, ("low", "high")),
    "Elu": (activations.elu, ("alpha",)),
    "HardSigmoid": (activations.hard_sigmoid, ("alpha", "beta")),
    "HardSwish": (activations.hard_swish, ()),
    "LeakyRelu": (activations.leaky_relu, ("alpha",)),
    "ParametricSoftplus": (activations.softplus, ("alpha", "beta")),
    "Relu": (activations.relu, ()),
    "ScaledTanh": (elementwise.tanh, ("alpha", "beta")),
    "Selu": (activations.elu, ("alpha", "gamma")),
    "Sigmoid": (activations.sigmoid, ()),
    "Softplus": (activations.softplus, ()),
    "Softsign": (activations.softsign, ()),
    "Tanh": (elementwise.tanh, ()),
    "ThresholdedRelu": (activations.thresholded_relu, ("alpha",)),
}


def biased(node: OnnxNode, x: Value, bias: Value | None) -> Value:
    """`x` plus a vector along its last axis."""
    if bias is None:
        return x
    require_rank(x.tensor, "an input with a bias", 1)
    node.check_shapes(x.shape[-1:], bias=bias)
    return node.call(add, x, bias)


def times(node: OnnxNode, x: Value, factor: float) -> Value:
    return x if factor == 1 else node.call(multiply, x, node.constant(factor, x.dtype))


def _parameter_names(activation: str) -> tuple[str, ...]:
    return choose("activation", activation, _ACTIVATIONS)[1] if activation else ()


def _activated(node: OnnxNode, x: Value, activation: str, parameters: dict[str, float]) -> Value:
    if not activation:
        return x
    op = _ACTIVATIONS[activation][0]
    if activation in ("ParametricSoftplus", "ScaledTanh"):
        return times(node, node.call(op, times(node, x, parameters["beta"])), parameters["alpha"])
    return node.call(op, x, **parameters)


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
    node.check_shapes(x.shape, skip=skip)
    return node.call(add, biased(node, x, bias), skip)


def _rearranged(node: OnnxNode, x: Value, name: str, swap: int, rows_first: int) -> Value:
    """An operand of FusedMatMul, transposed.

    With `rows_first`, the batch axes lie between the rows and the columns.
    """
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
@forwards_attributes(convert_gemm)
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
    **attributes: Any,
) -> Value:
    check_rank(a, "A", 2)
    values = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    given = {name: value for name, value in values.items() if value is not None}
    if set(given) != set(names := _parameter_names(activation)):
        raise ModelError(
            f"the parameters of activation {activation or 'none'} are {list(names)},"
            f" but the attributes give {list(given)}"
        )
    return _activated(node, convert_gemm(node, a, b, c, **attributes), activation, given)


@contrib_op("FusedConv")
@forwards_attributes(convert_conv)
def _fused_conv(
    node: OnnxNode,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    activation: str = "",
    activation_params: tuple[float, ...] = (),
    **window: Any,
) -> Value:
    if len(activation_params) != len(names := _parameter_names(activation)):
        raise ModelError(
            f"the parameters of activation {activation or 'none'} are {list(names)},"
            f" but activation_params has {len(activation_params)}"
        )
    result = convert_conv(node, x, weights, bias, **window)
    if residual:
        node.check_shapes(result.shape, Z=residual)
        result = node.call(add, result, residual)
    return _activated(node, result, activation, dict(zip(names, activation_params)))
