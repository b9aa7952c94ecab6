"""Applies the changes, and measures the error of each layer alone and of the whole model."""

import math
from collections.abc import Mapping, Sequence

from onnx import TensorProto

from tensorkiln.tools.quantizing.editor import ModelEditor
from tensorkiln.tools.quantizing.report import LayerError
from tensorkiln.tools.quantizing.rewriting import Change, apply
from tensorkiln.tools.quantizing.rounding import Noise
from tensorkiln.tools.quantizing.running import SampleRunner


def apply_and_measure(
    editor: ModelEditor,
    changes: Sequence[Change],
    dequantized: Mapping[str, str],
    runner: SampleRunner | None,
) -> tuple[list[LayerError], dict[str, float]]:
    layers = [change for change in changes if change.is_reported]
    if runner is None:
        apply(editor, changes, dequantized)
        return _worst_first(layers, {}), {}
    probes = {x: _probe(editor, x) for x in layers if x.graph is editor.graph}
    outputs = {str(info.name): Noise() for info in editor.graph.output}
    sums = [name for pair in probes.values() for name in pair]
    before = runner.results("measuring", [*outputs, *sums])
    apply(editor, changes, dequantized)
    noises = {layer: Noise() for layer in probes}
    for (_, exact), (_, rounded) in zip(before, runner.results("measuring", outputs)):
        for layer, (signal, error) in probes.items():
            noises[layer].signal += float(exact[signal])
            noises[layer].error += float(exact[error])
        for name, noise in outputs.items():
            if exact[name].shape == rounded[name].shape:
                noise.add(exact[name], rounded[name])
            else:
                noise.error = math.inf  # its data-dependent size has changed
    return _worst_first(layers, noises), {name: noise.decibels for name, noise in outputs.items()}


def _probe(editor: ModelEditor, change: Change) -> list[str]:
    """Adds a copy of the layer with only its own inputs quantised. Names the sums of `Noise`."""
    graph, result = editor.graph, change.node.output[0]
    copy = editor.call(graph, change.node.op_type, change.inputs, f"{result}_alone")
    graph.node[-1].attribute.extend(change.node.attribute)
    exact, rounded = (
        editor.call(graph, "Cast", [name], f"{name}_wide", to=TensorProto.DOUBLE)
        for name in (result, copy)
    )
    error = editor.call(graph, "Sub", [exact, rounded], f"{result}_error")
    return [
        editor.call(graph, "ReduceSumSquare", [name], f"{name}_power", keepdims=0)
        for name in (exact, error)
    ]


def _worst_first(layers: Sequence[Change], noises: Mapping[Change, Noise]) -> list[LayerError]:
    errors = [
        LayerError(
            x.name,
            x.node.op_type,
            noises[x].decibels if x in noises else None,
            x.weight_noise.decibels if x.weight_noise else None,
        )
        for x in layers
    ]
    return sorted(errors, key=lambda x: (x.weight_snr or 0.0) if x.snr is None else x.snr)
