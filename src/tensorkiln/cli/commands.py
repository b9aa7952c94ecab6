"""The commands and their options. Each imports its work late, so that `--help` is quick."""

from typing import Annotated

import typer

from tensorkiln import __version__
from tensorkiln.cli.extensions import load_extensions

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

ModelAddress = Annotated[
    str, typer.Argument(metavar="MODEL", help="An ONNX or .kiln file, or hf://OWNER/REPO/FILE.")
]
MoreInputs = Annotated[
    list[str] | None, typer.Argument(metavar="INPUT", help="The same as --input.")
]
Inputs = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        "-i",
        metavar="INPUT",
        help="FILE.npz, NAME=FILE.npy, or FILE.npy for a model with one input. Repeatable."
        " Inputs that are not given are random.",
    ),
]
Shapes = Annotated[
    list[str] | None,
    typer.Option(
        "--shape",
        metavar="NAME=1,128",
        help="The shape of a random input. Repeatable. A model with one input needs no NAME.",
    ),
]
Seed = Annotated[int, typer.Option(min=0, metavar="N", help="The seed of the random inputs.")]
Threads = Annotated[
    int | None, typer.Option(metavar="N", help="The number of threads. Default: all usable CPUs.")
]
TargetName = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Such as x86-64-v3. Default: the best for this machine."),
]
Verify = Annotated[bool, typer.Option("--verify", help="Check a .kiln file's weights for damage.")]
PinnedShapes = Annotated[
    list[str] | None,
    typer.Option(
        "--shape",
        metavar="NAME=1,length",
        help="Pin an input's sizes; one given as a label stays symbolic. Repeatable.",
    ),
]
TargetNames = Annotated[
    list[str] | None,
    typer.Option(
        "--target",
        metavar="NAME",
        help="Such as aarch64. Repeat it, or use commas, for several levels of one architecture."
        " Default: the best for this machine.",
    ),
]
Extensions = Annotated[
    list[str] | None,
    typer.Option(
        "--extension",
        metavar="LIBRARY|MODULE",
        help="A shared library to load, or a Python module to import, first. Repeatable.",
    ),
]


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
    seed: Seed = 0,
    threads: Threads = None,
    target: TargetName = None,
    verify: Verify = False,
    extensions: Extensions = None,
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
    from tensorkiln.cli.job import prepare
    from tensorkiln.cli.run import run_job

    load_extensions(extensions or ())
    files = [*(more_inputs or ()), *(inputs or ())]
    run_job(prepare(model, files, shapes or (), seed, target, threads, verify), output)


@app.command()
def bench(
    model: ModelAddress,
    more_inputs: MoreInputs = None,
    inputs: Inputs = None,
    shapes: Shapes = None,
    seed: Seed = 0,
    threads: Threads = None,
    target: TargetName = None,
    verify: Verify = False,
    extensions: Extensions = None,
    runs: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Timed runs. Default: about a second's worth."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print only JSON.")] = False,
) -> None:
    """Time a model, as a whole and kernel by kernel."""
    from tensorkiln.cli.bench import bench_job
    from tensorkiln.cli.job import prepare

    load_extensions(extensions or ())
    files = [*(more_inputs or ()), *(inputs or ())]
    bench_job(prepare(model, files, shapes or (), seed, target, threads, verify), runs, as_json)


@app.command()
def compile(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="An ONNX file, or hf://OWNER/REPO/FILE.")
    ],
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="FILE.kiln", help="The file to write.")
    ],
    shapes: PinnedShapes = None,
    targets: TargetNames = None,
    extensions: Extensions = None,
) -> None:
    """Compile a model to one file, for kiln.load."""
    from tensorkiln.cli.ship import compile_to_file

    load_extensions(extensions or ())
    compile_to_file(model, output, shapes or (), targets or ())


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
    targets: TargetNames = None,
    extensions: Extensions = None,
) -> None:
    """Write a model as a C library: libNAME.so, NAME.h and NAME.weights."""
    from tensorkiln.cli.ship import export_to_folder

    load_extensions(extensions or ())
    export_to_folder(model, output, name, shapes or (), targets or ())


@app.command()
def demo(threads: Threads = None, target: TargetName = None) -> None:
    """Build a small network, compile it, check it and time it, offline."""
    from tensorkiln.cli.demo import run_demo

    run_demo(target, threads)
