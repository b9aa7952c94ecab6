"""The start of the Program: binds sizes from the inputs, and checks them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Sequence

from tensorkiln.errors import ModelError, UnsupportedError, literal, quoted
from tensorkiln.ir import index, scalar
from tensorkiln.ir.dtypes import INDEX
from tensorkiln.ir.expr import MAX_SIZE, Const, Expr, Var
from tensorkiln.ir.guard import Guard
from tensorkiln.ir.loops import at
from tensorkiln.ir.poly import terms_of
from tensorkiln.ir.program import Argument, Bind, Instruction, Require
from tensorkiln.ir.rewrite import variables
from tensorkiln.ir.tensor import MAX_ELEMENTS, Tensor


@dataclasses.dataclass(frozen=True)
class Input:
    """A tensor, or with `value` a number that stands for that expression."""

    name: str
    tensor: Tensor
    value: Expr | None = None


@dataclasses.dataclass(frozen=True)
class _Given:
    """An expression whose value the caller supplies."""

    expr: Expr
    actual: Expr
    what: str


def _givens(inputs: Sequence[Input]) -> list[_Given]:
    sizes, numbers = [], []
    for position, item in enumerate(inputs):
        name, shape = literal(quoted(item.name)), item.tensor.shape
        table = Argument(f"shape{position}", INDEX, index.of(len(shape)), False, position, True)
        for axis, size in enumerate(shape):
            sizes.append(_Given(size, at(table, index.of(axis)), f"axis {axis} of {name}"))
        if item.value is not None:
            data = Argument(f"input{position}", item.value.dtype, index.ONE, False, position, False)
            numbers.append(_Given(item.value, at(data, index.ZERO), name))
    return sorted(sizes + numbers, key=lambda given: not isinstance(given.expr, Var))


def _solved(given: _Given, variable: Var) -> Expr | None:
    """The variable's value, if the given expression is a multiple of it plus something else."""
    if given.expr is variable:
        return given.actual
    if given.expr.dtype != INDEX:
        return None
    for atom in (variable, scalar.cast(variable, INDEX)):
        scale = terms_of(given.expr).get((atom,), 0)
        rest = index.sub(given.expr, index.mul(atom, scale)) if scale else given.expr
        if variable not in variables(rest):
            return scalar.cast(index.floordiv(index.sub(given.actual, rest), scale), variable.dtype)
    return None


def bind_inputs(inputs: Sequence[Input], labels_are_guesses: bool) -> list[Instruction]:
    """With `labels_are_guesses`, two axes of one name may be allowed to differ after all."""
    instructions: list[Instruction] = []
    source: dict[Var, _Given] = {}
    pending = _givens(inputs)
    while pending:
        for given in pending:
            unbound = [v for v in variables(given.expr) if v not in source]
            value = _solved(given, unbound[0]) if len(unbound) == 1 else None
            if not unbound or value is not None:
                break
        else:
            raise unbound_error(unbound[0])
        pending.remove(given)
        if value is not None:
            source[unbound[0]] = given
            instructions.append(Bind(unbound[0], value))
            if unbound[0].is_size:
                fits = scalar.op(
                    "le", *(scalar.cast(x, "uint64") for x in (value, index.of(MAX_SIZE)))
                )
                message = f"{given.what} is {{0}}, which is no size"
                instructions.append(Require(Guard(fits, message, (given.actual,), index.FALSE)))
        if value is not given.actual:
            instructions.append(Require(_agreement(given, source, labels_are_guesses)))
    return instructions


def _agreement(given: _Given, source: dict[Var, _Given], labels_are_guesses: bool) -> Guard:
    expr, retry = given.expr, index.FALSE
    message = f"{given.what} must be {{1}}, but is {{0}}"
    if isinstance(expr, Var):
        message = f"{given.what} ({{0}}) must match {source[expr].what} ({{1}})"
        retry = index.TRUE if labels_are_guesses else retry
    elif not isinstance(expr, Const):
        message = f"{given.what} is {{0}}, but must be {literal(repr(expr))}, which is {{1}}"
    details = (scalar.cast(given.actual, INDEX), scalar.cast(expr, INDEX))
    return Guard(scalar.op("eq", given.actual, expr), message, details, retry)


def unbound_error(variable: Var) -> ModelError:
    return ModelError(
        f"nothing gives a value to {quoted(variable.name)}: make it the size of an axis of an"
        " input, or list it among the inputs"
    )


def size_guards(tensors: Iterable[Tensor]) -> list[Guard]:
    """Conditions under which no count of bytes can overflow. They are tested in floats."""
    guards: dict[Expr, Guard] = {}
    for tensor in tensors:
        count = index.mul(*tensor.shape)
        if count.high <= MAX_ELEMENTS or count in guards:
            continue
        message = f"tensor {literal(quoted(tensor.name))} would have over {MAX_ELEMENTS} elements"
        if isinstance(count, Const):
            raise UnsupportedError(message.format())
        size = functools.reduce(
            lambda a, b: scalar.op("mul", a, b), map(scalar.approximately, tensor.shape)
        )
        fits = scalar.op("le", size, scalar.const(MAX_ELEMENTS, "float64"))
        guards[count] = Guard(fits, message, (), index.FALSE)
    return list(guards.values())
