"""One step of a recurrent layer.

Each cell takes the input's share of its gates, with the bias, as (batch, gates * hidden). Its
weights are (hidden, gates * hidden), and it gives the next states.
"""

import functools
from collections.abc import Callable

from tensorkiln import te
from tensorkiln.graph.ops import activations
from tensorkiln.graph.ops.elementwise import add, mapped, multiply, number, pointwise, tanh
from tensorkiln.graph.ops.matmul import matmul
from tensorkiln.graph.ops.registry import checked, operator
from tensorkiln.graph.ops.views import axis_slice
from tensorkiln.te import Expr, Tensor
from tensorkiln.te.expr import Size
from tensorkiln.te.functions import select

# A name in `ACTIVATIONS`, and the values of its parameters.
Activation = tuple[str, tuple[tuple[str, float], ...]]


@pointwise
def affine(x: Expr, *, alpha: float, beta: float) -> Expr:
    return x * alpha + beta


@pointwise
def scaled_tanh(x: Expr, *, alpha: float, beta: float) -> Expr:
    return te.tanh(x * beta) * alpha


@pointwise
def blend(share: Expr, a: Expr, b: Expr) -> Expr:
    return share * a + (1 - share) * b


# Each function, with the defaults of its parameters.
ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], dict[str, float]]] = {
    "relu": (activations.relu, {}),
    "tanh": (tanh, {}),
    "sigmoid": (activations.sigmoid, {}),
    "affine": (affine, {"alpha": 1.0, "beta": 0.0}),
    "leakyrelu": (activations.leaky_relu, {"alpha": 0.01}),
    "thresholdedrelu": (activations.thresholded_relu, {"alpha": 1.0}),
    "scaledtanh": (scaled_tanh, {"alpha": 1.0, "beta": 1.0}),
    "hardsigmoid": (activations.hard_sigmoid, {"alpha": 0.2, "beta": 0.5}),
    "elu": (activations.elu, {"alpha": 1.0}),
    "softsign": (activations.softsign, {}),
    "softplus": (activations.softplus, {}),
}


def _activate(activation: Activation, clip: float | None, x: Tensor) -> Tensor:
    name, parameters = activation
    if clip is not None:
        x = mapped(x, lambda value: te.clip(value, -clip, clip), "clipped")
    return ACTIVATIONS[name][0](x, **dict(parameters))


def _gates(x: Tensor, hidden: Size, count: int) -> list[Tensor]:
    return [axis_slice(x, x.ndim - 1, n * hidden, hidden) for n in range(count)]


@operator
def rnn_cell(
    x: Tensor, weights: Tensor, h: Tensor, *, functions: tuple[Activation, ...], clip: float | None
) -> Tensor:
    return _activate(functions[0], clip, add(matmul(h, weights), x))


@operator
def gru_cell(
    x: Tensor,
    weights: Tensor,
    reset_bias: Tensor | None,
    h: Tensor,
    *,
    functions: tuple[Activation, ...],
    clip: float | None,
    reset_after: bool,
) -> Tensor:
    """The gates are update, reset and candidate.

    With `reset_after`, the reset gate scales the state's product plus `reset_bias`, not the state.
    """
    f, g = (functools.partial(_activate, function, clip) for function in functions)
    hidden = h.shape[1]
    own = matmul(h, weights if reset_after else axis_slice(weights, 1, 0, 2 * hidden))
    given = _gates(x, hidden, 3)
    update, reset = (f(add(a, b)) for a, b in zip(_gates(own, hidden, 2), given))
    if reset_after:
        recalled = axis_slice(own, 1, 2 * hidden, hidden)
        recalled = multiply(reset, add(recalled, reset_bias) if reset_bias else recalled)
    else:
        recalled = matmul(multiply(reset, h), axis_slice(weights, 1, 2 * hidden, hidden))
    return blend(update, h, g(add(recalled, given[2])))


@operator
def lstm_cell(
    x: Tensor,
    weights: Tensor,
    peepholes: Tensor | None,
    h: Tensor,
    c: Tensor,
    *,
    functions: tuple[Activation, ...],
    clip: float | None,
    coupled: bool,
) -> tuple[Tensor, Tensor]:
    """The gates are input, output, forget and candidate. If `coupled`, forget is 1 - input."""
    hidden = h.shape[1]
    sums = _gates(add(matmul(h, weights), x), hidden, 4)

    def gate(n: int, cell: Tensor) -> Tensor:
        seen = peepholes and multiply(_gates(peepholes, hidden, 3)[n], cell)
        return _activate(functions[0], clip, add(sums[n], seen) if seen else sums[n])

    candidate = _activate(functions[1], clip, sums[3])
    if coupled:
        cell = blend(gate(0, c), candidate, c)
    else:
        cell = add(multiply(gate(2, c), c), multiply(gate(0, c), candidate))
    return multiply(gate(1, cell), _activate(functions[2], None, cell)), cell


@operator
def checked_lengths(lengths: Tensor, *, longest: Size) -> Tensor:
    """The lengths of a batch's sequences, each checked against `longest`."""

    def read(sample: Expr) -> Expr:
        length = lengths[sample].astype("int64")
        message = "sequence_lens holds {0}, but a length must be from 0 to {1}"
        return checked((length >= 0) & (length <= longest), length, message, length, longest)

    return te.compute(lengths.shape, read, "lengths")


@operator
def within_length(lengths: Tensor, inside: Tensor, outside: Tensor | None, *, time: Size) -> Tensor:
    """The rows of `inside` whose sequences reach `time`, and else those of `outside` or zeros."""

    def pick(sample: Expr, j: Expr) -> Expr:
        other = outside[sample, j] if outside else number(0, inside)
        return select(lengths[sample] > time, inside[sample, j], other)

    return te.compute(inside.shape, pick, "within_length")
