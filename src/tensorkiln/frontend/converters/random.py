"""Operators that draw random numbers."""

import numpy as np

from tensorkiln.errors import UnsupportedError
from tensorkiln.frontend.registry import Node, converts
from tensorkiln.graph.graph import Value
from tensorkiln.ops import creation


@converts("Dropout")
def _dropout(
    node: Node,
    x: Value,
    rate: Value | None = None,
    training_mode: Value | None = None,
    *,
    ratio: float = 0.5,
    seed: int = 0,
) -> tuple[Value, Value]:
    """In inference nothing is dropped, whatever the ratio and the seed."""
    training = training_mode and node.number(training_mode, "training_mode")
    if training and (rate is None or node.number(rate, "ratio")):
        raise UnsupportedError("training mode is not supported; export the model for inference")
    return x, node.call(creation.full, node.builder.constant(np.array(True)), shape=x.shape)
