"""The general program's guards on the inputs' sizes, as a program with no kernels or weights.

A request that breaks an assumption may simply be wrong. This tells, and is made in a few
milliseconds, so a bad request never makes a model compile its general program.
"""

import contextlib
from collections.abc import Sequence

import numpy as np

from tensorkiln.graph.graph import Graph
from tensorkiln.ir.expr import SEED, is_data_dependent
from tensorkiln.ir.guard import Guard
from tensorkiln.ir.rewrite import root_variables
from tensorkiln.lowering.program.signature import Input
from tensorkiln.pipeline.driver import from_guards
from tensorkiln.runtime.artifact import Array
from tensorkiln.runtime.executable import Executable, GuardFailure
from tensorkiln.target.machines import resolve_variants

_NO_BYTES = np.dtype([])


def _is_about_inputs(guard: Guard) -> bool:
    roots = root_variables(guard.condition, guard.retry, *guard.details)
    return not any(is_data_dependent(x) or x is SEED for x in roots)


class Screen:
    def __init__(self, graph: Graph) -> None:
        inputs = [Input(name, value.tensor.node) for name, value in graph.inputs.items()]
        guards = list(filter(_is_about_inputs, graph.guards))
        compilation = from_guards(guards, inputs, resolve_variants(None))
        self._guards = Executable(compilation.run().artifact, 1)

    def __call__(self, arrays: Sequence[Array]) -> None:
        """Raises `InputError` if the model rules out these shapes. They may be on a device."""
        with contextlib.suppress(GuardFailure):
            self._guards([np.empty(array.shape, _NO_BYTES) for array in arrays])
