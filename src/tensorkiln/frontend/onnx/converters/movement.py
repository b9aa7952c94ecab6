"""Operators that move elements without changing them."""

from typing import Literal

from tensorkiln.errors import ModelError
from tensorkiln.frontend.onnx.ranks import squeezed
from tensorkiln.frontend.onnx.registry import REQUIRED, OnnxNode, converts, converts_directly
from tensorkiln.frontend.onnx.values import OnnxValue
from tensorkiln.graph.graph import Value
from tensorkiln.graph.halves import unrounded
from tensorkiln.graph.ops import assemble, gather, views
from tensorkiln.graph.ops.elementwise import cast
from tensorkiln.graph.ops.reshape import reshape, settled_shape, squeeze, unsqueeze
from tensorkiln.graph.ops.sizes import (
    Shape,
    ceildiv,
    is_raw,
    may_assume,
    normalize_axes,
    normalize_axis,
    product,
    proved,
    same,
)
from tensorkiln.te.expr import Expr, Size

_PadMode = Literal["constant", "edge", "reflect", "wrap"]
_BlockOrder = Literal["DCR", "CRD"]

converts_directly("Concat", assemble.concat, keeps_types=True, axis=REQUIRED)
converts_directly("Gather", gather.gather, keeps_types=True, axis=0)
converts_directly("GatherElements", gather.gather_elements, keeps_types=True, axis=0)
converts_directly("Unsqueeze", unsqueeze, keeps_types=True, axes=REQUIRED)


def unreshaped(x: Value) -> Value | None:
    """What `x` is a reshape of, if it is one."""
    call = (unrounded(x) or x).call
    return call.inputs[0] if call and call.op is reshape else None


@converts("Reshape", keeps_types=True)
def _reshape(node: OnnxNode, x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    sizes, copy_zeros = node.sizes(shape, "shape"), not allowzero
    may_be_negative = any(isinstance(size, Expr) and not proved(size >= 0) for size in sizes)
    if not is_raw(*sizes) and (may_assume(*sizes) or not may_be_negative):
        result, source = node.call(reshape, x, shape=sizes, copy_zeros=copy_zeros), unreshaped(x)
        # Where sizes are sums, such as h - 2, the indices of a round trip would not cancel.
        if source and source.ndim == result.ndim and all(map(same, source.shape, result.shape)):
            return node.builder.declared(source, x.dtype)
        return result
    settled = node.builder.requiring(lambda: settled_shape(x.tensor, sizes, copy_zeros))
    return node.call(reshape, x, shape=node.builder.named_shape(settled))


@converts("Flatten", keeps_types=True)
def flatten(node: OnnxNode, x: Value, *, axis: int = 1) -> Value:
    cut = axis if axis == x.ndim else normalize_axis(axis, x.ndim)
    return node.call(reshape, x, shape=(product(x.shape[:cut]), product(x.shape[cut:])))


@converts("Squeeze", keeps_types=True)
def _squeeze(node: OnnxNode, x: Value, *, axes: tuple[int, ...] = ()) -> OnnxValue:
    return node.call(squeeze, x, axes=axes) if axes else squeezed(node.builder, x)


@converts("Squeeze", since=13)
def _squeeze_13(node: OnnxNode, x: Value, axes: Value | None = None) -> OnnxValue:
    if axes is None:
        return squeezed(node.builder, x)
    return node.call(squeeze, x, axes=node.numbers(axes, "axes"))


@converts("Unsqueeze", since=13)
def _unsqueeze_13(node: OnnxNode, x: Value, axes: Value) -> Value:
    return node.call(unsqueeze, x, axes=node.numbers(axes, "axes"))


@converts("Transpose", keeps_types=True)
def _transpose(node: OnnxNode, x: Value, *, perm: tuple[int, ...] | None = None) -> Value:
    return node.call(views.transpose, x, order=tuple(range(x.ndim))[::-1] if perm is None else perm)


@converts("Expand", keeps_types=True)
def _expand(node: OnnxNode, x: Value, shape: Value) -> Value:
    return node.call(views.expand, x, shape=node.sizes(shape, "shape"))


@converts("Tile", keeps_types=True)
def _tile(node: OnnxNode, x: Value, repeats: Value) -> Value:
    return node.call(views.tile, x, repeats=node.sizes(repeats, "repeats"))


@converts("Slice", keeps_types=True)
def _slice_by_attributes(
    node: OnnxNode, x: Value, *, starts: Shape, ends: Shape, axes: tuple[int, ...] = ()
) -> Value:
    axes, steps = axes or tuple(range(len(starts))), (1,) * len(starts)
    return node.call(views.strided_slice, x, starts=starts, ends=ends, axes=axes, steps=steps)


@converts("Slice", since=10)
def _slice(
    node: OnnxNode,
    x: Value,
    starts: Value,
    ends: Value,
    axes: Value | None = None,
    steps: Value | None = None,
) -> Value:
    firsts = node.sizes(starts, "starts")
    return node.call(
        views.strided_slice,
        x,
        starts=firsts,
        ends=node.sizes(ends, "ends"),
        axes=node.numbers(axes, "axes") if axes else tuple(range(len(firsts))),
        steps=node.numbers(steps, "steps") if steps else (1,) * len(firsts),
    )


@converts("Split", keeps_types=True)
def _split(node: OnnxNode, x: Value, *, axis: int = 0, split: Shape = ()) -> tuple[Value, ...]:
    count = len(node.used)
    sizes = split or (x.shape[normalize_axis(axis, x.ndim)] // count,) * count
    if len(sizes) != count:
        raise ModelError(f"there are {len(sizes)} parts, but {count} outputs")
    return node.builder.call_many(views.split, x, axis=axis, sizes=sizes)


@converts("Split", since=13)
def _split_13(
    node: OnnxNode,
    x: Value,
    split: Value | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
) -> tuple[Value, ...]:
    if num_outputs is None:
        return _split(node, x, axis=axis, split=node.sizes(split, "split") if split else ())
    if split or num_outputs != len(node.used):
        raise ModelError("num_outputs must be the number of outputs, and excludes input split")
    whole = x.shape[normalize_axis(axis, x.ndim)]
    each = ceildiv(whole, num_outputs)
    sizes = (*[each] * (num_outputs - 1), whole - each * (num_outputs - 1))
    return _split(node, x, axis=axis, split=sizes)


@converts("Pad", keeps_types=True)
def _pad_by_attributes(
    node: OnnxNode,
    x: Value,
    *,
    pads: tuple[int, ...],
    mode: _PadMode = "constant",
    value: float = 0.0,
) -> Value:
    fill = node.call(cast, node.constant(value, "float32"), dtype=x.dtype)
    return _pad(node, x, node.constant(pads, "int64"), fill, mode=mode)


@converts("Pad", since=11)
def _pad(
    node: OnnxNode,
    x: Value,
    pads: Value,
    fill: Value | None = None,
    axes: Value | None = None,
    *,
    mode: _PadMode = "constant",
) -> Value:
    widths = node.sizes(pads, "pads")
    padded = normalize_axes(node.numbers(axes, "axes") if axes else range(x.ndim), x.ndim)
    if len(widths) != 2 * len(padded):
        raise ModelError(f"input pads must have {2 * len(padded)} entries, but has {len(widths)}")
    starts: dict[int, Size] = dict(zip(padded, widths))
    ends: dict[int, Size] = dict(zip(padded, widths[len(padded) :]))
    before, after = (tuple(side.get(a, 0) for a in range(x.ndim)) for side in (starts, ends))
    if mode != "constant":
        return node.call(assemble.extend, x, before=before, after=after, mode=mode)
    value = fill and node.scalar(fill, "constant_value")
    return node.call(assemble.pad, x, value, before=before, after=after)


@converts("Trilu", keeps_types=True)
def _trilu(node: OnnxNode, x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    return node.call(assemble.triangle, x, k and node.scalar(k, "k"), upper=bool(upper))


@converts("DepthToSpace", keeps_types=True)
def _depth_to_space(
    node: OnnxNode, x: Value, *, blocksize: int, mode: _BlockOrder = "DCR"
) -> Value:
    return node.call(views.depth_to_space, x, block=blocksize, channels_first=mode == "CRD")


@converts("SpaceToDepth", keeps_types=True)
def _space_to_depth(
    node: OnnxNode, x: Value, *, blocksize: int, mode: _BlockOrder = "DCR"
) -> Value:
    return node.call(views.space_to_depth, x, block=blocksize, channels_first=mode == "CRD")


@converts("GatherND", keeps_types=True)
def _gather_nd(node: OnnxNode, x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    if indices.ndim:
        node.static_size(indices.shape[-1], "the last axis of the indices")
    return node.call(gather.gather_nd, x, indices, batch_axes=batch_dims)
