"""TfIdfVectorizer, on integers."""

import collections

import numpy as np

from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.frontend.onnx.registry import Ints, OnnxNode, choose, converts
from tensorkiln.graph.graph import Value
from tensorkiln.graph.ops import ngrams
from tensorkiln.graph.ops.assemble import concat
from tensorkiln.ir.dtypes import Array

_LARGEST_TABLE = 2**26


def _grams_by_length(pool: Ints, starts: Ints) -> list[Array]:
    found = []
    for n, (start, end) in enumerate(zip(starts, (*starts[1:], len(pool))), 1):
        if not 0 <= start <= end <= len(pool) or (end - start) % n:
            raise ModelError(f"ngram_counts does not cut the pool into whole {n}-grams")
        found.append(np.array(pool[start:end], np.int64).reshape(-1, n))
    return found


def _sources(results: list[int], width: int) -> Array:
    """For each result, the n-grams that count towards it."""
    grams = collections.defaultdict(list)
    for gram, result in enumerate(results):
        grams[result].append(gram)
    depth = max(map(len, grams.values()), default=0)
    if width * max(depth, 1) > _LARGEST_TABLE:
        raise UnsupportedError(f"ngram_indexes needs a table of over {_LARGEST_TABLE} entries")
    table = np.full((width, depth), -1, np.int64)
    for result, own in grams.items():
        table[result, : len(own)] = own
    return table


@converts("TfIdfVectorizer")
def _tf_idf_vectorizer(
    node: OnnxNode,
    x: Value,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: Ints,
    ngram_indexes: Ints,
    pool_int64s: Ints = (),
    weights: tuple[float, ...] = (),
) -> Value:
    is_weighted = choose("mode", mode, {"TF": False, "IDF": True, "TFIDF": True})
    if not 1 <= min_gram_length <= min(max_gram_length, len(ngram_counts)) or max_skip_count < 0:
        raise ModelError("the n-grams' lengths must be in order and in the pool, and skips from 0")
    pools = _grams_by_length(pool_int64s, ngram_counts)
    total = sum(map(len, pools))
    if len(ngram_indexes) != total or len(weights) not in (0, total):
        raise ModelError(f"ngram_indexes and weights need an entry for each of {total} n-grams")
    if min(ngram_indexes, default=-1) < 0:
        raise ModelError("ngram_indexes must have entries, and none may be negative")
    wanted = pools[min_gram_length - 1 : max_gram_length]
    first = sum(map(len, pools[: min_gram_length - 1]))
    results = list(ngram_indexes[first : first + sum(map(len, wanted))])
    sources = _sources(results, max(ngram_indexes) + 1)
    factors = np.ones(len(sources), np.float32)
    if weights and is_weighted:
        factors[list(ngram_indexes)] = weights
    constant = node.builder.constant
    counts = [node.call(ngrams.count_ngrams, x, constant(p), skips=max_skip_count) for p in wanted]
    return node.call(
        ngrams.weigh_ngrams,
        node.call(concat, *counts, axis=-1),
        constant(sources),
        constant(factors),
        once=mode == "IDF",
    )
