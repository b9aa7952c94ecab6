"""Graph-level rewrites, which depend on the identity of operators."""

import collections
import dataclasses

import numpy as np

from tensorkiln.graph.builder import Builder
from tensorkiln.graph.graph import Call, Graph, Value
from tensorkiln.graph.ops.convolution import conv, conv_transpose
from tensorkiln.graph.ops.matmul import gemm
from tensorkiln.graph.ops.normalization import batch_norm
from tensorkiln.ir.dtypes import Array


def fold_batch_norms(graph: Graph) -> Graph:
    """Move each batch normalisation into the weights of the product that only it reads."""
    calls = graph.calls()
    readers = collections.Counter(value for call in calls for value in call.inputs)
    readers.update(graph.ends())
    # The call that now computes what an old one did. Shapes and types stay as they are.
    successors: dict[Call, Call] = {}
    renewed: dict[Value, Value] = {}

    def current(value: Value) -> Value:
        if value.call not in successors:
            return value
        if value not in renewed:
            renewed[value] = dataclasses.replace(value, call=successors[value.call])
        return renewed[value]

    for call in calls:
        inputs = tuple(value and current(value) for value in call.inputs)
        new = call if inputs == call.inputs else dataclasses.replace(call, inputs=inputs)
        # Scaled weights would no longer fit in 16 bits.
        is_wide = graph.halves.keys().isdisjoint(call.origins)
        if call.op is batch_norm and readers[call.inputs[0]] == 1 and is_wide:
            new = _folded(new) or new
        if new is not call:
            successors[call] = new
    outputs = {name: current(value) for name, value in graph.outputs.items()}
    definitions = tuple(
        dataclasses.replace(x, source=x.source and current(x.source)) for x in graph.definitions
    )
    return dataclasses.replace(graph, outputs=outputs, definitions=definitions)


def _folded(norm: Call) -> Call | None:
    product = norm.inputs[0].call if norm.inputs[0] else None
    if product is None or product.op not in (conv, conv_transpose, gemm):
        return None
    x, *parameters = product.inputs
    if x is None or (product.op is gemm and x.ndim != 2):
        return None
    arrays = [value.array for value in (*norm.inputs[1:], *parameters) if value]
    constants = [array for array in arrays if array is not None]
    if len(constants) < len(arrays):
        return None
    scale, shift, mean, variance = (array.astype(np.float64) for array in constants[:4])
    weights, *bias = constants[4:]
    attributes = product.attributes
    beta = attributes.get("beta", 1.0)
    with np.errstate(all="ignore"):
        gain = scale / np.sqrt(variance + norm.attributes["epsilon"])
        offset = (beta * bias[0].astype(np.float64) if bias and beta else 0) - mean
        scaled = _scale_filters(product, weights, gain.astype(weights.dtype))
        shifted = (offset * gain + shift).astype(weights.dtype)
    # An infinity in the weights would meet the zeros of the padding and make NaN.
    if not (np.isfinite(scaled).all() and np.isfinite(shifted).all()):
        return None
    builder = Builder()
    return Call(
        product.op,
        (x, builder.constant(scaled, "weights"), builder.constant(shifted, "bias")),
        attributes | {"beta": 1.0} if product.op is gemm else attributes,
        product.origins + norm.origins,
    )


def _scale_filters(product: Call, weights: Array, gain: Array) -> Array:
    """Weights that multiply each output channel by its gain."""
    if product.op is conv_transpose:
        groups = product.attributes["groups"]
        factors = np.repeat(gain.reshape(groups, weights.shape[1]), len(weights) // groups, axis=0)
    elif product.op is gemm and not product.attributes["transpose_b"]:
        factors = gain[np.newaxis]
    else:
        factors = gain
    return np.asarray(
        weights * factors.reshape(factors.shape + (1,) * (weights.ndim - factors.ndim))
    )
