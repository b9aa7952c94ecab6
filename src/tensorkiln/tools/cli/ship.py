"""`tensorkiln compile` and `tensorkiln export`."""

import dataclasses
import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from tensorkiln.errors import ArtifactError, InputError, UnsupportedError, quoted
from tensorkiln.graph.pinning import NeedsSpecialization
from tensorkiln.runtime import container
from tensorkiln.runtime.artifact import Artifact
from tensorkiln.runtime.delegates.interface import Delegate
from tensorkiln.runtime.model import Model, load
from tensorkiln.runtime.os import files
from tensorkiln.target.machines import Target
from tensorkiln.tools.cli import arguments
from tensorkiln.tools.cli.delegate_choice import DelegateChoice
from tensorkiln.tools.cli.job import levels_for, locate, refuse_options, show_signature
from tensorkiln.tools.cli.placements import show_summary, stored_networks
from tensorkiln.tools.cli.terminal import progress_bar, say


@dataclasses.dataclass(frozen=True)
class Levels:
    """What the command line says of the code to make."""

    targets: Sequence[str]
    precision: str | None
    tuning: Sequence[str]

    def resolve(self, threads: int | None = None) -> tuple[Target, ...]:
        names = [name for given in self.targets for name in given.split(",")]
        return levels_for(names or None, self.precision, self.tuning, threads)

    def options(self) -> dict[str, object]:
        return {"--target": self.targets, "--precision": self.precision, "--tuning": self.tuning}


def compiled(
    path: str,
    shapes: Sequence[str],
    constants: Sequence[str],
    levels: Sequence[Target],
    delegate: Delegate | None = None,
) -> Artifact:
    from tensorkiln.api.models import Recipe
    from tensorkiln.frontend.onnx.source import Source

    sizes, values = None, None
    if shapes or constants:
        from tensorkiln.tools.cli.onnx_inputs import Declared

        declared = Declared(path)
        sizes = arguments.pinned_shapes(shapes, declared.input_names) or None
        values = declared.constants(constants) or None
    try:
        with progress_bar() as progress:
            return Recipe(Source(path), values, levels, delegate).artifact(sizes, progress)
    except NeedsSpecialization as need:
        from tensorkiln.tools.cli.checking.survey import Survey

        # The compiler stops at the first such input; a survey finds the others too.
        flags = Survey(Source(path), sizes or {}, values or {}).flags(need.pins)
        raise UnsupportedError(f"{need.what} must be known when compiling; add {flags}") from None


def _report(artifact: Artifact, paths: Sequence[Path]) -> None:
    show_signature(artifact.inputs, artifact.listed_outputs())
    say(f"Compiled for {artifact.system} on {', '.join(x.target for x in artifact.variants)}.")
    for path in paths:
        say(f"Wrote {path} ({path.stat().st_size:,} bytes).")


def compile_to_file(
    address: str,
    output: str,
    shapes: Sequence[str],
    constants: Sequence[str],
    wanted: Levels,
    choice: DelegateChoice,
) -> None:
    levels, path = wanted.resolve(), locate(address)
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
        refuse_options(path, {"--shape": shapes, "--constant": constants, **wanted.options()})
        _save_delegated(load(path, 1, verify=True, delegate=choice.for_saved(path)), output)
        return
    artifact = compiled(path, shapes, constants, levels, choice.for_onnx())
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
            say(f"Finish it on the device: tensorkiln compile {shlex.quote(output)} -o FILE.kiln")


def export_to_folder(
    address: str,
    output: str,
    name: str | None,
    shapes: Sequence[str],
    constants: Sequence[str],
    wanted: Levels,
) -> None:
    from tensorkiln.codegen.export.library import (
        check_name,
        export_library,
        refuse_delegated,
        refuse_gpu,
    )
    from tensorkiln.codegen.export.linker import find_linkers

    levels, path = wanted.resolve(), locate(address)
    name = re.sub("[^A-Za-z0-9]", "_", Path(path).stem) if name is None else name
    check_name(name)
    if os.path.exists(output) and not os.path.isdir(output):
        raise ArtifactError(f"cannot write to {quoted(output)}: it is not a folder")
    if container.is_container(path):
        refuse_options(path, {"--shape": shapes, "--constant": constants, **wanted.options()})
        artifact = container.load(path, verify=True)
        refuse_delegated(artifact)
        refuse_gpu(artifact.variants[-1].target)
        linkers = find_linkers(artifact.architecture)
    else:
        refuse_gpu(levels[-1].name)
        linkers = find_linkers(levels[0].architecture)
        artifact = compiled(path, shapes, constants, levels)
    _report(artifact, export_library(artifact, Path(output), name, linkers))
