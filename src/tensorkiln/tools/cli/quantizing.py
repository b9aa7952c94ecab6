"""`tensorkiln quantize`, and the options that only it has."""

from typing import TYPE_CHECKING, Annotated

import typer

from tensorkiln.tools.cli.terminal import progress_bar, say

if TYPE_CHECKING:
    from tensorkiln.tools.quantizing.tool import QuantizeOptions

MoreSamples = Annotated[
    list[str] | None, typer.Argument(metavar="SAMPLES", help="The same as --samples.")
]
Samples = Annotated[
    list[str] | None,
    typer.Option(
        "--samples",
        metavar="PATH",
        help="Calibration data: a .npz or .npy file, or a folder of them. Repeatable.",
    ),
]
Method = Annotated[
    str, typer.Option(metavar="NAME", help="How ranges are found: minmax or percentile.")
]
Percentile = Annotated[
    float, typer.Option(metavar="P", help="Where the percentile method clips each tail.")
]
Weights = Annotated[
    int | None,
    typer.Option(metavar="BITS", help="Quantise only weights, to 4 or 8 bits. Needs no samples."),
]
Block = Annotated[int, typer.Option(metavar="N", help="With --weights: how many share a scale.")]
Exclude = Annotated[
    list[str] | None,
    typer.Option(
        "--exclude",
        metavar="NODE",
        help="Keep a node in floats: its name, or a pattern such as '*head*'. Repeatable.",
    ),
]


def quantize_to_file(
    options: "QuantizeOptions", address: str, output: str, samples: list[str]
) -> None:
    from tensorkiln.tools.cli.job import locate
    from tensorkiln.tools.quantizing.tool import quantize_with

    path = locate(address)
    with progress_bar() as progress:
        report = quantize_with(options, path, output, samples or None, progress)
    for line in report.lines():
        say(line)
