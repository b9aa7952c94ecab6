"""A schedule: a stage for each computed tensor, and the trace of what was done to them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tensorkiln.errors import ScheduleError, quoted
from tensorkiln.ir import index, scalar
from tensorkiln.ir import tensor as nodes
from tensorkiln.ir.expr import SPATIAL, Axis, Expr, Load, by_age
from tensorkiln.ir.node import post_order
from tensorkiln.ir.rewrite import certain_children, positions, redirect, substitute
from tensorkiln.schedule.axes import derive_extents, derive_values
from tensorkiln.schedule.stage import Stage
from tensorkiln.schedule.trace import Trace, primitive
from tensorkiln.te import expr as wrapped
from tensorkiln.te.tensor import ReduceAxis, Tensor


def tensor_nodes(tensors: Any) -> list[nodes.Tensor]:
    """The nodes of a tensor, or of a list of them."""
    listed = tensors if isinstance(tensors, list | tuple) else [tensors]
    found = [item.node if isinstance(item, Tensor) else item for item in listed]
    for item in found:
        if not isinstance(item, nodes.Tensor):
            raise ScheduleError(f"expected a tensor, not {item!r}")
    return found


class Schedule:
    """How some outputs are computed. `schedule[T]` is the stage of tensor `T`."""

    def __init__(self, outputs: Any) -> None:
        self.outputs = tensor_nodes(outputs)
        self.trace = Trace()
        self._defined = nodes.producers_first(self.outputs)
        self._stages = {t: Stage(self, t) for t in self._defined if isinstance(t, nodes.Compute)}

    def __getitem__(self, tensor: Any) -> Stage:
        if isinstance(tensor, Stage) and tensor.schedule is self:
            return tensor
        [node] = tensor_nodes(tensor)
        if not isinstance(node, nodes.Compute) or node not in self._stages:
            raise ScheduleError(f"{quoted(node.name)} is not computed by this schedule")
        return self._stages[node]

    @property
    def stages(self) -> Iterable[Stage]:
        return self._stages.values()

    def stage_of(self, source: nodes.Storage) -> Stage | None:
        return self._stages.get(source) if isinstance(source, nodes.Compute) else None

    def live_stages(self) -> list[Stage]:
        """The stages that are stored, each after those that it reads."""

        def stages_of(tensors: Iterable[nodes.Tensor]) -> list[Stage]:
            return [stage for tensor in tensors if (stage := self.stage_of(tensor))]

        return post_order(stages_of(self.outputs), lambda stage: stages_of(stage.inputs))

    @primitive
    def cache_read(
        self, tensor: Any, consumer: Any, *, axes: Sequence[Any] | None = None, read: int = 0
    ) -> Tensor:
        """Make a consumer read a copy of a tensor, and give the copy.

        With `axes`, the copy is packed: it has one axis for each of those loops of the consumer,
        and holds what they read, with zeros where a split overhangs. `read` picks among several
        reads of the tensor. A copy of a constant is made at compile time.
        """
        [source], stage = tensor_nodes(tensor), self[consumer]
        reads = [load for load in nodes.loads(stage.definition) if load.source is source]
        if not 0 <= read < len(reads):
            raise ScheduleError(f"{stage.name} has no read {read} of {quoted(source.name)}")
        if axes is None:
            own = tuple(Axis(f"i{n}", size, SPATIAL) for n, size in enumerate(source.shape))
            copy = _copy_of(source, own, scalar.load(source, positions(own)))
            stage.change_expressions(lambda expr: redirect(expr, {source: copy}))
        else:
            loops = [stage.loop(axis) for axis in axes]
            copy = _packed(stage, reads[read], loops)
            packed_read = {reads[read]: Load(copy, tuple(loops))}
            stage.change_expressions(lambda expr: substitute(expr, packed_read))
        self._stages[copy] = Stage(self, copy)
        return Tensor(copy)

    def replay(self, outputs: Any) -> Schedule:
        """A new schedule, by the same calls on other outputs that are defined the same way."""
        others = nodes.producers_first(tensor_nodes(outputs))
        if list(map(type, others)) != list(map(type, self._defined)):
            raise ScheduleError("cannot replay a schedule on tensors that are defined another way")
        return self.transfer(dict(zip(self._defined, others)), lambda size: size)

    def transfer(
        self, tensors: Mapping[nodes.Tensor, nodes.Tensor], resize: Callable[[Expr], Expr]
    ) -> Schedule:
        """Replay, given what each tensor and each symbolic size has become."""
        new = Schedule([tensors[output] for output in self.outputs])
        twins: dict[Any, Any] = {self: new, **tensors}

        def twin(item: Any) -> Any:
            if isinstance(item, tuple | list):
                return [twin(part) for part in item]
            if isinstance(item, Stage):
                return new[twins[item.tensor]]
            if isinstance(item, ReduceAxis):
                return twin(item.axis)
            if isinstance(item, Axis) and item not in twins:
                stage = next(s for s in subjects if item in s.roots)
                return dict(zip(stage.roots, twin(stage).roots)).get(item, item)
            if isinstance(item, wrapped.Expr):
                return wrapped.Expr(resize(item.node))
            return twins.get(item.node if isinstance(item, Tensor) else item, item)

        for step in self.trace:
            # Stages may share a reduce axis, so one is looked for in those that the call names.
            named = [self.stage_of(a.node) if isinstance(a, Tensor) else a for a in step.arguments]
            named = [self.stage_of(a) if isinstance(a, nodes.Tensor) else a for a in named]
            subjects = [s for s in (*reversed(named), step.subject) if isinstance(s, Stage)]
            subjects += self.stages
            keywords = {name: twin(value) for name, value in step.keywords.items()}
            result = getattr(twin(step.subject), step.primitive)(*twin(step.arguments), **keywords)
            if isinstance(result, Tensor):
                twins[step.result.node] = result.node
            elif isinstance(result, Axis):
                twins[step.result] = result
            elif result is not None:
                twins.update(zip(step.result, result))
        return new

    def __str__(self) -> str:
        """The trace, a call on each line."""

        def show(item: Any) -> str:
            if isinstance(item, tuple | list):
                return f"[{', '.join(map(show, item))}]"
            if isinstance(item, Stage):
                return item.tensor.name
            return item.name if isinstance(item, Tensor | nodes.Tensor) else repr(item)

        lines = []
        for step in self.trace:
            subject = "s" if step.subject is self else f"s[{show(step.subject)}]"
            keywords = [f"{name}={show(value)}" for name, value in step.keywords.items()]
            call = (
                f"{subject}.{step.primitive}({', '.join([*map(show, step.arguments), *keywords])})"
            )
            lines.append(
                call if step.result is None else f"{show(step.result).strip('[]')} = {call}"
            )
        return "\n".join(lines)


def _copy_of(source: nodes.Storage, axes: tuple[Axis, ...], body: Expr) -> nodes.Compute:
    shape = tuple(axis.extent for axis in axes)
    return nodes.Compute(f"{source.name}_copy", source.dtype, shape, axes, body, ())


def unguarded_loads(stage: Stage) -> list[Load]:
    """The reads that happen at every step of a stage's loops."""
    exprs = (*(stage.reduction.values if stage.reduction else ()), stage.body)
    return [node for node in post_order(exprs, certain_children) if isinstance(node, Load)]


def _packed(stage: Stage, load: Load, loops: list[Axis]) -> nodes.Compute:
    subject = f"cannot pack {quoted(load.source.name)} for {stage.name}"
    if load not in unguarded_loads(stage):
        raise ScheduleError(
            f"{subject}: the read is guarded. Make its te.where a tensor of its own."
        )
    if len(set(loops)) < len(loops):
        raise ScheduleError(f"{subject}: `axes` names a loop twice")
    own = tuple(Axis(loop.name, loop.extent, SPATIAL) for loop in loops)
    inside: list[Expr] = []

    def test(axis: Axis, value: Expr, extent: Expr) -> Expr:
        if not value.axes.isdisjoint(own):
            inside.append(index.less(value, extent))
        return value

    extents = derive_extents(stage.relations, {axis: axis.extent for axis in stage.roots})
    others = [loop for loop in stage.loops if loop not in loops]
    given = dict(zip((*loops, *others), positions((*own, *others))))
    element = substitute(load, derive_values(stage.relations, extents, given, test))
    if missing := by_age(element.axes.difference(own)):
        raise ScheduleError(
            f"{subject}: `axes` lacks loop {missing[0].name}, on which the read depends"
        )
    is_inside = substitute(scalar.all_of(inside), dict.fromkeys(others, index.ZERO))
    return _copy_of(load.source, own, scalar.where(is_inside, element, scalar.const(0, load.dtype)))
