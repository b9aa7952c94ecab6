"""Choices and loops: operators whose attributes are graphs, and the functions that build them."""

import dataclasses
from collections.abc import Callable, Sequence

from tensorkiln import te
from tensorkiln.errors import ModelError, UnsupportedError, literal
from tensorkiln.graph.builder import Builder
from tensorkiln.graph.expand import expand_graph
from tensorkiln.graph.graph import Definition, Graph, Value
from tensorkiln.graph.halves import unrounded
from tensorkiln.graph.passes import optimize
from tensorkiln.ir import expr as ir
from tensorkiln.ir import index
from tensorkiln.ir.guard import Guard
from tensorkiln.ir.opaque import Choice, Repetition
from tensorkiln.ir.rewrite import variables
from tensorkiln.ops.registry import operator
from tensorkiln.ops.reshape import unsqueeze
from tensorkiln.ops.sizes import Shape, proved, same
from tensorkiln.te import Expr, Tensor
from tensorkiln.te.expr import Size, to_index, to_node
from tensorkiln.te.external import operate

# The shape and the type of a result.
Kind = tuple[Shape, str]


class RanksDiffer(UnsupportedError):
    """Control flow gives a tensor now one number of axes, now another."""


def _results(kinds: Sequence[Kind], name: str) -> list[Tensor]:
    return [te.placeholder(shape, dtype, name) for shape, dtype in kinds]


@operator
def choice(
    *inputs: Tensor,
    condition: Expr,
    arms: tuple[Graph, ...],
    results: tuple[Kind, ...],
    sizes: tuple[ir.Var, ...],
) -> Sequence[Tensor]:
    """The outputs of the first arm if the condition holds, or else those of the second."""
    bodies = tuple(expand_graph(optimize(arm)) for arm in arms)
    return operate(Choice(bodies, sizes, condition.node), inputs, _results(results, "if"), "if")


@operator
def repetition(
    *inputs: Tensor,
    body: Graph,
    limit: Size,
    again: Expr,
    step: ir.Var,
    carried: int,
    results: tuple[Kind, ...],
    sizes: tuple[ir.Var, ...],
) -> Sequence[Tensor]:
    """The last states of a loop, and then its other outputs, stacked."""
    bodies, most = (expand_graph(optimize(body)),), to_index(limit, "a count")
    work = Repetition(bodies, sizes, most, again.node, step, carried)
    return operate(work, inputs, _results(results, "loop"), "loop")


def capture(inner: Builder, owner: Builder, value: Value) -> Value:
    """What a value of `owner` is called in a builder inside it. Known ones are just used."""
    if inner is owner or value.array is not None or inner.elements(value) is not None:
        return value
    if wide := unrounded(value):
        return inner.declared(capture(inner, owner, wide), value.dtype)
    assert inner.outer is not None
    value = capture(inner.outer, owner, value)
    for own, outer in inner.captured.items():
        if outer is value:
            return own
    own = inner.input(value.tensor.name, value.dtype, value.shape)
    inner.captured[own] = value
    return own


def _body(inner: Builder, states: Sequence[Value], outputs: Sequence[Value]) -> Graph:
    inputs = (*states, *inner.captured)
    return inner.graph(*({str(n): x for n, x in enumerate(part)} for part in (inputs, outputs)))


def _passed_type(*values: Value) -> str:
    """The type in which any of some values passes into or out of a body without rounding."""
    return "float32" if any(map(unrounded, values)) else values[0].dtype


def _passed(builder: Builder, values: Sequence[Value], types: Sequence[str]) -> list[Value]:
    return [x if x.dtype == dtype else builder.widened(x) for x, dtype in zip(values, types)]


def _as_declared(builder: Builder, values: Sequence[Value], likes: Sequence[Value]) -> list[Value]:
    return [builder.declared(x, like.dtype) for x, like in zip(values, likes)]


def _is_local(size: Size, local: set[ir.Var]) -> bool:
    return not local.isdisjoint(variables(to_node(size)))


def _defined(builder: Builder, results: Sequence[Value], sizes: Sequence[ir.Var]) -> None:
    for size in sizes:
        if source := next((x for x in results if size in x.tensor.node.shape), None):
            builder.definitions.append(Definition(size, size, source))


def choose(
    builder: Builder, condition: Expr, arms: Sequence[Callable[[Builder], Sequence[Value]]]
) -> Sequence[Value]:
    """Each arm is given the builder to use. One that is invalid fails only when it is taken."""
    captured: dict[Value, Value] = {}
    built: list[tuple[Builder, Sequence[Value] | ModelError]] = []
    for arm in arms:
        inner = Builder(builder)
        inner.captured = captured
        try:
            built.append((inner, arm(inner)))
        except ModelError as error:
            built.append((Builder(builder), error))
            built[-1][0].captured = captured
    valid = [outputs for _, outputs in built if not isinstance(outputs, ModelError)]
    if not valid:
        raise ModelError("; and ".join(str(error) for _, error in built))
    for inner, _ in built:
        builder.note_guesses(inner)
    local = {item.variable for inner, _ in built for item in inner.definitions}
    sizes: dict[tuple[ir.Expr, ir.Expr], ir.Var] = {}

    def size(a: Size, b: Size) -> Size:
        if same(a, b) and not _is_local(a, local):
            return a
        return Expr(sizes.setdefault((to_node(a), to_node(b)), builder.new_size()))

    kinds = []
    for position, (yes, no) in enumerate(zip(valid[0], valid[-1])):
        if yes.dtype != no.dtype:
            raise ModelError(f"output {position} is {yes.dtype} or {no.dtype}, by the arm taken")
        if yes.ndim != no.ndim:
            raise RanksDiffer(f"output {position} has {yes.ndim} or {no.ndim} axes")
        kinds.append((tuple(map(size, yes.shape, no.shape)), _passed_type(yes, no)))
    results = builder.call_many(
        choice,
        *captured.values(),
        condition=condition,
        arms=tuple(_arm(*item, kinds) for item in built),
        results=tuple(kinds),
        sizes=tuple(sizes.values()),
    )
    _defined(builder, results, list(sizes.values()))
    return _as_declared(builder, results, valid[0])


def _arm(inner: Builder, outputs: Sequence[Value] | ModelError, kinds: Sequence[Kind]) -> Graph:
    if not isinstance(outputs, ModelError):
        return _body(inner, (), _passed(inner, outputs, [dtype for _, dtype in kinds]))
    failure = Guard(index.FALSE, literal(str(outputs)), (), index.FALSE)
    return dataclasses.replace(_body(inner, (), ()), guards=(failure,))


@dataclasses.dataclass(frozen=True)
class Turn:
    """What a step gives: the next states, a row for each stack, and whether to go on."""

    states: Sequence[Value]
    rows: Sequence[Value] = ()
    again: Expr | bool = True


# Takes the builder to use, the number of the step, and the states.
Stepper = Callable[[Builder, Size, Sequence[Value]], Turn]


def repeat(
    builder: Builder, limit: Size, initial: Sequence[Value], stepper: Stepper
) -> tuple[Sequence[Value], Sequence[Value]]:
    """The last states and the stacks, after at most `limit` steps. That must not be negative.

    `stepper` reaches outer values through `capture`. It is called again if a state's size varies,
    or if a step computes a 16-bit state, which is then carried in float32.
    """
    if same(limit, 1):
        turn = stepper(builder, 0, initial)
        return turn.states, [builder.call(unsqueeze, row, axes=(0,)) for row in turn.rows]
    step, shapes = builder.new_size(), [list(value.shape) for value in initial]
    sizes, types = [step], [_passed_type(x) for x in initial]
    while True:
        inner = Builder(builder)
        inner.steps += (Expr(step),)
        states = [inner.input("state", dtype, shape) for dtype, shape in zip(types, shapes)]
        given = _as_declared(inner, states, initial)
        turn = stepper(inner, Expr(step), given)
        varying = [
            (shape, axis)
            for shape, old, new in zip(shapes, given, turn.states)
            for axis in _changed_axes(old, new)
            if to_node(shape[axis]) not in sizes
        ]
        needed = list(map(_passed_type, given, turn.states))
        if not varying and needed == types:
            break
        types = needed
        for shape, axis in varying:
            sizes.append(builder.new_size())
            shape[axis] = Expr(sizes[-1])
    builder.note_guesses(inner)
    local = {*sizes, *(item.variable for item in inner.definitions)}

    def row_size(size: Size) -> Size:
        if not _is_local(size, local):
            return size
        sizes.append(builder.new_size())
        return Expr(sizes[-1])

    count = limit if proved(turn.again) else Expr(step)
    stacks = [((count, *map(row_size, row.shape)), _passed_type(row)) for row in turn.rows]
    kinds = (*((x.shape, x.dtype) for x in states), *stacks)
    outputs = [*turn.states, *turn.rows]
    results = builder.call_many(
        repetition,
        *_passed(builder, initial, types),
        *inner.captured.values(),
        body=_body(inner, states, _passed(inner, outputs, [dtype for _, dtype in kinds])),
        limit=limit,
        again=Expr(to_node(turn.again)),
        step=step,
        carried=len(states),
        results=kinds,
        sizes=tuple(sizes),
    )
    _defined(builder, results, sizes)
    values = _as_declared(builder, results, outputs)
    return values[: len(states)], values[len(states) :]


def _changed_axes(old: Value, new: Value) -> list[int]:
    if old.dtype != new.dtype:
        raise ModelError(f"a step turns a state of type {old.dtype} into {new.dtype}")
    if old.ndim != new.ndim:
        raise RanksDiffer(f"a step turns a state with {old.ndim} axes into one with {new.ndim}")
    return [axis for axis in range(old.ndim) if not same(old.shape[axis], new.shape[axis])]
