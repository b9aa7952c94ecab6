"""Repeats the steps of a trace on a new schedule."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tensorkiln.errors import ScheduleError, quoted
from tensorkiln.ir import tensor as nodes
from tensorkiln.ir.expr import Expr
from tensorkiln.schedule.stage import Stage, StageOwner
from tensorkiln.schedule.trace import PRIMITIVES, IndexMap, LoopOf, Step
from tensorkiln.te.tensor import Tensor


def tensors_made(result: Any) -> list[nodes.Tensor]:
    """The tensors among what a primitive returns."""
    listed = result if isinstance(result, tuple) else [result]
    return [item.node for item in listed if isinstance(item, Tensor)]


class Replay:
    """`tensors` and `resize` give what each tensor and symbolic size of the trace has become."""

    def __init__(
        self,
        schedule: StageOwner,
        tensors: Mapping[nodes.Tensor, nodes.Tensor] | None = None,
        resize: Callable[[Expr], Expr] = lambda size: size,
    ) -> None:
        self.schedule, self._tensors, self._resize = schedule, dict(tensors or {}), resize

    def run(self, steps: Iterable[Step]) -> None:
        for step in steps:
            self.take(step)

    def stage(self, tensor: nodes.Tensor) -> Stage:
        return self.schedule[self._tensors.get(tensor, tensor)]

    def translated(self, argument: Any) -> Any:
        if isinstance(argument, tuple):
            return [self.translated(part) for part in argument]
        if isinstance(argument, LoopOf):
            stage = self.stage(argument.tensor)
            group = stage.roots if argument.is_root else stage.loops
            if not 0 <= argument.position < len(group):
                raise ScheduleError(f"{stage.name} has no loop number {argument.position}")
            return group[argument.position]
        if isinstance(argument, IndexMap):
            return IndexMap(argument.axes, tuple(map(self._resize, argument.indices)))
        if isinstance(argument, Expr):
            return self._resize(argument)
        return self._tensors.get(argument, argument)

    def take(self, step: Step) -> Any:
        subject = self.schedule if step.subject is None else self.stage(step.subject)
        if step.primitive not in PRIMITIVES or not hasattr(subject, step.primitive):
            raise ScheduleError(f"there is no primitive {quoted(step.primitive)}")
        keywords = {name: self.translated(value) for name, value in step.keywords}
        result = getattr(subject, step.primitive)(*map(self.translated, step.arguments), **keywords)
        self._tensors.update(zip(step.tensors_made, tensors_made(result)))
        return result
