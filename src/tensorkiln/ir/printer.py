"""Shapes as text that reads like Python."""

from collections.abc import Iterable

from tensorkiln.ir.expr import Expr, show


def show_shape(shape: Iterable[Expr]) -> str:
    return f"[{', '.join(map(show, shape))}]"
