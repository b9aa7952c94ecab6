"""Writes a model as a C library, with its header, its weights and a CMake package."""

from pathlib import Path

from tensorkiln.codegen.export import linker, toolchain
from tensorkiln.codegen.export.api import api_source
from tensorkiln.codegen.export.cmake import cmake_package
from tensorkiln.codegen.export.delegation.declarations import DELEGATE_FUNCTIONS
from tensorkiln.codegen.export.delegation.module import delegation_sources
from tensorkiln.codegen.export.delegation.parts import ExportedParts, refuse_unfit_delegate
from tensorkiln.codegen.export.embedding import image_source
from tensorkiln.codegen.export.header import FUNCTIONS, c_header
from tensorkiln.codegen.export.names import check_name, library_files
from tensorkiln.codegen.export.weights import WeightsFile
from tensorkiln.codegen.export.windows_runtime import windows_runtime_source
from tensorkiln.codegen.export.writing import NewFile, write_together
from tensorkiln.codegen.llvm.native import merged_object, object_code
from tensorkiln.errors import ArtifactError, UnsupportedError, quoted
from tensorkiln.ir.opaque import check_function_name
from tensorkiln.runtime import abi
from tensorkiln.runtime.artifact import GPU_TARGETS, Artifact, ExternSymbol, refuse_state
from tensorkiln.runtime.boundary.layout import refuse_special
from tensorkiln.runtime.image import Image, Unlinked
from tensorkiln.runtime.os import files, temporaries
from tensorkiln.runtime.os.systems import WINDOWS
from tensorkiln.target.machines import Target, baseline
from tensorkiln.target.platforms import TRIPLES


def refuse_gpu(target: str) -> None:
    if target in GPU_TARGETS:
        raise UnsupportedError(
            f"cannot export a model for target {quoted(target)}, which only Python can run; export"
            " its ONNX file for the CPU, or use `tensorkiln compile` and kiln.load"
        )


def check_request(name: str, system: str, architecture: str, static: bool) -> None:
    """Refuses what would stop any model, so that nobody waits for a compilation in vain."""
    if architecture not in TRIPLES.get(system, ()):
        raise UnsupportedError(f"cannot export for {quoted(system)} on {quoted(architecture)}")
    check_name(name, system)
    toolchain.find_linkers(system, architecture)
    if static:
        toolchain.find_archivers(system, architecture)


def _check_model(artifact: Artifact, static: bool) -> None:
    refuse_unfit_delegate(artifact)
    refuse_state(artifact.state, "cannot export the model as a library")
    if boundary := artifact.boundary:
        refuse_special(boundary.inputs, boundary.outputs, "cannot export the model as a library")
    refuse_gpu(artifact.variants[-1].target)
    if static and isinstance(artifact.pool_code, Unlinked):
        raise UnsupportedError(
            f"a file of format {artifact.version} cannot become a static library; export its ONNX"
            " file, or compile that again"
        )


def _externs(artifact: Artifact) -> list[ExternSymbol]:
    return list(dict.fromkeys(x for program in artifact.programs() for x in program.externs))


def _extern_pointers(artifact: Artifact, target: Target) -> bytes:
    """The code of earlier formats calls C functions through these."""
    lines = [f'target triple = "{target.triple}"']
    for name in dict.fromkeys(check_function_name(x.function) for x in _externs(artifact)):
        lines += [f"declare void @{name}()", f"@{abi.extern_symbol(name)} = constant ptr @{name}"]
    return object_code("\n".join(lines), target)


def _objects(
    artifact: Artifact, own: list[str], exported: list[str], target: Target
) -> list[bytes]:
    """One, in which all else is local, so that two models can be in one program.

    Only the code of earlier formats stays in objects of its own.
    """
    variants = [variant for program in artifact.programs() for variant in program.variants]
    sources, earlier = list(own), list[bytes]()
    for code in (artifact.pool_code, *(variant.code for variant in variants)):
        if isinstance(code, Image):
            sources.append(image_source(code, target))
        else:
            earlier += code.objects
    if target.system == WINDOWS:
        sources.append(windows_runtime_source())
    if earlier and _externs(artifact):
        earlier.append(_extern_pointers(artifact, target))
    return [merged_object(sources, exported, target), *earlier]


def export_library(artifact: Artifact, folder: Path, name: str, static: bool = False) -> list[Path]:
    """Gives the files written, the shared library first. A failure replaces none of them."""
    system, architecture = artifact.system, artifact.architecture
    _check_model(artifact, static)
    check_request(name, system, architecture, static)
    target, names = baseline(system, architecture).in_system_format(), library_files(name, system)
    parts = ExportedParts(artifact) if artifact.delegation else None
    artifact = parts.artifact if parts else artifact
    weights = WeightsFile(artifact, parts.attachment.pieces if parts else ())
    exported = [f"{name}_{function}" for function in FUNCTIONS]
    sources = [api_source(artifact, name, weights, target)]
    if parts:
        exported += [f"{name}_{function}" for function in DELEGATE_FUNCTIONS]
        sources += delegation_sources(parts, name, weights.attachment_offset, target)
    codes = _objects(artifact, sources, exported, target)
    objects = [f"{name}{number or ''}.o" for number in range(len(codes))]
    modes = {names.shared: 0o777} | ({names.imported: 0o666} if names.imported else {})
    try:
        with temporaries.scratch_folder() as scratch:
            job = linker.LinkJob(target, scratch, names, objects, exported, _externs(artifact))
            for path, code in zip(objects, codes):
                job.write(path, code)
            linker.link_shared(job)
            if static:
                linker.link_static(job)
                modes[names.static] = 0o666
            new = [NewFile(folder / x, [(scratch / x).read_bytes()], modes[x]) for x in modes]
    except OSError as error:
        raise ArtifactError(f"cannot use the temporary folder: {files.reason(error)}") from None
    new += [
        NewFile(folder / names.header, [c_header(artifact, name).encode()]),
        NewFile(folder / names.weights, weights.pieces),
        NewFile(folder / names.cmake, [cmake_package(name, system, architecture, static).encode()]),
    ]
    write_together(new)
    return [file.path for file in new]
