"""The arguments and options that several commands share."""

from typing import Annotated

import typer

OnnxAddress = Annotated[
    str, typer.Argument(metavar="MODEL", help="An ONNX file, or hf://OWNER/REPO[@REVISION]/FILE.")
]
ModelAddress = Annotated[
    str,
    typer.Argument(
        metavar="MODEL", help="An ONNX or .kiln file, or hf://OWNER/REPO[@REVISION]/FILE."
    ),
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
Seed = Annotated[
    int,
    typer.Option(
        min=0, max=2**64 - 1, metavar="N", help="The seed of random inputs and operators."
    ),
]
Threads = Annotated[
    int | None, typer.Option(metavar="N", help="The number of threads. Default: all usable CPUs.")
]
TargetName = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="Such as x86-64-v3, cuda or opencl. Default: the best for this machine.",
    ),
]
Verify = Annotated[
    bool | None,
    typer.Option(
        "--verify/--no-verify", help="Check a .kiln file's weights for damage. Default: check."
    ),
]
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
        help="Such as aarch64 or cuda. Repeat it, or use commas, for several levels of one"
        " architecture. Default: the best for this machine.",
    ),
]
Precision = Annotated[
    str | None,
    typer.Option(
        "--precision",
        metavar="TYPE",
        help="bfloat16 rounds the operands of products with constant weights. Default: float32.",
    ),
]
Tuning = Annotated[
    list[str] | None,
    typer.Option("--tuning", metavar="LOG", help="A log that `tune` wrote. Repeatable."),
]
DelegateName = Annotated[
    str | None,
    typer.Option(
        "--delegate", metavar="NAME", help="Run what it can on an accelerator, such as neuron."
    ),
]
DelegateOptions = Annotated[
    list[str] | None,
    typer.Option(
        "--delegate-option",
        metavar="KEY=VALUE",
        help="An option of the delegate, such as float16=true. VALUE is JSON or text. Repeatable.",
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
Constants = Annotated[
    list[str] | None,
    typer.Option(
        "--constant",
        metavar="NAME=VALUE",
        help="Pin an input's value: a number, a list such as 1,2 or FILE.npy. Repeatable.",
    ),
]
