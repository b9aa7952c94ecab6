"""Operators that read images at positions that data gives."""

from typing import Any, Literal

from tensorkiln.errors import ModelError
from tensorkiln.frontend.onnx.converters.windows import conv_geometry
from tensorkiln.frontend.onnx.registry import Ints, OnnxNode, choose, converts, forwards_attributes
from tensorkiln.graph.graph import Value
from tensorkiln.graph.ops import regions, sampling
from tensorkiln.graph.ops.elementwise import cast
from tensorkiln.graph.ops.sizes import agree


@converts("GridSample", since=20)
def _grid_sample(
    node: OnnxNode,
    x: Value,
    grid: Value,
    *,
    align_corners: int = 0,
    mode: Literal["nearest", "linear", "cubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Value:
    return node.call(
        sampling.grid_sample,
        x,
        node.call(cast, grid, dtype="float64") if x.dtype == "float64" else grid,
        mode=mode,
        padding=padding_mode,
        align_corners=bool(align_corners),
    )


@converts("GridSample")
@forwards_attributes(_grid_sample)
def _grid_sample_16(
    node: OnnxNode, x: Value, grid: Value, *, mode: str = "bilinear", **others: Any
) -> Value:
    renamed = {"nearest": "nearest", "bilinear": "linear", "bicubic": "cubic"}
    others["mode"] = choose("mode", mode, renamed)
    return _grid_sample(node, x, grid, **others)


# ONNX's body chooses a rank by the values of `size`, so it could not be saved.
@converts("AffineGrid", since=20)
def _affine_grid(node: OnnxNode, theta: Value, size: Value, *, align_corners: int = 0) -> Value:
    shape = node.sizes(size, "size")
    if len(shape) not in (4, 5):
        raise ModelError(f"input size must have 4 or 5 entries, but has {len(shape)}")
    sizes = node.builder.named_shape(shape[2:])
    grid = node.call(sampling.affine_grid, theta, sizes=sizes, align_corners=bool(align_corners))
    node.builder.requiring(lambda: agree(grid.shape[0], shape[0], "the batch sizes"))
    return grid


@converts("DeformConv")
@forwards_attributes(conv_geometry)
def _deform_conv(
    node: OnnxNode,
    x: Value,
    weights: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    offset_group: int = 1,
    **window: Any,
) -> Value:
    geometry = conv_geometry(weights, **window) | {"offset_groups": offset_group}
    return node.call(sampling.deform_conv, x, weights, offsets, bias, mask, **geometry)


@converts("RoiAlign")
def _roi_align(
    node: OnnxNode,
    x: Value,
    boxes: Value,
    images: Value,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Value:
    shifts = {"half_pixel": node.opset >= 16, "output_half_pixel": False}
    return node.call(
        regions.roi_align,
        x,
        boxes,
        images,
        bins=(output_height, output_width),
        samples=sampling_ratio,
        scale=spatial_scale,
        half_pixel=choose("coordinate_transformation_mode", coordinate_transformation_mode, shifts),
        largest=choose("mode", mode, {"avg": False, "max": True}),
    )


@converts("MaxRoiPool")
def _max_roi_pool(
    node: OnnxNode, x: Value, boxes: Value, *, pooled_shape: Ints, spatial_scale: float = 1.0
) -> Value:
    return node.call(regions.max_roi_pool, x, boxes, bins=pooled_shape, scale=spatial_scale)
