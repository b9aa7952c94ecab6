"""Grows a graph node by node, on two feeds at once, and refuses what is ill-conditioned.

A size is a pair: its value in each feed. One whose values differ is symbolic.
"""

import contextlib
import dataclasses
import math
import random
import re
import warnings

import numpy as np
from onnx import helper, numpy_helper

from tensorkiln.frontend.onnx.topology import names_read, subgraphs
from tests.support.onnx_fuzzer.random_oracle import NOISE, Oracle, is_exact, is_float, magnitude

ONE = (1, 1)
_MOST_ELEMENTS, _LARGEST_VALUE = 400_000, 1e4
# How far noise may be amplified, and how far beyond the noise a result may lie.
_WORST_CONDITION, _SLACK = 300, 6
_BROADCASTING = re.compile(r"Add|Sub|Mul|Div|Max|Min|Where|Less.*|Greater.*|Equal|.*(And|Or|Xor)")


class Rejected(Exception):
    """A step does not fit the tensors at hand."""


def need(condition):
    if not condition:
        raise Rejected


def pair(size):
    return size if isinstance(size, tuple) else (size, size)


def is_fixed(*sizes):
    return all(a == b for a, b in sizes)


@dataclasses.dataclass(eq=False)
class Tensor:
    """`worlds[shake]` has an array for each feed. `noise` is that of the coarsest type so far."""

    name: str
    worlds: dict
    noise: float = 0.0
    errors: tuple = (0.0, 0.0)

    def __post_init__(self):
        self.arrays = self.worlds[0]
        self.dtype, self.ndim = self.arrays[0].dtype.name, self.arrays[0].ndim
        self.shape = tuple(zip(*(x.shape for x in self.arrays)))
        self.is_float = is_float(self.arrays[0])
        self.is_finite = not self.is_float or all(np.isfinite(x).all() for x in self.arrays)
        self.is_filled = all(x.size for x in self.arrays)
        self.size = max(x.size for x in self.arrays)

    @property
    def is_exact(self):
        return not self.noise

    def tolerance(self, feed):
        return _SLACK * self.errors[feed] + self.noise * magnitude(self.arrays[feed])

    def info(self, shape=None):
        code = helper.np_dtype_to_tensor_dtype(self.arrays[0].dtype)
        sizes = [a if a == b else f"n{a}_{b}" for a, b in shape or self.shape]
        return helper.make_tensor_value_info(self.name, code, sizes)


def _known(name, arrays):
    return Tensor(name, dict.fromkeys((0, 1, -1), arrays))


def _error(plain, shaken):
    need(plain.shape == shaken.shape)
    if not is_float(plain):
        need((plain == shaken).all())
        return 0.0
    plain, shaken = plain.astype(np.float64), shaken.astype(np.float64)
    is_finite = np.isfinite(plain)
    need((np.isfinite(shaken) == is_finite).all())
    need(np.array_equal(plain[~is_finite], shaken[~is_finite], equal_nan=True))
    return magnitude(plain[is_finite] - shaken[is_finite])


def _measured(name, worlds, noise):
    plain = worlds[0]
    need(plain[0].ndim == plain[1].ndim <= 6 and max(x.size for x in plain) <= _MOST_ELEMENTS)
    errors = tuple(max(_error(x, worlds[s][n]) for s in (1, -1)) for n, x in enumerate(plain))
    if is_float(plain[0]):
        noise = max(noise, NOISE[plain[0].dtype.name])
        for x, error in zip(plain, errors):
            need(magnitude(x) <= _LARGEST_VALUE)
            need(error <= min(_WORST_CONDITION * noise, 0.05) * max(magnitude(x), 0.1))
    return Tensor(name, worlds, noise, errors) if any(errors) else _known(name, plain)


def _result_size(op_type, arrays):
    """Roughly, and before any memory is taken, for the operators whose result can be vast."""
    shapes = [x.shape for x in arrays]
    if op_type == "MatMul" and min(map(len, shapes)) > 1:
        shapes = [(*shapes[0][:-1], 1), (*shapes[1][:-2], 1, shapes[1][-1])]
    elif op_type == "Expand":
        shapes[1] = tuple(arrays[1].tolist())
    elif op_type == "Tile":
        return arrays[0].size * math.prod(arrays[1].tolist())
    elif op_type in ("Gather", "Einsum"):
        return arrays[0].size * arrays[1].size // max(shapes[0], default=1) if arrays[0].size else 0
    elif not _BROADCASTING.fullmatch(op_type):
        return 0
    return math.prod(np.broadcast_shapes(*shapes))


class Builder(random.Random):
    """`pool` holds the tensors that later steps may read."""

    def __init__(self, seed):
        super().__init__(seed)
        self.generator, self.oracle = np.random.default_rng(seed), Oracle()
        self.tensors, self.constants, self.nodes, self.pool = {}, set(), [], []
        self.depth, self._count = 0, 0
        self.has_faults = self.chance(0.2)
        self.is_large = self.chance(0.1)
        lengths = (0, 1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 33)
        count = self.choice((0, 0, 1, 2, 3))
        self.symbols = [tuple(self.sample(lengths, 2)) for _ in range(count)]

    def chance(self, probability):
        return self.random() < probability

    def _name(self, letter):
        self._count += 1
        return f"{letter}{self._count}"

    def keep(self, tensor):
        self.tensors[tensor.name] = tensor
        return tensor

    def size(self):
        if self.symbols and self.chance(0.35):
            return self.choice(self.symbols)
        return pair(
            0 if self.chance(0.01) else self.choice((1, 2, 2, 3, 3, 4, 4, 5, 6, 8, 12, 16, 19, 32))
        )

    def values(self, shape, dtype, scale=1.0, has_faults=False):
        need(math.prod(shape) <= _MOST_ELEMENTS)
        if dtype == "bool":
            return np.asarray(self.generator.random(shape) < 0.5)
        if dtype not in NOISE:
            limit = 2**62 if self.chance(0.15) else 6
            return np.asarray(self.generator.integers(-limit, limit, shape)).astype(dtype)
        array = np.asarray(self.generator.uniform(-2, 2, shape) * scale)
        for _ in range(self.randint(1, 2) if has_faults and array.size else 0):
            array.flat[self.randrange(array.size)] = self.choice((np.nan, np.inf, -np.inf))
        return array.astype(dtype)

    def fed(self, arrays):
        """An input with these values in the two feeds."""
        return self.keep(_known(self._name("x"), tuple(map(np.asarray, arrays))))

    def input(self, shape, dtype, scale=1.0):
        shapes = [[pair(size)[n] for size in shape] for n in (0, 1)]
        faults = [self.has_faults and self.chance(0.5) for _ in shapes]
        return self.fed(self.values(s, dtype, scale, fault) for s, fault in zip(shapes, faults))

    def constant(self, value, dtype="int64"):
        array = value if isinstance(value, np.ndarray) else np.array(value).astype(dtype)
        tensor = self.keep(_known(self._name("c"), (array, array)))
        self.constants.add(tensor.name)
        return tensor

    def weight(self, shape, dtype, scale=1.0):
        """A constant where the shape allows, or now and then an input."""
        sizes = list(map(pair, shape))
        if not is_fixed(*sizes) or self.chance(0.15):
            return self.input(sizes, dtype, scale)
        return self.constant(self.values([a for a, _ in sizes], dtype, scale))

    def pick(self, condition=lambda x: True):
        """Mostly a recent tensor, so that there are chains to fuse as well as shared values."""
        fitting = [x for x in self.pool if condition(x)]
        need(fitting)
        return fitting[-1] if self.chance(0.6) else self.choice(fitting)

    def add(self, op_type, *inputs, outputs=None, **attributes):
        """The node's result, or a list of so many `outputs`."""
        names = [self._name("t") for _ in range(outputs or 1)]
        reads = [x.name if x else "" for x in inputs]
        node = helper.make_node(op_type, reads, names, **attributes)
        read = [self.tensors[name] for name in names_read(node)]
        noise = max((x.noise for x in read), default=0.0)
        results = dict.fromkeys((0, 1, -1), self._evaluate(node, read, 0))
        if noise or subgraphs(node) or not is_exact(node, results[0][0][0]):
            results |= {shake: self._evaluate(node, read, shake) for shake in (1, -1)}
        if subgraphs(node):
            noise = max(x.noise for x in self.tensors.values())
        made = [
            _measured(name, {shake: own[n] for shake, own in results.items()}, noise)
            for n, name in enumerate(names)
        ]
        self.nodes.append(node)
        self.pool += map(self.keep, made)
        return made if outputs else made[0]

    def _evaluate(self, node, read, shake):
        feeds = [{x.name: x.worlds[shake][n] for x in read} for n in (0, 1)]
        try:
            with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
                for feed in feeds:
                    arrays = [feed[name] for name in node.input if name]
                    need(_result_size(node.op_type, arrays) <= _MOST_ELEMENTS)
                return list(zip(*(self.oracle.run(node, feed, shake) for feed in feeds)))
        except (ValueError, IndexError, RuntimeError, TypeError, ZeroDivisionError) as error:
            raise Rejected from error

    @contextlib.contextmanager
    def aside(self):
        """What is made inside, such as a shape, is not offered to later steps."""
        pool = list(self.pool)
        try:
            yield
        finally:
            self.pool = pool

    def parameter(self, like):
        """An input of a subgraph. Its floats change from step to step, so they count as inexact."""
        noise = max(like.noise, NOISE.get(like.dtype, 0.0))
        return self.keep(dataclasses.replace(like, name=self._name("p"), noise=noise))

    def subgraph(self, parameters, build):
        """`build` gives the outputs. It may read every tensor around it."""
        outer, self.nodes = self.nodes, []
        self.depth += 1
        try:
            with self.aside():
                outputs = [self.add("Identity", x) for x in build()]
            nodes = needed(self.nodes, [x.name for x in outputs])
        finally:
            self.nodes = outer
            self.depth -= 1
        infos = (
            [helper.make_empty_tensor_value_info(x.name) for x in part]
            for part in (parameters, outputs)
        )
        read = dict.fromkeys(name for node in nodes for name in node.input)
        own = [name for name in read if name in self.constants and self.chance(0.3)]
        # Only what this subgraph made can move into it, as no name may be defined twice.
        own = [name for name in own if parameters and int(name[1:]) > int(parameters[0].name[1:])]
        own = [] if any(map(subgraphs, nodes)) else own
        weights = [numpy_helper.from_array(self.tensors[name].arrays[0], name) for name in own]
        return helper.make_graph(nodes, "body", *infos, weights)


def needed(nodes, outputs):
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if wanted.intersection(node.output):
            wanted.update(names_read(node))
            kept.append(node)
    return kept[::-1]
