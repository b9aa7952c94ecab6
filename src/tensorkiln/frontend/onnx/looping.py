"""Loops over items of any kind. The body is converted again until the carriers fit it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from tensorkiln.frontend.onnx.carriers import Carrier, carrier_for, tensors
from tensorkiln.frontend.onnx.items import Item
from tensorkiln.graph import control
from tensorkiln.graph.builder import Builder
from tensorkiln.graph.control import Turn
from tensorkiln.graph.graph import Value
from tensorkiln.graph.ops.sizes import proved
from tensorkiln.ir.rewrite import variables
from tensorkiln.te.expr import Expr, Size, to_node

# A loop of up to this many steps can be written out, where generated code cannot run it.
MOST_UNROLLED = 512

# Takes the builder to use, the number of the step, and the states. Gives whether to go on, and
# the next states followed by a row for each stack.
Stepper = Callable[[Builder, Size, Sequence[Item]], tuple[Expr, Sequence[Item]]]


class _TooNarrow(Exception):
    """A step does not fit the carriers, but would fit these."""

    def __init__(self, carriers: list[Carrier]) -> None:
        self.carriers = carriers


def repeat(
    builder: Builder,
    limit: Size,
    initial: Sequence[Item],
    stepper: Stepper,
    must_stop: bool = False,
) -> list[Item]:
    """The last states and then the stacks. `limit` and `must_stop` are as in `control.repeat`."""
    carriers = list(map(carrier_for, initial))
    while True:
        try:
            return _repeat_with(carriers, builder, limit, initial, stepper, must_stop)
        except _TooNarrow as wider:
            carriers = wider.carriers


def _repeat_with(
    carriers: list[Carrier],
    builder: Builder,
    limit: Size,
    initial: Sequence[Item],
    stepper: Stepper,
    must_stop: bool,
) -> list[Item]:
    first = [x for carrier, item in zip(carriers, initial) for x in carrier.states(builder, item)]
    outer = set(variables(*(size for x in first for size in x.tensor.node.shape)))
    kinds = [kind for carrier in carriers for kind in carrier.logs()]

    def items(owner: Builder, values: Sequence[Value]) -> list[Item]:
        states, logs = iter(values[: len(first)]), iter(values[len(first) :])
        return [carrier.item(owner, states, logs) for carrier in carriers]

    def turn(inner: Builder, step: Size, values: Sequence[Value]) -> Turn:
        before = items(inner, values)
        again, outputs = stepper(inner, step, before)
        sizes = variables(to_node(step), *(size for x in values for size in x.tensor.node.shape))
        local = (set(sizes) - outer) | control.defined_in(inner)
        is_local = functools.partial(control.is_local, local=local)
        changes = list(zip(carriers, before, outputs))
        wider = [carrier.widened(old, new, is_local) for carrier, old, new in changes]
        if isinstance(limit, int) and limit <= MOST_UNROLLED and proved(again):
            # Where a rank changes, such a loop is better written out: each step then knows its own.
            for old, new in zip(before, outputs):
                if isinstance(old, Value) and isinstance(new, Value):
                    control.check_rank(old, new)
        if wider != carriers:
            raise _TooNarrow(wider)
        return Turn(
            [x for carrier, _, new in changes for x in carrier.states(inner, new)],
            tensors(inner, outputs[len(carriers) :]),
            again,
            [x for carrier, old, new in changes for x in carrier.appended(inner, old, new)],
        )

    finals, stacks = control.repeat(builder, limit, first, turn, kinds, must_stop)
    return [*items(builder, finals), *stacks]
