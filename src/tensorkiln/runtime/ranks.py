"""Outputs whose rank varies from call to call. Only a program that assumes nothing has them."""

from collections.abc import Sequence
from typing import Any

from tensorkiln.runtime.artifact import Artifact, TensorInfo

# The name of a last output with the ranks of the others, which have axes of size 1 in front.
# ONNX gives no tensor this name.
RANKS = ""


def has_ranks(artifact: Artifact) -> bool:
    return len(artifact.outputs) > 1 and artifact.outputs[-1].name == RANKS


def without_ranks(artifact: Artifact) -> tuple[TensorInfo, ...]:
    """The outputs that a caller gets."""
    return artifact.outputs[:-1] if has_ranks(artifact) else artifact.outputs


def at_their_ranks(outputs: Sequence[Any]) -> list[Any]:
    """The outputs before `RANKS`, each with as many axes of 1 in front as its rank needs."""
    *padded, ranks = outputs
    return [x.reshape(with_rank(x.shape, rank)) for x, rank in zip(padded, ranks.tolist())]


def with_rank(shape: Sequence[int], rank: int) -> tuple[int, ...]:
    """The last `rank` sizes, after putting 1s in front."""
    return (*[1] * rank, *shape)[len(shape) :]
