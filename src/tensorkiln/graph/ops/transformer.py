"""What the fused transformer operators need beyond plain attention: masks, positions, sinks."""

import math

import numpy as np

from tensorkiln import te
from tensorkiln.graph.ops.elementwise import mapped, pointwise, size_as
from tensorkiln.graph.ops.reduction import Rows
from tensorkiln.graph.ops.registry import checked, operator, require
from tensorkiln.graph.ops.sizes import Shape, require_rank, require_shape, same, simplest, stretched
from tensorkiln.te import Expr, Tensor
from tensorkiln.te.expr import Size, to_node
from tensorkiln.te.functions import select

_ROTARY_BASE = 10000


@operator
def padding_bias(mask: Tensor, *, scores: Shape, past: Size, fill: float, dtype: str) -> Tensor:
    """What to add to scores of a shape: `fill` for each key that an integer mask hides.

    With one axis it holds each entry's end, and perhaps then each one's start. Otherwise it is
    positive for keys to see: by (entry, key), by (entry, query, key), or by (entry, 1, position,
    key) for the longest text, where the queries follow `past` keys.
    """
    require_rank(mask, "the mask", 1, 4)
    batch, _, queries, keys = scores
    if mask.ndim == 1:
        [count] = mask.shape
        has_starts = Expr(to_node(count == 2 * batch))
        # The third form adds running sums of the lengths, which say nothing new.
        fits = has_starts | (count == batch) | (count == 3 * batch + 2)
        require(fits, "a mask of {0} lengths does not fit a batch of {1}", count, batch)

        def shown(n: Expr, i: Expr, j: Expr) -> Expr:
            start = te.where(has_starts, mask[n + batch], 0)
            return (j < simplest(mask[n])) & (j >= simplest(start))

    elif mask.ndim == 4:
        longest = mask.shape[3]
        require_shape(mask, (batch, 1, longest, longest), "the mask")
        fits = Expr(to_node(keys <= longest)) & (past + queries <= longest)
        require(fits, "the mask is for {0} keys, but there are {1}", longest, keys)

        def shown(n: Expr, i: Expr, j: Expr) -> Expr:
            return mask[n, 0, past + i, j] > 0

    else:
        read = stretched(mask, (batch, *scores[-mask.ndim + 1 :]), "the mask")

        def shown(n: Expr, i: Expr, j: Expr) -> Expr:
            return (read(n, j) if mask.ndim == 2 else read(n, i, j)) > 0

    hidden = Expr(to_node(fill, dtype))
    shape = (batch, 1, queries if mask.ndim > 2 else 1, keys)
    return te.compute(shape, lambda n, h, i, j: select(shown(n, i, j), 0, hidden), "padding")


@operator
def hide_future(scores: Tensor, *, past: Size) -> Tensor:
    """The lowest float for keys after each query, as in ONNX Runtime. The last query sees all."""
    lowest, last = float(np.finfo(scores.dtype).min), scores.shape[2] - 1
    is_square = same(past + scores.shape[2], scores.shape[3])

    def hidden(n: Expr, h: Expr, i: Expr, j: Expr) -> Expr:
        is_later = j > past + i
        return select(is_later if is_square else is_later & (i < last), lowest, scores[n, h, i, j])

    return te.compute(scores.shape, hidden, "causal")


@pointwise
def visible_scores(score: Expr, masked: Expr) -> Expr:
    """Zero for those that a mask hides."""
    return select(masked < score, 0, score)


@operator
def weights_with_sink(scores: Tensor, sink: Tensor) -> Tensor:
    """A softmax whose rows have one more score, their head's `sink`, that no value goes with."""
    require_rank(sink, "the sinks", 0, 1)
    extra, rows = stretched(sink, scores.shape[1:2], "the sinks"), Rows(scores.shape, [3])
    largest = rows.reduce(te.max, scores, "max")
    shift = te.compute(largest.shape, lambda *at: te.maximum(largest(*at), extra(at[1])), "shift")
    powers = te.compute(scores.shape, lambda *at: te.exp(scores(*at) - rows.read(shift, at)), "exp")
    sums = rows.reduce(te.sum, powers, "sum")
    scale = te.compute(
        sums.shape, lambda *at: 1 / (sums(*at) + te.exp(extra(at[1]) - shift(*at))), "scale"
    )
    return te.compute(scores.shape, lambda *at: powers(*at) * rows.read(scale, at), "softmax")


@operator
def count_from(starts: Tensor, *, length: Size) -> Tensor:
    """A row of `length` consecutive positions for each start."""
    return te.compute(
        (*starts.shape, length),
        lambda *at: starts(*at[:-1]).astype("int64") + at[-1].astype("int64"),
        "positions",
    )


@operator
def table_rows(table: Tensor, ids: Tensor) -> Tensor:
    """The rows of a matrix. Unlike in `gather`, a negative index is an error."""
    require_rank(table, "a table", 2, 2)
    message = "index {0} is out of range for a table of {1} rows"

    def read(*at: Expr) -> Expr:
        wanted, count = ids(*at[:-1]).astype("int64"), table.shape[0]
        inside = (wanted >= 0) & (wanted < count)
        return checked(inside, table[simplest(wanted), at[-1]], message, wanted, count)

    return te.compute((*ids.shape, table.shape[1]), read, "rows")


@operator
def rotary_angles(*, first: Size, length: Size, pairs: Size, dtype: str) -> list[Tensor]:
    """GPT-NeoX's cosines and sines by (1, position, pair), for positions from `first`."""

    def angle(n: Expr, i: Expr, k: Expr) -> Expr:
        share = k.astype("float64") / size_as(pairs, "float64")
        return (i + first).astype("float64") * te.exp(share * -math.log(_ROTARY_BASE))

    angles = te.compute((1, length, pairs), angle, "angles")
    cosines = mapped(angles, lambda x: te.cos(x).astype(dtype), "cos")
    return [cosines, mapped(angles, lambda x: te.sin(x).astype(dtype), "sin")]


@operator
def count_ones(mask: Tensor) -> Tensor:
    rows = Rows(mask.shape, [-1], keepdims=False)
    return rows.reduce(te.sum, lambda *at: (mask(*at) == 1).astype(mask.dtype), "ones")
