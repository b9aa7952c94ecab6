"""From a subgraph's layers to a network of Neuron's operations."""

import math

from tensorkiln.errors import quoted
from tensorkiln.runtime.delegates.interface import Layer, Operand, Subgraph
from tensorkiln.runtime.delegates.neuron import arithmetic, movement, products, windows
from tensorkiln.runtime.delegates.neuron.builder import NetworkBuilder, Rule
from tensorkiln.runtime.delegates.neuron.network import Network, Settings
from tensorkiln.runtime.delegates.neuron.tensors import (
    TYPES,
    Refusal,
    as_float32,
    require,
    tensor_of,
)

MAX_RANK = 4
WITH_BIAS = {"conv", "conv_transpose", "linear"}
WITH_INT32 = {"add", "subtract", "multiply", "matmul", "custom"}
WITH_MIXED_TYPES = {"quantize", "dequantize", "custom"}


def custom(builder: NetworkBuilder, layer: Layer) -> None:
    operator = layer.attributes["operator"]
    extensions = builder.settings.extensions
    require(operator in extensions, f"no Neuron extension is given for {quoted(operator)}")
    inputs = list(map(builder.read, layer.inputs))
    output = builder.emit(extensions[operator], inputs, tensor_of(layer.output))
    builder.define(layer.output, output)


RULES: dict[str, Rule] = {
    **arithmetic.RULES,
    **movement.RULES,
    **products.RULES,
    **windows.RULES,
    "custom": custom,
}


def refusal(layer: Layer, settings: Settings) -> str | None:
    """Why Neuron cannot run a layer, or None."""
    inputs = tuple(dict.fromkeys(x for x in layer.inputs if x.array is None))
    try:
        translate(Subgraph((layer,), inputs, (layer.output,)), settings)
    except Refusal as reason:
        return str(reason)
    return None


def translate(subgraph: Subgraph, settings: Settings) -> Network:
    for layer in subgraph.layers:
        _check_layer(layer)
    builder = NetworkBuilder(subgraph.inputs, settings)
    for layer in subgraph.layers:
        builder.nodes = layer.nodes
        RULES[layer.kind](builder, layer)
    return builder.network(subgraph.outputs)


def _check_layer(layer: Layer) -> None:
    require(layer.kind in RULES, f"Neuron has no {layer.kind}")
    inputs = layer.inputs
    if layer.kind in WITH_BIAS:
        require(all(x.array is not None for x in inputs[2:]), "Neuron needs a constant bias")
        inputs = inputs[:2]
    operands = (*inputs, layer.output)
    for operand in operands:
        _check_operand(operand)
    families = {"quantised" if x.scales else x.dtype for x in operands}
    require(
        "int32" not in families or layer.kind in WITH_INT32,
        f"Neuron has no {layer.kind} of int32 tensors",
    )
    require(
        len(families) == 1 or layer.kind in WITH_MIXED_TYPES,
        f"Neuron cannot mix {' and '.join(sorted(families))} tensors in one operation",
    )


def _check_operand(operand: Operand) -> None:
    name = f"quantised {operand.dtype}" if operand.scales else operand.dtype
    require(operand.dtype in TYPES, f"Neuron has no {name} tensors")
    if operand.dtype in ("int8", "uint8"):
        require(operand.scales, f"Neuron's {name} tensors need a scale")
    else:
        require(not operand.scales, f"Neuron has no {name} tensors")
    require(len(operand.shape) <= MAX_RANK, f"Neuron's tensors have at most {MAX_RANK} axes")
    require(
        all(0 < as_float32(scale) < math.inf for scale in operand.scales),
        "Neuron's scales are positive and finite",
    )
