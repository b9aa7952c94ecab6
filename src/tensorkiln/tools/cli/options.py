"""The arguments and options that commands share, each declared once for a field of `Request`."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from tensorkiln.tools.cli.extensions import load_extensions

Command = Callable[..., None]
_KEYWORD = inspect.Parameter.KEYWORD_ONLY


def shared_options(*shared: inspect.Parameter) -> Callable[[Command], Command]:
    """Adds these to a command's own parameters. The command gets them as its first, a `Request`."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_request(**values: Any) -> None:
            from tensorkiln.tools.cli.job import Request

            given = {x.name: value for x in shared if (value := values.pop(x.name)) is not None}
            load_extensions(given.get("extensions", ()))
            command(Request.parse(**given), **values)

        _, *own = inspect.signature(command).parameters.values()
        parameters = [*shared, *(x.replace(kind=_KEYWORD) for x in own)]
        # typer reads the signature and the annotations, and must not find the command's own.
        vars(with_request)["__signature__"] = inspect.Signature(parameters)
        with_request.__annotations__ = {x.name: x.annotation for x in parameters}
        del vars(with_request)["__wrapped__"]
        return with_request

    return decorate


def _parameter(field: str, kind: Any, declaration: Any, default: Any = None) -> inspect.Parameter:
    return inspect.Parameter(
        field, _KEYWORD, default=default, annotation=Annotated[kind, declaration]
    )


def _option(field: str, kind: Any, flags: str, metavar: str | None, help: str) -> inspect.Parameter:
    return _parameter(field, kind | None, typer.Option(*flags.split(), metavar=metavar, help=help))


def _model(what: str) -> inspect.Parameter:
    help = f"{what}, or hf://OWNER/REPO[@REVISION]/FILE."
    declaration = typer.Argument(metavar="MODEL", help=help)
    return _parameter("address", str, declaration, default=inspect.Parameter.empty)


MODEL = _model("An ONNX or .kiln file")
ONNX_MODEL = _model("An ONNX file")
INPUTS = (
    _parameter(
        "more_inputs",
        list[str] | None,
        typer.Argument(metavar="INPUT", help="The same as --input."),
    ),
    _option(
        "inputs",
        list[str],
        "--input -i",
        "INPUT",
        "FILE.npz, NAME=FILE.npy, or FILE.npy for a model with one input. Repeatable."
        " Inputs that are not given are random.",
    ),
)
SHAPES = _option(
    "shapes",
    list[str],
    "--shape",
    "NAME=1,128",
    "The shape of a random input. Repeatable. A model with one input needs no NAME.",
)
PINNED_SHAPES = _option(
    "shapes",
    list[str],
    "--shape",
    "NAME=1,length",
    "Pin an input's sizes; one given as a label stays symbolic. Repeatable.",
)
CONSTANTS = _option(
    "constants",
    list[str],
    "--constant",
    "NAME=VALUE",
    "Pin an input's value: a number, a list such as 1,2 or FILE.npy. Repeatable.",
)
SEED = _parameter(
    "seed",
    int,
    typer.Option(
        min=0, max=2**64 - 1, metavar="N", help="The seed of random inputs and operators."
    ),
    default=0,
)
THREADS = _option(
    "threads", int, "--threads", "N", "The number of threads. Default: all usable CPUs."
)
TARGET = _option(
    "target",
    str,
    "--target",
    "NAME",
    "Such as x86-64-v3, cuda or opencl. Default: the best for this machine.",
)
TARGETS = _option(
    "targets",
    list[str],
    "--target",
    "NAME",
    "Such as aarch64 or cuda. Repeat it, or use commas, for several levels of one"
    " architecture. Default: the best for this machine.",
)
PRECISION = _option(
    "precision",
    str,
    "--precision",
    "TYPE",
    "bfloat16 rounds the operands of products with constant weights. Default: float32.",
)
VERIFY = _option(
    "verify",
    bool,
    "--verify/--no-verify",
    None,
    "Check a .kiln file's weights for damage. Default: check.",
)
DELEGATE = (
    _option(
        "delegate", str, "--delegate", "NAME", "Run what it can on an accelerator, such as neuron."
    ),
    _option(
        "delegate_options",
        list[str],
        "--delegate-option",
        "KEY=VALUE",
        "An option of the delegate, such as float16=true. VALUE is JSON or text. Repeatable.",
    ),
)
EXTENSIONS = _option(
    "extensions",
    list[str],
    "--extension",
    "LIBRARY|MODULE",
    "A shared library to load, or a Python module to import, first. Repeatable.",
)
TUNING = _option("tuning", list[str], "--tuning", "LOG", "A log that `tune` wrote. Repeatable.")

# For commands that run a model on some inputs, and for those that compile it ahead of time.
RUNNING = (*INPUTS, SHAPES, CONSTANTS, SEED, THREADS, TARGET, EXTENSIONS)
BUILDING = (PINNED_SHAPES, CONSTANTS, TARGETS, PRECISION, EXTENSIONS, TUNING)
