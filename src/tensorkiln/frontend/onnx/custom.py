"""Nodes of operators that extensions define. A definition's parameters are its schema."""

import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from tensorkiln.errors import ModelError, UnsupportedError, quoted
from tensorkiln.frontend.onnx.package import protos
from tensorkiln.frontend.onnx.schemas import decode
from tensorkiln.frontend.onnx.tensors import ModelFile
from tensorkiln.graph.builder import Builder
from tensorkiln.graph.graph import Value
from tensorkiln.graph.ops.custom import custom
from tensorkiln.runtime.extensions import find_operator

_Parameter = inspect.Parameter


def convert_custom(
    node: protos.NodeProto, inputs: Sequence[Value | None], builder: Builder, file: ModelFile
) -> Sequence[Value]:
    file.source.is_cacheable = False  # the cache's key cannot cover an extension's code
    definition = find_operator(node.domain, node.op_type)
    assert definition is not None
    attributes = _attributes(node, file)
    results = builder.call_many(
        custom,
        *_bound_inputs(definition, [x and builder.rounded(x) for x in inputs], attributes),
        domain=node.domain,
        name=node.op_type,
        attributes=tuple(sorted(attributes.items())),
    )
    if any(node.output[len(results) :]):
        raise ModelError(
            f"the number of outputs must be at most {len(results)}, but is {len(node.output)}"
        )
    return results


def _attributes(node: protos.NodeProto, file: ModelFile) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for attribute in node.attribute:
        what = f"attribute {quoted(attribute.name)}"
        if attribute.name in found:
            raise ModelError(f"{what} is given twice; remove one")
        if attribute.ref_attr_name or not attribute.type:
            raise ModelError(f"{what} has no value; export the model again")
        value = found[str(attribute.name)] = decode(attribute, file, what)
        entries = value if isinstance(value, tuple) else [value]
        if not all(isinstance(entry, int | float | str | np.ndarray) for entry in entries):
            raise UnsupportedError(f"{what} must be a number, a string, a tensor or a list of them")
    return found


def _bound_inputs(
    definition: Callable[..., Any], inputs: list[Value | None], attributes: Collection[str]
) -> list[Value | None]:
    """Checks inputs and attributes against a definition's parameters. Gives the inputs to pass."""
    try:
        parameters = list(inspect.signature(definition).parameters.values())
    except ValueError:  # a built-in callable, which checks for itself
        return inputs
    kinds = {parameter.kind for parameter in parameters}
    places = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    # A node may write an input that it leaves out at the end as an empty name, or not at all.
    while inputs and inputs[-1] is None and not _is_required(places, len(inputs) - 1):
        inputs.pop()
    most = next((n for n, p in enumerate(places) if n and p.name in attributes), len(places))
    if len(inputs) > most and _Parameter.VAR_POSITIONAL not in kinds:
        raise ModelError(f"the number of inputs must be at most {most}, but is {len(inputs)}")
    rest = [p for p in parameters if p not in places[: len(inputs)]]
    names = [p.name for p in rest if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    for name in attributes:
        if name not in names and _Parameter.VAR_KEYWORD not in kinds:
            raise ModelError(
                f"there is no attribute {quoted(name)}; the attributes are"
                f" {', '.join(sorted(names)) or 'none'}"
            )
    for p in rest:
        if p.default is p.empty and p.name not in attributes:
            if p in places:
                raise ModelError(f"input {places.index(p)} ({p.name}) is required, but left out")
            if p.kind is p.KEYWORD_ONLY:
                raise ModelError(f"attribute {quoted(p.name)} is required, but left out")
    return inputs


def _is_required(places: Sequence[_Parameter], position: int) -> bool:
    return position < len(places) and places[position].default is _Parameter.empty
