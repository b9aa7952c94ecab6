"""Seeded random programs, each built twice: as tensor expressions and with numpy.

Values are small whole numbers, so that every operation here is exact in every type and results
can be compared bit for bit, whatever the order of a sum.
"""

import dataclasses
import math
import random

import numpy as np

from tensorkiln import te

SIZES = (1, 2, 3, 4, 5, 7, 8, 12, 17, 31, 33, 50, 67)
TYPES = ("float32",) * 5 + (
    "float64",
    "int8",
    "uint8",
    "int16",
    "uint16",
    "int32",
    "uint32",
    "int64",
    "uint64",
)
MOST_ELEMENTS = 40_000
# Sums of floats below this are exact.
EXACT = 2**22


@dataclasses.dataclass
class Pair:
    tensor: te.Tensor
    array: np.ndarray


class Program:
    def __init__(self, seed, steps=6):
        self.random = random.Random(seed)
        self.numbers = np.random.default_rng(seed)
        self.inputs, self.pairs = [], []
        self.symbolic = {
            size: te.var(f"n{size}") for size in self.random.sample(SIZES, 5) if seed % 2
        }
        self.dtype = self.random.choice(TYPES)
        rank = self.random.randint(1, 4)
        shape = [self.random.choice(SIZES[: 13 if rank < 3 else 9]) for _ in range(rank)]
        self.pairs.append(self.source(self.sizes(shape), shape, may_be_constant=False))
        moves = [getattr(self, name) for name in dir(self) if name.startswith("move_")]
        while len(self.pairs) <= steps:
            x = self.pairs[-1] if self.random.random() < 0.8 else self.random.choice(self.pairs)
            made = self.random.choice(moves)(x) if x.array.ndim else self.move_stretch(x)
            if made is None or made.array.size > MOST_ELEMENTS:
                continue
            if made.array.dtype.kind == "f" and np.abs(made.array).max(initial=0) > 400:
                made = self.map(made, lambda v: v % 11, made.array % 11)
            self.pairs.append(made)
        self.outputs = [self.pairs[-1], *self.random.sample(self.pairs[1:-1], seed % 3 == 0)]

    def sizes(self, shape):
        return [self.symbolic.get(size, size) for size in shape]

    def source(self, sizes, shape, may_be_constant=True):
        low = 0 if self.dtype.startswith("u") else -4
        array = self.numbers.integers(low, 5, shape).astype(self.dtype)
        is_static = all(isinstance(size, int) for size in sizes)
        if may_be_constant and is_static and self.random.random() < 0.5:
            return Pair(te.constant(array), array)
        self.inputs.append(Pair(te.placeholder(sizes, self.dtype, f"x{len(self.inputs)}"), array))
        return self.inputs[-1]

    def pair(self, shape, function, array):
        tensor = te.compute(shape, function, f"t{len(self.pairs)}")
        return Pair(tensor, np.asarray(array).astype(tensor.dtype))

    def map(self, x, function, array):
        return self.pair(x.tensor.shape, lambda *at: function(x.tensor[at]), array)

    def axis(self, x):
        return self.random.randrange(x.array.ndim)

    def move_unary(self, x):
        a = x.array
        function, array = self.random.choice(
            [
                (lambda v: te.maximum(v, 1), np.maximum(a, 1)),
                (lambda v: v * 3 + 1, a * 3 + 1),
                (lambda v: abs(v) // 2, abs(a) // 2),
                (lambda v: v % 3, a % 3),
                (lambda v: te.where(v > 2, v - 2, v), np.where(a > 2, a - 2, a)),
                (lambda v: (v < 1).astype(self.dtype), a < 1),
            ]
        )
        return self.map(x, function, array)

    def move_binary(self, x):
        alike = [p for p in self.pairs if p.array.shape == x.array.shape]
        kept = [n for n in range(x.array.ndim) if self.random.random() < 0.7]
        y = self.random.choice(alike)
        if self.random.random() < 0.5:
            y = self.source([x.tensor.shape[n] for n in kept], [x.array.shape[n] for n in kept])
        else:
            kept = list(range(x.array.ndim))
        wide = y.array.reshape([s if n in kept else 1 for n, s in enumerate(x.array.shape)])
        ours, theirs = self.random.choice(
            [
                (lambda a, b: a + b, np.add),
                (lambda a, b: a * b, np.multiply),
                (te.minimum, np.minimum),
            ]
        )
        return self.pair(
            x.tensor.shape,
            lambda *at: ours(x.tensor[at], y.tensor(*(at[n] for n in kept))),
            theirs(x.array, wide),
        )

    def move_transpose(self, x):
        order = self.random.sample(range(x.array.ndim), x.array.ndim)
        return self.pair(
            [x.tensor.shape[n] for n in order],
            lambda *at: x.tensor(*(at[order.index(n)] for n in range(len(order)))),
            x.array.transpose(order),
        )

    def move_stretch(self, x):
        size = self.random.choice(SIZES[:9])
        array = np.repeat(x.array[..., None], size, -1)
        return (
            self.pair([*x.tensor.shape, size], lambda *at: x.tensor[at[:-1]], array)
            if x.array.ndim < 4
            else None
        )

    def along(self, x, axis, size, element, array):
        """A tensor that differs from `x` along one axis. `element` gets a position and a reader."""
        shape = [*x.tensor.shape[:axis], *size, *x.tensor.shape[axis + 1 :]]

        def function(*at):
            rest = at[axis + len(size) :]
            return element(lambda i: x.tensor(*at[:axis], i, *rest), *at[axis : axis + len(size)])

        return self.pair(shape, function, array)

    def move_slice(self, x):
        axis, step = self.axis(x), self.random.choice([1, 2, 3, 5, -1])
        size = x.tensor.shape[axis]
        if step < 0:
            return self.along(
                x, axis, [size], lambda read, i: read(size - 1 - i), np.flip(x.array, axis)
            )
        start = self.random.randrange(min(x.array.shape[axis], 3))
        array = x.array[(slice(None),) * axis + (slice(start, None, step),)]
        count = (size - start + step - 1) // step
        return self.along(x, axis, [count], lambda read, i: read(start + i * step), array)

    def move_pad(self, x):
        axis, before, after = self.axis(x), self.random.randrange(3), self.random.randrange(3)
        size = x.tensor.shape[axis]
        widths = [(before, after) if n == axis else (0, 0) for n in range(x.array.ndim)]
        return self.along(
            x,
            axis,
            [size + before + after],
            lambda read, i: te.where((i >= before) & (i < size + before), read(i - before), 1),
            np.pad(x.array, widths, constant_values=1),
        )

    def move_concatenate(self, x):
        axis = self.axis(x)
        size = x.tensor.shape[axis]
        return self.along(
            x,
            axis,
            [2 * size],
            lambda read, i: te.where(i < size, read(i), read(i - size) + 1),
            np.concatenate([x.array, x.array + 1], axis),
        )

    def move_split_axis(self, x):
        axis = self.axis(x)
        size = x.tensor.shape[axis]
        factors = [n for n in range(2, 17) if isinstance(size, int) and size % n == 0]
        if not factors or x.array.ndim > 3:
            return None
        parts = [size // (factor := self.random.choice(factors)), factor]
        array = x.array.reshape(*x.array.shape[:axis], *parts, *x.array.shape[axis + 1 :])
        return self.along(x, axis, parts, lambda read, i, j: read(i * factor + j), array)

    def move_merge_axes(self, x):
        if x.array.ndim < 2:
            return None
        n = self.random.randrange(x.array.ndim - 1)
        sizes, inner = x.tensor.shape, x.tensor.shape[n + 1]
        return self.pair(
            [*sizes[:n], sizes[n] * inner, *sizes[n + 2 :]],
            lambda *at: x.tensor(*at[:n], at[n] // inner, at[n] % inner, *at[n + 1 :]),
            x.array.reshape(*x.array.shape[:n], -1, *x.array.shape[n + 2 :]),
        )

    def move_gather(self, x):
        axis = self.axis(x)
        picks = self.numbers.integers(0, x.array.shape[axis], self.random.choice(SIZES))
        self.inputs.append(
            Pair(te.placeholder(picks.shape, "int64", f"x{len(self.inputs)}"), picks)
        )
        chosen = self.inputs[-1].tensor
        return self.along(
            x, axis, picks.shape, lambda read, i: read(chosen[i]), x.array.take(picks, axis)
        )

    def move_reduce(self, x):
        axis, name = self.axis(x), self.random.choice(["sum", "max", "min", "argmax", "argmin"])
        k = te.reduce_axis(x.tensor.shape[axis])
        array = getattr(np, name)(x.array, axis)
        return self.along(
            x, axis, [], lambda read: getattr(te, name)(read(k), axis=k).astype(self.dtype), array
        )

    def move_centre(self, x):
        axis = self.axis(x)
        k = te.reduce_axis(x.tensor.shape[axis])
        shifted = x.array - x.array.min(axis, keepdims=True)

        def element(read, i):
            least = te.min(read(k), axis=k)
            return read(i) - least + te.sum(read(k) - least, axis=k)

        array = shifted + shifted.sum(axis, keepdims=True, dtype=shifted.dtype)
        return self.along(x, axis, [x.tensor.shape[axis]], element, array)

    def move_running_sum(self, x):
        def element(read, i):
            k = te.reduce_axis(i + 1)
            return te.sum(read(k), axis=k)

        axis = self.axis(x)
        if x.array.shape[axis] > 70:
            return None
        return self.along(x, axis, [x.tensor.shape[axis]], element, x.array.cumsum(axis))

    def move_product(self, x):
        axis, columns = self.axis(x), self.random.choice(SIZES)
        depth, k = x.array.shape[axis], te.reduce_axis(x.tensor.shape[axis])
        if depth * 400 * 4 > EXACT:
            return None
        order = self.random.choice([1, -1])
        w = self.source([x.tensor.shape[axis], columns][::order], [depth, columns][::order])
        array = np.moveaxis(
            np.moveaxis(x.array, axis, -1) @ (w.array if order == 1 else w.array.T), -1, axis
        )
        return self.along(
            x,
            axis,
            [columns],
            lambda read, j: te.sum(read(k) * w.tensor[(k, j)[::order]], axis=k),
            array,
        )

    def move_window(self, x):
        axis, taps, stride = self.axis(x), self.random.choice([2, 3, 5]), self.random.choice([1, 2])
        size, k, w = x.tensor.shape[axis], te.reduce_axis(taps), self.source([taps], [taps])
        padded = np.pad(x.array, [(1, taps) if n == axis else (0, 0) for n in range(x.array.ndim)])
        starts = np.arange(math.ceil(x.array.shape[axis] / stride)) * stride
        array = sum(padded.take(starts + tap, axis) * w.array[tap] for tap in range(taps))

        def element(read, i):
            at = i * stride + k - 1
            return te.sum(te.where((at >= 0) & (at < size), read(at), 0) * w.tensor[k], axis=k)

        return self.along(x, axis, [(size + stride - 1) // stride], element, array)

    def check(self, build):
        """Assert that `build(inputs, outputs)` gives a kernel that agrees with numpy."""
        kernel = build([p.tensor for p in self.inputs], [p.tensor for p in self.outputs])
        for result, expected in zip(
            kernel(*(p.array for p in self.inputs)), self.outputs, strict=True
        ):
            np.testing.assert_array_equal(result, expected.array, strict=True)
