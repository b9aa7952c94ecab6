"""Outputs whose rank depends on data. Only a variant that is compiled during a call has them."""

from collections.abc import Sequence
from typing import Any

# The name of a last output with the ranks of the others, which have axes of size 1 in front.
# ONNX gives no tensor this name.
RANKS = ""


def at_their_ranks(outputs: Sequence[Any]) -> list[Any]:
    """The outputs before `RANKS`, without the axes in front."""
    *padded, ranks = outputs
    return [x.reshape(x.shape[len(x.shape) - rank :]) for x, rank in zip(padded, ranks.tolist())]
