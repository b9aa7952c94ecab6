"""If, Loop and Scan."""

import functools
from collections.abc import Sequence

import numpy as np

from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.frontend.onnx import looping, signature
from tensorkiln.frontend.onnx.branching import branch
from tensorkiln.frontend.onnx.carriers import tensors
from tensorkiln.frontend.onnx.converters.sequences import item_at
from tensorkiln.frontend.onnx.items import Either, Item, Listed, Single, captured, singles
from tensorkiln.frontend.onnx.looping import MOST_UNROLLED
from tensorkiln.frontend.onnx.registry import OnnxNode, converts
from tensorkiln.frontend.onnx.scope import Subgraph
from tensorkiln.graph import control
from tensorkiln.graph.builder import Builder
from tensorkiln.graph.control import RanksDiffer, Turn, capture
from tensorkiln.graph.graph import Value
from tensorkiln.graph.ops import assemble, views
from tensorkiln.graph.ops.reshape import unsqueeze
from tensorkiln.graph.ops.sizes import (
    agree,
    larger,
    late_variables,
    normalize_axis,
    proved,
    simplest,
    smaller,
)
from tensorkiln.graph.pinning import NeedsSpecialization
from tensorkiln.ir.expr import MAX_SIZE
from tensorkiln.te.expr import Expr, Size, to_index, to_node
from tensorkiln.te.functions import select

# A loop of this many steps that carries a sequence is written out, so its tensors need no copies.
_FEW_STEPS = 4


def _flag(node: OnnxNode, builder: Builder, item: Item, what: str) -> Expr:
    if not isinstance(item, Value | Either) or item.dtype != "bool":
        raise ModelError(f"{what} must be a tensor of type bool")
    inner, [value] = OnnxNode(builder, node.opset, ()), tensors(builder, [item])
    return inner.known(inner.scalar(value, what), what)[0]


def _check_outputs(graph: Subgraph, count: int) -> None:
    if len(graph.graph.output) != count:
        raise ModelError(f"its subgraph must have {count} outputs, not {len(graph.graph.output)}")


@converts("If", keeps_types=True)
def _if(
    node: OnnxNode, cond: Value, *, then_branch: Subgraph, else_branch: Subgraph
) -> Sequence[Item]:
    def convert(arm: Subgraph, inner: Builder) -> list[Item]:
        _check_outputs(arm, len(node.used))
        return arm(inner, ())

    condition = _flag(node, node.builder, cond, "cond")
    for arm, is_taken in ((then_branch, condition), (else_branch, ~condition)):
        if proved(is_taken):
            return convert(arm, node.builder)
    arms = [functools.partial(convert, arm) for arm in (then_branch, else_branch)]
    try:
        return branch(node.builder, condition, arms, ranks_may_differ=False)
    except RanksDiffer as difference:
        need = node.undecided(f"the condition (as {difference})", condition)
    # Specialising on what decides a size would mean a compilation for nearly every call.
    if isinstance(need, NeedsSpecialization) and not any(
        x.is_size for x in late_variables(condition)
    ):
        raise need
    try:
        return branch(node.builder, condition, arms, ranks_may_differ=True)
    except RanksDiffer:
        raise need from None


def _declared_one(body: Subgraph, position: int) -> tuple[int, ...]:
    """The shape of the step's number or of the condition: a scalar, unless the body has an axis."""
    inputs = body.graph.input
    return (1,) if position < len(inputs) and signature.declared_shape(inputs[position]) else ()


@converts("Loop", keeps_types=True)
def _loop(
    node: OnnxNode,
    trips: Value | None = None,
    cond: Value | None = None,
    *initial: Item,
    body: Subgraph,
) -> Sequence[Item]:
    builder = node.builder
    _check_outputs(body, 1 + len(node.used))
    if len(node.used) < len(initial):
        raise ModelError(f"it carries {len(initial)} values, so it needs as many outputs")
    limit: Size = MAX_SIZE
    if trips:
        limit = larger(node.sizes(node.scalar(trips, "M"), "M")[0], 0)
    if cond:
        limit = simplest(select(_flag(node, builder, cond, "cond"), limit, 0))
    [limit] = builder.named_shape([smaller(limit, MAX_SIZE)])

    def run_body(inner: Builder, step: Size, states: Sequence[Item]) -> tuple[Expr, list[Item]]:
        number = inner.symbolic([Expr(to_index(step, "a step"))], _declared_one(body, 0), "int64")
        going = inner.constant(np.full(_declared_one(body, 1), True))
        again, *rest = body(inner, [number, going, *states])
        return _flag(node, inner, again, "the condition"), rest

    if isinstance(limit, int) and _is_worth_unrolling(node, limit, initial, run_body):
        return _unrolled(node, limit, initial, run_body, "")
    try:
        return looping.repeat(builder, limit, initial, run_body, must_stop=not trips)
    except UnsupportedError as error:
        # Step by step, the length of a sequence and the positions in it are constants.
        if not _has_sequences(initial) and not isinstance(error, RanksDiffer):
            raise
        reason = str(error)
    count = node.fixed(limit, f"the trip count (as {reason})")
    return _unrolled(node, count, initial, run_body, reason)


def _has_sequences(items: Sequence[Item]) -> bool:
    return any(isinstance(item, Listed) for item in items)


def _is_worth_unrolling(
    node: OnnxNode, count: int, initial: Sequence[Item], stepper: looping.Stepper
) -> bool:
    """Whether the steps are few, and a trial that leaves no trace finds their conditions known."""
    if not 1 < count <= _FEW_STEPS or not _has_sequences(initial):
        return count == 1
    trial = Builder(node.builder)
    states = [captured(trial, node.builder, item) for item in initial]
    try:
        _unrolled(OnnxNode(trial, node.opset, node.used), count, states, stepper, "")
    except UnsupportedError:
        return False
    return True


def _unrolled(
    node: OnnxNode, count: int, initial: Sequence[Item], stepper: looping.Stepper, reason: str
) -> list[Item]:
    states, rows = list(initial), []
    for step in range(count):
        if step == MOST_UNROLLED:
            raise UnsupportedError(
                f"{reason}, which is supported only up to {MOST_UNROLLED} steps; make it a scan"
                " output"
            )
        again, outputs = stepper(node.builder, step, states)
        states = list(outputs[: len(initial)])
        rows.append(tensors(node.builder, outputs[len(initial) :]))
        if proved(~again):
            break
        if not proved(again) and step + 1 < count:
            raise node.undecided(f"the condition (as {reason})", again)
    return [*states, *(_stack(node, column) for column in zip(*rows))]


def _stack(node: OnnxNode, values: Sequence[Value]) -> Value:
    return node.call(assemble.concat, *(node.call(unsqueeze, x, axes=(0,)) for x in values), axis=0)


def _for_each(given: Sequence[int], count: int, name: str) -> Sequence[int]:
    if given and len(given) != count:
        raise ModelError(f"attribute {name} must have {count} entries, but has {len(given)}")
    return given or (0,) * count


def _common(builder: Builder, sizes: Sequence[Size], what: str) -> Size:
    return builder.requiring(lambda: functools.reduce(lambda a, b: agree(a, b, what), sizes))


def _scanned(
    builder: Builder,
    body: Subgraph,
    initial: Sequence[Value],
    inputs: Sequence[Value],
    axes: Sequence[int],
    directions: Sequence[int],
) -> tuple[Sequence[Value], Sequence[Value]]:
    length = _common(builder, [x.shape[axis] for x, axis in zip(inputs, axes)], "the lengths")

    def stepper(inner: Builder, step: Size, states: Sequence[Value]) -> Turn:
        rows = [
            inner.call(
                views.row,
                capture(inner, builder, x),
                axis=axis,
                position=simplest(length - 1 - step if is_reversed else step),
            )
            for x, axis, is_reversed in zip(inputs, axes, directions)
        ]
        outputs = tensors(inner, body(inner, [*states, *rows]))
        return Turn(outputs[: len(states)], outputs[len(states) :])

    return control.repeat(builder, length, initial, stepper)


def _split_inputs(node: OnnxNode, body: Subgraph, values: Sequence[Value], scanned: int) -> int:
    """The number of states."""
    _check_outputs(body, len(node.used))
    if not 1 <= scanned <= len(values) or len(values) - scanned > len(node.used):
        raise ModelError(f"num_scan_inputs cannot be {scanned} with these inputs and outputs")
    return len(values) - scanned


@converts("Scan", since=9, keeps_types=True)
def _scan(
    node: OnnxNode,
    *values: Value,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: tuple[int, ...] = (),
    scan_input_directions: tuple[int, ...] = (),
    scan_output_axes: tuple[int, ...] = (),
    scan_output_directions: tuple[int, ...] = (),
) -> Sequence[Value]:
    carried = _split_inputs(node, body, values, num_scan_inputs)
    inputs, given = values[carried:], _for_each(scan_input_axes, num_scan_inputs, "scan_input_axes")
    axes = [normalize_axis(axis, x.ndim) for axis, x in zip(given, inputs)]
    directions = _for_each(scan_input_directions, num_scan_inputs, "scan_input_directions")
    finals, stacks = _scanned(node.builder, body, values[:carried], inputs, axes, directions)
    outputs = []
    for stack, axis, is_reversed in zip(
        stacks,
        _for_each(scan_output_axes, len(stacks), "scan_output_axes"),
        _for_each(scan_output_directions, len(stacks), "scan_output_directions"),
    ):
        order = list(range(1, stack.ndim))
        order.insert(normalize_axis(axis, stack.ndim), 0)
        stack = node.call(views.flip, stack, axis=0) if is_reversed else stack
        outputs.append(node.call(views.transpose, stack, order=tuple(order)))
    return [*finals, *outputs]


@converts("Scan", keeps_types=True)
def _scan_8(
    node: OnnxNode,
    lengths: Value | None,
    *values: Value,
    body: Subgraph,
    num_scan_inputs: int,
    directions: tuple[int, ...] = (),
) -> Sequence[Value]:
    """Every input has a batch axis first, and the scanned ones their sequence next."""
    carried, builder = _split_inputs(node, body, values, num_scan_inputs), node.builder
    ways = _for_each(directions, num_scan_inputs, "directions")
    for position, x in enumerate(values):
        normalize_axis(int(position >= carried), x.ndim)
    batched = (*values, *filter(None, [lengths]))
    batch = _common(builder, [size for x in batched for size in x.shape[:1]], "the batch sizes")
    longest = values[-1].shape[1]

    def stepper(inner: Builder, sample: Size, _: Sequence[Value]) -> Turn:
        def own(x: Value) -> Value:
            return inner.call(views.row, capture(inner, builder, x), axis=0, position=sample)

        initial, inputs = list(map(own, values[:carried])), list(map(own, values[carried:]))
        if lengths:
            length = OnnxNode(inner, node.opset, ()).size(own(lengths), "sequence_lens")
            bounds = {"starts": (0,), "ends": (length,), "axes": (0,), "steps": (1,)}
            inputs = [inner.call(views.strided_slice, x, **bounds) for x in inputs]
        finals, stacks = _scanned(inner, body, initial, inputs, [0] * len(inputs), ways)
        padded = []
        for stack in stacks:
            zeros = (0,) * stack.ndim
            after = (simplest(longest - stack.shape[0]), *zeros[1:])
            padded.append(inner.call(assemble.pad, stack, None, before=zeros, after=after))
        return Turn((), [*finals, *padded])

    return control.repeat(builder, batch, (), stepper)[1]


@converts("SequenceMap", keeps_types=True)
def _sequence_map(node: OnnxNode, first: Listed, *others: Item, body: Subgraph) -> Sequence[Item]:
    _check_outputs(body, len(node.used))
    builder, given = node.builder, (first, *others)
    lengths = [x.length for x in given if isinstance(x, Listed)]
    length = _common(builder, lengths, "the lengths of its sequences")
    if not first.parts:
        raise UnsupportedError("an empty sequence gives its outputs no type")

    def mapped(inner: Builder, position: Size) -> list[Value]:
        inputs = [
            item_at(inner, x, position) if isinstance(x, Listed) else captured(inner, builder, x)
            for x in given
        ]
        return tensors(inner, body(inner, inputs))

    if isinstance(length, int) and all(isinstance(part, Single) for part in first.parts):
        rows = [mapped(builder, position) for position in range(length)]
        return [Listed(singles(builder, *column), column[0].dtype) for column in zip(*rows)]

    def append(inner: Builder, step: Size, lists: Sequence[Item]) -> tuple[Expr, list[Item]]:
        pairs = zip((x for x in lists if isinstance(x, Listed)), mapped(inner, step))
        return Expr(to_node(True)), [
            Listed((*x.parts, Single(inner, y)), y.dtype) for x, y in pairs
        ]

    empty = [Listed((), x.dtype) for x in mapped(Builder(builder), Expr(builder.new_size()))]
    return looping.repeat(builder, length, empty, append)
