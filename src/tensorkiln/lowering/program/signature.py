"""The Program's prologue: binds the symbolic sizes from the inputs' shapes, and checks them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Container, Iterable, Sequence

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
    """An input of a program. A scalar input has a `value`: the expression that it supplies."""

    name: str
    tensor: Tensor
    value: Expr | None = None


@dataclasses.dataclass(frozen=True)
class _Supplied:
    """An equation: the declared `expr` must equal the caller's `actual` size or scalar."""

    expr: Expr
    actual: Expr
    what: str


def _supplied_values(inputs: Sequence[Input]) -> list[_Supplied]:
    sizes, numbers = [], []
    for position, item in enumerate(inputs):
        name, shape = literal(quoted(item.name)), item.tensor.shape
        table = Argument(f"shape{position}", INDEX, index.of(len(shape)), False, position, True)
        for axis, size in enumerate(shape):
            sizes.append(_Supplied(size, at(table, index.of(axis)), f"axis {axis} of {name}"))
        if item.value is not None:
            data = Argument(f"input{position}", item.value.dtype, index.ONE, False, position, False)
            numbers.append(_Supplied(item.value, at(data, index.ZERO), name))
    return sorted(sizes + numbers, key=lambda given: not isinstance(given.expr, Var))


def _solved(given: _Supplied, variable: Var) -> Expr | None:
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


def _next_solvable(
    pending: Sequence[_Supplied], bound: Container[Var]
) -> tuple[_Supplied, Bind | None]:
    """The first equation that has no unknown, or one that it can be solved for."""
    for given in pending:
        unbound = [v for v in variables(given.expr) if v not in bound]
        if not unbound:
            return given, None
        if len(unbound) == 1 and (value := _solved(given, unbound[0])) is not None:
            return given, Bind(unbound[0], value)
    raise unbound_error(unbound[0])


def bind_inputs(inputs: Sequence[Input], assumes_labels: bool) -> list[Instruction]:
    """The instructions that bind each variable of the inputs, and check its other uses.

    With `assumes_labels`, it is only an assumption that axes with one label have one size. If they
    differ, a guard fails and the model is specialised again; otherwise that is an error.
    """
    instructions: list[Instruction] = []
    source: dict[Var, _Supplied] = {}
    pending = _supplied_values(inputs)
    while pending:
        given, bind = _next_solvable(pending, source)
        pending.remove(given)
        if bind:
            source[bind.variable] = given
            instructions.append(bind)
        if bind and bind.variable.is_size:
            unsigned = [scalar.cast(x, "uint64") for x in (bind.value, index.of(MAX_SIZE))]
            fits, message = scalar.op("le", *unsigned), f"{given.what} is {{0}}, which is no size"
            instructions.append(Require(Guard(fits, message, (given.actual,), index.FALSE)))
        if not bind or bind.value is not given.actual:
            instructions.append(Require(_agreement(given, source, assumes_labels)))
    return instructions


def _agreement(given: _Supplied, source: dict[Var, _Supplied], assumes_labels: bool) -> Guard:
    expr, retry = given.expr, index.FALSE
    message = f"{given.what} must be {{1}}, but is {{0}}"
    if isinstance(expr, Var):
        message = f"{given.what} ({{0}}) must match {source[expr].what} ({{1}})"
        retry = index.TRUE if assumes_labels else retry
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
    """Guards that no tensor's byte count overflows. They multiply in floats, which cannot."""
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
