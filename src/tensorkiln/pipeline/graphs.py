"""The path from a Graph to an artifact."""

import dataclasses
from collections.abc import Collection, Sequence

import numpy as np

from tensorkiln.errors.internal import compiler_pass
from tensorkiln.graph.expand import expand_graph
from tensorkiln.graph.graph import Graph
from tensorkiln.graph.partition.cutting import split_graph
from tensorkiln.graph.passes import optimize
from tensorkiln.lowering.program.assemble import Interface
from tensorkiln.lowering.program.signature import Input
from tensorkiln.options.choices import Decisions
from tensorkiln.passes.kernels import KernelUse
from tensorkiln.passes.opaque import Partition, Plan
from tensorkiln.passes.planning import Planner
from tensorkiln.pipeline import kernels as pipeline
from tensorkiln.pipeline.progress import Progress
from tensorkiln.runtime import abi, container
from tensorkiln.runtime.artifact import Artifact, TensorInfo
from tensorkiln.runtime.delegates.interface import Delegate, Delegation, Part
from tensorkiln.target.machines import Target


def plan_graph(
    graph: Graph,
    skipped: Collection[str] = (),
    target: Target | None = None,
    decisions: Decisions | None = None,
) -> tuple[Interface, Plan[KernelUse]]:
    """`skipped` may hold "optimize", for the graph passes, and any of the planner's passes."""
    body = expand_graph(graph if "optimize" in skipped else optimize(graph))
    inputs = list(map(Input, graph.inputs, body.parameters))
    with compiler_pass("planning", graph.node_names()):
        plan = Planner(skipped, target, decisions, graph.halves).plan(
            body.parameters, Partition.of(body.outputs, body.bindings), body.guards
        )
    return Interface(inputs, assumes_labels=True), plan


def compile_graph(graph: Graph, targets: Sequence[Target], progress: Progress) -> Artifact:
    interface, plan = plan_graph(graph, target=targets[-1])
    plans = {target: pipeline.lower_automatically(plan, target, progress) for target in targets}
    artifact = pipeline.make_artifact(interface, plans, list(graph.outputs), progress)

    def labelled(tensor: TensorInfo) -> TensorInfo:
        """A size that varies goes by the file's name for it, if there is one."""
        labels = graph.labels.get(tensor.name, ())
        if len(labels) != len(tensor.shape):
            return tensor
        shape = tuple(
            label if isinstance(size, str) and isinstance(label, str) and label else size
            for size, label in zip(tensor.shape, labels)
        )
        return dataclasses.replace(tensor, shape=shape)

    return dataclasses.replace(
        artifact,
        inputs=tuple(map(labelled, artifact.inputs)),
        outputs=tuple(map(labelled, artifact.outputs)),
        metadata=dict(graph.metadata),
    )


def compile_delegated(
    graph: Graph, targets: Sequence[Target], progress: Progress, delegate: Delegate
) -> Artifact:
    """Each part also gets code for the CPU, since the driver may reject it on another machine."""
    split = split_graph(optimize(graph), delegate)
    parts = []
    for subgraph, alone in split.parts:
        content = b"".join(container.encode(compile_graph(alone, targets, progress)))
        parts.append(Part(subgraph, np.frombuffer(content, np.uint8)))
    artifact = compile_graph(split.rest, targets, progress)
    own = {abi.part_function(number) for number in range(len(parts))}
    options = dataclasses.asdict(delegate)
    return dataclasses.replace(
        artifact,
        externs=tuple(need for need in artifact.externs if need.function not in own),
        delegation=Delegation(delegate.name, options, tuple(parts), split.placements),
    )
