"""Builds a While over ONNX values. The body is converted again until the state's layouts fit it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from tensorkiln.frontend.onnx.loop_state import LoopState, initial_layout, plain_tensors
from tensorkiln.frontend.onnx.values import OnnxValue
from tensorkiln.graph import control
from tensorkiln.graph.builder import Builder
from tensorkiln.graph.control import Iteration
from tensorkiln.graph.graph import Value
from tensorkiln.graph.ops.sizes import proved
from tensorkiln.ir.rewrite import root_variables
from tensorkiln.te.expr import Expr, Size, to_node

# A loop of up to this many steps can be unrolled, where generated code cannot run it.
MOST_UNROLLED = 512

# Takes the builder to use, the number of the step, and the states. Gives whether to go on, and
# the next states followed by a row for each stack.
LoopBody = Callable[[Builder, Size, Sequence[OnnxValue]], tuple[Expr, Sequence[OnnxValue]]]


class _TooNarrow(Exception):
    """A step does not fit the layouts of the state, but would fit these."""

    def __init__(self, layouts: list[LoopState]) -> None:
        self.layouts = layouts


def repeat(
    builder: Builder,
    limit: Size,
    initial: Sequence[OnnxValue],
    body: LoopBody,
    must_stop: bool = False,
) -> list[OnnxValue]:
    """The last states and then the stacks. `limit` and `must_stop` are as in `control.repeat`."""
    layouts = list(map(initial_layout, initial))
    while True:
        try:
            return _repeat_with(layouts, builder, limit, initial, body, must_stop)
        except _TooNarrow as wider:
            layouts = wider.layouts


def _repeat_with(
    layouts: list[LoopState],
    builder: Builder,
    limit: Size,
    initial: Sequence[OnnxValue],
    body: LoopBody,
    must_stop: bool,
) -> list[OnnxValue]:
    first = [x for layout, value in zip(layouts, initial) for x in layout.states(builder, value)]
    outer = set(root_variables(*(size for x in first for size in x.tensor.node.shape)))
    kinds = [kind for layout in layouts for kind in layout.buffers()]

    def values(owner: Builder, tensors: Sequence[Value]) -> list[OnnxValue]:
        states, buffers = iter(tensors[: len(first)]), iter(tensors[len(first) :])
        return [layout.rebuild(owner, states, buffers) for layout in layouts]

    def build_step(inner: Builder, step: Size, tensors: Sequence[Value]) -> Iteration:
        before = values(inner, tensors)
        again, outputs = body(inner, step, before)
        shapes = [size for x in tensors for size in x.tensor.node.shape]
        sizes = root_variables(to_node(step), *shapes)
        local = (set(sizes) - outer) | control.defined_in(inner)
        is_local = functools.partial(control.is_local, local=local)
        changes = list(zip(layouts, before, outputs))
        wider = [layout.widened(old, new, is_local) for layout, old, new in changes]
        if isinstance(limit, int) and limit <= MOST_UNROLLED and proved(again):
            # Where a rank changes, such a loop is better unrolled: each step then has a fixed rank.
            for old, new in zip(before, outputs):
                if isinstance(old, Value) and isinstance(new, Value):
                    control.check_rank(old, new)
        if wider != layouts:
            raise _TooNarrow(wider)
        return Iteration(
            [x for layout, _, new in changes for x in layout.states(inner, new)],
            plain_tensors(inner, outputs[len(layouts) :]),
            again,
            [x for layout, old, new in changes for x in layout.appended(inner, old, new)],
        )

    finals, stacks = control.repeat(builder, limit, first, build_step, kinds, must_stop)
    return [*values(builder, finals), *stacks]
