"""The global functions "te.*", through which C builds tensor expressions."""

import functools
import operator
from collections.abc import Callable
from typing import Any

from tensorkiln import te
from tensorkiln.errors import ModelError
from tensorkiln.te.expr import to_node

_OPERATORS: dict[str, Callable[..., Any]] = {
    name.rstrip("_"): getattr(operator, name)
    for group in (
        ("add", "sub", "mul", "truediv", "floordiv", "mod", "neg"),
        ("lt", "le", "gt", "ge", "eq", "ne"),
        ("and_", "or_", "xor", "invert", "lshift", "rshift"),
    )
    for name in group
}


def _on_expressions(function: Callable[..., Any], *operands: Any) -> Any:
    """Numbers alone give an expression too, so that C need not ask which sizes are symbolic."""
    if operands and not any(isinstance(operand, te.Expr) for operand in operands):
        return function(te.Expr(to_node(operands[0])), *operands[1:])
    return function(*operands)


def _shape(tensor: Any) -> list[Any]:
    if not isinstance(tensor, te.Tensor):
        raise ModelError(f"te.shape takes a te.Tensor, not a {type(tensor).__name__}")
    return list(tensor.shape)


def _dtype(node: Any) -> str:
    return node.dtype if isinstance(node, te.Tensor) else te.Expr(to_node(node)).dtype


def _astype(value: Any, dtype: str) -> te.Expr:
    return te.Expr(to_node(value)).astype(dtype)


@functools.cache
def functions() -> dict[str, Callable[..., Any]]:
    """Every function of `te`, and what Python writes as operators and members."""
    found = {name: getattr(te, name) for name in te.__all__ if name.islower()}
    found |= {name: functools.partial(_on_expressions, op) for name, op in _OPERATORS.items()}
    found |= {"shape": _shape, "dtype": _dtype, "astype": _astype}
    return {f"te.{name}": function for name, function in found.items()}
