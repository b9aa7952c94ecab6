"""`tensorkiln tune`, and the options that only it has."""

import functools
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from tensorkiln.errors import InputError, quoted
from tensorkiln.tools.cli.extensions import load_extensions
from tensorkiln.tools.cli.terminal import progress_bar, say

if TYPE_CHECKING:
    from tensorkiln.tools.cli.job import Request

# What `--ray` is given when it stands alone.
LOCAL_RAY = "local"

Budget = Annotated[float, typer.Option(metavar="SECONDS", help="About how long to search.")]
Output = Annotated[
    str,
    typer.Option("--output", "-o", metavar="LOG", help="The log to add to, and to resume from."),
]
Ray = Annotated[
    str | None,
    typer.Option(
        "--ray",
        metavar="[ADDRESS]",
        help="Measure on the nodes of a Ray cluster. With no address, start one on this machine.",
    ),
]


def with_ray_address(arguments: Sequence[str]) -> list[str]:
    """typer has no options whose value may be left out, so one is put in."""
    found = list(arguments)
    if found[:1] == ["tune"] and "--ray" in found:
        place = found.index("--ray") + 1
        following = found[place] if place < len(found) else "-"
        is_address = following in ("auto", LOCAL_RAY) or following.rpartition(":")[2].isdecimal()
        found[place:place] = [] if is_address else [LOCAL_RAY]
    return found


def tune_to_log(
    request: "Request", output: str, budget: float, ray: str | None, extensions: Sequence[str]
) -> None:
    from tensorkiln.api.models import Recipe
    from tensorkiln.frontend.onnx.source import Source
    from tensorkiln.runtime.model import Model, thread_count
    from tensorkiln.tools.cli.job import levels_for
    from tensorkiln.tools.tuning.tool import TuneOptions, tune_with

    [level], threads = levels_for(request.target, request.precision), thread_count(request.threads)
    options = TuneOptions(output, budget, level, threads, ray == LOCAL_RAY or ray or False)
    job = request.prepare()
    if isinstance(job.source, Model):
        raise InputError(f"{quoted(request.address)} is no ONNX file, and only those can be tuned")
    job.show_inputs()
    recipe = Recipe(Source(job.source), job.constants or None, [level])
    setup = functools.partial(load_extensions, extensions)
    try:
        with progress_bar() as progress:
            report = tune_with(options, recipe, None, job.feed, progress, setup)
    except KeyboardInterrupt:
        print("Stopped. The log has what was measured; the same command goes on.", file=sys.stderr)
        raise
    for line in report.lines():
        say(line)
    say(f"Use it with --tuning {output}")
