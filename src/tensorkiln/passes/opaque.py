"""Cuts the stages apart at the opaque ones, so that no other pass needs to know of those.

An operation's inputs become outputs, and its results placeholders. Every kernel then runs as late
as it can, which is after all the guards that it may lean on.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Generic, TypeVar

from tensorkiln.ir.guard import Guard
from tensorkiln.ir.node import post_order
from tensorkiln.ir.opaque import Binding, Control, Operation, Result
from tensorkiln.ir.rewrite import map_tensors, redirect
from tensorkiln.ir.tensor import Placeholder, Tensor

K = TypeVar("K")
FusionBarrier = Operation | Binding


@dataclasses.dataclass(frozen=True, eq=False)
class Plan(Generic[K]):
    """A body, as kernels and the opaque steps between them, in the order in which they run."""

    parameters: Sequence[Tensor]
    outputs: Sequence[Tensor]
    guards: Sequence[Guard]
    steps: Sequence[K | FusionBarrier | Nested[K]]


@dataclasses.dataclass(frozen=True, eq=False)
class Nested(Generic[K]):
    """Control flow, with a plan for each of its bodies."""

    operation: Operation
    plans: Sequence[Plan[K]]


def inputs_of(anchor: FusionBarrier) -> tuple[Tensor, ...]:
    if isinstance(anchor, Operation):
        return anchor.inputs
    return () if anchor.source is None else (anchor.source,)


def _needed(roots: Sequence[Tensor], seen: Container[Tensor]) -> list[Tensor]:
    """What some tensors need beyond those that were seen, producers first."""

    def unseen(tensors: Sequence[Tensor]) -> list[Tensor]:
        return [tensor for tensor in tensors if tensor not in seen]

    return post_order(unseen(roots), lambda tensor: unseen(tensor.inputs))


def _with_inputs(anchor: FusionBarrier, new: Mapping[Tensor, Tensor]) -> FusionBarrier:
    if isinstance(anchor, Operation):
        results = tuple(new.get(result, result) for result in anchor.results)
        return Operation(anchor.work, tuple(new[x] for x in anchor.inputs), results, anchor.origins)
    if anchor.source is None:
        return anchor
    return Binding(anchor.variable, redirect(anchor.value, new), new[anchor.source])


@dataclasses.dataclass(frozen=True)
class Partition:
    """Tensor expressions alone, and the `anchors` that run between them, in order."""

    outputs: Sequence[Tensor]
    anchors: Sequence[FusionBarrier]

    @classmethod
    def of(cls, outputs: Sequence[Tensor], bindings: Sequence[Binding] = ()) -> Partition:
        anchors: list[FusionBarrier] = []
        stand_ins: dict[Operation, tuple[Tensor, ...]] = {}
        seen: set[Tensor] = set()
        for roots, ending in (*((inputs_of(x), [x]) for x in bindings), (outputs, [])):
            found = _needed(roots, seen)
            seen.update(found)
            for operation in (x.operation for x in found if isinstance(x, Result)):
                if operation not in stand_ins:
                    own = tuple(Placeholder(x.name, x.dtype, x.shape) for x in operation.results)
                    stand_ins[operation] = own
                    anchors.append(dataclasses.replace(operation, results=own))
            anchors += ending
        whole = cls(outputs, anchors)
        if not stand_ins:
            return whole
        plain: dict[Tensor, Tensor] = {
            x: stand_ins[x.operation][x.position] for x in seen if isinstance(x, Result)
        }
        return whole.mapped(map_tensors(whole.stored, lambda tensor: tensor, plain))

    @property
    def stored(self) -> list[Tensor]:
        """The tensors that must be in memory, row-major."""
        return [*self.outputs, *(x for anchor in self.anchors for x in inputs_of(anchor))]

    @property
    def results(self) -> list[Tensor]:
        return [
            x for anchor in self.anchors if isinstance(anchor, Operation) for x in anchor.results
        ]

    @property
    def placeable(self) -> set[Tensor]:
        """The results that can be written wherever they are wanted."""
        operations = (x for x in self.anchors if isinstance(x, Operation))
        return {r for x in operations if not isinstance(x.work, Control) for r in x.results}

    def mapped(self, new: Mapping[Tensor, Tensor]) -> Partition:
        anchors = [_with_inputs(anchor, new) for anchor in self.anchors]
        return Partition([new[output] for output in self.outputs], anchors)

    def rewritten(self, rewrite: Callable[[Sequence[Tensor]], Sequence[Tensor]]) -> Partition:
        stored = self.stored
        return self.mapped(dict(zip(stored, rewrite(stored))))

    def epochs(self) -> dict[Tensor, int]:
        """For each tensor, the number of the first anchor that needs it."""
        found: dict[Tensor, int] = {}
        for number, roots in enumerate([*map(inputs_of, self.anchors), self.outputs]):
            found.update(dict.fromkeys(_needed(roots, found), number))
        return found
