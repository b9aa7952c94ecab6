"""`tensorkiln batch`."""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from tensorkiln.errors import ArtifactError, InputError, quoted
from tensorkiln.tools.cli.options import BUILDING, MODEL, shared_options
from tensorkiln.tools.cli.terminal import progress_bar, say
from tensorkiln.tools.text import counted

if TYPE_CHECKING:
    from tensorkiln.tools.cli.job import Request


@shared_options(MODEL, *BUILDING)
def batch(
    request: "Request",
    source: Annotated[
        str,
        typer.Argument(
            metavar="INPUT", help="A Parquet, .npy or .npz file, a folder of them, or a glob."
        ),
    ],
    output: Annotated[
        str, typer.Argument(metavar="OUTPUT", help="The folder for the results, as Parquet.")
    ],
    ids: Annotated[
        list[str] | None,
        typer.Option(
            "--id",
            metavar="COLUMN",
            help='A column to carry through. Repeatable. Default: "id", if there is one.',
        ),
    ] = None,
    columns: Annotated[
        list[str] | None,
        typer.Option(
            "--column",
            metavar="INPUT=COLUMN",
            help="The column of an input. Repeatable. Default: the one of the same name.",
        ),
    ] = None,
    outputs: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME,NAME", help="The outputs to keep. Repeatable. Default: all."),
    ] = None,
    round_floats: Annotated[
        bool, typer.Option("--round", help="Round numbers to a float input's type, if need be.")
    ] = False,
    batch_size: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Rows in one run. Default: the model's, or 32."),
    ] = None,
    workers: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Default: as many as the CPUs allow.")
    ] = None,
    threads: Annotated[
        int | None,
        typer.Option(metavar="N", help="For each worker. Default: 1, or its share with --workers."),
    ] = None,
    ray: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="A cluster's HOST:PORT, or auto. Default: run here."),
    ] = None,
) -> None:
    """Run a model over Parquet or .npy shards, on this machine or on a Ray cluster."""
    from tensorkiln.tools.distributed.cluster import require

    require("ray", "pyarrow", "pandas")
    from tensorkiln.runtime import container
    from tensorkiln.runtime.executable import wrong_machine
    from tensorkiln.tools.cli import ship
    from tensorkiln.tools.distributed.batch import BatchOptions, run_batch

    path, start = request.path, time.perf_counter()
    if container.is_container(path):
        ship.refuse_building(request)
        artifact = container.load(path, verify=True)
    else:
        artifact = ship.compiled(request, *request.settings(threads or 1))
    if ray is None and artifact.variant_for_host() is None:
        raise ArtifactError(wrong_machine(artifact))
    options = BatchOptions(
        _columns(columns or (), [tensor.name for tensor in artifact.inputs]),
        ids or None,
        _names(outputs or (), [tensor.name for tensor in artifact.outputs]) or None,
        batch_size,
        round_floats,
        workers,
        threads,
        ray,
    )
    with progress_bar() as progress:
        done = run_batch(artifact, source, output, options, progress)
    seconds = time.perf_counter() - start
    kept = f"; {done.kept:,} were there already" if done.kept else ""
    say(
        f"Wrote {done.rows - done.kept:,} of {done.rows:,} rows from"
        f" {counted(done.shards, 'shard')} to {output} in {seconds:.1f} s{kept}."
    )


def _columns(arguments: Sequence[str], inputs: Sequence[str]) -> dict[str, str]:
    """A name may hold `=`, and a model with one input needs none."""
    columns: dict[str, str] = {}
    for argument in arguments:
        known = [name for name in inputs if argument.startswith(f"{name}=")]
        name = max(known, key=len, default=argument.partition("=")[0])
        if "=" in argument:
            column = argument[len(name) + 1 :]
        elif len(inputs) == 1:
            name, column = inputs[0], argument
        else:
            raise InputError(f"--column takes INPUT=COLUMN, not {quoted(argument)}")
        if columns.setdefault(name, column) != column:
            raise InputError(f"--column gives input {quoted(name)} twice")
    return columns


def _names(arguments: Sequence[str], known: Sequence[str]) -> list[str]:
    return [name for x in arguments for name in ([x] if x in known else x.split(","))]
