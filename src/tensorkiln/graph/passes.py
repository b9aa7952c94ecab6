"""Graph-level rewrites, which depend on the identity of operators."""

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
    uses = graph.uses()
    folded: dict[Value, Value] = {}
    for value in uses:
        norm = value.call
        if norm is None or norm.op is not batch_norm or (x := norm.inputs[0]) is None:
            continue
        # Scaled weights would no longer fit in 16 bits.
        is_wide = graph.halves.keys().isdisjoint(norm.origins)
        if uses[x] == 1 and is_wide and (product := _folded(norm, folded.get(x, x).call)):
            folded[value] = dataclasses.replace(value, call=product)
    return graph.replacing(folded) if folded else graph


def _folded(norm: Call, product: Call | None) -> Call | None:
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
