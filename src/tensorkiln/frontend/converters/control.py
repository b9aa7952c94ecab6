"""If, Loop and Scan."""

import functools
from collections.abc import Sequence

import numpy as np

from tensorkiln import te
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.frontend.items import Item, Listed
from tensorkiln.frontend.registry import Node, converts
from tensorkiln.frontend.scope import Subgraph
from tensorkiln.graph import control
from tensorkiln.graph.builder import Builder
from tensorkiln.graph.control import RanksDiffer, Turn, capture
from tensorkiln.graph.graph import Value
from tensorkiln.ir.expr import MAX_SIZE
from tensorkiln.ops import assemble, views
from tensorkiln.ops.reshape import unsqueeze
from tensorkiln.ops.sizes import agree, larger, normalize_axis, proved, simplest
from tensorkiln.te.expr import Expr, Size, to_index, to_node
from tensorkiln.te.functions import select

# A loop whose states change their ranks, or are sequences, is written out up to this many steps.
_MOST_UNROLLED = 512


def _flag(node: Node, builder: Builder, item: Item, what: str) -> Expr:
    if not isinstance(item, Value) or item.dtype != "bool":
        raise ModelError(f"{what} must be a tensor of type bool")
    inner = Node(builder, node.opset, ())
    return inner.known(inner.scalar(item, what), what)[0]


def _tensors(items: Sequence[Item]) -> list[Value]:
    tensors = [item for item in items if isinstance(item, Value)]
    if len(tensors) < len(items):
        raise RanksDiffer("it passes on a sequence or an optional")
    return tensors


def _check_outputs(graph: Subgraph, count: int) -> None:
    if len(graph.graph.output) != count:
        raise ModelError(f"its subgraph must have {count} outputs, not {len(graph.graph.output)}")


@converts("If", keeps_types=True)
def _if(node: Node, cond: Value, *, then_branch: Subgraph, else_branch: Subgraph) -> Sequence[Item]:
    condition = _flag(node, node.builder, cond, "cond")
    for arm, is_taken in ((then_branch, condition), (else_branch, ~condition)):
        if proved(is_taken):
            _check_outputs(arm, len(node.used))
            return arm(node.builder, ())

    def convert(arm: Subgraph, inner: Builder) -> list[Value]:
        _check_outputs(arm, len(node.used))
        return _tensors(arm(inner, ()))

    arms = [lambda inner: convert(then_branch, inner), lambda inner: convert(else_branch, inner)]
    try:
        return control.choose(node.builder, condition, arms)
    except RanksDiffer as difference:
        raise node.undecided(f"the condition (as {difference})", condition) from None


@converts("Loop", keeps_types=True)
def _loop(
    node: Node,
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
    [limit] = builder.named_shape([simplest(te.minimum(Expr(to_index(limit, "M")), MAX_SIZE))])

    def run_body(inner: Builder, step: Size, states: Sequence[Item]) -> tuple[Expr, list[Item]]:
        number = inner.symbolic([Expr(to_index(step, "a step"))], (), "int64")
        again, *rest = body(inner, [number, inner.constant(np.array(True)), *states])
        return _flag(node, inner, again, "the condition") if cond else Expr(to_node(True)), rest

    def stepper(inner: Builder, step: Size, states: Sequence[Value]) -> Turn:
        again, outputs = run_body(inner, step, states)
        if not trips and proved(again):
            raise ModelError("the loop never ends: give it a trip count or a condition")
        values = _tensors(outputs)
        return Turn(values[: len(states)], values[len(states) :], again)

    try:
        finals, stacks = control.repeat(builder, limit, _tensors(initial), stepper)
        return [*finals, *stacks]
    except RanksDiffer as difference:
        reason = str(difference)
    count = node.fixed(limit, f"the trip count (as {reason})")
    states, rows = list(initial), []
    for step in range(count):
        if step == _MOST_UNROLLED:
            raise UnsupportedError(
                f"{reason}, which is supported only up to {_MOST_UNROLLED} steps; make it a scan"
                " output"
            )
        again, outputs = run_body(builder, step, states)
        states = outputs[: len(initial)]
        rows.append(_tensors(outputs[len(initial) :]))
        if proved(~again):
            break
        if not proved(again) and step + 1 < count:
            raise node.undecided(f"the condition (as {reason})", again)
    return [*states, *(_stack(node, column) for column in zip(*rows))]


def _stack(node: Node, values: Sequence[Value]) -> Value:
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
        outputs = _tensors(body(inner, [*states, *rows]))
        return Turn(outputs[: len(states)], outputs[len(states) :])

    return control.repeat(builder, length, initial, stepper)


def _split_inputs(node: Node, body: Subgraph, values: Sequence[Value], scanned: int) -> int:
    """The number of states."""
    _check_outputs(body, len(node.used))
    if not 1 <= scanned <= len(values) or len(values) - scanned > len(node.used):
        raise ModelError(f"num_scan_inputs cannot be {scanned} with these inputs and outputs")
    return len(values) - scanned


@converts("Scan", since=9, keeps_types=True)
def _scan(
    node: Node,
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
    node: Node,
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
            length = Node(inner, node.opset, ()).size(own(lengths), "sequence_lens")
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
def _sequence_map(node: Node, first: Listed, *others: Item, body: Subgraph) -> Sequence[Item]:
    _check_outputs(body, len(node.used))
    if any(isinstance(x, Listed) and len(x.values) != len(first.values) for x in others):
        raise ModelError("its sequences must have the same length")
    if not first.values:
        raise UnsupportedError("an empty sequence gives its outputs no type")
    rows = []
    for position in range(len(first.values)):
        inputs = [x.values[position] if isinstance(x, Listed) else x for x in (first, *others)]
        rows.append(_tensors(body(node.builder, inputs)))
    return [Listed(column, column[0].dtype) for column in zip(*rows)]
