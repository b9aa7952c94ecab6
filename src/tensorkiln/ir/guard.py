"""Conditions on sizes that could not be proved, and are tested before any kernel runs."""

from tensorkiln.ir.expr import Expr
from tensorkiln.ir.node import Node


class Guard(Node):
    """`message` holds `{0}`, `{1}`, ... where the values of `details` go.

    Where `retry` holds, a failure only shows that the compiler guessed wrong about the sizes, and
    compiling for them may help.
    """

    condition: Expr
    message: str
    details: tuple[Expr, ...]
    retry: Expr
