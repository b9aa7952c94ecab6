"""The gradients of dense layers and convolutions, against their forward kernels.

Each gradient has the forward kernel's arithmetic, so its share is the ratio of their times.
Weights are inputs, as in training.
"""

import argparse
import functools

import numpy as np
import peers

import tensorkiln as kiln
from tensorkiln import te


def dense(rows: int, depth: int, columns: int) -> tuple[te.Tensor, ...]:
    X, W = te.placeholder((rows, depth), name="X"), te.placeholder((depth, columns), name="W")
    k = te.reduce_axis(depth)
    return X, W, te.compute((rows, columns), lambda i, j: te.sum(X[i, k] * W[k, j], axis=k))


def convolution(
    batch: int, channels: int, size: int, filters: int, taps: int, stride: int
) -> tuple[te.Tensor, ...]:
    X = te.placeholder((batch, channels, size, size), name="X")
    W = te.placeholder((filters, channels, taps, taps), name="W")
    c, i, j = (te.reduce_axis(extent) for extent in W.shape[1:])

    def element(n: te.Expr, f: te.Expr, y: te.Expr, x: te.Expr) -> te.Expr:
        row, column = y * stride + i - taps // 2, x * stride + j - taps // 2
        inside = (row >= 0) & (row < size) & (column >= 0) & (column < size)
        return te.sum(te.where(inside, X[n, c, row, column], 0) * W[f, c, i, j], axis=[c, i, j])

    count = -(-size // stride)
    return X, W, te.compute((batch, filters, count, count), element)


CASES = {
    "dense 128 x 768 x 3072": lambda: dense(128, 768, 3072),
    "dense 512 x 512 x 512": lambda: dense(512, 512, 512),
    "conv 8 x 64 x 56², 3 x 3": lambda: convolution(8, 64, 56, 64, 3, 1),
    "conv 8 x 256 x 14², 3 x 3": lambda: convolution(8, 256, 14, 256, 3, 1),
    "conv 8 x 64 x 56², 3 x 3, stride 2": lambda: convolution(8, 64, 56, 128, 3, 2),
    "conv 8 x 256 x 28², 1 x 1": lambda: convolution(8, 256, 28, 128, 1, 1),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    threads, rng = parser.parse_args().threads, np.random.default_rng(0)
    for name, make in CASES.items():
        X, W, Y = make()
        inputs = [X, W, te.placeholder(Y.shape, name="head")]
        arrays = [rng.standard_normal(tensor.shape, "f") for tensor in inputs]
        outputs = dict(zip(("forward", "input", "weights"), [Y, *te.grad(Y, [X, W], inputs[2])]))
        calls = {
            part: functools.partial(kiln.build(inputs, output, threads=threads), *arrays)
            for part, output in outputs.items()
        }
        forward, *others = peers.race(calls, 5, turn_seconds=0.1).values()
        flops = 2 * arrays[2].size * arrays[1].size / Y.shape[1]
        shares = ", ".join(f"{part} {forward / x:.2f}" for part, x in zip(list(calls)[1:], others))
        print(
            f"{name:36} forward {flops / forward / 1e9:4.0f} GFLOP/s; shares: {shares}", flush=True
        )


if __name__ == "__main__":
    main()
