"""Tells each kernel how far apart the rows lie of the parts that it reads and writes.

Equal kernels stay one. Where their calls differ in a pitch, it is a variable that each call sets.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Sequence

from tensorkiln.ir import index
from tensorkiln.ir.dtypes import INDEX
from tensorkiln.ir.expr import Expr, GeneralVar, Var
from tensorkiln.ir.tensor import Tensor
from tensorkiln.passes.kernels import Kernel, KernelUse
from tensorkiln.passes.opaque import FusionBarrier, Nested, Plan
from tensorkiln.passes.parts import row_dimension

# One for each argument of a call, or None if it is dense.
_Pitches = list[int | None]


def with_pitches(plan: Plan[KernelUse]) -> Plan[KernelUse]:
    given = dict(_calls(plan))
    by_kernel = defaultdict(list)
    for use, pitches in given.items():
        by_kernel[use.kernel].append(pitches)
    kernels = {kernel: _for_calls(kernel, calls) for kernel, calls in by_kernel.items()}

    def call(use: KernelUse | FusionBarrier) -> KernelUse | FusionBarrier:
        if not isinstance(use, KernelUse):
            return use
        kernel, sizes = kernels[use.kernel], dict(use.sizes)
        for tensor, pitch in zip(kernel.tensors, given[use]):
            if isinstance(variable := kernel.pitches.get(tensor), Var):
                sizes[variable] = index.of(pitch or row_length(tensor))
        return dataclasses.replace(use, kernel=kernel, sizes=sizes)

    return plan.mapped(call)


def row_length(tensor: Tensor) -> int:
    return tensor.shape[row_dimension(tensor)].low


def _calls(plan: Plan[KernelUse]) -> Iterator[tuple[KernelUse, _Pitches]]:
    for step in plan.steps:
        if isinstance(step, KernelUse):
            yield step, [plan.parts.outermost(x).pitch for x in step.arguments]
        for inner in step.plans if isinstance(step, Nested) else ():
            yield from _calls(inner)


def _for_calls(kernel: Kernel, calls: Sequence[_Pitches]) -> Kernel:
    pitches: dict[Tensor, Expr] = {}
    for tensor, given in zip(kernel.tensors, zip(*calls)):
        if any(given):
            low, high = (end(x or row_length(tensor) for x in given) for end in (min, max))
            variable = GeneralVar(f"%pitch{len(pitches)}", INDEX, True, (low, high), high, None)
            pitches[tensor] = variable if low < high else index.of(low)
    return dataclasses.replace(kernel, pitches=pitches) if pitches else kernel
