"""`tensorkiln compile` and `tensorkiln export`."""

import dataclasses
import os
import re
from collections.abc import Sequence
from pathlib import Path

from tensorkiln.errors import ArtifactError, InputError, UnsupportedError, quoted
from tensorkiln.graph.pinning import NeedsSpecialization
from tensorkiln.options import Options
from tensorkiln.runtime import container
from tensorkiln.runtime.artifact import Artifact
from tensorkiln.runtime.boundary.layout import signature_of
from tensorkiln.runtime.loading import load
from tensorkiln.runtime.model import Model
from tensorkiln.runtime.os import files
from tensorkiln.runtime.os.current import system
from tensorkiln.specialize.recipe import Recipe
from tensorkiln.specialize.specializer import complete_artifact
from tensorkiln.target.machines import Target
from tensorkiln.target.platforms import resolve_system
from tensorkiln.tools.cli import arguments
from tensorkiln.tools.cli.job import Request, refuse_options, show_signature
from tensorkiln.tools.cli.placements import show_reasons, show_summary, stored_networks
from tensorkiln.tools.cli.terminal import progress_bar, say


def refuse_building(request: Request) -> None:
    """Refuses the options that cannot apply to a saved model."""
    refuse_options(request.path, {"--shape": request.shapes})
    request.refuse_compiling()


def compiled(
    request: Request, targets: Sequence[Target], options: Options, is_shipped: bool = False
) -> Artifact:
    options = dataclasses.replace(options, delegate=request.delegate.for_onnx())
    source = request.source
    sizes, values = {}, {}
    if request.shapes or request.constants:  # otherwise a cache hit parses nothing
        from tensorkiln.tools.cli.onnx_inputs import Declared

        declared = Declared(source)
        sizes = arguments.labelled_shapes(request.shapes, declared.input_names)
        values = declared.constants(request.constants)
    recipe = Recipe(source, values or None, targets, options, sizes or None, is_shipped)
    try:
        with progress_bar() as progress:
            return complete_artifact(recipe, progress)
    except NeedsSpecialization as need:
        from tensorkiln.tools.cli.checking.diagnosis import Diagnosis

        # The compiler stops at the first such input; a diagnosis finds the others too.
        flags = Diagnosis(source, sizes, values).flags(need.pins)
        raise UnsupportedError(f"{need.what} must be known when compiling; add {flags}") from None
    finally:
        source.release_parse()


def _report(artifact: Artifact, paths: Sequence[Path]) -> None:
    show_signature(*signature_of(artifact.origin, artifact.inputs, artifact.listed_outputs()))
    say(f"Compiled for {artifact.system} on {artifact.targets_text()}.")
    for path in paths:
        say(f"Wrote {path} ({path.stat().st_size:,} bytes).")


def compile_to_file(request: Request, output: str) -> None:
    (targets, options), path = request.settings(), request.path
    if problem := files.why_unwritable(output):
        raise ArtifactError(f"cannot write {quoted(output)}: {problem}")
    if os.path.realpath(output) == os.path.realpath(path):
        raise InputError(f"{quoted(output)} is the model itself; give -o another name")
    if container.is_container(path):
        if container.load(path, verify=False).delegation is None:
            raise InputError(
                f"{quoted(path)} is a compiled model already, with no delegate to finish it for;"
                " give the ONNX file"
            )
        refuse_building(request)
        _save_delegated(
            load(path, 1, verify=True, delegate=request.delegate.for_saved(path)), output
        )
        return
    artifact = compiled(request, targets, options)
    if artifact.delegation:
        _save_delegated(Model(artifact, 1), output)
    else:
        container.save(artifact, output)
        _report(artifact, [Path(output)])


def _save_delegated(model: Model, output: str) -> None:
    """A model that runs here has been through the driver, and saves what that compiled."""
    model.save(output)
    saved = container.load(output, verify=False)
    assert saved.delegation is not None
    _report(saved, [Path(output)])
    show_summary(model.placements)
    if saved.delegation.parts:
        say(f"The file holds {stored_networks(saved.delegation)}.")
        if saved.variant_for_host() is None:
            say(f"Finish it on the device: tensorkiln compile {system.quote(output)} -o FILE.kiln")


def _saved_for_export(request: Request) -> Artifact:
    """`--system` may only repeat what the file says."""
    refuse_building(dataclasses.replace(request, system=None))
    artifact = container.load(request.path, verify=True)
    if request.system and (wanted := resolve_system(request.system)) != artifact.system:
        raise InputError(
            f"{quoted(request.path)} is compiled for {artifact.system}, not for {wanted}; export"
            f" its ONNX file with --system {wanted.lower()}"
        )
    return artifact.asking_for(request.delegate.for_saved(request.path))


def export_to_folder(
    request: Request, output: str, name: str | None = None, static: bool = False
) -> None:
    from tensorkiln.codegen.export.delegation.parts import refuse_system_without_neuron
    from tensorkiln.codegen.export.library import check_request, export_library, refuse_gpu

    (targets, options), path = request.settings(), request.path
    name = re.sub("[^A-Za-z0-9]", "_", Path(path).stem) if name is None else name
    if os.path.exists(output) and not os.path.isdir(output):
        raise ArtifactError(f"cannot write to {quoted(output)}: it is not a folder")
    if container.is_container(path):
        artifact = _saved_for_export(request)
    else:
        refuse_gpu(targets[-1].name)
        if request.delegate.for_onnx():
            refuse_system_without_neuron(targets[0].system)
        check_request(name, targets[0].system, targets[0].architecture, static)
        artifact = compiled(request, targets, options, is_shipped=True)
    _report(artifact, export_library(artifact, Path(output), name, static))
    if artifact.delegation:
        show_reasons(artifact.delegation.placements)
