"""If and While: operators whose attributes are graphs, and the functions that build them."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

from tensorkiln import te
from tensorkiln.errors import ModelError, UnsupportedError, literal
from tensorkiln.graph.builder import Builder
from tensorkiln.graph.expand import expand_graph
from tensorkiln.graph.graph import Definition, Graph, Value
from tensorkiln.graph.halves import unrounded
from tensorkiln.graph.ops.registry import operator
from tensorkiln.graph.ops.reshape import unsqueeze
from tensorkiln.graph.ops.sizes import Shape, product, proved, same, simplest
from tensorkiln.graph.passes import fold_batch_norms
from tensorkiln.ir import expr as ir
from tensorkiln.ir import index
from tensorkiln.ir.guard import Guard
from tensorkiln.ir.opaque import IfOp, WhileOp
from tensorkiln.ir.rewrite import root_variables
from tensorkiln.te import Expr, Tensor
from tensorkiln.te.expr import Size, to_index, to_node
from tensorkiln.te.external import operate

T = TypeVar("T")
# The shape and the type of a result.
TensorType = tuple[Shape, str]


class RanksDiffer(UnsupportedError):
    """Control flow gives a tensor now one number of axes, now another."""


def _results(result_types: Sequence[TensorType], name: str) -> list[Tensor]:
    return [te.placeholder(shape, dtype, name) for shape, dtype in result_types]


@operator
def choice(
    *inputs: Tensor,
    condition: Expr,
    arms: tuple[Graph, ...],
    results: tuple[TensorType, ...],
    sizes: tuple[ir.Var, ...],
) -> Sequence[Tensor]:
    """The outputs of the first arm if the condition holds, or else those of the second."""
    bodies = tuple(expand_graph(fold_batch_norms(arm)) for arm in arms)
    return operate(IfOp(bodies, sizes, condition.node), inputs, _results(results, "if"), "if")


@operator
def repetition(
    *inputs: Tensor,
    body: Graph,
    limit: Size,
    again: Expr,
    step: ir.Var,
    carried: int,
    results: tuple[TensorType, ...],
    sizes: tuple[ir.Var, ...],
    appends: tuple[int, ...] = (),
) -> Sequence[Tensor]:
    """The last states of a loop, then its other outputs, stacked, and then its logs."""
    bodies, most = (expand_graph(fold_batch_norms(body)),), to_index(limit, "a count")
    loop = WhileOp(bodies, sizes, most, again.node, step, carried, appends)
    return operate(loop, inputs, _results(results, "loop"), "loop")


def capture(inner: Builder, owner: Builder, value: Value) -> Value:
    """A value of `owner`, as an input of a builder inside it. Constants need no capturing."""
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


def _body(
    inner: Builder, states: Sequence[Value], outputs: Sequence[Value], logs: Sequence[Value] = ()
) -> Graph:
    inputs = (*states, *inner.captured, *logs)
    return inner.graph(*({str(n): x for n, x in enumerate(part)} for part in (inputs, outputs)))


def _passed_type(*values: Value) -> str:
    """The type in which any of some values passes into or out of a body without rounding."""
    return "float32" if any(map(unrounded, values)) else values[0].dtype


def _passed(builder: Builder, values: Sequence[Value], types: Sequence[str]) -> list[Value]:
    return [x if x.dtype == dtype else builder.widened(x) for x, dtype in zip(values, types)]


def _as_declared(builder: Builder, values: Sequence[Value], likes: Sequence[Value]) -> list[Value]:
    return [builder.declared(x, like.dtype) for x, like in zip(values, likes)]


def defined_in(*bodies: Builder) -> set[ir.Var]:
    """The variables that have a value only inside some bodies."""
    return {item.variable for inner in bodies for item in inner.definitions}


def is_local(size: Size, local: set[ir.Var]) -> bool:
    return not local.isdisjoint(root_variables(to_node(size)))


def _defined(
    builder: Builder, results: Sequence[Value], sizes: Sequence[ir.Var], bodies: Iterable[Builder]
) -> None:
    """Defines the sizes that control flow gives. A definition also makes it run, and in order."""
    definitions = [
        Definition(size, size, source)
        for size in sizes
        if (source := next((x for x in results if size in x.tensor.node.shape), None))
    ]
    # Its shapes may rest on a body's assumption, which must be tested even if only they are read.
    computed = [x for x in results if x.call]
    if not definitions and computed and any(inner.has_assumed for inner in bodies):
        definitions.append(Definition(builder.new_size(), index.ZERO, computed[0]))
    builder.definitions += definitions


def build_arms(
    builder: Builder, arms: Sequence[Callable[[Builder], T]]
) -> dict[Builder, T | ModelError]:
    """What each arm gives, by the builder that it is given to use. One at least is valid."""
    captured: dict[Value, Value] = {}
    built: dict[Builder, T | ModelError] = {}
    for arm in arms:
        inner = Builder(builder)
        inner.captured = captured
        try:
            built[inner] = arm(inner)
        except ModelError as error:
            failed, inner = inner, Builder(builder)
            inner.captured, inner.has_assumed = captured, failed.has_assumed
            built[inner] = error
    if all(isinstance(outputs, ModelError) for outputs in built.values()):
        raise ModelError("; and ".join(map(str, built.values())))
    return built


def join_arms(
    builder: Builder, condition: Expr, built: Mapping[Builder, Sequence[Value] | ModelError]
) -> Sequence[Value]:
    """The outputs of the first arm if the condition holds, or else those of the second.

    They must agree in type and rank. An arm that is invalid fails only when it is taken.
    """
    valid = [outputs for outputs in built.values() if not isinstance(outputs, ModelError)]
    for inner in built:
        builder.note_assumptions(inner)
    local = defined_in(*built)
    sizes: dict[tuple[ir.Expr, ir.Expr], ir.Var] = {}

    def size(a: Size, b: Size) -> Size:
        if same(a, b) and not is_local(a, local):
            return a
        return Expr(sizes.setdefault((to_node(a), to_node(b)), builder.new_size()))

    result_types = [
        (tuple(map(size, yes.shape, no.shape)), _passed_type(yes, no))
        for yes, no in zip(valid[0], valid[-1])
    ]
    results = builder.call_many(
        choice,
        *next(iter(built)).captured.values(),
        condition=condition,
        arms=tuple(_arm(*item, result_types) for item in built.items()),
        results=tuple(result_types),
        sizes=tuple(sizes.values()),
    )
    _defined(builder, results, list(sizes.values()), built)
    return _as_declared(builder, results, valid[0])


def choose(
    builder: Builder, condition: Expr, arms: Sequence[Callable[[Builder], Sequence[Value]]]
) -> Sequence[Value]:
    """Each arm is given the builder to use."""
    return join_arms(builder, condition, build_arms(builder, arms))


def _arm(
    inner: Builder, outputs: Sequence[Value] | ModelError, result_types: Sequence[TensorType]
) -> Graph:
    if not isinstance(outputs, ModelError):
        return _body(inner, (), _passed(inner, outputs, [dtype for _, dtype in result_types]))
    # The arm may be invalid only under what it assumed on the way to its error.
    retry = index.TRUE if inner.has_assumed else index.FALSE
    failure = Guard(index.FALSE, literal(str(outputs)), (), retry)
    return dataclasses.replace(_body(inner, (), ()), guards=(failure,))


@dataclasses.dataclass(frozen=True)
class Iteration:
    """What a step gives: the next states, a row for each stack, and whether to go on.

    `appended` has for each log the tensors whose elements it gets, as whole rows.
    """

    states: Sequence[Value]
    rows: Sequence[Value] = ()
    again: Expr | bool = True
    appended: Sequence[Sequence[Value]] = ()


# Takes the builder to use, the number of the step, and the states followed by the logs.
StepBuilder = Callable[[Builder, Size, Sequence[Value]], Iteration]


def repeat(
    builder: Builder,
    limit: Size,
    initial: Sequence[Value],
    build_step: StepBuilder,
    log_rows: Sequence[TensorType] = (),
    must_stop: bool = False,
) -> tuple[Sequence[Value], Sequence[Value]]:
    """The last states and logs, and the stacks, after at most `limit` (not negative) steps.

    A log is a list that starts empty, with rows of a type in `log_rows`. A step reads it and
    appends to it. With `must_stop`, the limit is not the model's own, so a loop that always goes
    on is an error. `build_step` reaches outer values through `capture`. It is called again if a
    state's size varies, or if a step computes a 16-bit state, which is then carried in float32.
    A state that a step passes on unchanged is not carried at all, so weights stay constants.
    """
    if same(limit, 1) and not log_rows:
        iteration = build_step(builder, 0, initial)
        return iteration.states, [builder.call(unsqueeze, row, axes=(0,)) for row in iteration.rows]
    step, shapes = builder.new_size(), [list(value.shape) for value in initial]
    lengths = [builder.new_size() for _ in log_rows]
    sizes, types = [step, *lengths], [_passed_type(x) for x in initial]
    while True:
        inner = Builder(builder)
        inner.steps += (Expr(step),)
        states = [inner.input("state", dtype, shape) for dtype, shape in zip(types, shapes)]
        given = _as_declared(inner, states, initial)
        logs = [
            inner.input("log", dtype, (Expr(length), *row))
            for length, (row, dtype) in zip(lengths, log_rows)
        ]
        iteration = build_step(inner, Expr(step), [*given, *logs])
        if any(invariant := [new is old for old, new in zip(given, iteration.states)]):
            carried = [x for x, is_fixed in zip(initial, invariant) if not is_fixed]
            fixed = {n: x for n, x in enumerate(initial) if invariant[n]}
            own_step = functools.partial(_step_without, fixed, builder, build_step)
            finals, stacked = repeat(builder, limit, carried, own_step, log_rows, must_stop)
            return _merged(fixed, finals), stacked
        varying = [
            (shape, axis)
            for shape, old, new in zip(shapes, given, iteration.states)
            for axis in _changed_axes(old, new)
            if to_node(shape[axis]) not in sizes
        ]
        needed = list(map(_passed_type, given, iteration.states))
        if not varying and needed == types:
            break
        types = needed
        for shape, axis in varying:
            sizes.append(builder.new_size())
            shape[axis] = Expr(sizes[-1])
    builder.note_assumptions(inner)
    if must_stop and proved(iteration.again):
        raise ModelError("the loop never ends: give it a trip count or a condition")
    local = {*sizes, *defined_in(inner)}

    def row_size(size: Size) -> Size:
        if not is_local(size, local):
            return size
        sizes.append(builder.new_size())
        return Expr(sizes[-1])

    def final_log(log: Value, appended: Sequence[Value]) -> TensorType:
        added = sum(product(x.shape) for x in appended) // product(log.shape[1:])
        is_regular = proved(iteration.again) and not is_local(added, local)
        length = simplest(limit * added) if is_regular else log.shape[0]
        return (length, *log.shape[1:]), log.dtype

    count = limit if proved(iteration.again) else Expr(step)
    stacks = [((count, *map(row_size, row.shape)), _passed_type(row)) for row in iteration.rows]
    result_types = (*((x.shape, x.dtype) for x in states), *stacks)
    outputs = [*iteration.states, *iteration.rows]
    passed = _passed(inner, outputs, [dtype for _, dtype in result_types])
    results = builder.call_many(
        repetition,
        *_passed(builder, initial, types),
        *inner.captured.values(),
        body=_body(inner, states, [*passed, *(x for own in iteration.appended for x in own)], logs),
        limit=limit,
        again=Expr(to_node(iteration.again)),
        step=step,
        carried=len(states),
        results=(*result_types, *map(final_log, logs, iteration.appended)),
        sizes=tuple(sizes),
        appends=tuple(number for number, own in enumerate(iteration.appended) for _ in own),
    )
    _defined(builder, results, sizes, [inner])
    values = _as_declared(builder, results, outputs)
    return [*values[: len(states)], *results[len(values) :]], values[len(states) :]


def _merged(fixed: Mapping[int, Value], others: Sequence[Value]) -> list[Value]:
    """The `fixed` values at their positions, and the others in the gaps."""
    rest = iter(others)
    return [fixed[n] if n in fixed else next(rest) for n in range(len(fixed) + len(others))]


def _step_without(
    fixed: Mapping[int, Value],
    owner: Builder,
    build_step: StepBuilder,
    inner: Builder,
    step: Size,
    states: Sequence[Value],
) -> Iteration:
    """A step that reads its loop-invariant states from outside the loop."""
    captured = {n: capture(inner, owner, x) for n, x in fixed.items()}
    iteration = build_step(inner, step, _merged(captured, states))
    carried = [x for n, x in enumerate(iteration.states) if n not in fixed]
    return dataclasses.replace(iteration, states=carried)


def check_rank(old: Value, new: Value) -> None:
    if old.ndim != new.ndim:
        raise RanksDiffer(f"a step turns a state with {old.ndim} axes into one with {new.ndim}")


def _changed_axes(old: Value, new: Value) -> list[int]:
    if old.dtype != new.dtype:
        raise ModelError(f"a step turns a state of type {old.dtype} into {new.dtype}")
    check_rank(old, new)
    return [axis for axis in range(old.ndim) if not same(old.shape[axis], new.shape[axis])]
