"""Binds each derived size of a general program just before the first instruction that uses it.

That is after the guards that make it a size. A loop may change the variables that it comes from,
and it is then bound again.
"""

from collections.abc import Iterable, Sequence

from tensorkiln.ir import program as ir
from tensorkiln.ir.expr import Expr, Var, is_data_dependent
from tensorkiln.ir.node import post_order
from tensorkiln.ir.rewrite import definition_of, root_variables, variables


def needs_no_guard(size: Expr) -> bool:
    """Whether a size cannot be negative even before any guard has run."""

    def definitions(expr: Expr) -> list[Expr]:
        return [x for x in map(definition_of, variables(expr)) if x is not None]

    return all(expr.low >= 0 for expr in post_order([size], definitions))


def bind_derived_sizes(
    instructions: Sequence[ir.Instruction], bound_before: Iterable[Var] = ()
) -> list[ir.Instruction]:
    bound, found = set(bound_before), list[ir.Instruction]()

    def unbound(*exprs: Expr | None) -> list[Var]:
        used = variables(*(x for x in exprs if x is not None))
        return [x for x in used if x not in bound and definition_of(x) is not None]

    for instruction in instructions:
        needed = unbound(*ir.expressions(instruction))
        for size in post_order(needed, lambda x: unbound(definition_of(x))):
            definition = definition_of(size)
            assert definition is not None
            found.append(ir.Bind(size, definition))
            bound.add(size)
        binds = (x for x in ir.every_instruction([instruction]) if isinstance(x, ir.Bind))
        if changed := {x.variable for x in binds if is_data_dependent(x.variable)}:
            bound = {size for size in bound if changed.isdisjoint(root_variables(size))}
        match instruction:
            case ir.Branch(condition, then, otherwise):
                arms = (tuple(bind_derived_sizes(arm, bound)) for arm in (then, otherwise))
                found.append(ir.Branch(condition, *arms))
            case ir.Repeat(condition, body):
                found.append(ir.Repeat(condition, tuple(bind_derived_sizes(body, bound))))
            case _:
                found.append(instruction)
    return found
