"""One body of a model at the Stages level, with what the passes have decided about it so far."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Concatenate, ParamSpec

from tensorkiln.ir.guard import Guard
from tensorkiln.ir.opaque import Body, Control, Operation
from tensorkiln.ir.tensor import Compute, Tensor, origins_behind, tensors_read
from tensorkiln.passes.fusion import Fused
from tensorkiln.passes.groups import Group
from tensorkiln.passes.kernels import Kernel, KernelUse, cut_kernels
from tensorkiln.passes.layout import Layouts
from tensorkiln.passes.opaque import FusionBarrier, Nested, Partition, Plan
from tensorkiln.passes.parts import Subtensors

P = ParamSpec("P")


class Stages:
    """`nested` has the bodies of control flow, by the position of its barrier.

    `fused` has the tensors that are stored, each with all that is inlined into it. `aliases` are
    packed views that share the memory of their source, and so need no kernel. Nor does a
    concatenation whose `parts` are written in place.
    """

    def __init__(
        self, parameters: Sequence[Tensor], partition: Partition, guards: Sequence[Guard]
    ) -> None:
        self.parameters, self.partition, self.guards = parameters, partition, guards
        self.nested = {
            position: [Stages.of(body) for body in barrier.kind.bodies]
            for position, barrier in enumerate(partition.barriers)
            if isinstance(barrier, Operation) and isinstance(barrier.kind, Control)
        }
        self.fused: Mapping[Compute, Fused] = {}
        self.layouts = Layouts()
        self.aliases: Mapping[Tensor, Tensor] = {}
        self.groups: Sequence[Group] = []
        self.parts = Subtensors()

    @classmethod
    def of(cls, body: Body) -> Stages:
        return cls(body.parameters, Partition.of(body.outputs, body.bindings), body.guards)

    def bodies(self) -> Iterator[Stages]:
        """This one, and then all that are nested in it."""
        yield self
        for bodies in self.nested.values():
            for body in bodies:
                yield from body.bodies()

    def node_names(self) -> Iterator[str]:
        for body in self.bodies():
            yield from origins_behind(body.partition.stored)
            yield from (name for x in body.partition.operations for name in x.origins)

    def rewrite(
        self,
        rewrite: Callable[Concatenate[Sequence[Tensor], P], Sequence[Tensor]],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> None:
        """`rewrite` takes the stored tensors, and gives one of the same type and shape for each."""
        stored = self.partition.stored
        self.partition = self.partition.mapped(dict(zip(stored, rewrite(stored, *args, **kwargs))))

    @property
    def kept(self) -> list[Tensor]:
        """The tensors that must outlive their kernel, whatever reads them."""
        return [*self.partition.stored, *self.aliases, *self.aliases.values()]

    def segments(self) -> dict[Tensor, int]:
        """Those of the partition. A tensor made after fusion goes with its earliest reader."""
        given = self.partition.segments()
        made: dict[Tensor, int] = {}
        if not given.keys() >= self.fused.keys():
            for tensor, stage in reversed(list(self.fused.items())):
                own = given[tensor] if tensor in given else made[tensor]
                for source in (x for x in tensors_read(stage.body) if x not in given):
                    made[source] = min(made.get(source, own), own)
        return given | made

    def plan(self, kernels: dict[Hashable, Kernel]) -> Plan[KernelUse]:
        """Each group as a call of a kernel. `kernels` collects the distinct ones of all bodies."""
        without_kernel = {*self.aliases, *self.parts.wholes()}
        groups = [group for group in self.groups if group.outputs[0] not in without_kernel]
        segments, uses = self.segments(), defaultdict(list)
        for use in cut_kernels(self.fused, groups, self.layouts, kernels):
            arguments = tuple(self.aliases.get(x, x) for x in use.arguments)
            uses[segments[arguments[-1]]].append(dataclasses.replace(use, arguments=arguments))
        steps: list[KernelUse | FusionBarrier | Nested[KernelUse]] = list(uses[0])
        for position, barrier in enumerate(self.partition.barriers):
            if isinstance(barrier, Operation) and position in self.nested:
                steps.append(Nested(barrier, [x.plan(kernels) for x in self.nested[position]]))
            else:
                steps.append(barrier)
            steps += uses[position + 1]
        return Plan(self.parameters, self.partition.outputs, self.guards, steps, self.parts)
