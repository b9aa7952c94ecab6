"""The derivative of each primitive."""

import math
from collections.abc import Callable, Sequence

from tensorkiln.ir import expr as ir
from tensorkiln.te import functions
from tensorkiln.te.expr import Expr, power
from tensorkiln.te.functions import select

# From the cotangent, the result and the operands, to the cotangent of each operand.
_Rule = Callable[..., Sequence[Expr | None]]


def _extreme(g: Expr, a: Expr, b: Expr, a_wins: Expr) -> Sequence[Expr]:
    """At a tie each operand gets half, but a constant takes all, as in ReLU at 0."""
    is_shared = not any(isinstance(x.node, ir.Const) for x in (a, b))
    tie = select(a == b, g * 0.5, 0.0) if is_shared else 0.0
    return select(a_wins, g, tie), select(a_wins | (a == b), tie, g)


def _power(g: Expr, y: Expr, a: Expr, b: Expr) -> Sequence[Expr]:
    return select(b == 0, 0.0, g * b * power(a, b - 1)), select(
        y == 0, 0.0, g * y * functions.log(a)
    )


_RULES: dict[str, _Rule] = {
    "add": lambda g, y, a, b: (g, g),
    "sub": lambda g, y, a, b: (g, -g),
    "mul": lambda g, y, a, b: (g * b, g * a),
    "div": lambda g, y, a, b: (g / b, -(g * y) / b),
    "mod": lambda g, y, a, b: (g, -g * (a // b)),
    "fmod": lambda g, y, a, b: (g, -g * functions.rint((a - y) / b)),
    "max": lambda g, y, a, b: _extreme(g, a, b, a > b),
    "min": lambda g, y, a, b: _extreme(g, a, b, a < b),
    "power": _power,
    "arctan2": lambda g, y, a, b: (g * b / (a * a + b * b), -g * a / (a * a + b * b)),
    "neg": lambda g, y, x: (-g,),
    "abs": lambda g, y, x: (g * functions.sign(x),),
    "exp": lambda g, y, x: (g * y,),
    "expm1": lambda g, y, x: (g * functions.exp(x),),
    "log": lambda g, y, x: (g / x,),
    "log1p": lambda g, y, x: (g / (x + 1),),
    "sqrt": lambda g, y, x: (g / (y + y),),
    "erf": lambda g, y, x: (g * functions.exp(-x * x) * (2 / math.sqrt(math.pi)),),
    "sin": lambda g, y, x: (g * functions.cos(x),),
    "cos": lambda g, y, x: (-g * functions.sin(x),),
    "tan": lambda g, y, x: (g * (1 + y * y),),
    "sinh": lambda g, y, x: (g * functions.cosh(x),),
    "cosh": lambda g, y, x: (g * functions.sinh(x),),
    "tanh": lambda g, y, x: (g * (1 - y * y),),
    "arcsin": lambda g, y, x: (g / functions.sqrt((1 - x) * (1 + x)),),
    "arccos": lambda g, y, x: (-g / functions.sqrt((1 - x) * (1 + x)),),
    "arctan": lambda g, y, x: (g / (1 + x * x),),
    "arcsinh": lambda g, y, x: (g / functions.sqrt(x * x + 1),),
    "arccosh": lambda g, y, x: (g / functions.sqrt((x - 1) * (x + 1)),),
    "arctanh": lambda g, y, x: (g / ((1 - x) * (1 + x)),),
    **dict.fromkeys(("floor", "ceil", "rint", "trunc", "floordiv"), lambda *_: ()),
}


def cotangents(node: ir.Op, cotangent: ir.Expr) -> list[tuple[ir.Expr, ir.Expr]] | None:
    """Each operand that gets a cotangent, with it; None if the primitive has no derivative."""
    if node.name not in _RULES:
        return None
    given = _RULES[node.name](*map(Expr, (cotangent, node, *node.args)))
    return [(arg, value.node) for arg, value in zip(node.args, given) if value is not None]
