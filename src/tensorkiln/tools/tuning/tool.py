"""`kiln.tune`: checks its arguments, and starts a search."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import numbers
import os
import time
from collections.abc import Callable, Mapping
from typing import Any

from tensorkiln.api.models import as_source
from tensorkiln.errors import ArtifactError, InputError, UnsupportedError, quoted
from tensorkiln.options import resolve_options
from tensorkiln.pipeline.progress import Progress, quietly
from tensorkiln.runtime.model import thread_count
from tensorkiln.runtime.os import files, host
from tensorkiln.specialize.recipe import Recipe, Shapes
from tensorkiln.target.machines import Target, resolve
from tensorkiln.tools.distributed.runners import ray_runners
from tensorkiln.tools.tuning.examples import Example, complete_feed
from tensorkiln.tools.tuning.report import TuningReport
from tensorkiln.tools.tuning.session import Session

DEFAULT_BUDGET = 300.0


@dataclasses.dataclass(frozen=True)
class TuneOptions:
    output: str | os.PathLike[str]
    budget: float
    target: Target
    threads: int
    ray: bool | str

    def __post_init__(self) -> None:
        budget, name = self.budget, quoted(self.target.name)
        if (
            isinstance(budget, bool)
            or not isinstance(budget, numbers.Real)
            or not 0 < budget < math.inf
        ):
            raise InputError(f"the budget must be a positive number of seconds, not {budget!r}")
        if not isinstance(self.ray, bool | str):
            raise InputError(f"ray must be True, False or a cluster's address, not {self.ray!r}")
        if not isinstance(self.output, str | os.PathLike):
            raise InputError(f"the output must be the path of a log, not {self.output!r}")
        if problem := files.why_unwritable(self.output):
            raise ArtifactError(f"cannot write {quoted(os.fsdecode(self.output))}: {problem}")
        if self.target.gpu:
            raise UnsupportedError(f"only schedules for a CPU can be tuned, not those for {name}")
        if self.target.name not in host.runnable():
            raise UnsupportedError(
                f"this machine ({host.describe()}) cannot run code for {name}; tune on one that can"
            )


def tune(
    model: Any,
    output: str | os.PathLike[str],
    budget: float = DEFAULT_BUDGET,
    *,
    inputs: Mapping[str, Any] | None = None,
    shapes: Shapes | None = None,
    constants: Mapping[str, Any] | None = None,
    target: str | None = None,
    precision: str = "float32",
    threads: int | None = None,
    ray: bool | str = False,
) -> TuningReport:
    """Search for about `budget` seconds for faster schedules, and add them to the log `output`.

    The model is timed on `inputs`; those that are left out are made up, in the given `shapes`.
    With `ray`, trials run on a new local Ray cluster, or on the one at that address.
    """
    machine = resolve(target)
    compiler_options = resolve_options([machine], precision)
    options = TuneOptions(output, budget, machine, thread_count(threads), ray)
    if not isinstance(inputs, Mapping | None):
        raise InputError(f"inputs must be a dict from names to arrays, not {type(inputs).__name__}")
    recipe = Recipe(as_source(model), constants, [machine], compiler_options)
    return tune_with(options, recipe, shapes, inputs or {}, quietly)


def tune_with(
    options: TuneOptions,
    recipe: Recipe,
    shapes: Shapes | None,
    inputs: Mapping[str, Any],
    progress: Progress,
    setup: Callable[[], None] | None = None,
) -> TuningReport:
    """Dynamic sizes are tuned both as such and pinned to the example's: either may be compiled."""
    start, feed = time.monotonic(), complete_feed(recipe, shapes, inputs)
    recipe.source.release_parse()  # only the worker process compiles
    pinned = Example(recipe, {x: feed[x].shape for x in feed}, feed, options.threads, setup)
    declared = recipe.source.origin.inputs if recipe.source.origin else ()
    examples = [pinned]
    if any(not isinstance(size, int) for shape in (shapes or {}).values() for size in shape):
        examples.append(dataclasses.replace(pinned, shapes=shapes))
    elif any(isinstance(size, str) for x in declared if x.name in feed for size in x.shape):
        examples.append(dataclasses.replace(pinned, shapes=None))
    session = Session(examples, options.output, options.budget, progress)
    preparing = time.monotonic() - start
    with contextlib.ExitStack() as stack:
        runners = []
        if options.ray is not False:
            address = None if options.ray is True else options.ray
            runners = stack.enter_context(ray_runners(address, options.threads))
        session.start = time.monotonic() - preparing  # a cluster's start does not count
        with contextlib.suppress(OSError), open(options.output, "ab"):
            pass  # a model with nothing to tune still has a log
        return session.run(runners)
