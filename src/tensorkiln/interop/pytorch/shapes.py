"""Works out a kernel's output shapes from its arguments, also where torch traces symbolic sizes."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tensorkiln import te
from tensorkiln.errors import UnsupportedError
from tensorkiln.ir import dtypes
from tensorkiln.ir import expr as ir
from tensorkiln.ir.program import Argument, Bind
from tensorkiln.ir.rewrite import nodes
from tensorkiln.ir.tensor import Placeholder, Tensor
from tensorkiln.lowering.program.signature import Input, bind_inputs

_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "mod", "eq")},
    "min": torch.sym_min,
    "max": torch.sym_max,
    "nonnegative": lambda x: x >= 0,
    "select": lambda test, yes, no: yes if test else no,
}


class Shapes:
    def __init__(self, inputs: Sequence[te.Tensor | te.Expr], outputs: Sequence[te.Tensor]) -> None:
        given = [
            Input("", x.node)
            if isinstance(x.node, Tensor)
            else Input("", Placeholder("", dtypes.stored(x.node.dtype), ()), x.node)
            for x in inputs
        ]
        self._binds = [x for x in bind_inputs(given, False) if isinstance(x, Bind)]
        self._outputs = outputs

    def __call__(self, arguments: Sequence[Any]) -> list[list[Any]]:
        known: dict[ir.Expr, Any] = {}

        def value(expr: ir.Expr) -> Any:
            for node in nodes(expr):
                if node not in known:
                    known[node] = _evaluate(node, known, arguments)
            return known[expr]

        for bind in self._binds:
            known[bind.variable] = value(bind.value)
        return [list(map(value, output.node.shape)) for output in self._outputs]


def _evaluate(node: ir.Expr, known: dict[ir.Expr, Any], arguments: Sequence[Any]) -> Any:
    match node:
        case ir.Const(value):
            return value
        case ir.Load(Argument(position=position, is_shape=is_shape), (axis,)):
            return arguments[position].shape[axis.low] if is_shape else arguments[position]
        case ir.Poly(terms, offset):
            return sum((math.prod(map(known.__getitem__, m), start=c) for m, c in terms), offset)
        case ir.Op("cast", (operand,)) if dtypes.is_integer(operand.dtype):
            return known[operand]
        case ir.Op(name, operands) if name in _OPERATIONS:
            return _OPERATIONS[name](*map(known.__getitem__, operands))
    raise UnsupportedError(f"torch cannot trace the size {node}; use integer arithmetic in shapes")
