"""Calls of C functions from a kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorkiln.errors import ModelError, quoted
from tensorkiln.ir import dtypes, scalar
from tensorkiln.ir.expr import ScalarCall
from tensorkiln.ir.opaque import (
    CFunction,
    Operation,
    OperationKind,
    check_function_name,
    results_of,
)
from tensorkiln.te.expr import Expr, Operand, to_node
from tensorkiln.te.tensor import Tensor, compute, current_origins, placeholder


def operate(
    kind: OperationKind, inputs: Sequence[Tensor], results: Sequence[Tensor], name: str
) -> tuple[Tensor, ...]:
    """The results of an opaque stage, which are like the given ones."""
    origins = current_origins.get()
    given, wanted = (tuple(tensor.node for tensor in part) for part in (inputs, results))
    operation = Operation(kind, given, wanted, (name,) if origins is None else origins)
    return tuple(map(Tensor, results_of(operation)))


def extern(
    shape: Any,
    inputs: Sequence[Tensor | Operand],
    function: str,
    dtype: Any = "float32",
    name: str = "extern",
) -> Any:
    """The tensor that a C function fills. With a list of types and one of shapes, a tuple of them.

    The function gets the inputs and then the results. A number is a tensor without axes.
    """
    kind, several = CFunction(check_function_name(function)), isinstance(dtype, list | tuple)
    if not isinstance(inputs, list | tuple):
        raise ModelError(f"the inputs of {quoted(name)} must be a list of tensors and numbers")
    if several and not (dtype and isinstance(shape, list | tuple) and len(shape) == len(dtype)):
        raise ModelError(f"{quoted(name)} has a list of types, so it needs a shape for each")
    types = zip(shape, dtype) if several else [(shape, dtype)]
    results = [placeholder(sizes, own, name) for sizes, own in types]
    made = operate(kind, [_as_tensor(item, name) for item in inputs], results, name)
    return made if several else made[0]


def _as_tensor(value: Tensor | Operand, name: str) -> Tensor:
    return value if isinstance(value, Tensor) else compute((), lambda: value, name)


def call_extern(dtype: Any, function: str, *arguments: Operand) -> Expr:
    """What a pure C function of numbers returns. Each argument is passed in its own type."""
    values = tuple(scalar.cast(x, dtypes.stored(x.dtype)) for x in map(to_node, arguments))
    return Expr(ScalarCall(check_function_name(function), values, dtypes.parse(dtype)))
