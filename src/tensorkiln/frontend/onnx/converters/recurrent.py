"""RNN, GRU and LSTM: one product for the inputs of all steps, then a loop for each direction."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np

from tensorkiln.errors import ModelError, UnsupportedError, quoted
from tensorkiln.frontend.onnx.registry import Converter, OnnxNode, choose, converts
from tensorkiln.graph import control
from tensorkiln.graph.builder import Builder
from tensorkiln.graph.control import Turn, capture
from tensorkiln.graph.graph import Value
from tensorkiln.graph.ops import assemble, creation, elementwise, recurrent, views
from tensorkiln.graph.ops.matmul import matmul
from tensorkiln.graph.ops.recurrent import ACTIVATIONS, Activation
from tensorkiln.graph.ops.registry import Operator
from tensorkiln.graph.ops.reshape import unsqueeze
from tensorkiln.graph.ops.sizes import replaced, require_rank, require_shape, same, simplest
from tensorkiln.te.expr import Size

# Whether each direction runs backwards.
DIRECTIONS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


@dataclasses.dataclass(frozen=True)
class LayerKind:
    cell: Operator
    gates: int
    activations: tuple[str, ...]
    states: tuple[str, ...] = ("initial_h",)


KINDS = {
    "RNN": LayerKind(recurrent.rnn_cell, 1, ("Tanh",)),
    "GRU": LayerKind(recurrent.gru_cell, 3, ("Sigmoid", "Tanh")),
    "LSTM": LayerKind(
        recurrent.lstm_cell, 4, ("Sigmoid", "Tanh", "Tanh"), ("initial_h", "initial_c")
    ),
}


def named_functions(
    kind: LayerKind,
    ways: int,
    names: Sequence[str],
    alphas: Sequence[float],
    betas: Sequence[float],
) -> list[tuple[Activation, ...]]:
    """Those of each direction. Only a function that has a parameter uses up a value."""
    each = len(kind.activations)
    names = names or kind.activations * ways
    # RNN's default has two entries whatever the direction, and exporters write it out.
    if len(names) != each * ways and (each, len(names)) != (1, 2):
        raise ModelError(f"attribute activations must have {each * ways} entries, not {len(names)}")
    values = {"alpha": iter(alphas), "beta": iter(betas)}
    found = []
    for name in names:
        if name.lower() not in ACTIVATIONS:
            raise UnsupportedError(
                f"there is no activation {quoted(name)}; use one of {', '.join(ACTIVATIONS)}"
            )
        defaults = ACTIVATIONS[name.lower()][1].items()
        found.append((name.lower(), tuple((key, next(values[key], x)) for key, x in defaults)))
    return [tuple(found[way * each : (way + 1) * each]) for way in range(ways)]


def gate_biases(
    node: OnnxNode, both: Value, hidden: Size, reset_after: bool
) -> tuple[Value, Value | None]:
    """What is added to the input's product, and what must wait for the reset gate."""
    width = simplest(both.shape[0] // 2)
    first, second = node.builder.call_many(views.split, both, axis=0, sizes=(width, width))
    if not reset_after:
        return node.call(elementwise.add, first, second), None
    before_reset, after_reset = node.builder.call_many(
        views.split, second, axis=0, sizes=(2 * hidden, hidden)
    )
    before_reset = node.call(assemble.pad, before_reset, None, before=(0,), after=(hidden,))
    return node.call(elementwise.add, first, before_reset), after_reset


@dataclasses.dataclass(frozen=True)
class Direction:
    """One direction of a layer. Its values belong to `owner`. A sequence that ends stands still."""

    owner: Builder
    cell: Callable[..., Sequence[Value]]
    inputs: Value
    parameters: Sequence[Value | None]
    initial: Sequence[Value]
    lengths: Value | None
    backwards: bool
    wants_rows: bool

    def results(self) -> list[Value | None]:
        """The output of every step, if it is wanted, and the last states."""
        owner, batch = self.owner, self.inputs.shape[1]
        if isinstance(batch, int):
            found = self._loop(owner, batch)
        else:
            # A tile for any batch has several rows, and would do a lone sample's work in each.
            arms = [functools.partial(self._loop, batch=size) for size in (1, batch)]
            found = control.choose(owner, batch == 1, arms)
        finals, rows = found[: len(self.initial)], found[-1] if self.wants_rows else None
        if self.lengths:
            keep = functools.partial(owner.call, recurrent.within_length, self.lengths, time=0)
            finals = [keep(state, None) for state in finals]
        return [owner.call(views.flip, rows, axis=0) if rows and self.backwards else rows, *finals]

    def _loop(self, builder: Builder, batch: Size) -> Sequence[Value]:
        """The last states and then the stacked rows, in code for one size of batch."""
        steps, dynamic_batch = self.inputs.shape[:2]

        def stepper(inner: Builder, step: Size, old: Sequence[Value]) -> Turn:
            own = functools.partial(capture, inner, self.owner)
            time = simplest(steps - 1 - step if self.backwards else step)
            x = inner.call(views.row, own(self.inputs), axis=0, position=time)
            parameters = (value and own(value) for value in self.parameters)
            new = self.cell(inner, _with_batch(inner, x, batch), *parameters, *old)
            row = new[0]
            if self.lengths:
                lengths = own(self.lengths)
                mask = functools.partial(inner.call, recurrent.within_length, lengths, time=time)
                row, new = mask(row, None), list(map(mask, new, old))
            return Turn(new, [row] * self.wants_rows)

        first = [_with_batch(builder, capture(builder, self.owner, x), batch) for x in self.initial]
        finals, stacks = control.repeat(builder, steps, first, stepper)
        return [_with_batch(builder, x, dynamic_batch) for x in (*finals, *stacks)]


def _with_batch(builder: Builder, x: Value, batch: Size) -> Value:
    """`x` with an equal size, written another way, on its last axis but one."""
    if same(x.shape[-2], batch):
        return x
    return builder.call(views.resized, x, shape=replaced(x.shape, x.ndim - 2, batch))


def _layer(kind: LayerKind) -> Converter:
    def convert(
        node: OnnxNode,
        x: Value,
        w: Value,
        r: Value,
        bias: Value | None = None,
        lengths: Value | None = None,
        initial_h: Value | None = None,
        initial_c: Value | None = None,
        peepholes: Value | None = None,
        *,
        activations: tuple[str, ...] = (),
        activation_alpha: tuple[float, ...] = (),
        activation_beta: tuple[float, ...] = (),
        clip: float | None = None,
        direction: str = "forward",
        hidden_size: int | None = None,
        input_forget: int = 0,
        layout: int = 0,
        linear_before_reset: int = 0,
    ) -> list[Value | None]:
        builder, ways = node.builder, choose("direction", direction, DIRECTIONS)
        batch_first, count = choose("layout", layout, {0: False, 1: True}), len(ways)
        functions = named_functions(kind, count, activations, activation_alpha, activation_beta)
        if clip is not None and not clip > 0:
            raise ModelError(f"attribute clip must be positive, but is {clip}")
        require_rank(x.tensor, "input X", 3, 3)
        require_rank(r.tensor, "input R", 3, 3)
        x = node.call(views.transpose, x, order=(1, 0, 2)) if batch_first else x
        steps, batch, depth = x.shape
        hidden = r.shape[2] if hidden_size is None else hidden_size
        width, state_axis = kind.gates * hidden, int(batch_first)
        state_shape = (batch, count, hidden) if batch_first else (count, batch, hidden)

        def fitted(value: Value | None, name: str, *shape: Size) -> Value | None:
            """The input in the very sizes that it must have, so that no state seems to vary."""
            if value is None:
                return None
            builder.requiring(lambda: require_shape(value.tensor, shape, f"input {name}"))
            return node.call(views.resized, value, shape=shape)

        arrays = (
            fitted(w, "W", count, width, depth),
            fitted(r, "R", count, width, hidden),
            fitted(bias, "B", count, 2 * width),
            fitted(peepholes, "P", count, 3 * hidden),
        )
        lengths = fitted(lengths, "sequence_lens", batch)
        lengths = lengths and node.call(recurrent.checked_lengths, lengths, longest=steps)
        zero = builder.constant(np.zeros((), x.dtype))
        initial = [
            fitted(state, name, *state_shape) or node.call(creation.full, zero, shape=state_shape)
            for state, name in zip((initial_h, initial_c), kind.states)
        ]

        def one_way(way: int) -> list[Value | None]:
            w, r, b, p = (a and node.call(views.row, a, axis=0, position=way) for a in arrays)
            w, r = (node.call(views.transpose, matrix, order=(1, 0)) for matrix in (w, r))
            inputs, after_reset = node.call(matmul, x, w), None
            if b:
                b, after_reset = gate_biases(node, b, hidden, bool(linear_before_reset))
                inputs = node.call(elementwise.add, inputs, b)
            extras, options = {
                recurrent.gru_cell: ([after_reset], {"reset_after": bool(linear_before_reset)}),
                recurrent.lstm_cell: ([p], {"coupled": bool(input_forget)}),
            }.get(kind.cell, ([], {}))

            def cell(inner: Builder, *values: Value | None) -> Sequence[Value]:
                return inner.call_many(
                    kind.cell, *values, functions=functions[way], clip=clip, **options
                )

            states = [node.call(views.row, s, axis=state_axis, position=way) for s in initial]
            return Direction(
                builder, cell, inputs, [r, *extras], states, lengths, ways[way], node.wants(0)
            ).results()

        rows, *finals = zip(*map(one_way, range(count)))
        y = rows[0] and stack_directions(node, rows, 1)
        y = node.call(views.transpose, y, order=(2, 0, 1, 3)) if y and batch_first else y
        return [y, *(stack_directions(node, states, state_axis) for states in finals)]

    return convert


def stack_directions(node: OnnxNode, values: Sequence[Value], axis: int) -> Value:
    parts = (node.call(unsqueeze, value, axes=(axis,)) for value in values)
    return node.call(assemble.concat, *parts, axis=axis)


for _name, _kind in KINDS.items():
    converts(_name)(_layer(_kind))
