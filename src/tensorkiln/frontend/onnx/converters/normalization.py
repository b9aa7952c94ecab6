"""Softmax and the normalisations."""

from typing import Literal

from tensorkiln.frontend.onnx.converters.movement import flatten, unreshaped
from tensorkiln.frontend.onnx.package import protos
from tensorkiln.frontend.onnx.registry import (
    REQUIRED,
    OnnxNode,
    check_choice,
    converts,
    converts_directly,
)
from tensorkiln.frontend.onnx.tensors import element_type
from tensorkiln.graph.graph import Value
from tensorkiln.graph.ops import normalization as ops
from tensorkiln.graph.ops.elementwise import cast
from tensorkiln.graph.ops.registry import Operator
from tensorkiln.graph.ops.reshape import reshape
from tensorkiln.graph.ops.sizes import normalize_axis, same
from tensorkiln.ir import dtypes


def _register_softmax(op_type: str, op: Operator) -> None:
    @converts(op_type)
    def over_trailing_axes(node: OnnxNode, x: Value, *, axis: int = 1) -> Value:
        return node.call(op, x, axes=tuple(range(normalize_axis(axis, x.ndim), x.ndim)))

    @converts(op_type, since=13)
    def over_one_axis(node: OnnxNode, x: Value, *, axis: int = -1) -> Value:
        return node.call(op, x, axes=(axis,))


_register_softmax("Softmax", ops.softmax)
_register_softmax("LogSoftmax", ops.log_softmax)
converts_directly("Hardmax", ops.hardmax, since=13, axis=-1)
converts_directly("LRN", ops.local_response_norm, size=REQUIRED, alpha=1e-4, beta=0.75, bias=1.0)


@converts("Hardmax")
def _hardmax(node: OnnxNode, x: Value, *, axis: int = 1) -> Value:
    rows = flatten(node, x, axis=normalize_axis(axis, x.ndim))
    return node.call(reshape, node.call(ops.hardmax, rows, axis=1), shape=x.shape)


def at_least(dtype: str, precision: int, attribute: str) -> str:
    """The float type that an attribute names, unless `dtype` is wider."""
    if precision in (protos.TensorProto.FLOAT16, protos.TensorProto.BFLOAT16):
        return dtype
    named = element_type(precision, f"attribute {attribute}")
    check_choice(attribute, named, dtypes.FLOATS)
    return max(dtype, named, key=dtypes.bits)


def stashed(node: OnnxNode, x: Value, stash_type: int) -> Value:
    """`x` in the type in which its statistics are computed."""
    return node.call(cast, x, dtype=at_least(x.dtype, stash_type, "stash_type"))


@converts("LayerNormalization")
def _layer_norm(
    node: OnnxNode,
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Value]:
    wide = stashed(node, x, stash_type)
    results = node.builder.call_many(ops.layer_norm, wide, scale, bias, axis=axis, epsilon=epsilon)
    stash = element_type(stash_type, "attribute stash_type")
    return [node.call(cast, y, dtype=dtype) for y, dtype in zip(results, (x.dtype, stash, stash))]


@converts("RMSNormalization")
def _rms_norm(
    node: OnnxNode,
    x: Value,
    scale: Value,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    wide = stashed(node, x, stash_type)
    return node.call(ops.rms_norm, wide, scale, axis=axis, epsilon=epsilon)


@converts("BatchNormalization")
def _batch_norm(
    node: OnnxNode,
    x: Value,
    *parameters: Value,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> list[Value]:
    """Old opsets ask for training by having more outputs. Engines disagree about the fifth."""
    shapes = [parameter.shape for parameter in parameters]
    channels = node.call(reshape, x, shape=(*x.shape, 1)) if x.ndim == 1 else x
    if not spatial:
        channels = flatten(node, channels)
        parameters = tuple(node.call(reshape, p, shape=channels.shape[1:]) for p in parameters)
    scale, bias, *statistics = parameters
    others = []
    if training_mode or (node.opset < 14 and len(node.used) > 1):
        current = node.builder.call_many(ops.channel_moments, channels)
        pairs = zip(statistics, current)
        others = [node.call(ops.moving_average, *pair, momentum=momentum) for pair in pairs]
        others = [node.call(reshape, y, shape=shapes[2]) for y in (*others, current[0])]
        statistics = list(current)
    result = node.call(ops.batch_norm, channels, scale, bias, *statistics, epsilon=epsilon)
    return [node.call(reshape, result, shape=x.shape), *others]


@converts("InstanceNormalization")
def _instance_norm(
    node: OnnxNode, x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5
) -> Value:
    if (image := _before_grouping(x)) is None:
        return node.call(ops.instance_norm, x, scale, bias, epsilon=epsilon)
    normal = node.call(
        ops.group_norm, image, scale, bias, groups=x.shape[1], epsilon=epsilon, per_group=True
    )
    return node.call(reshape, normal, shape=x.shape)


def _before_grouping(x: Value) -> Value | None:
    """The image, if `x` is one reshaped to (batch, group, -1), as PyTorch exports a group norm.

    Along that merged axis, a channels-last image could be read only one element at a time.
    """
    image = unreshaped(x)
    if image is None or min(image.ndim, x.ndim) < 3 or not same(image.shape[0], x.shape[0]):
        return None
    channels, groups = image.shape[1], x.shape[1]
    is_fixed = isinstance(channels, int) and isinstance(groups, int)
    return image if is_fixed and groups > 0 and channels % groups == 0 else None


@converts("GroupNormalization")
def _group_norm(
    node: OnnxNode,
    x: Value,
    scale: Value,
    bias: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    result = node.call(
        ops.group_norm,
        stashed(node, x, stash_type),
        scale,
        bias,
        groups=num_groups,
        epsilon=epsilon,
        per_group=node.opset < 21,
    )
    return node.call(cast, result, dtype=x.dtype)


@converts("MeanVarianceNormalization")
def _mean_variance_norm(
    node: OnnxNode, x: Value, *, axes: tuple[int, ...] = (0, 2, 3), epsilon: float = 1e-9
) -> Value:
    return node.call(ops.mean_variance_norm, x, axes=axes or tuple(range(x.ndim)), epsilon=epsilon)


@converts("LpNormalization")
def _lp_normalization(node: OnnxNode, x: Value, *, axis: int = -1, p: Literal[1, 2] = 2) -> Value:
    return node.call(ops.lp_normalize, x, p=p, axis=axis)
