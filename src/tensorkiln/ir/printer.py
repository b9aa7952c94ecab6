"""Expressions and tensors as text that reads like Python."""

from collections import Counter
from collections.abc import Iterable

from tensorkiln.ir.expr import (
    Axis,
    Check,
    Const,
    Expr,
    Load,
    Monomial,
    Op,
    Poly,
    Reduce,
    ScalarCall,
    Var,
)
from tensorkiln.ir.node import post_order
from tensorkiln.ir.tensor import Compute, Tensor, producers_first

_INFIX = {
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "//", "mod": "%"},
    **{"lt": "<", "le": "<=", "eq": "==", "ne": "!="},
    **{"and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"},
}

# A shared node longer than this is printed once and then named, which keeps text linear.
_LONGEST_REPEAT = 60


def show(expr: Expr) -> str:
    order = post_order([expr], lambda node: node.children)
    uses = Counter(child for node in order for child in node.children)
    text: dict[Expr, str] = {}
    named: list[str] = []
    for node in order:
        text[node] = _show_node(node, text)
        if uses[node] > 1 and len(text[node]) > _LONGEST_REPEAT:
            named.append(f"t{len(named)} = {_bare(node, text)}")
            text[node] = f"t{len(named) - 1}"
    result = _bare(expr, text)
    return f"{result} with {'; '.join(named)}" if named else result


def _bare(node: Expr, text: dict[Expr, str]) -> str:
    """Without the brackets that an operand needs."""
    return text[node][1:-1] if text[node].startswith("(") else text[node]


def _show_sum(terms: Iterable[tuple[Monomial, int]], text: dict[Expr, str]) -> str:
    result = ""
    for factors, coefficient in terms:
        if coefficient:
            scale = [str(abs(coefficient))] if abs(coefficient) != 1 or not factors else []
            sign = (" - " if result else "-") if coefficient < 0 else " + " if result else ""
            result += sign + " * ".join([*(text[factor] for factor in factors), *scale])
    return result or "0"


def _show_node(node: Expr, text: dict[Expr, str]) -> str:
    operands = ", ".join(_bare(child, text) for child in node.children)
    match node:
        case Const(value, dtype):
            return f"{value:.9g}f" if dtype == "float32" else repr(value)
        case Var(name) | Axis(name):
            return name
        case Poly(terms, offset):
            return f"({_show_sum([*terms, ((), offset)], text)})"
        case Load(source):
            return f"{source.name}[{operands}]"
        case Check(condition, value):
            return f"check({_bare(condition, text)}, {_bare(value, text)})"
        case ScalarCall(function):
            return f"{function}({operands})"
        case Reduce(combiner, values, over):
            ranges = ", ".join(f"{axis.name} < {_bare(axis.extent, text)}" for axis in over)
            return f"{combiner.name}({', '.join(_bare(v, text) for v in values)} for {ranges})"
        case Op("nonnegative", (Poly(terms, offset),)):
            every = [*terms, ((), offset)]
            lesser = _show_sum([(f, -c) for f, c in every if c < 0], text)
            return f"({lesser} <= {_show_sum([(f, c) for f, c in every if c > 0], text)})"
        case Op("cast", _, dtype):
            return f"{dtype}({operands})"
        case Op(name, (a, b)) if name in _INFIX:
            return f"({text[a]} {_INFIX[name]} {text[b]})"
    assert isinstance(node, Op)
    return f"{node.name}({operands})"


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
