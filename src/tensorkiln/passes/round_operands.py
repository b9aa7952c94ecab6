"""Rounds the operands of a model's 16-bit products, for tensor cores. Other values stay wide."""

from collections.abc import Mapping, Sequence

from tensorkiln.ir.expr import Load
from tensorkiln.ir.rewrite import redirect, with_body
from tensorkiln.ir.tensor import Compute, Tensor, producers_first
from tensorkiln.passes import operands
from tensorkiln.passes.normalize import converted


def round_operands(outputs: Sequence[Tensor], halves: Mapping[str, str]) -> list[Tensor]:
    """`halves` gives the 16-bit type of a node, by its name.

    All the readers of an operand get it rounded, so that it is stored only once.
    """
    if not halves:
        return list(outputs)
    tensors, constants = producers_first(outputs), operands.ConstantTensors()
    types: dict[object, str] = {}
    for tensor in tensors:
        if isinstance(tensor, Compute):
            constants.note(tensor)
            if tensor.origins and (dtype := halves.get(tensor.origins[0])):
                types |= dict.fromkeys(_wide_operands(tensor, constants), dtype)
    new: dict[Tensor, Tensor] = {}
    read: dict[Tensor, Tensor] = {}
    for tensor in tensors:
        new[tensor] = tensor
        changed = {x: read[x] for x in tensor.inputs if read[x] is not x}
        if changed and isinstance(tensor, Compute):
            new[tensor] = with_body(tensor, redirect(tensor.body, changed))
        read[tensor] = new[tensor]
        if tensor in types:
            origins = tensor.origins if isinstance(tensor, Compute) else ()
            for dtype in (types[tensor], "float32"):
                source = read[tensor]
                read[tensor] = converted(source, dtype, f"{source.name}_{dtype}", origins)
    return [new[output] for output in outputs]


def _wide_operands(tensor: Compute, constants: operands.ConstantTensors) -> list[object]:
    """The float32 tensors that a stage multiplies, if it is a product of floats."""
    product = operands.product_of(tensor, constants)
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
    return [source for source, x in zip(sources, factors) if not operands.half_precision(x)]
