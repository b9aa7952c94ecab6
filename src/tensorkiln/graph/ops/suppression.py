"""Non-maximum suppression: keeps the best boxes that do not overlap better ones."""

from collections.abc import Sequence

from tensorkiln import te
from tensorkiln.graph.ops.elementwise import number
from tensorkiln.graph.ops.heap import Heap, comes_after, sort_key
from tensorkiln.graph.ops.procedure import LoopBuilder
from tensorkiln.graph.ops.registry import operator
from tensorkiln.graph.ops.sizes import require_shape, unflatten
from tensorkiln.te import Expr, Tensor
from tensorkiln.te.expr import Size

# The two lower ends of a box, its two upper ends, and its area.
Box = Sequence[Expr]


def _box(given: Sequence[Expr], centred: bool) -> Box:
    pairs = list(zip(given[:2], given[2:]))
    lows = [a - b * 0.5 if centred else te.minimum(a, b) for a, b in pairs]
    highs = [a + b * 0.5 if centred else te.maximum(a, b) for a, b in pairs]
    sides = given[2:] if centred else [high - low for low, high in zip(lows, highs)]
    return [*lows, *highs, sides[0] * sides[1]]


def _overlap(a: Box, b: Box) -> Expr:
    """Intersection over union. It is 0 or NaN, which exceed no limit, if a box is empty."""
    width, height = (
        te.maximum(te.minimum(a[n + 2], b[n + 2]) - te.maximum(a[n], b[n]), 0) for n in range(2)
    )
    shared = width * height
    return shared / (a[4] + b[4] - shared)


@operator
def suppress(
    boxes: Tensor,
    scores: Tensor,
    most_overlap: Tensor,
    least_score: Tensor | None,
    *,
    most: Size,
    centred: bool,
) -> Sequence[Tensor]:
    """For each sample and class, the number of boxes kept, and a row that starts with them.

    A box is two opposite corners, or if `centred` its centre and its sides.
    """
    batch, classes, length = scores.shape
    require_shape(boxes, (batch, length, 4), "the boxes")
    inputs = [boxes, scores, most_overlap, *filter(None, [least_score])]
    results = [((batch, classes), "int64"), ((batch, classes, most), "int64")]
    loops = LoopBuilder("suppress", inputs, results)
    (corners, rated, limit, *floor), (counts, chosen) = loops.inputs, loops.results
    loops.require((limit.value >= 0) & (limit.value <= 1), "iou_threshold must be from 0 to 1")
    with loops.range(batch * classes, parallel=True) as task:
        row = unflatten(task, (batch, classes))
        # Only as many candidates are ever put in order as it takes to fill the row.
        heap = Heap(loops, length, sort_key(rated[0, 0, 0]).dtype, lambda a, b: comes_after(b, a))
        left, count = loops.variable(0), loops.variable(0)
        with loops.range(length) as i:
            score = rated[*row, i]
            with loops.when(score > floor[0].value if floor else True):
                heap[left.value] = sort_key(score, descending=True), i
                left.value += 1
        heap.heapify(loops.let(left.value))
        kept = loops.scratch((5, most), boxes.dtype)
        with loops.repeat_while((left.value > 0) & (count.value < most)):
            _, position = heap.pop(left.value)
            left.value -= 1
            given = [corners[row[0], position, n] for n in range(4)]
            box = [loops.let(value) for value in _box(given, centred)]
            other, overlap = loops.variable(0), loops.variable(number(0, boxes))
            is_clear = ~(overlap.value > limit.value)
            with loops.repeat_while((other.value < count.value) & is_clear):
                overlap.value = _overlap(box, [kept[n, other.value] for n in range(5)])
                other.value += 1
            with loops.when(is_clear):
                for n, value in enumerate(box):
                    kept[n, count.value] = value
                chosen[*row, count.value] = position
                count.value += 1
        counts[row] = count.value
    return loops.finish()


@operator
def list_kept(counts: Tensor, chosen: Tensor, *, total: Size) -> Tensor:
    """The sample, class and position of each box that `suppress` kept."""
    loops = LoopBuilder("list_kept", [counts, chosen], [((total, 3), "int64")])
    (lengths, positions), [target] = loops.inputs, loops.results
    line = loops.variable(0)
    with loops.each(counts.shape) as row, loops.range(lengths[row]) as i:
        for column, value in enumerate((*row, positions[*row, i])):
            target[line.value, column] = value
        line.value += 1
    return loops.finish()[0]
