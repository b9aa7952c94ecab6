"""`tensorkiln compile` and `tensorkiln export`."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from tensorkiln.cli import arguments
from tensorkiln.cli.job import levels_for, locate, refuse_options, show_signature
from tensorkiln.cli.terminal import progress_bar, say
from tensorkiln.errors import ArtifactError, InputError, UnsupportedError, quoted
from tensorkiln.pinning import UndecidedError
from tensorkiln.runtime import container, files
from tensorkiln.runtime.artifact import Artifact
from tensorkiln.target import Target


def _levels(targets: Sequence[str], precision: str | None) -> tuple[Target, ...]:
    return levels_for([name for given in targets for name in given.split(",")] or None, precision)


def _compiled(
    path: str, shapes: Sequence[str], constants: Sequence[str], levels: Sequence[Target]
) -> Artifact:
    from tensorkiln.compiling import Recipe
    from tensorkiln.frontend.source import Source

    sizes, values = None, None
    if shapes or constants:
        from tensorkiln.cli.onnx_inputs import Declared

        declared = Declared(path)
        sizes = arguments.pinned_shapes(shapes, declared.input_names) or None
        values = declared.constants(constants) or None
    try:
        with progress_bar() as progress:
            return Recipe(Source(path), values, levels).artifact(sizes, progress)
    except UndecidedError as need:
        from tensorkiln.cli.checking.survey import Survey

        # The compiler stops at the first such input; a survey finds the others too.
        flags = Survey(Source(path), sizes or {}, values or {}).flags(need.pins)
        raise UnsupportedError(f"{need.what} must be known when compiling; add {flags}") from None


def _report(artifact: Artifact, paths: Sequence[Path]) -> None:
    show_signature(artifact.inputs, artifact.outputs)
    say(f"Compiled for {artifact.system} on {', '.join(x.target for x in artifact.levels)}.")
    for path in paths:
        say(f"Wrote {path} ({path.stat().st_size:,} bytes).")


def compile_to_file(
    address: str,
    output: str,
    shapes: Sequence[str],
    constants: Sequence[str],
    targets: Sequence[str],
    precision: str | None,
) -> None:
    levels, path = _levels(targets, precision), locate(address)
    if problem := files.why_unwritable(output):
        raise ArtifactError(f"cannot write {quoted(output)}: {problem}")
    if os.path.realpath(output) == os.path.realpath(path):
        raise InputError(f"{quoted(output)} is the model itself; give -o another name")
    artifact = _compiled(path, shapes, constants, levels)
    container.save(artifact, output)
    _report(artifact, [Path(output)])


def export_to_folder(
    address: str,
    output: str,
    name: str | None,
    shapes: Sequence[str],
    constants: Sequence[str],
    targets: Sequence[str],
    precision: str | None,
) -> None:
    from tensorkiln.export.library import check_name, export_library
    from tensorkiln.export.linker import find_linkers

    levels, path = _levels(targets, precision), locate(address)
    name = re.sub("[^A-Za-z0-9]", "_", Path(path).stem) if name is None else name
    check_name(name)
    if os.path.exists(output) and not os.path.isdir(output):
        raise ArtifactError(f"cannot write to {quoted(output)}: it is not a folder")
    if container.is_container(path):
        options = {"--shape": shapes, "--constant": constants, "--target": targets}
        refuse_options(path, options | {"--precision": precision})
        artifact = container.load(path, verify=True)
        linkers = find_linkers(artifact.architecture)
    else:
        linkers = find_linkers(levels[0].architecture)
        artifact = _compiled(path, shapes, constants, levels)
    _report(artifact, export_library(artifact, Path(output), name, linkers))
