"""Operators that extensions define: `kiln.register_op`."""

import traceback
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from tensorkiln import te
from tensorkiln.errors import Error, ExtensionError, ModelError, UnsupportedError, quoted
from tensorkiln.graph.ops.registry import about_this_node, operator, require
from tensorkiln.ir.rewrite import map_tensors, variables
from tensorkiln.ir.safety import make_safe
from tensorkiln.ir.tensor import Compute, Placeholder, producers_first
from tensorkiln.runtime import extensions
from tensorkiln.te import Expr, Tensor

F = TypeVar("F", bound=Callable[..., Any])


def register_op(domain: str, name: str) -> Callable[[F], F]:
    """A decorator that makes a function the definition of an ONNX operator.

    It takes a `te.Tensor` for each input, or None for one that is left out, and the attributes by
    keyword. It gives a tensor, or a list of them.
    """

    def register(definition: F) -> F:
        if not callable(definition):
            raise ExtensionError(
                f"operator {quoted(f'{domain}.{name}')} must be defined by a function,"
                f" not by a {type(definition).__name__}"
            )
        extensions.register(extensions.OPERATOR, (domain, name), definition)
        return definition

    return register


@operator
def custom(
    *inputs: Tensor | None, domain: str, name: str, attributes: tuple[tuple[str, Any], ...]
) -> list[Tensor]:
    """An operator that an extension has registered."""
    definition = extensions.find_operator(domain, name)
    if definition is None:
        raise UnsupportedError(
            f"no operator {quoted(f'{domain}.{name}')} is registered; load its extension"
        )
    opaque = [x and _opaque_input(x, f"input {number}") for number, x in enumerate(inputs)]
    outputs = [result.node for result in _call(definition, opaque, dict(attributes))]
    _check_closed(outputs, [x for x in opaque if x])
    safe, guards = make_safe(outputs, about_this_node(""))
    for guard in guards:
        require(Expr(guard.condition), guard.message, *map(Expr, guard.details))
    real = {safe.get(s.node, s.node): x.node for s, x in zip(opaque, inputs) if s and x}
    joined = map_tensors([safe[output] for output in outputs], lambda t: real.get(t, t))
    return [Tensor(joined[safe[output]]) for output in outputs]


def _opaque_input(tensor: Tensor, name: str) -> Tensor:
    """Hides an input's producers from the definition. It is a compute, as the input may be too."""
    return te.compute(tensor.shape, te.placeholder(tensor.shape, tensor.dtype, name), name)


def _call(
    definition: Callable[..., Any], inputs: Sequence[Tensor | None], attributes: dict[str, Any]
) -> Sequence[Tensor]:
    try:
        result = definition(*inputs, **attributes)
    except Error:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own_file = getattr(getattr(definition, "__code__", None), "co_filename", None)
        places = [f", at {f.filename}:{f.lineno}" for f in frames if f.filename == own_file]
        raise ModelError(
            f"its definition raised {type(error).__name__}: {error}{''.join(places[-1:])}"
        ) from error
    results = result if isinstance(result, list | tuple) else [result]
    for item in results:
        if not isinstance(item, Tensor):
            raise ExtensionError(
                f"its definition must give a te.Tensor or a list of them, not {type(item).__name__}"
            )
    return results


def _check_closed(outputs: Sequence[Any], inputs: Sequence[Tensor]) -> None:
    """Nobody could give a value to a placeholder or a variable that a definition makes."""
    given = set(producers_first([x.node for x in inputs]))
    sizes = set(variables(*(size for x in inputs for size in x.node.shape)))
    for tensor in producers_first(outputs):
        if isinstance(tensor, Placeholder) and tensor not in given:
            raise ExtensionError(
                f"its definition reads the placeholder {quoted(tensor.name)}; use only the"
                " operator's inputs and te.constant"
            )
        body = [tensor.body] if isinstance(tensor, Compute) else []
        for variable in variables(*tensor.shape, *body):
            if variable not in sizes:
                raise ExtensionError(
                    f"its definition uses the variable {quoted(variable.name)}; take sizes from"
                    " the inputs' shapes"
                )
