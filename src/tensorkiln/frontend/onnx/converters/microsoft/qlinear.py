"""Operators from bytes to bytes. Most dequantise, compute in float32, and quantise again."""

from __future__ import annotations

from collections.abc import Callable

from tensorkiln.errors import ModelError
from tensorkiln.frontend.onnx.converters.microsoft.checks import (
    BYTES,
    Booleans,
    Bytes,
    Sums,
    Unchecked,
    check_type,
    contrib_op,
    flag,
)
from tensorkiln.frontend.onnx.converters.microsoft.fused import standard
from tensorkiln.frontend.onnx.converters.windows import Ints
from tensorkiln.frontend.onnx.registry import OnnxNode
from tensorkiln.graph.graph import Value
from tensorkiln.graph.ops import elementwise
from tensorkiln.graph.ops.assemble import concat
from tensorkiln.graph.ops.quantization import dequantize_linear, quantize_linear
from tensorkiln.graph.ops.registry import Operator
from tensorkiln.graph.ops.sizes import require_rank
from tensorkiln.graph.ops.views import transpose


def _parameters(
    node: OnnxNode, scale: Value, zero: Value | None, name: str, dtype: str
) -> tuple[Value, Value | None]:
    check_type(zero, f"{name}_zero_point", dtype)
    return node.scalar(scale, f"{name}_scale"), zero and node.scalar(zero, f"{name}_zero_point")


def real(node: OnnxNode, x: Value, scale: Value, zero: Value | None, name: str = "x") -> Value:
    """The floats that a tensor with one scale stands for."""
    parameters = _parameters(node, scale, zero, name, x.dtype)
    return node.call(dequantize_linear, x, *parameters, axis=0, block=0, dtype="float32")


def quantized(node: OnnxNode, y: Value, scale: Value, zero: Value | None, dtype: str) -> Value:
    parameters = _parameters(node, scale, zero, "y", dtype)
    return node.call(
        quantize_linear, y, *parameters, axis=0, block=0, precision="float32", dtype=dtype
    )


def on_images(
    node: OnnxNode, x: Value, channels_last: int, work: Callable[[Value], Value]
) -> Value:
    """`work` takes and gives images whose channels come first."""
    if not flag("channels_last", channels_last):
        return work(x)
    require_rank(x.tensor, "the input", 3)
    y = work(node.call(transpose, x, order=(0, x.ndim - 1, *range(1, x.ndim - 1))))
    return node.call(transpose, y, order=(0, *range(2, x.ndim), 1))


@contrib_op("QuantizeLinear")
def _quantize_linear(
    node: OnnxNode, x: Value, scale: Value, zero: Unchecked | None = None, *, axis: int = 1
) -> Value:
    check_type(zero, "y_zero_point", *BYTES, "int16", "uint16")
    return standard(node, "QuantizeLinear", x, scale, zero, axis=axis)


@contrib_op("DequantizeLinear")
def _dequantize_linear(
    node: OnnxNode, x: Unchecked, scale: Value, zero: Unchecked | None = None, *, axis: int = 1
) -> Value:
    check_type(x, "x", *BYTES, "int16", "uint16", "int32")
    check_type(zero, "x_zero_point", x.dtype)
    return standard(node, "DequantizeLinear", x, scale, zero, axis=axis)


def _register_binary(op_type: str, op: Operator) -> None:
    @contrib_op(op_type)
    def convert(
        node: OnnxNode,
        a: Bytes,
        a_scale: Value,
        a_zero: Bytes | None,
        b: Bytes,
        b_scale: Value,
        b_zero: Bytes | None,
        y_scale: Value,
        y_zero: Bytes | None = None,
    ) -> Value:
        check_type(b, "b", a.dtype)
        y = node.call(op, real(node, a, a_scale, a_zero, "a"), real(node, b, b_scale, b_zero, "b"))
        return quantized(node, y, y_scale, y_zero, a.dtype)


_register_binary("QLinearAdd", elementwise.add)
_register_binary("QLinearMul", elementwise.multiply)


@contrib_op("QLinearWhere")
def _where(
    node: OnnxNode,
    condition: Booleans,
    a: Bytes,
    a_scale: Value,
    a_zero: Bytes,
    b: Bytes,
    b_scale: Value,
    b_zero: Bytes,
    y_scale: Value,
    y_zero: Bytes,
) -> Value:
    check_type(b, "b", a.dtype)
    choices = real(node, a, a_scale, a_zero, "a"), real(node, b, b_scale, b_zero, "b")
    y = node.call(elementwise.where, condition, *choices)
    return quantized(node, y, y_scale, y_zero, a.dtype)


@contrib_op("QLinearConcat")
def _concat(node: OnnxNode, y_scale: Value, y_zero: Bytes, *inputs: Unchecked, axis: int) -> Value:
    if not inputs or len(inputs) % 3:
        raise ModelError("after the first two, its inputs must be tensor, scale and zero point")
    parts = []
    for n, (x, scale, zero) in enumerate(zip(inputs[::3], inputs[1::3], inputs[2::3])):
        check_type(x, f"x{n}", y_zero.dtype)
        check_type(scale, f"x{n}_scale", y_scale.dtype)
        is_alike = scale is y_scale and zero is y_zero
        y = real(node, x, scale, zero, f"x{n}")
        parts.append(x if is_alike else quantized(node, y, y_scale, y_zero, x.dtype))
    return node.call(concat, *parts, axis=axis)


@contrib_op("QLinearConv")
def _conv(
    node: OnnxNode,
    x: Bytes,
    x_scale: Value,
    x_zero: Bytes,
    w: Bytes,
    w_scale: Value,
    w_zero: Bytes,
    y_scale: Value,
    y_zero: Bytes,
    bias: Sums | None = None,
    *,
    auto_pad: str = "NOTSET",
    channels_last: int = 0,
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    check_type(x_zero, "x_zero_point", x.dtype)
    check_type(w_zero, "w_zero_point", w.dtype)
    others = (x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, bias)
    window = {"kernel_shape": kernel_shape, "strides": strides, "dilations": dilations}
    options = {"auto_pad": auto_pad, "pads": pads, "group": group, **window}
    return on_images(
        node, x, channels_last, lambda x: standard(node, "QLinearConv", x, *others, **options)
    )


@contrib_op("NhwcMaxPool")
def _max_pool(
    node: OnnxNode,
    x: Bytes,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    window = {"kernel_shape": kernel_shape, "strides": strides, "dilations": dilations}
    options = {"auto_pad": auto_pad, "pads": pads, "ceil_mode": ceil_mode, **window}
    return on_images(node, x, 1, lambda x: standard(node, "MaxPool", x, **options))
