"""Counts of n-grams in rows of integers."""

from tensorkiln import te
from tensorkiln.graph.ops.registry import operator
from tensorkiln.graph.ops.sizes import all_of, require_rank, smaller
from tensorkiln.te import Expr, Tensor
from tensorkiln.te.functions import select


@operator
def count_ngrams(x: Tensor, grams: Tensor, *, skips: int) -> Tensor:
    """How often each row of `grams` occurs along the last axis, with even gaps of up to `skips`."""
    require_rank(x, "the input", 1, 2)
    length, n = x.shape[-1], grams.node.shape[1].low

    def count(*at: Expr) -> Expr:
        gap, start = (
            te.reduce_axis(smaller(skips, length) + 1 if n > 1 else 1),
            te.reduce_axis(length),
        )
        places = [start + k * (gap + 1) for k in range(n)]
        matches = all_of(x(*at[:-1], i) == grams[at[-1], k] for k, i in enumerate(places))
        return te.sum(te.where(places[-1] < length, matches, False), [gap, start])

    return te.compute((*x.shape[:-1], grams.shape[0]), count, "ngrams")


@operator
def weigh_ngrams(counts: Tensor, sources: Tensor, weights: Tensor, *, once: bool) -> Tensor:
    """Each row of `sources` lists the n-grams of one result, and is filled up with -1."""

    def weigh(*at: Expr) -> Expr:
        k = te.reduce_axis(sources.shape[1])
        gram = sources[at[-1], k]
        count = te.sum(te.where(gram >= 0, counts(*at[:-1], gram), 0), k)
        return (select(count > 0, 1, 0) if once else count).astype("float32") * weights[at[-1]]

    return te.compute((*counts.shape[:-1], sources.shape[0]), weigh, "weighted")
