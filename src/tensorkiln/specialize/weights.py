"""The one store of a model's packed weights, which all its programs share by content."""

import dataclasses
import weakref
from collections import defaultdict
from collections.abc import Hashable

import numpy as np

from tensorkiln.runtime.artifact import Array, Artifact, WeightSpan, aligned_buffer

# Weights are looked up by so many of their words, and only then compared whole.
_SAMPLED_WORDS = 256


def _words(block: Array, span: WeightSpan) -> Array:
    return block[span.offset : span.offset + span.size].view(np.int64)


def _sample(words: Array) -> Hashable:
    return words.size, words[:: words.size // _SAMPLED_WORDS + 1].tobytes()


class WeightStore:
    """It only knows of the blocks: each lives for as long as some program reads it."""

    def __init__(self) -> None:
        self._blocks: list[tuple[weakref.ref[Array], list[WeightSpan]]] = []

    def add(self, artifact: Artifact) -> Artifact:
        """The same program. If it is relocatable, it keeps only the weights that are new here."""
        if artifact.is_relocatable and not artifact.borrowed:
            artifact = self._shared(artifact)
        own = [span for span in artifact.weight_spans if span.block == 0]
        alive = [entry for entry in self._blocks if entry[0]() is not None]
        self._blocks = [*alive, (weakref.ref(artifact.weights), own)]
        return artifact

    def _shared(self, artifact: Artifact) -> Artifact:
        stored: dict[Hashable, list[tuple[Array, WeightSpan]]] = defaultdict(list)
        for reference, spans in self._blocks:
            if (block := reference()) is not None:
                for span in spans:
                    stored[_sample(_words(block, span))].append((block, span))
        borrowed: dict[int, Array] = {}
        spans, new, end = [], [], 0
        for span in artifact.weight_spans:
            words = _words(artifact.weights, span)
            for block, equal in stored[_sample(words)]:
                if np.array_equal(_words(block, equal), words):
                    borrowed[id(block)] = block
                    spans.append(equal._replace(block=1 + list(borrowed).index(id(block))))
                    break
            else:
                spans.append(WeightSpan(0, end, span.size))
                new.append((spans[-1], words))
                end += span.size
        if not borrowed:
            return artifact
        weights = aligned_buffer(end)
        for span, words in new:
            _words(weights, span)[:] = words
        return dataclasses.replace(
            artifact, weights=weights, weight_spans=tuple(spans), borrowed=(*borrowed.values(),)
        )
