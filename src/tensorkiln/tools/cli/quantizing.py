"""`tensorkiln quantize`."""

from typing import TYPE_CHECKING, Annotated

import typer

from tensorkiln.tools.cli.options import EXTENSIONS, ONNX_MODEL, THREADS, shared_options
from tensorkiln.tools.cli.terminal import progress_bar, say

if TYPE_CHECKING:
    from tensorkiln.tools.cli.job import Request


@shared_options(ONNX_MODEL, THREADS, EXTENSIONS)
def quantize(
    request: "Request",
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="FILE.onnx", help="The file to write.")
    ],
    more_samples: Annotated[
        list[str] | None, typer.Argument(metavar="SAMPLES", help="The same as --samples.")
    ] = None,
    samples: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATH",
            help="Calibration data: a .npz or .npy file, or a folder of them. Repeatable.",
        ),
    ] = None,
    method: Annotated[
        str, typer.Option(metavar="NAME", help="How ranges are found: minmax or percentile.")
    ] = "minmax",
    percentile: Annotated[
        float, typer.Option(metavar="P", help="Where the percentile method clips each tail.")
    ] = 99.99,
    weights: Annotated[
        int | None,
        typer.Option(
            metavar="BITS", help="Quantise only weights, to 4 or 8 bits. Needs no samples."
        ),
    ] = None,
    block: Annotated[
        int, typer.Option(metavar="N", help="With --weights: how many share a scale.")
    ] = 32,
    exclude: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NODE",
            help="Keep a node in floats: its name, or a pattern such as '*head*'. Repeatable.",
        ),
    ] = None,
) -> None:
    """Write a quantised ONNX model, and report the error of each layer."""
    from tensorkiln.tools.quantizing import tool

    options = (method, percentile, weights, block, exclude or (), request.threads)
    files = [*(more_samples or ()), *(samples or ())]
    with progress_bar() as progress:
        report = tool.quantize(request.source, output, files or None, *options, progress=progress)
    for line in report.lines():
        say(line)
