"""Rounds the operands of a model's 16-bit products, for tensor cores. Other values stay wide."""

from collections.abc import Mapping, Sequence

from tensorkiln.ir import scalar
from tensorkiln.ir.expr import SPATIAL, Axis, Load
from tensorkiln.ir.rewrite import positions, redirect, with_body
from tensorkiln.ir.tensor import Compute, Tensor, producers_first
from tensorkiln.passes import operands


def round_operands(outputs: Sequence[Tensor], halves: Mapping[str, str]) -> list[Tensor]:
    """`halves` gives the 16-bit type of a node, by its name.

    All the readers of an operand get it rounded, so that it is stored only once.
    """
    if not halves:
        return list(outputs)
    tensors, statics = producers_first(outputs), operands.Statics()
    types: dict[object, str] = {}
    for tensor in tensors:
        statics.note(tensor)
        if isinstance(tensor, Compute) and tensor.origins and tensor.origins[0] in halves:
            types |= dict.fromkeys(_wide_operands(tensor, statics), halves[tensor.origins[0]])
    new: dict[Tensor, Tensor] = {}
    read: dict[Tensor, Tensor] = {}
    for tensor in tensors:
        new[tensor] = tensor
        changed = {x: read[x] for x in tensor.inputs if read[x] is not x}
        if changed and isinstance(tensor, Compute):
            new[tensor] = with_body(tensor, redirect(tensor.body, changed))
        read[tensor] = new[tensor]
        if tensor in types:
            read[tensor] = _converted(_converted(new[tensor], types[tensor]), "float32")
    return [new[output] for output in outputs]


def _wide_operands(tensor: Compute, statics: operands.Statics) -> list[object]:
    """The float32 tensors that a stage multiplies, if it is a product of floats."""
    product = operands.product_of(tensor, statics)
    if product is None or product[0].dtype != "float32":
        return []
    factors = product[1]
    sources = [found.value.source for x in factors if (found := operands.padded(x))]
    quantized = [x for x in factors if operands.quantized(x)]
    # A node that decodes its own weights, such as MatMulNBits, keeps them packed.
    is_packed = any(
        isinstance(x, Load) and isinstance(x.source, Compute) and x.source.origins == tensor.origins
        for x in quantized
    )
    if len(sources) < 2 or len(quantized) == 2 or is_packed:
        return []
    return [source for source, x in zip(sources, factors) if not operands.halved(x)]


def _converted(source: Tensor, dtype: str) -> Compute:
    axes = tuple(Axis(f"i{n}", size, SPATIAL) for n, size in enumerate(source.shape))
    body = scalar.cast(Load(source, (*positions(axes),)), dtype)
    origins = source.origins if isinstance(source, Compute) else ()
    return Compute(f"{source.name}_{dtype}", dtype, source.shape, axes, body, origins)
