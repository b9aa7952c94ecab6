"""Trains a small network around a custom kernel: attention over a band of neighbours.

    pip install ".[torch]"
    python examples/train_banded_attention.py

The band's width is an argument, so one compilation serves every window and length. The work is
linear in the length, backward too. The task is to name, at each place, the largest token nearby.
"""

import argparse
from collections.abc import Callable

import torch

import tensorkiln as kiln
from tensorkiln import te

TOKENS, WIDTH = 16, 32


def banded_attention(width: int, dtype: str = "float32") -> Callable[..., torch.Tensor]:
    """An operator on queries, keys and values of shape [batch, length, width], and a window."""
    batch, length, window = te.var("batch"), te.var("length"), te.var("window")
    Q, K, V = (te.placeholder((batch, length, width), dtype, name) for name in "QKV")
    band = 2 * window + 1
    c, k = te.reduce_axis(width, "c"), te.reduce_axis(band, "k")

    def neighbour(X: te.Tensor, b: te.Expr, at: te.Expr, c: te.Expr) -> te.Expr:
        return te.where((at >= 0) & (at < length), X[b, at, c], 0)

    def score(b: te.Expr, i: te.Expr, j: te.Expr) -> te.Expr:
        at = i + j - window
        return te.where((at >= 0) & (at < length), products[b, i, j] * width**-0.5, -float("inf"))

    products = te.compute(
        (batch, length, band),
        lambda b, i, j: te.sum(Q[b, i, c] * neighbour(K, b, i + j - window, c), axis=c),
        "products",
    )
    S = te.compute(products.shape, score, "scores")
    top = te.compute((batch, length), lambda b, i: te.max(S[b, i, k], axis=k), "top")
    E = te.compute(S.shape, lambda b, i, j: te.exp(S[b, i, j] - top[b, i]), "powers")
    total = te.compute((batch, length), lambda b, i: te.sum(E[b, i, k], axis=k), "total")
    mixed = te.compute(
        Q.shape,
        lambda b, i, c: (
            te.sum(E[b, i, k] * neighbour(V, b, i + k - window, c), axis=k) / total[b, i]
        ),
        "mixed",
    )
    return kiln.torch_op([Q, K, V, window], mixed)


class Network(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = torch.nn.Embedding(TOKENS, WIDTH)
        self.project = torch.nn.Linear(WIDTH, 3 * WIDTH)
        self.attend = banded_attention(WIDTH)
        self.classify = torch.nn.Linear(WIDTH, TOKENS)

    def forward(self, tokens: torch.Tensor, window: int) -> torch.Tensor:
        queries, keys, values = self.project(self.embed(tokens)).chunk(3, -1)
        return self.classify(self.attend(queries, keys, values, window))


def train(steps: int) -> float:
    """The accuracy in the last step."""
    torch.manual_seed(0)
    network = Network()
    optimizer = torch.optim.Adam(network.parameters(), 0.01)
    for step in range(1, steps + 1):
        tokens, window = torch.randint(TOKENS, (16, 48)), 1 + step % 4
        largest = torch.max_pool1d(tokens.float(), 2 * window + 1, 1, window).long()
        scores = network(tokens, window)
        loss = torch.nn.functional.cross_entropy(scores.flatten(0, 1), largest.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        accuracy = (scores.argmax(-1) == largest).float().mean().item()
        if step % 25 == 0 or step == 1:
            print(
                f"step {step:3}  window {window}  loss {loss.item():.3f}  accuracy {accuracy:.0%}"
            )
    return accuracy


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=200)
    train(max(parser.parse_args().steps, 1))
