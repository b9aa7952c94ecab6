"""`tensorkiln tune`."""

import functools
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from tensorkiln.errors import InputError, quoted
from tensorkiln.tools.cli.extensions import load_extensions
from tensorkiln.tools.cli.options import ONNX_MODEL, PRECISION, RUNNING, shared_options
from tensorkiln.tools.cli.terminal import progress_bar, say

if TYPE_CHECKING:
    from tensorkiln.tools.cli.job import Request

# What `--ray` is given when it stands alone.
LOCAL_RAY = "local"


def with_ray_address(arguments: Sequence[str]) -> list[str]:
    """typer has no options whose value may be left out, so one is put in."""
    found = list(arguments)
    if found[:1] == ["tune"] and "--ray" in found:
        place = found.index("--ray") + 1
        following = found[place] if place < len(found) else "-"
        is_address = following in ("auto", LOCAL_RAY) or following.rpartition(":")[2].isdecimal()
        if not is_address:
            found.insert(place, LOCAL_RAY)
    return found


@shared_options(ONNX_MODEL, *RUNNING, PRECISION)
def tune(
    request: "Request",
    output: Annotated[
        str,
        typer.Option(
            "--output", "-o", metavar="LOG", help="The log to add to, and to resume from."
        ),
    ],
    budget: Annotated[
        float, typer.Option(metavar="SECONDS", help="About how long to search.")
    ] = 300,
    ray: Annotated[
        str | None,
        typer.Option(
            metavar="[ADDRESS]",
            help="Measure on the nodes of a Ray cluster. With no address, start one on this"
            " machine.",
        ),
    ] = None,
) -> None:
    """Search for faster schedules for this machine, and add them to a log."""
    from tensorkiln.runtime.model import Model, thread_count
    from tensorkiln.specialize.recipe import Recipe
    from tensorkiln.tools.tuning.tool import TuneOptions, tune_with

    [target], compiler_options = request.settings()
    threads = thread_count(request.threads)
    cluster = True if ray == LOCAL_RAY else (ray or False)
    options = TuneOptions(output, budget, target, threads, cluster)
    job = request.prepare()
    if isinstance(job.source, Model):
        raise InputError(f"{quoted(request.address)} is no ONNX file, and only those can be tuned")
    job.show_inputs()
    recipe = Recipe(job.source, job.constants or None, [target], compiler_options)
    setup = functools.partial(load_extensions, request.extensions)
    try:
        with progress_bar() as progress:
            report = tune_with(options, recipe, None, job.feed, progress, setup)
    except KeyboardInterrupt:
        print("Stopped. The log has what was measured; the same command goes on.", file=sys.stderr)
        raise
    for line in report.lines():
        say(line)
    say(f"Use it with --tuning {output}")
