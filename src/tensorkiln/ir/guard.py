"""Conditions on sizes that could not be proved, and are tested before any kernel runs."""

from tensorkiln.ir.expr import Expr
from tensorkiln.ir.node import Node


class Guard(Node):
    """A run stops unless `condition` holds. `{0}`, `{1}`, ... in `message` stand for `details`.

    Where `retry` holds, the input may be valid: only an assumption of the compiler has failed, and
    specialising for the sizes may help.
    """

    condition: Expr
    message: str
    details: tuple[Expr, ...]
    retry: Expr
