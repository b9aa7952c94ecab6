"""The commands and their options. Each imports its work late, so that `--help` is quick."""

from typing import Annotated

import typer

from tensorkiln import __version__
from tensorkiln.tools.cli import quantizing, tuning
from tensorkiln.tools.cli.batch import batch
from tensorkiln.tools.cli.extensions import load_extensions
from tensorkiln.tools.cli.options import (
    Constants,
    DelegateName,
    DelegateOptions,
    Extensions,
    Inputs,
    ModelAddress,
    MoreInputs,
    OnnxAddress,
    PinnedShapes,
    Precision,
    Seed,
    Shapes,
    TargetName,
    TargetNames,
    Threads,
    Tuning,
    Verify,
)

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
def run(
    model: ModelAddress,
    more_inputs: MoreInputs = None,
    inputs: Inputs = None,
    shapes: Shapes = None,
    constants: Constants = None,
    seed: Seed = 0,
    threads: Threads = None,
    target: TargetName = None,
    precision: Precision = None,
    verify: Verify = None,
    delegate: DelegateName = None,
    delegate_options: DelegateOptions = None,
    extensions: Extensions = None,
    logs: Tuning = None,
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
    from tensorkiln.tools.cli.delegate_choice import DelegateChoice
    from tensorkiln.tools.cli.job import Request
    from tensorkiln.tools.cli.run import run_job

    load_extensions(extensions or ())
    files = [*(more_inputs or ()), *(inputs or ())]
    choice = DelegateChoice.parse(delegate, delegate_options)
    request = Request(
        model,
        files,
        shapes or (),
        constants or (),
        seed,
        target,
        threads,
        verify,
        precision,
        choice,
        logs or (),
    )
    run_job(request.prepare(), output)


@app.command()
def bench(
    model: ModelAddress,
    more_inputs: MoreInputs = None,
    inputs: Inputs = None,
    shapes: Shapes = None,
    constants: Constants = None,
    seed: Seed = 0,
    threads: Threads = None,
    target: TargetName = None,
    precision: Precision = None,
    verify: Verify = None,
    delegate: DelegateName = None,
    delegate_options: DelegateOptions = None,
    extensions: Extensions = None,
    logs: Tuning = None,
    runs: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Timed runs. Default: about a second's worth."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print only JSON.")] = False,
) -> None:
    """Time a model, as a whole and kernel by kernel."""
    from tensorkiln.tools.cli.bench import bench_job
    from tensorkiln.tools.cli.delegate_choice import DelegateChoice
    from tensorkiln.tools.cli.job import Request

    load_extensions(extensions or ())
    files = [*(more_inputs or ()), *(inputs or ())]
    choice = DelegateChoice.parse(delegate, delegate_options)
    request = Request(
        model,
        files,
        shapes or (),
        constants or (),
        seed,
        target,
        threads,
        verify,
        precision,
        choice,
        logs or (),
    )
    bench_job(request.prepare(), runs, as_json)


@app.command()
def compile(
    model: ModelAddress,
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="FILE.kiln", help="The file to write.")
    ],
    shapes: PinnedShapes = None,
    constants: Constants = None,
    targets: TargetNames = None,
    precision: Precision = None,
    delegate: DelegateName = None,
    delegate_options: DelegateOptions = None,
    extensions: Extensions = None,
    logs: Tuning = None,
) -> None:
    """Compile a model to one file, for kiln.load, or finish a delegated file on its device."""
    from tensorkiln.tools.cli.delegate_choice import DelegateChoice
    from tensorkiln.tools.cli.ship import Levels, compile_to_file

    load_extensions(extensions or ())
    choice = DelegateChoice.parse(delegate, delegate_options)
    compile_to_file(
        model,
        output,
        shapes or (),
        constants or (),
        Levels(targets or (), precision, logs or ()),
        choice,
    )


@app.command()
def export(
    model: ModelAddress,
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
    shapes: PinnedShapes = None,
    constants: Constants = None,
    targets: TargetNames = None,
    precision: Precision = None,
    extensions: Extensions = None,
    logs: Tuning = None,
) -> None:
    """Write a model as a C library: libNAME.so, NAME.h and NAME.weights."""
    from tensorkiln.tools.cli.ship import Levels, export_to_folder

    load_extensions(extensions or ())
    export_to_folder(
        model,
        output,
        name,
        shapes or (),
        constants or (),
        Levels(targets or (), precision, logs or ()),
    )


@app.command()
def check(
    model: OnnxAddress,
    more_inputs: MoreInputs = None,
    inputs: Inputs = None,
    shapes: PinnedShapes = None,
    constants: Constants = None,
    target: TargetName = None,
    extensions: Extensions = None,
) -> None:
    """List all that keeps a model from compiling, and what it needs pinned."""
    from tensorkiln.tools.cli.checking.command import check_model

    load_extensions(extensions or ())
    files = [*(more_inputs or ()), *(inputs or ())]
    if not check_model(model, files, shapes or (), constants or (), target):
        raise typer.Exit(1)


@app.command()
def verify(
    model: OnnxAddress,
    more_inputs: MoreInputs = None,
    inputs: Inputs = None,
    shapes: Shapes = None,
    constants: Constants = None,
    seed: Seed = 0,
    threads: Threads = None,
    target: TargetName = None,
    delegate: DelegateName = None,
    delegate_options: DelegateOptions = None,
    extensions: Extensions = None,
    logs: Tuning = None,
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
    from tensorkiln.tools.cli.delegate_choice import DelegateChoice
    from tensorkiln.tools.cli.job import Request
    from tensorkiln.tools.cli.verifying.command import verify_job

    load_extensions(extensions or ())
    files = [*(more_inputs or ()), *(inputs or ())]
    choice = DelegateChoice.parse(delegate, delegate_options)
    request = Request(
        model,
        files,
        shapes or (),
        constants or (),
        seed,
        target,
        threads,
        delegate=choice,
        tuning=logs or (),
    )
    if not verify_job(request.prepare(), reference, rtol, atol):
        raise typer.Exit(1)


@app.command()
def inspect(
    model: ModelAddress,
    more_inputs: MoreInputs = None,
    inputs: Inputs = None,
    shapes: Shapes = None,
    constants: Constants = None,
    seed: Seed = 0,
    threads: Threads = None,
    target: TargetName = None,
    precision: Precision = None,
    delegate: DelegateName = None,
    delegate_options: DelegateOptions = None,
    extensions: Extensions = None,
    logs: Tuning = None,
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
) -> None:
    """Show a model's signature and fused kernels, or what a .kiln file holds."""
    from tensorkiln.tools.cli.delegate_choice import DelegateChoice
    from tensorkiln.tools.cli.inspecting.command import Wanted, inspect_model
    from tensorkiln.tools.cli.job import Request

    load_extensions(extensions or ())
    files = [*(more_inputs or ()), *(inputs or ())]
    choice = DelegateChoice.parse(delegate, delegate_options)
    request = Request(
        model,
        files,
        shapes or (),
        constants or (),
        seed,
        target,
        threads,
        False,
        precision,
        choice,
        logs or (),
    )
    inspect_model(request, Wanted(schedules, loops, assembly, kernels or (), html))


@app.command()
def quantize(
    model: OnnxAddress,
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="FILE.onnx", help="The file to write.")
    ],
    more_samples: quantizing.MoreSamples = None,
    samples: quantizing.Samples = None,
    method: quantizing.Method = "minmax",
    percentile: quantizing.Percentile = 99.99,
    weights: quantizing.Weights = None,
    block: quantizing.Block = 32,
    exclude: quantizing.Exclude = None,
    threads: Threads = None,
    extensions: Extensions = None,
) -> None:
    """Write a quantised ONNX model, and report the error of each layer."""
    from tensorkiln.tools.quantizing.tool import QuantizeOptions

    load_extensions(extensions or ())
    options = QuantizeOptions(method, percentile, weights, block, exclude or (), threads)
    quantizing.quantize_to_file(options, model, output, [*(more_samples or ()), *(samples or ())])


@app.command()
def tune(
    model: OnnxAddress,
    output: tuning.Output,
    more_inputs: MoreInputs = None,
    budget: tuning.Budget = 300,
    inputs: Inputs = None,
    shapes: Shapes = None,
    constants: Constants = None,
    seed: Seed = 0,
    threads: Threads = None,
    target: TargetName = None,
    precision: Precision = None,
    ray: tuning.Ray = None,
    extensions: Extensions = None,
) -> None:
    """Search for faster schedules for this machine, and add them to a log."""
    from tensorkiln.tools.cli.job import Request

    load_extensions(extensions or ())
    files = [*(more_inputs or ()), *(inputs or ())]
    request = Request(
        model, files, shapes or (), constants or (), seed, target, threads, precision=precision
    )
    tuning.tune_to_log(request, output, budget, ray, extensions or ())


app.command()(batch)


@app.command()
def devices() -> None:
    """List this machine's processor, accelerators and GPUs, with their drivers' versions."""
    from tensorkiln.tools.cli.devices import show_devices

    show_devices()


@app.command()
def demo(threads: Threads = None, target: TargetName = None) -> None:
    """Build a small network, compile it, check it and time it, offline."""
    from tensorkiln.tools.cli.demo import run_demo

    run_demo(target, threads)
