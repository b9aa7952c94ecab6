"""Builds a graph call by call, folding constants and shapes and sharing equal calls."""

import itertools
import math
import struct
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from tensorkiln import te
from tensorkiln.errors import ModelError
from tensorkiln.graph.graph import Call, Value
from tensorkiln.ir import bounds, dtypes, index, interpret, scalar
from tensorkiln.ir import expr as ir
from tensorkiln.ir.combiners import combine
from tensorkiln.ir.dtypes import Array
from tensorkiln.ir.guard import Guard
from tensorkiln.ir.node import Node, post_order
from tensorkiln.ir.opaque import Result
from tensorkiln.ir.printer import show_shape
from tensorkiln.ir.rewrite import element, rewrite, substitute_all
from tensorkiln.ir.tensor import Compute, Constant, Tensor, producers_first
from tensorkiln.ops.registry import Operator, expand, operator, require
from tensorkiln.te.expr import Expr, Size, to_index, to_size
from tensorkiln.te.functions import select
from tensorkiln.te.tensor import view_as_constant

# A tensor of up to this many elements is followed element by element, as expressions of sizes.
SYMBOLIC_ELEMENTS = 64

_SIZE_ARITHMETIC = ("cast", "add", "sub", "mul", "neg", "min", "max", "truncdiv", "mod")


@operator
def from_sizes(*, elements: tuple[Expr, ...], shape: tuple[int, ...]) -> te.Tensor:
    """A small tensor whose elements are expressions of the model's sizes."""

    def pick(*at: Expr) -> Expr:
        offset = Expr(index.flatten([i.node for i in at], [index.of(size) for size in shape]))
        result = elements[-1]
        for number, value in enumerate(elements[:-1]):
            result = select(offset == number, value, result)
        return result

    return te.compute(shape, pick)


def _frozen(attribute: Any) -> Hashable:
    if isinstance(attribute, Expr):
        return attribute.node
    if isinstance(attribute, tuple | list):
        return tuple(map(_frozen, attribute))
    if isinstance(attribute, Node):
        return (type(attribute).__name__, _frozen(list(vars(attribute).values())))
    if isinstance(attribute, np.ndarray | np.generic):
        return (attribute.dtype.name, attribute.shape, attribute.tobytes())
    if isinstance(attribute, float):
        return struct.pack("d", attribute)
    return (type(attribute).__name__, attribute)


class Builder:
    """Set `origins` to the user's names for the node that the next calls come from."""

    def __init__(self) -> None:
        self.origins: tuple[str, ...] = ()
        self._guards: dict[ir.Expr, Guard] = {}
        self._shared: dict[Hashable, tuple[Value, ...]] = {}

    @property
    def guards(self) -> tuple[Guard, ...]:
        return tuple(self._guards.values())

    def input(self, name: str, dtype: str, shape: Sequence[Size]) -> Value:
        return Value(te.placeholder(shape, dtype, name))

    def constant(self, array: Array, name: str = "constant") -> Value:
        """A constant over an array that nobody changes afterwards."""
        if array.size > SYMBOLIC_ELEMENTS:
            return Value(view_as_constant(array, name), array)
        key = _frozen(array)
        if key not in self._shared:
            array = np.array(array)
            self._shared[key] = (Value(view_as_constant(array, name), array),)
        return self._shared[key][0]

    def symbolic(self, elements: Sequence[Expr], shape: tuple[int, ...], dtype: str) -> Value:
        """A small tensor of expressions of sizes; a constant if they all are."""
        typed = tuple(value.astype(dtype) for value in elements)
        numbers = [value.node.value for value in typed if isinstance(value.node, ir.Const)]
        if len(numbers) == len(typed):
            return self.constant(np.array(numbers, dtype).reshape(shape))
        key = (_frozen(typed), shape)
        if key not in self._shared:
            call = Call(from_sizes, (), {"elements": typed, "shape": shape}, self.origins)
            self._shared[key] = (Value(te.placeholder(shape, dtype), None, call),)
        return self._shared[key][0]

    def elements(self, value: Value) -> list[Expr] | None:
        """The elements of a tensor, in row-major order, if the sizes alone decide them."""
        if value.array is not None:
            return [te.Expr(ir.Const(x, value.dtype)) for x in value.array.ravel().tolist()]
        if value.call is not None and value.call.op is from_sizes:
            return list(value.call.attributes["elements"])
        return None

    def as_size(self, element: Expr) -> Size:
        """An integer element as a size. Arithmetic in fewer bits is guessed not to have wrapped."""
        exact, plain = Expr(to_index(element, "a size")), Expr(_unwrapped(element.node))
        self._keep(expand(_assume_equal, (), {"a": exact, "b": plain}, self.origins).guards)
        return to_size(plain.node)

    def _keep(self, guards: Sequence[Guard]) -> None:
        for guard in guards:
            self._guards.setdefault(guard.condition, guard)

    def call(self, op: Operator, *inputs: Value | None, **attributes: Any) -> Value:
        [result] = self.call_many(op, *inputs, **attributes)
        return result

    def call_many(
        self, op: Operator, *inputs: Value | None, **attributes: Any
    ) -> tuple[Value, ...]:
        key = (op, inputs, _frozen(sorted(attributes.items())))
        if key not in self._shared:
            self._shared[key] = self._new_call(Call(op, inputs, attributes, self.origins))
        return self._shared[key]

    def _new_call(self, call: Call) -> tuple[Value, ...]:
        tensors = [value.tensor if value else None for value in call.inputs]
        expansion = expand(call.op, tensors, call.attributes, call.origins)
        self._keep(expansion.guards)
        given = {value.tensor.node: value for value in call.inputs if value}
        results = []
        for position, output in enumerate(expansion.outputs):
            _check_addressable(output.node)
            value = given.get(output.node) or self._fold(output.node, given)
            if value is None:
                value = Value(te.placeholder(output.shape, output.dtype), None, call, position)
            results.append(value)
        return tuple(results)

    def _fold(self, output: Tensor, given: dict[Tensor, Value]) -> Value | None:
        if not all(isinstance(size, ir.Const) for size in output.shape):
            return None
        shape = tuple(size.low for size in output.shape)
        if 0 in shape:
            return self.constant(np.empty(shape, output.dtype))
        tensors = producers_first([output])
        if any(isinstance(tensor, Result) for tensor in tensors):
            return None
        leaves = [tensor for tensor in tensors if not isinstance(tensor, Compute | Constant)]
        if not leaves and (array := _evaluate(tensors)) is not None:
            return self.constant(array)
        known: dict[Any, list[ir.Expr]] = {}
        for leaf in leaves:
            if (elements := self.elements(given[leaf])) is None:
                return None
            known[leaf] = [value.node for value in elements]
        for tensor in tensors:
            if isinstance(tensor, Compute):
                if (found := _symbolic_elements(tensor, known)) is None:
                    return None
                known[tensor] = found
        return self.symbolic([Expr(node) for node in known[output]], shape, output.dtype)


def _assume_equal(*, a: Expr, b: Expr) -> tuple[()]:
    require(a == b, "a size of {0} was taken to fit its integer type", b, retry=True)
    return ()


def _unwrapped(value: ir.Expr) -> ir.Expr:
    """An integer as index arithmetic, as far as its operations have a meaning there."""

    def operands(node: ir.Expr) -> tuple[ir.Expr, ...]:
        plain = node.dtype != dtypes.INDEX and ir.is_op(node, *_SIZE_ARITHMETIC)
        return node.children if plain and dtypes.is_integer(node.children[0].dtype) else ()

    done: dict[ir.Expr, ir.Expr] = {}
    for node in post_order([value], operands):
        if isinstance(node, ir.Op) and operands(node):
            args = [done[child] for child in node.children]
            done[node] = scalar.op(node.name, *args, dtype=dtypes.INDEX)
        else:
            done[node] = scalar.cast(node, dtypes.INDEX)
    return done[value]


def _check_addressable(tensor: Tensor) -> None:
    least = math.prod(max(size.low, 1) for size in tensor.shape)
    if max(least, *map(bounds.estimate, tensor.shape), 1) > ir.MAX_SIZE:
        raise ModelError(f"a result of shape {show_shape(tensor.shape)} is too large to exist")


def _evaluate(tensors: list[Tensor]) -> Array | None:
    """The value of the last tensor, unless it depends on sizes or is too much work."""
    held = sum(tensor.array.size for tensor in tensors if isinstance(tensor, Constant))
    arrays: dict[Any, Array] = {t: t.array for t in tensors if isinstance(t, Constant)}
    for tensor in tensors:
        if isinstance(tensor, Compute):
            if not interpret.is_foldable(tensor, held):
                return None
            arrays[tensor] = interpret.evaluate(tensor, arrays)
    return arrays[tensors[-1]]


def _points(extents: Sequence[ir.Expr]) -> list[tuple[ir.Expr, ...]] | None:
    if not all(isinstance(extent, ir.Const) for extent in extents):
        return None
    if math.prod(extent.low for extent in extents) > SYMBOLIC_ELEMENTS:
        return None
    return list(itertools.product(*(map(index.of, range(extent.low)) for extent in extents)))


def _symbolic_elements(tensor: Compute, known: dict[Any, list[ir.Expr]]) -> list[ir.Expr] | None:
    def resolve(node: ir.Expr) -> ir.Expr | None:
        if isinstance(node, ir.Load) and node.source in known and isinstance(node.source, Tensor):
            offset = index.constant(index.flatten(node.indices, node.source.shape))
            if offset is not None and 0 <= offset < len(known[node.source]):
                return known[node.source][offset]
        if isinstance(node, ir.Reduce):
            points = _points([axis.extent for axis in node.over])
            if points is not None:
                total: Sequence[ir.Expr] = node.combiner.identities
                for number, point in enumerate(points):
                    values = substitute_all(node.values, dict(zip(node.over, point)))
                    values = [rewrite(value, resolve) for value in values]
                    total = combine(node.combiner, total, values) if number else values
                return total[node.pick]
        return None

    points = _points(tensor.shape)
    if points is None:
        return None
    found = [rewrite(element(tensor.axes, tensor.body, point), resolve) for point in points]
    return None if any(value.reads for value in found) else found


def size_variable(name: str) -> Expr:
    """A size that is bound from an input's shape when the model runs."""
    return Expr(ir.Var(name, dtypes.INDEX, True))
