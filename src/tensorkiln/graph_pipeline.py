"""The path from a Graph to an artifact."""

import dataclasses
from collections.abc import Sequence

from tensorkiln import pipeline
from tensorkiln.graph.expand import expand_graph
from tensorkiln.graph.graph import Graph
from tensorkiln.graph.passes import optimize
from tensorkiln.lowering.assemble import Interface
from tensorkiln.lowering.signature import Input
from tensorkiln.progress import Progress
from tensorkiln.runtime.artifact import Artifact, TensorInfo
from tensorkiln.stages.kernels import KernelUse
from tensorkiln.target import Target


def find_graph_kernels(graph: Graph) -> tuple[Interface, list[KernelUse]]:
    graph = optimize(graph)
    outputs = [tensor.node for tensor in expand_graph(graph).values()]
    inputs = [Input(name, value.tensor.node) for name, value in graph.inputs.items()]
    return pipeline.find_kernels(Interface(inputs, outputs, graph.guards, True))


def compile_graph(graph: Graph, targets: Sequence[Target], progress: Progress) -> Artifact:
    interface, uses = find_graph_kernels(graph)
    calls = {target: pipeline.lower_automatically(uses, target, progress) for target in targets}
    artifact = pipeline.make_artifact(interface, calls, list(graph.outputs), progress)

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
