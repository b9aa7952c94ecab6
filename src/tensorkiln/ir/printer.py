"""Shapes and tensors as text that reads like Python."""

from collections.abc import Iterable

from tensorkiln.ir.expr import Expr, show
from tensorkiln.ir.tensor import Compute, Tensor, producers_first


def show_shape(shape: Iterable[Expr]) -> str:
    return f"[{', '.join(map(show, shape))}]"


def show_tensors(outputs: Iterable[Tensor]) -> str:
    lines = []
    for tensor in producers_first(outputs):
        head = f"{tensor.name}: {tensor.dtype}{show_shape(tensor.shape)}"
        if isinstance(tensor, Compute):
            axes = ", ".join(axis.name for axis in tensor.axes)
            lines.append(f"{head} = lambda {axes}: {show(tensor.body)}")
        else:
            inputs = f"({', '.join(x.name for x in tensor.inputs)})" if tensor.inputs else ""
            lines.append(f"{head} = {type(tensor).__name__.lower()}{inputs}")
    return "\n".join(lines)
