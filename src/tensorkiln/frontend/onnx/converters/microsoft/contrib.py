"""Contrib operators have no ONNX schema, so one is derived from each converter's annotations."""

import functools
import inspect
import sys
from collections.abc import Callable, Collection, Sequence
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

from tensorkiln.errors import ModelError
from tensorkiln.frontend.onnx.package import protos
from tensorkiln.frontend.onnx.registry import MICROSOFT, OnnxNode, Positive, converts
from tensorkiln.frontend.onnx.schemas import CONTRIB_SCHEMAS, Parameter, Schema
from tensorkiln.graph.graph import Value
from tensorkiln.ir import dtypes

F = TypeVar("F", bound=Callable[..., Value | Sequence[Value | None]])

BYTES, _FLOATS = ("int8", "uint8"), (*dtypes.FLOATS, *dtypes.HALVES)

# The kinds of input, each with its types. Every plain `Value` and `Cache` has the same float type.
Cache = Annotated[Value, _FLOATS, "in place"]  # not widened, so that it can be updated in place
AnyFloat = Annotated[Value, _FLOATS]
Integers = Annotated[Value, ("int32", "int64")]
Bytes = Annotated[Value, BYTES]
Accumulators = Annotated[Value, ("int32",)]
Booleans = Annotated[Value, ("bool",)]
Unchecked = Annotated[Value, dtypes.STORABLE]  # its converter checks it
Refused = Annotated[Value, ()]

_ATTRIBUTE_TYPES: dict[Any, int] = {
    int: protos.AttributeProto.INT,
    Positive: protos.AttributeProto.INT,
    float: protos.AttributeProto.FLOAT,
    str: protos.AttributeProto.STRING,
    tuple[int, ...]: protos.AttributeProto.INTS,
    tuple[float, ...]: protos.AttributeProto.FLOATS,
    tuple[str, ...]: protos.AttributeProto.STRINGS,
}


def _kind(parameter: inspect.Parameter) -> Any:
    """A parameter's annotation, without `| None`. A `Literal` counts as the type of its values."""
    annotation, choices = parameter.annotation, get_args(parameter.annotation)
    if get_origin(annotation) is Literal:
        return type(choices[0])
    return choices[0] if type(None) in choices else annotation


def _input(parameter: inspect.Parameter) -> Parameter:
    kind = _kind(parameter)
    types = _FLOATS if kind is Value else get_args(kind)[1]
    variable = "T" if kind in (Value, Cache) else ""
    return Parameter(parameter.name, kind != parameter.annotation, variable, frozenset(types))


def _schema(inputs: Sequence[inspect.Parameter], attributes: Sequence[inspect.Parameter]) -> Schema:
    fixed = [p for p in inputs if p.kind is not p.VAR_POSITIONAL]
    least = sum(p.default is p.empty for p in fixed)
    return Schema(
        opset=1,
        inputs=tuple(map(_input, inputs)),
        input_counts=range(least, len(inputs) + 1 if fixed == inputs else sys.maxsize),
        output_counts=range(sys.maxsize),
        attribute_types={p.name: _ATTRIBUTE_TYPES[_kind(p)] for p in attributes},
        required=tuple(p.name for p in attributes if p.default is p.empty),
        output_variables=(),
    )


def contrib_op(
    op_type: str, domain: str = MICROSOFT, statistics: Collection[int] = ()
) -> Callable[[F], F]:
    """Like `converts`. Float outputs get the inputs' type, except those among `statistics`."""

    def register(converter: F) -> F:
        _, *parameters = inspect.signature(converter, eval_str=True).parameters.values()
        formals = [p for p in parameters if p.kind is not p.KEYWORD_ONLY]
        CONTRIB_SCHEMAS[domain, op_type] = _schema(formals, parameters[len(formals) :])

        @functools.wraps(converter)
        def convert(node: OnnxNode, *inputs: Value | None, **attributes: Any) -> list[Value | None]:
            # Only a variadic last parameter lets a node have more inputs than there are formals.
            kinds = [_kind(formals[min(n, len(formals) - 1)]) for n in range(len(inputs))]
            floats = [x.dtype for x, kind in zip(inputs, kinds) if x and kind in (Value, Cache)]
            given = [
                x and (node.builder.rounded(x) if kind == Cache else node.widened(x))
                for x, kind in zip(inputs, kinds)
            ]
            made = converter(node, *given, **attributes)
            return [
                node.builder.declared(y, floats[0] if floats else "float32")
                if y and y.dtype in _FLOATS and position not in statistics
                else y
                for position, y in enumerate([made] if isinstance(made, Value) else made)
            ]

        converts(op_type, domain=domain, keeps_types=True)(convert)
        return converter

    return register


def check_rank(x: Value | None, name: str, *ranks: int) -> None:
    if x is not None and x.ndim not in ranks:
        raise ModelError(
            f"input {name} must have {' or '.join(map(str, ranks))} axes, but has {x.ndim}"
        )


def check_type(x: Value | None, name: str, *dtypes: str) -> None:
    if x is not None and x.dtype not in dtypes:
        raise ModelError(f"input {name} must be {' or '.join(dtypes)}, but is {x.dtype}")


def together(**inputs: Value | None) -> None:
    if len({x is None for x in inputs.values()}) > 1:
        raise ModelError(f"inputs {' and '.join(inputs)} go together; give both or neither")
