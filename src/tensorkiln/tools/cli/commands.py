"""The commands and their options. Each imports its work late, so that `--help` is quick."""

import dataclasses
from typing import TYPE_CHECKING, Annotated

import typer

from tensorkiln.tools.cli import batch, quantizing, tuning
from tensorkiln.tools.cli.options import (
    BUILDING,
    CONSTANTS,
    DELEGATE,
    EXTENSIONS,
    INPUTS,
    MODEL,
    ONNX_MODEL,
    PINNED_SHAPES,
    PRECISION,
    RUNNING,
    TARGET,
    THREADS,
    TUNING,
    VERIFY,
    shared_options,
)
from tensorkiln.version import __version__

if TYPE_CHECKING:
    from tensorkiln.tools.cli.job import Request

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"tensorkiln {__version__}")
        raise typer.Exit


@app.callback()
def tensorkiln(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Compile ONNX models to fast native code."""


@app.command()
@shared_options(MODEL, *RUNNING, PRECISION, VERIFY, *DELEGATE, TUNING)
def run(
    request: "Request",
    output: Annotated[
        str | None,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE",
            help="Save the outputs as FILE.npz, or as FILE.npy for a model with one output.",
        ),
    ] = None,
) -> None:
    """Compile or load a model, run it once, and summarise its outputs."""
    from tensorkiln.tools.cli.run import run_job

    run_job(request.prepare(), output)


@app.command()
@shared_options(MODEL, *RUNNING, PRECISION, VERIFY, *DELEGATE, TUNING)
def bench(
    request: "Request",
    runs: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Timed runs. Default: about a second's worth."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print only JSON.")] = False,
) -> None:
    """Time a model, as a whole and kernel by kernel."""
    from tensorkiln.tools.cli.bench import bench_job

    bench_job(request.prepare(), runs, as_json)


@app.command()
@shared_options(MODEL, *BUILDING, *DELEGATE)
def compile(
    request: "Request",
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="FILE.kiln", help="The file to write.")
    ],
) -> None:
    """Compile a model to one file, for kiln.load, or finish a delegated file on its device."""
    from tensorkiln.tools.cli.ship import compile_to_file

    compile_to_file(request, output)


@app.command()
@shared_options(MODEL, *BUILDING)
def export(
    request: "Request",
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="DIR", help="The folder to write to.")
    ],
    name: Annotated[
        str | None,
        typer.Option(
            "--name",
            metavar="NAME",
            help="Starts every file's and function's name. Default: the model's.",
        ),
    ] = None,
) -> None:
    """Write a model as a C library: libNAME.so, NAME.h and NAME.weights."""
    from tensorkiln.tools.cli.ship import export_to_folder

    export_to_folder(request, output, name)


@app.command()
@shared_options(ONNX_MODEL, *INPUTS, PINNED_SHAPES, CONSTANTS, TARGET, EXTENSIONS)
def check(request: "Request") -> None:
    """List all that keeps a model from compiling, and what it needs pinned."""
    from tensorkiln.tools.cli.checking.command import check_model

    if not check_model(request):
        raise typer.Exit(1)


@app.command()
@shared_options(ONNX_MODEL, *RUNNING, *DELEGATE, TUNING)
def verify(
    request: "Request",
    rtol: Annotated[
        float | None,
        typer.Option(min=0, metavar="X", help="The relative tolerance. Default: by the types."),
    ] = None,
    atol: Annotated[
        float | None,
        typer.Option(min=0, metavar="X", help="The absolute tolerance. Default: by the values."),
    ] = None,
    reference: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="onnxruntime or onnx.reference. Default: the first that works."
        ),
    ] = None,
) -> None:
    """Compare a model's results with ONNX Runtime's, and trace a mismatch to its node and pass."""
    from tensorkiln.tools.cli.verifying.command import verify_job

    if not verify_job(request.prepare(), reference, rtol, atol):
        raise typer.Exit(1)


@app.command()
@shared_options(MODEL, *RUNNING, PRECISION, *DELEGATE, TUNING)
def inspect(
    request: "Request",
    schedules: Annotated[bool, typer.Option("--schedules", help="Show the schedules.")] = False,
    loops: Annotated[bool, typer.Option("--loops", help="Show the loops.")] = False,
    assembly: Annotated[
        bool, typer.Option("--assembly", help="Show the assembly, or for a GPU the source.")
    ] = False,
    kernels: Annotated[
        list[str] | None,
        typer.Option("--kernel", metavar="NAME", help="Show only this kernel. Repeatable."),
    ] = None,
    html: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Time the model, and draw its fused graph in a page."),
    ] = None,
    after: Annotated[
        list[str] | None,
        typer.Option(metavar="PASS", help="Show the program after this pass, or all. Repeatable."),
    ] = None,
    times: Annotated[bool, typer.Option("--times", help="Show each pass's time.")] = False,
    fusion: Annotated[
        bool, typer.Option("--fusion", help="Say why each kernel is not fused with its readers.")
    ] = False,
    verify_each: Annotated[
        bool, typer.Option("--verify-each", help="Run the verifier after each pass.")
    ] = False,
) -> None:
    """Show a model's signature and fused kernels, or what a .kiln file holds."""
    from tensorkiln.tools.cli.inspecting.command import Wanted, inspect_model

    request = dataclasses.replace(request, verify=False)  # it verifies a saved file itself
    about_passes = after or (), times, fusion, verify_each
    inspect_model(request, Wanted(schedules, loops, assembly, kernels or (), html, *about_passes))


app.command()(quantizing.quantize)
app.command()(tuning.tune)
app.command()(batch.batch)


@app.command()
def devices() -> None:
    """List this machine's processor, accelerators and GPUs, with their drivers' versions."""
    from tensorkiln.tools.cli.devices import show_devices

    show_devices()


@app.command()
@shared_options(THREADS, TARGET)
def demo(request: "Request") -> None:
    """Build a small network, compile it, check it and time it, offline."""
    from tensorkiln.tools.cli.demo import run_demo

    run_demo(request)
