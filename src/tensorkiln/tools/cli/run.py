"""`tensorkiln run`."""

import numpy as np

from tensorkiln.runtime.array_files import check_destination, write_arrays
from tensorkiln.runtime.artifact import Array
from tensorkiln.tools.cli.job import Request, show_arrays, show_compiled
from tensorkiln.tools.cli.terminal import say

_LISTED_VALUES = 6


def run_model(request: Request, destination: str | None = None) -> None:
    job = request.prepare()
    if destination is not None:
        check_destination(destination, set(job.output_names))
    model, seconds = job.compile()
    outputs = job.run(model)
    # The file comes first, so that it is there even if nobody reads what is printed.
    if destination is not None:
        write_arrays(destination, outputs)
    job.show_inputs()
    listed = [(name, outputs[name]) for name in job.output_names]
    show_arrays("output", listed, {name: _summary(array) for name, array in outputs.items()})
    say()
    show_compiled(model, seconds)
    if destination is not None:
        say(f"Saved to {destination}.")


def _summary(array: Array) -> str:
    if array.dtype.name == "bfloat16":
        array = array.astype(np.float32)
    if array.dtype.kind == "c":
        return f"real: {_summary(array.real)}; imaginary: {_summary(array.imag)}"
    if array.size <= _LISTED_VALUES:
        return ", ".join(map(_number, array.flat)) or "empty"
    if array.dtype == np.bool_:
        return f"{np.count_nonzero(array)} of {array.size} true"
    finite = array[np.isfinite(array)]
    parts = []
    if finite.size:
        with np.errstate(all="ignore"):
            mean = finite.mean(dtype=np.float64)
        parts = [f"min {_number(finite.min())}", f"max {_number(finite.max())}", f"mean {mean:.5g}"]
    faults = {"NaN": np.isnan(array).sum(), "infinite": np.isinf(array).sum()}
    return ", ".join([*parts, *(f"{count} {kind}" for kind, count in faults.items() if count)])


def _number(value: np.generic) -> str:
    return f"{value:.5g}" if isinstance(value, np.floating) else str(value)
