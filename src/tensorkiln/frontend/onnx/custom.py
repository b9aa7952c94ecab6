"""Nodes of operators that extensions define. A definition's parameters are its schema."""

import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import onnx

from tensorkiln.errors import ModelError, UnsupportedError, quoted
from tensorkiln.frontend.onnx.schemas import decode
from tensorkiln.frontend.onnx.tensors import ModelFile
from tensorkiln.graph.builder import Builder
from tensorkiln.graph.graph import Value
from tensorkiln.graph.ops.custom import custom
from tensorkiln.runtime.extensions import find_operator

_Parameter = inspect.Parameter


def is_custom(node: onnx.NodeProto) -> bool:
    return find_operator(node.domain, node.op_type) is not None


def convert_custom(
    node: onnx.NodeProto, inputs: Sequence[Value | None], builder: Builder, file: ModelFile
) -> dict[str, Value]:
    """The node's outputs, by name."""
    file.source.uses_extensions = True
    definition = find_operator(node.domain, node.op_type)
    assert definition is not None
    attributes = attributes_of(node, file)
    results = builder.call_many(
        custom,
        *fitted(definition, [x and builder.rounded(x) for x in inputs], attributes),
        domain=node.domain,
        name=node.op_type,
        attributes=tuple(sorted(attributes.items())),
    )
    if any(node.output[len(results) :]):
        raise ModelError(
            f"the number of outputs must be at most {len(results)}, but is {len(node.output)}"
        )
    return {name: value for name, value in zip(node.output, results) if name}


def attributes_of(node: onnx.NodeProto, file: ModelFile) -> dict[str, Any]:
    def plain(value: Any, what: str) -> Any:
        if isinstance(value, tuple):
            return tuple(plain(item, what) for item in value)
        if isinstance(value, bytes):
            return value.decode(errors="replace")
        if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
            return file.array(value, what)
        if not isinstance(value, int | float | str | np.ndarray):
            raise UnsupportedError(f"{what} must be a number, a string, a tensor or a list of them")
        return value

    found: dict[str, Any] = {}
    for attribute in node.attribute:
        what = f"attribute {quoted(attribute.name)}"
        if attribute.name in found:
            raise ModelError(f"{what} is given twice; remove one")
        if attribute.ref_attr_name or not attribute.type:
            raise ModelError(f"{what} has no value; export the model again")
        found[str(attribute.name)] = plain(decode(attribute, file, what), what)
    return found


def fitted(
    definition: Callable[..., Any], inputs: list[Value | None], attributes: Collection[str]
) -> list[Value | None]:
    """The inputs to pass, once it is clear that the definition takes them and the attributes."""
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
