"""Recurrent layers, on tokens of shape (batch, length, width), as PyTorch exports them."""

import numpy as np

_GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}


def _initial_state(x, ways, hidden, style):
    net = x.net
    if style == "input":
        return net.input("state", [ways, "batch", hidden])
    if style == "learned":
        return net.bias(ways, 1, hidden).expand(ways, x.size(1), hidden)
    return net.full(net.vector([ways, x.size(1), hidden]), 0, net.dtype)


def recurrent_layer(x, mask):
    """The tokens, and the last hidden state of shape (direction, batch, hidden)."""
    net, width, x = x.net, x.shape[-1], x.transpose(1, 0, 2)
    kind, hidden = net.pick("LSTM", "LSTM", "LSTM", "GRU", "GRU", "RNN"), net.pick(16, 40, 64, 128)
    direction = net.pick(*["forward"] * 4, *["bidirectional"] * 3, "reverse")
    ways, rows = 2 if direction == "bidirectional" else 1, _GATES[kind] * hidden
    style = net.pick("zeros", "zeros", "input", "learned")
    y, *last = x.op(
        kind,
        net.weight(ways, rows, width, fan_in=width),
        net.weight(ways, rows, hidden, fan_in=2 * hidden),
        net.bias(ways, 2 * rows),
        mask.reduce("Sum", 1).cast(np.int32) if mask and net.chance(0.5) else None,
        *(_initial_state(x, ways, hidden, style) for _ in range(2 if kind == "LSTM" else 1)),
        hidden_size=hidden,
        direction=direction,
        **({"linear_before_reset": 1} if kind == "GRU" else {}),
    )
    if style == "input":
        net.output(*last)
    if ways == 1:
        return y.squeeze(1).transpose(1, 0, 2), last[0]
    joined = y.transpose(0, 2, 1, 3).op("Reshape", net.vector([0, 0, net.pick(-1, 2 * hidden)]))
    return joined.transpose(1, 0, 2), last[0]
