"""From a description to a Graph."""

import dataclasses
import math

import numpy as np

from tensorkiln.errors import Error, ModelError, UnsupportedError, quoted
from tensorkiln.errors.internal import compiler_pass
from tensorkiln.frontend.composite.description import (
    COMPLEX,
    Description,
    OperatorEntry,
    TensorEntry,
)
from tensorkiln.frontend.composite.operators import OPERATORS, OperatorCall
from tensorkiln.graph.builder import Builder
from tensorkiln.graph.graph import Graph, Value
from tensorkiln.graph.ops.elementwise import cast
from tensorkiln.graph.ops.reshape import reshape
from tensorkiln.ir import dtypes

_ASSIGNMENTS = {"Assign": 2, "InplaceAssign": 3}


@dataclasses.dataclass(frozen=True)
class Effects:
    """What the graph's outputs are for.

    `assigned` gives the output that each overwritten input gets. `results` gives the one behind
    each of the description's outputs; a fake one is simply what was assigned.
    """

    assigned: dict[str, str]
    results: tuple[str, ...]


def _stored(tensor: TensorEntry) -> tuple[tuple[int, ...], str]:
    if tensor.dtype == COMPLEX:
        return (*tensor.shape, 2), "float32"
    return tensor.shape, dtypes.parse(tensor.dtype)


def import_composite(description: Description) -> tuple[Graph, Effects]:
    """The graph's inputs are those of the description that it reads."""
    scope = _Scope(description)
    unknown = [x for x in description.steps if x.name not in (*OPERATORS, *_ASSIGNMENTS)]
    if unknown:
        listed = {step.name: f"{quoted(step.name)} at {step.place}" for step in reversed(unknown)}
        raise UnsupportedError(
            f"unknown operator {', '.join(listed.values())}; docs/composite.md lists the operators"
        )
    for step in description.steps:
        scope.builder.origins = (f"{step.name}:{step.result.name}",)
        with compiler_pass("import", scope.builder.origins):
            try:
                scope.convert(step)
            except Error as error:
                detail = str(error).removeprefix(f"node {quoted(scope.builder.origins[0])}: ")
                raise type(error)(f"{step.place} ({step.name}): {detail}") from None
    assigned = {name: f"{name} (new)" for name in scope.assigned}
    outputs = {assigned[name]: value for name, value in scope.assigned.items()}
    results = []
    for tensor in description.outputs:
        value = scope.value(tensor)
        results.append(assigned.get(scope.fakes.get(tensor.name, ""), tensor.name))
        outputs.setdefault(results[-1], value)
    graph = scope.builder.graph(scope.inputs, outputs)
    read = {*outputs.values(), *(x for call in graph.calls() for x in call.inputs)}
    inputs = {name: value for name, value in scope.inputs.items() if value in read}
    return dataclasses.replace(graph, inputs=inputs), Effects(assigned, tuple(results))


class _Scope:
    def __init__(self, description: Description) -> None:
        self.builder = Builder()
        self.declared: dict[str, TensorEntry] = {}
        self.values: dict[str, Value] = {}
        self.assigned: dict[str, Value] = {}
        self.fakes: dict[str, str] = {}
        for tensor in description.inputs:
            shape, dtype = _stored(tensor)
            self._define(tensor, self.builder.input(tensor.name, dtype, shape))
        self.inputs = dict(self.values)

    def _define(self, tensor: TensorEntry, value: Value) -> None:
        if tensor.name in self.values:
            raise ModelError(f"{tensor.place} defines {quoted(tensor.name)} a second time")
        self.declared[tensor.name], self.values[tensor.name] = tensor, value

    def value(self, tensor: TensorEntry) -> Value:
        if tensor.value is not None:
            return self.builder.constant(_constant(tensor))
        if (first := self.declared.get(tensor.name)) is None:
            raise ModelError(
                f"{tensor.place} names {quoted(tensor.name)}, which is no input, and no result of"
                " an earlier operator"
            )
        if (first.shape, first.dtype) != (tensor.shape, tensor.dtype):
            raise ModelError(
                f"{tensor.place} gives {quoted(tensor.name)} as {tensor.dtype}{list(tensor.shape)},"
                f" but {first.place} as {first.dtype}{list(first.shape)}"
            )
        return self.assigned.get(tensor.name) or self.values[tensor.name]

    def convert(self, step: OperatorEntry) -> None:
        operands, node = list(map(self.value, step.operands)), OperatorCall(self.builder, step)
        count = _ASSIGNMENTS.get(step.name) or OPERATORS[step.name][0]
        if not operands or count not in (None, len(operands)):
            raise ModelError(f"it takes {count or 'some'} operands, not {len(operands)}")
        takes_complex, gives_complex = step.name in ("CReal", "CImag"), step.name == "Complex"
        operands_fit = all((x.dtype == COMPLEX) == takes_complex for x in step.operands)
        if not operands_fit or (step.result.dtype == COMPLEX) != gives_complex:
            raise UnsupportedError(
                "only CReal and CImag take complex numbers, and Complex gives them"
            )
        if step.name not in _ASSIGNMENTS:
            value = OPERATORS[step.name][1](node, *operands)
            return self._define(step.result, self._fitted(value, step.result))
        target = step.operands[0]
        if target.value is not None or target.name not in self.inputs:
            raise ModelError(f"its target, {quoted(target.name)}, must be an input")
        self.assigned[target.name] = self._fitted(operands[1], target)
        if node.attribute("fake_output", (bool,), False):
            self.fakes[step.result.name] = target.name
            return self._define(step.result, self.assigned[target.name])
        return self._define(step.result, self._fitted(operands[-1], step.result))

    def _fitted(self, value: Value, like: TensorEntry) -> Value:
        """In the declared type. A scalar may have any shape of one element."""
        shape, dtype = _stored(like)
        is_scalar = math.prod(shape) == 1 and all(size == 1 for size in value.shape)
        if value.shape != shape and not is_scalar:
            raise ModelError(
                f"it gives shape {list(value.shape)}, but {like.place} has {list(shape)}"
            )
        return self.builder.call(cast, self.builder.call(reshape, value, shape=shape), dtype=dtype)


def _constant(tensor: TensorEntry) -> dtypes.Array:
    shape, dtype = _stored(tensor)
    try:
        given = np.asarray(tensor.value)
        if given.dtype.kind in "biuf":
            with np.errstate(all="ignore"):
                return np.broadcast_to(given.astype(dtype), shape)
    except ValueError:
        pass
    raise ModelError(f"{tensor.place}.value must be a number of type {tensor.dtype}")
