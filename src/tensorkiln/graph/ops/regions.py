"""Pools over boxes that data gives, on (batch, channel, row, column) images."""

import functools

from tensorkiln import te
from tensorkiln.errors import ModelError
from tensorkiln.graph.ops.elementwise import size_as
from tensorkiln.graph.ops.registry import checked, operator
from tensorkiln.graph.ops.sampling import as_integer, corners, pixel
from tensorkiln.graph.ops.sizes import all_of, require_rank, require_shape, simplest
from tensorkiln.te import Expr, Tensor
from tensorkiln.te.expr import Size
from tensorkiln.te.functions import select

# Along one side of one bin. It keeps an absurd box from running for ever.
MOST_SAMPLES = 2**12


def _check_inputs(x: Tensor, boxes: Tensor, width: int, bins: tuple[int, ...]) -> None:
    require_rank(x, "the input", 4, 4)
    require_rank(boxes, "the boxes", 2, 2)
    require_shape(boxes, (boxes.shape[0], width), "the boxes")
    if len(bins) != 2 or min(bins) < 1:
        raise ModelError(f"the output needs a positive height and width, but has {list(bins)}")


def _image_of_each(x: Tensor, numbers: Tensor) -> Tensor:
    def image(r: Expr) -> Expr:
        exists = (numbers[r] >= 0) & (numbers[r] < x.shape[0])
        message = "the batch index of box {0} is out of range for a batch of {1}"
        return checked(exists, numbers[r].astype("int64"), message, r, x.shape[0])

    return te.compute(numbers.shape, image, "images")


@operator
def roi_align(
    x: Tensor,
    boxes: Tensor,
    images: Tensor,
    *,
    bins: tuple[int, int],
    samples: int,
    scale: float,
    half_pixel: bool,
    largest: bool,
) -> Tensor:
    """A box is (left, top, right, bottom). With no `samples`, a bin has about one for each pixel.

    `largest` takes the largest weighted corner of any sample, as ONNX's tests do.
    """
    _check_inputs(x, boxes, 4, bins)
    require_shape(images, boxes.shape[:1], "the batch indices")
    if not 0 <= samples <= MOST_SAMPLES:
        raise ModelError(f"the sampling ratio must be from 0 to {MOST_SAMPLES}, but is {samples}")
    images, sizes = _image_of_each(x, images), x.shape[2:]

    def start(r: Expr, axis: int) -> Expr:
        return boxes[r, 1 - axis] * scale - (0.5 if half_pixel else 0.0)

    def bin_size(r: Expr, axis: int) -> Expr:
        # Scaling the difference rounds once, whether or not a multiply-add is contracted.
        length = (boxes[r, 3 - axis] - boxes[r, 1 - axis]) * scale
        return (length if half_pixel else te.maximum(length, 1)) / bins[axis]

    def adaptive(axis: int, r: Expr) -> Expr:
        count = te.maximum(te.ceil(bin_size(r, axis)), 0)
        message = f"box {{0}} is NaN, or has over {MOST_SAMPLES} pixels along one bin"
        return checked(count <= MOST_SAMPLES, count.astype("int64"), message, r)

    found = [te.compute(images.shape, functools.partial(adaptive, a), "samples") for a in (0, 1)]

    def pool(r: Expr, c: Expr, *at: Expr) -> Expr:
        counts: list[Size] = [samples or simplest(each[r]) for each in found]
        taps = [te.reduce_axis(count) for count in counts]
        point = [
            start(r, a)
            + (i * bin_size(r, a) + (size_as(tap, x.dtype) + 0.5) * bin_size(r, a) / count)
            for a, (i, tap, count) in enumerate(zip(at, taps, counts))
        ]
        is_near = all_of(~((p < -1) | (p > size)) for p, size in zip(point, sizes))
        terms = corners(
            lambda places: pixel(x, images[r], c, places),
            [te.clip(p, 0, size_as(size - 1, x.dtype)) for p, size in zip(point, sizes)],
        )
        total = size_as(counts[0] * counts[1], x.dtype)
        if largest:
            top = te.max(select(is_near, functools.reduce(te.maximum, terms), 0), taps)
            return select(total > 0, top, 0)
        return te.sum(select(is_near, sum(terms[1:], terms[0]), 0), taps) / te.maximum(total, 1)

    return te.compute((boxes.shape[0], x.shape[1], *bins), pool, "roi_align")


@operator
def max_roi_pool(x: Tensor, boxes: Tensor, *, bins: tuple[int, ...], scale: float) -> Tensor:
    """A box is (image, left, top, right, bottom), ends included. An empty bin gives 0."""
    _check_inputs(x, boxes, 5, bins)
    images = _image_of_each(x, te.compute(boxes.shape[:1], lambda r: te.trunc(boxes[r, 0])))

    def nearest(value: Expr) -> Expr:
        towards_zero = te.trunc(value)
        return towards_zero + te.trunc((value - towards_zero) * 2)

    def edge(axis: int, r: Expr, i: Expr, is_end: Expr) -> Expr:
        first, last = (nearest(boxes[r, k - axis] * scale) for k in (2, 4))
        offset = te.maximum(last - first + 1, 1) / bins[axis] * (i + is_end)
        place = first + select(is_end == 1, te.ceil(offset), te.floor(offset))
        return as_integer(te.clip(place, 0, size_as(x.shape[2 + axis], x.dtype)))

    edges = [
        te.compute((boxes.shape[0], count, 2), functools.partial(edge, axis), "edges")
        for axis, count in enumerate(bins)
    ]

    def pool(r: Expr, c: Expr, *at: Expr) -> Expr:
        spans = [(each[r, i, 0], each[r, i, 1]) for each, i in zip(edges, at)]
        taps = [te.reduce_axis(span) for span in spans]
        top = te.max(pixel(x, images[r], c, taps), taps)
        return select(all_of(low < high for low, high in spans), top, 0)

    return te.compute((boxes.shape[0], x.shape[1], *bins), pool, "max_roi_pool")
