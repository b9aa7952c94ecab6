"""Prints what a model is compiled to, or what a saved one holds."""

import dataclasses
import json
import os
from collections.abc import Mapping, Sequence

from tensorkiln.errors import InputError, quoted
from tensorkiln.graph.graph import Graph, Value
from tensorkiln.graph.partition.cutting import split_graph
from tensorkiln.graph.passes import optimize
from tensorkiln.lowering.program.steps import KernelCall, timed_steps
from tensorkiln.passes.kernels import KernelUse
from tensorkiln.passes.opaque import Plan
from tensorkiln.pipeline import kernels as pipeline
from tensorkiln.pipeline.graphs import compile_delegated, plan_graph
from tensorkiln.runtime import container
from tensorkiln.runtime.artifact import Artifact, DeviceCode, TensorInfo
from tensorkiln.runtime.delegates.interface import Placement
from tensorkiln.runtime.model import Model, thread_count
from tensorkiln.runtime.os import files
from tensorkiln.tools.cli.graphs import with_graph
from tensorkiln.tools.cli.inspecting import listings, picture
from tensorkiln.tools.cli.inspecting.rows import KERNEL, Row, rows_of
from tensorkiln.tools.cli.job import (
    Job,
    Request,
    exact_shapes,
    refuse_options,
    runs_on,
    show_signature,
)
from tensorkiln.tools.cli.onnx_inputs import Declared
from tensorkiln.tools.cli.placements import show_places, stored_networks
from tensorkiln.tools.cli.terminal import progress_bar, say, show_table
from tensorkiln.tools.cli.timing import measure_kernels
from tensorkiln.tools.text import abridged, counted

_METADATA_CHARACTERS = 100


@dataclasses.dataclass(frozen=True)
class Wanted:
    schedules: bool
    loops: bool
    assembly: bool
    kernels: Sequence[str]
    html: str | None


@dataclasses.dataclass(frozen=True)
class _Compiled:
    """`page` is empty unless one is wanted."""

    graph: Graph
    plan: Plan[KernelUse]
    lowered: Plan[KernelCall]
    rows: Sequence[Row]
    page: str
    placements: Sequence[Placement]


def inspect_model(request: Request, wanted: Wanted) -> None:
    path = request.path
    if wanted.html is not None:
        if problem := files.why_unwritable(wanted.html):
            raise InputError(f"cannot write {quoted(wanted.html)}: {problem}")
        if os.path.realpath(wanted.html) == os.path.realpath(path):
            raise InputError(f"{quoted(wanted.html)} is the model itself; give --html another name")
    (_inspect_saved if container.is_container(path) else _inspect_onnx)(request, wanted)
    if wanted.html is not None:
        say(f"Wrote {wanted.html}.")


def _inspect_onnx(request: Request, wanted: Wanted) -> None:
    job = request.prepare(must_run=wanted.html is not None)
    [target] = request.resolve_targets()
    shapes = Declared(request.source).open_shapes(job.feed) | job.given_shapes
    if delegate := job.delegate:
        if target.gpu:
            raise InputError(f"a delegate works beside the CPU, not with --target {target.name}")
        shapes = exact_shapes(job.feed)

    def work(graph: Graph) -> _Compiled:
        split = split_graph(optimize(graph), delegate) if delegate else None
        placements = split.placements if split else ()
        interface, plan = plan_graph(split.rest if split else graph, target=target)
        with progress_bar() as progress:
            lowered = pipeline.lower_automatically(plan, target, progress)
            if target.gpu:
                pipeline.refuse_host_functions(timed_steps(lowered), target)
            rows, page = rows_of(plan, lowered, graph.inputs, graph.outputs), ""
            if wanted.html is not None:
                if delegate:
                    artifact = compile_delegated(graph, [target], progress, delegate)
                else:
                    names = list(graph.outputs)
                    artifact = pipeline.make_artifact(interface, {target: lowered}, names, progress)
                model = Model(artifact.using(delegate), thread_count(request.threads))
                page, placements = _page(request, job, model, rows), model.placements
        return _Compiled(graph, plan, lowered, rows, page, placements)

    found = with_graph(request.source, shapes, job.constants, job.feed, work)
    _write(wanted.html, found.page)
    kernels = listings.distinct_kernels(found.plan, found.lowered, wanted.kernels)
    graph = found.graph
    outputs = dict(zip(graph.outputs, _described(graph, graph.outputs)))
    show_signature(_described(graph, graph.inputs), [outputs[x] for x in job.output_names])
    if pinned := [name for name in job.feed if name not in graph.inputs]:
        say(f"Specialised for {abridged((f'{x}={job.feed[x].tolist()}' for x in pinned), 200)}.")
    if delegate:
        show_places(found.placements)
        say()
    _show_rows(found.rows, wanted.kernels, target.name)
    for function, kernel in kernels:
        if wanted.schedules:
            _show_listing(f"schedule of {function.name}", listings.schedule_text(kernel, target))
        if wanted.loops:
            _show_listing(f"loops of {function.name}", repr(function))
        if wanted.assembly and target.gpu:
            _show_listing(f"source of {function.name}", listings.source_text(function, target))
        elif wanted.assembly:
            _show_listing(f"assembly of {function.name}", listings.assembly_text(function, target))


def _described(graph: Graph, values: Mapping[str, Value]) -> list[TensorInfo]:
    """An input's sizes go by the file's names, and an output's by what they are computed from."""
    found = []
    for name, value in values.items():
        shape = tuple(size if isinstance(size, int) else str(size) for size in value.shape)
        labels = graph.labels.get(name, shape) if name in graph.inputs else shape
        found.append(TensorInfo(name, value.dtype, labels))
    return found


def _inspect_saved(request: Request, wanted: Wanted) -> None:
    path = request.path
    options = {f"--{x}": getattr(wanted, x) for x in ("schedules", "loops", "assembly")}
    refuse_options(path, options)
    request.refuse_compiling()
    artifact = container.load(path, verify=True).using(request.delegate.for_saved(path))
    placements = artifact.delegation.placements if artifact.delegation else ()
    level = artifact.variant_for_host() or artifact.variants[-1]
    rows = [Row(KERNEL, step.kernel, step.nodes) for step in level.steps]
    if wanted.html is not None:
        job = request.prepare()
        model, _ = job.compile()
        _write(wanted.html, _page(request, job, model, rows))
        placements = model.placements
    show_signature(artifact.inputs, artifact.listed_outputs())
    show_table(("holds", ""), _contents(artifact), "<<")
    say()
    if artifact.delegation:
        show_places(placements)
        say()
    _show_rows(rows, wanted.kernels, level.target)


def _contents(artifact: Artifact) -> list[tuple[str, str]]:
    here = artifact.variant_for_host()
    rows = [("format", f"version {artifact.version}, for {artifact.system}")]
    for level in artifact.variants:
        if level.device:
            rows += _device_contents(level.device, level.target, artifact.architecture)
            continue
        runs = ", which runs here" if level is here else ""
        rows.append(("code", f"{sum(map(len, level.code)):,} bytes for {level.target}{runs}"))
    rows.append(("weights", f"{artifact.weights.size:,} bytes, undamaged"))
    if delegation := artifact.delegation:
        rows.append(("delegate", f"{delegation.name}, with {stored_networks(delegation)}"))
        rows += [("option", f"{key}={json.dumps(x)}") for key, x in delegation.options.items()]
    rows += [("needs", f"{need.function} from {need.library}") for need in artifact.externs]
    rows += [
        ("in place", f"{artifact.inputs[old].name} as {artifact.outputs[new].name}")
        for old, new in artifact.in_place
    ]
    for key, value in artifact.metadata.items():
        rest = "…" if len(value) > _METADATA_CHARACTERS else ""
        rows.append(("metadata", f"{key} = {value[:_METADATA_CHARACTERS]}{rest}"))
    return rows


def _device_contents(code: DeviceCode, target: str, architecture: str) -> list[tuple[str, str]]:
    size = sum(len(form) for module in code.modules for form in module.values())
    forms = ", ".join(dict.fromkeys(name for module in code.modules for name in module))
    about = f"{size:,} bytes for {target} ({forms or 'no kernels'}), launched from {architecture}"
    launches = (f"{x.name}: {listings.block_text(x.threads, x.shared_bytes)}" for x in code.kernels)
    return [("code", about), *(("launch", text) for text in launches)]


def _page(request: Request, job: Job, model: Model, rows: Sequence[Row]) -> str:
    feed = {tensor.name: job.feed[tensor.name] for tensor in model.inputs}
    seconds = [call.seconds for call in measure_kernels(model, feed, None)]
    inputs = abridged((f"{name} {list(array.shape)}" for name, array in feed.items()), 200)
    note = f"Measured for {model.target} on {runs_on(model)}. Inputs: {inputs}."
    return picture.page(os.path.basename(request.path), note, rows, seconds)


def _write(path: str | None, page: str) -> None:
    if path is None:
        return
    try:
        with files.replacing(path) as file:
            file.write(page.encode())
    except OSError as error:
        raise InputError(f"cannot write {quoted(path)}: {files.reason(error)}") from None


def _show_rows(rows: Sequence[Row], kernels: Sequence[str], target: str) -> None:
    shown = [
        (str(n), "  " * row.depth + row.title, " ".join(row.results), ", ".join(row.nodes))
        for n, row in enumerate(rows)
        if not kernels or row.title in kernels
    ]
    show_table(("", "kernel", "results", "nodes"), shown, "><<<")
    titles = [row.title for row in rows if row.is_timed]
    say()
    say(f"{counted(len(titles), 'step')} of {counted(len(set(titles)), 'kernel')}, for {target}.")


def _show_listing(title: str, text: str) -> None:
    say()
    say(f"# {title}")
    for line in text.rstrip().split("\n"):
        say(line)
