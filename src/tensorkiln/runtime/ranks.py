"""Outputs whose rank varies from call to call. Only a program that assumes nothing has them."""

from collections.abc import Sequence
from typing import Any

from tensorkiln.runtime.artifact import Artifact

# The name of a last output with the ranks of the others, which have axes of size 1 in front.
# ONNX gives no tensor this name.
RANKS = ""


def has_ranks(artifact: Artifact) -> bool:
    return len(artifact.outputs) > 1 and artifact.outputs[-1].name == RANKS


def at_their_ranks(outputs: Sequence[Any]) -> list[Any]:
    """The outputs before `RANKS`, without the axes in front."""
    *padded, ranks = outputs
    return [x.reshape(x.shape[len(x.shape) - rank :]) for x, rank in zip(padded, ranks.tolist())]
