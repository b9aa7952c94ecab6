"""Runs a graph with ever more of the compiler, to find the first pass that changes its results."""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from tensorkiln.graph.expand import expand_graph
from tensorkiln.graph.graph import Graph
from tensorkiln.ir import interpret
from tensorkiln.ir.tensor import Compute, Constant, is_recurrent, producers_first
from tensorkiln.passes.kernels import KernelUse
from tensorkiln.passes.opaque import Nested, Plan
from tensorkiln.passes.planning import pass_names
from tensorkiln.pipeline import kernels as pipeline
from tensorkiln.pipeline.graphs import compile_delegated, plan_graph
from tensorkiln.pipeline.progress import quietly
from tensorkiln.runtime.artifact import Array
from tensorkiln.runtime.delegates.interface import Delegate
from tensorkiln.runtime.model import Model
from tensorkiln.schedule.schedule import Schedule
from tensorkiln.target.machines import Target

Results = dict[str, Array]
_MOST_INTERPRETED_POINTS = 2**31


@dataclasses.dataclass(frozen=True)
class Stage:
    """The compiler without the passes that are `skipped`, and what is new in it."""

    name: str
    skipped: Collection[str] = ()
    is_scheduled: bool = True


WHOLE = Stage("the schedule and its generated code")
BARE = "plain loops"


def stages() -> Iterator[Stage]:
    names = ["optimize", *pass_names()]
    yield Stage(BARE, names, False)
    for done, name in enumerate(names, 1):
        yield Stage("the graph passes" if done == 1 else f"the pass {name}", names[done:], False)
    yield WHOLE


def _with_plain_loops(plan: Plan[Any], target: Target, number: Callable[[], int]) -> Plan[Any]:
    def lowered(step: Any) -> Any:
        if isinstance(step, Nested):
            return Nested(
                step.operation, [_with_plain_loops(x, target, number) for x in step.plans]
            )
        # A recurrence has no plain order: it needs the one that the scheduler finds.
        if not isinstance(step, KernelUse) or any(
            is_recurrent(member.body) for member in step.kernel.group.members
        ):
            return step
        outputs = step.kernel.group.outputs
        call = pipeline.lower_as_scheduled(Schedule(outputs), target)
        given: dict[Any, Any] = dict(zip((*step.kernel.parameters, *outputs), step.arguments))
        return dataclasses.replace(
            call,
            function=dataclasses.replace(call.function, name=f"plain{number()}"),
            arguments=tuple(given.get(x, x) for x in call.arguments),
            origins=step.origins,
        )

    return dataclasses.replace(plan, steps=list(map(lowered, plan.steps)))


def build(graph: Graph, stage: Stage, target: Target, threads: int) -> Model:
    interface, plan = plan_graph(graph, stage.skipped, target)
    if not stage.is_scheduled:
        plan = _with_plain_loops(plan, target, itertools.count().__next__)
    plans = {target: pipeline.lower_automatically(plan, target)}
    return Model(pipeline.make_artifact(interface, plans, list(graph.outputs)), threads)


def build_delegated(graph: Graph, delegate: Delegate, target: Target, threads: int) -> Model:
    # A node that is cut out of its model would be too small to go over.
    eager = dataclasses.replace(delegate, min_flops_per_byte=0)
    return Model(compile_delegated(graph, [target], quietly, eager).using(eager), threads)


def interpreted(graph: Graph, feed: Mapping[str, Array]) -> Results | None:
    """What the operators' expressions give without generated code, if numpy can evaluate them."""
    body = expand_graph(graph)
    arrays: dict[Any, Array] = {x: feed[name] for x, name in zip(body.parameters, graph.inputs)}
    for tensor in producers_first(body.outputs):
        if isinstance(tensor, Constant):
            arrays[tensor] = tensor.array
        elif isinstance(tensor, Compute) and not is_recurrent(tensor.body):
            points = interpret.work(tensor)
            if points is None or points > _MOST_INTERPRETED_POINTS:
                return None
            arrays[tensor] = interpret.evaluate(tensor, arrays)
        elif tensor not in arrays:
            return None
    return {name: arrays[tensor] for name, tensor in zip(graph.outputs, body.outputs)}
