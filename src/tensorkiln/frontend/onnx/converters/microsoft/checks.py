"""These operators have no ONNX schema, so a converter's annotations stand in for one."""

import functools
import inspect
import typing
from collections.abc import Callable, Collection, Sequence
from typing import Annotated, Any, TypeVar

from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.frontend.onnx.registry import MICROSOFT, OnnxNode, choose, converts
from tensorkiln.graph.graph import Value
from tensorkiln.graph.ops.sizes import require_shape
from tensorkiln.te.expr import Size

F = TypeVar("F", bound=Callable[..., Value | Sequence[Value | None]])

# The kinds of input. All those that are a plain `Value` or a `Cache` have the same float type.
Cache = Annotated[Value, "cache"]  # not widened, so that it can be updated in place
AnyFloat = Annotated[Value, "float"]
Integers = Annotated[Value, "integer"]
Bytes = Annotated[Value, "byte"]
Sums = Annotated[Value, "sum"]
Booleans = Annotated[Value, "boolean"]
Unchecked = Annotated[Value, "unchecked"]  # by its converter instead
Refused = Annotated[Value, "refused"]

BYTES, _FLOATS = ("int8", "uint8"), ("float32", "float16", "bfloat16", "float64")
_TYPES: dict[Any, tuple[str, ...]] = {
    Integers: ("int32", "int64"),
    Bytes: BYTES,
    Sums: ("int32",),
    Booleans: ("bool",),
}
_ATTRIBUTE_TYPES = {
    int: "int",
    float: "float",
    str: "string",
    tuple[int, ...]: "ints",
    tuple[float, ...]: "floats",
}


def _without_none(annotation: Any) -> Any:
    choices = typing.get_args(annotation)
    return choices[0] if type(None) in choices else annotation


def _check_attribute(parameter: inspect.Parameter, value: Any) -> None:
    wanted = _without_none(parameter.annotation)
    if entry := typing.get_args(wanted):
        fits = isinstance(value, tuple) and all(isinstance(item, entry[0]) for item in value)
    else:
        fits = isinstance(value, wanted)
    if not fits:
        raise ModelError(f"attribute {parameter.name} must have type {_ATTRIBUTE_TYPES[wanted]}")


def _check_inputs(parameters: Sequence[inspect.Parameter], inputs: Sequence[Value | None]) -> str:
    """The float type that they share."""
    shared: tuple[str, str] | None = None
    for position, (parameter, value) in enumerate(zip(parameters, inputs)):
        what, kind = f"input {position} ({parameter.name})", _without_none(parameter.annotation)
        if value is None:
            if kind == parameter.annotation:
                raise ModelError(f"{what} is required, but left out")
        elif kind == Refused:
            raise UnsupportedError(f"{what} is not supported; export the model without it")
        elif kind != Unchecked and value.dtype not in _TYPES.get(kind, _FLOATS):
            raise ModelError(f"{what} cannot have type {value.dtype}; insert a Cast")
        elif kind in (Value, Cache):
            shared = shared or (what, value.dtype)
            if shared[1] != value.dtype:
                raise ModelError(
                    f"{shared[0]} is {shared[1]} and {what} is {value.dtype}, but they must have"
                    " the same type; insert a Cast"
                )
    return shared[1] if shared else "float32"


def _prepared(node: OnnxNode, parameter: inspect.Parameter, value: Value) -> Value:
    is_cache = _without_none(parameter.annotation) == Cache
    return node.builder.rounded(value) if is_cache else node.widened(value)


def contrib_op(
    op_type: str, domain: str = MICROSOFT, statistics: Collection[int] = ()
) -> Callable[[F], F]:
    """Like `converts`. Float outputs get the inputs' type, except those among `statistics`."""

    def register(converter: F) -> F:
        parameters = dict(inspect.signature(converter, eval_str=True).parameters)
        places = [p for p in parameters.values() if p.kind is not p.KEYWORD_ONLY][1:]

        @functools.wraps(converter)
        def checking(
            node: OnnxNode, *inputs: Value | None, **attributes: Any
        ) -> list[Value | None]:
            for name, value in attributes.items():
                if parameters[name].kind is not inspect.Parameter.KEYWORD_ONLY:
                    raise ModelError(f"{name} must be an input, not an attribute")
                _check_attribute(parameters[name], value)
            # Only a variadic last parameter lets a node have more inputs than there are places.
            formals = places + places[-1:] * (len(inputs) - len(places))
            dtype = _check_inputs(formals, inputs)
            given = [x and _prepared(node, formal, x) for formal, x in zip(formals, inputs)]
            made = converter(node, *given, **attributes)
            return [
                node.builder.declared(y, dtype)
                if y and y.dtype in _FLOATS and position not in statistics
                else y
                for position, y in enumerate([made] if isinstance(made, Value) else made)
            ]

        converts(op_type, domain=domain, keeps_types=True)(checking)
        return converter

    return register


def flag(attribute: str, value: int) -> bool:
    return choose(attribute, value, {0: False, 1: True})


def positive(attribute: str, value: int) -> None:
    if value < 1:
        raise ModelError(f"attribute {attribute} must be positive, but is {value}")


def check_rank(x: Value, name: str, *ranks: int) -> None:
    if x.ndim not in ranks:
        raise ModelError(
            f"input {name} must have {' or '.join(map(str, ranks))} axes, but has {x.ndim}"
        )


def check_shapes(node: OnnxNode, shape: Sequence[Size], **inputs: Value | None) -> None:
    """Each of the inputs that is given must have the shape."""
    for name, x in inputs.items():
        if x is not None:
            node.builder.requiring(
                functools.partial(require_shape, x.tensor, shape, f"input {name}")
            )


def check_type(x: Value | None, name: str, *dtypes: str) -> None:
    if x is not None and x.dtype not in dtypes:
        raise ModelError(f"input {name} must be {' or '.join(dtypes)}, but is {x.dtype}")


def together(**inputs: Value | None) -> None:
    if len({x is None for x in inputs.values()}) > 1:
        raise ModelError(f"inputs {' and '.join(inputs)} go together; give both or neither")
