"""The one path from tensor expressions to an artifact."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence

from tensorkiln.codegen import native
from tensorkiln.ir import dtypes, index
from tensorkiln.ir.expr import Const, Expr, Op
from tensorkiln.ir.rewrite import nodes, reductions
from tensorkiln.ir.tensor import Compute, Constant, Tensor
from tensorkiln.lowering.assemble import Call, Interface, assemble
from tensorkiln.lowering.kernel import Lowered, lower_schedule
from tensorkiln.lowering.weights import Packed
from tensorkiln.runtime.artifact import Artifact, Step, TensorInfo
from tensorkiln.schedule.automatic import schedule_group
from tensorkiln.schedule.schedule import Schedule
from tensorkiln.stages import normalize
from tensorkiln.stages.fusion import fuse
from tensorkiln.stages.grouping import group_rows
from tensorkiln.stages.kernels import cut_kernels
from tensorkiln.stages.layout import choose_layouts
from tensorkiln.target import Target

# Hears what is being done, and how many of how many items are finished.
Progress = Callable[[str, int, int], None]

_STAGE_PASSES = (
    normalize.hoist_reductions,
    normalize.hoist_operands,
    normalize.fold_constants,
    normalize.distinct_outputs,
)


def quietly(phase: str, done: int, total: int) -> None:
    """The progress that nobody watches."""


def lower_automatically(
    interface: Interface, target: Target, progress: Progress = quietly
) -> tuple[Interface, list[Call]]:
    """Fuse, lay out, schedule and lower. The outputs come back rewritten."""
    outputs = interface.outputs
    for rewrite in _STAGE_PASSES:
        outputs = rewrite(outputs)
    fused = fuse(outputs)
    uses = cut_kernels(fused, group_rows(fused, outputs), choose_layouts(fused, outputs))
    kernels = list(dict.fromkeys(use.kernel for use in uses))
    lowered = {}
    for number, kernel in enumerate(kernels):
        progress("scheduling", number, len(kernels))
        schedule = Schedule(kernel.output)
        kind = schedule_group(schedule, kernel.group, target)
        lowered[kernel] = lower_schedule(schedule, f"{kind}{number}", target), _flops(kernel.group)
    calls = []
    for use in uses:
        given = dict(zip((*use.kernel.parameters, use.kernel.output), use.arguments))
        calls.append(_call(*lowered[use.kernel], given, use.origins))
    return dataclasses.replace(interface, outputs=outputs), calls


def lower_as_scheduled(schedule: Schedule, target: Target) -> list[Call]:
    """All the stages of a schedule, as one kernel."""
    computed = [stage.tensor for stage in schedule.stages if stage.tensor.origins]
    origins = tuple(dict.fromkeys(name for tensor in computed for name in tensor.origins))
    return [_call(lower_schedule(schedule, "kernel", target), _flops(computed), {}, origins)]


def _call(
    lowered: Lowered, flops: Expr, given: dict[Tensor, Tensor], origins: tuple[str, ...]
) -> Call:
    arguments: list[Tensor | Packed] = []
    for tensor in lowered.tensors:
        if definition := lowered.packed.get(tensor):
            [source] = definition.inputs
            constant = given.get(source, source)
            assert isinstance(constant, Constant)
            arguments.append(Packed(constant, definition))
        else:
            arguments.append(given.get(tensor, tensor))
    return Call(lowered.function, tuple(arguments), flops, origins)


def _flops(tensors: Iterable[Compute]) -> Expr:
    """The floating-point operations of some stages. A function such as exp counts as one."""

    def count(*exprs: Expr) -> int:
        operations = [n for n in nodes(*exprs) if isinstance(n, Op) and dtypes.is_float(n.dtype)]
        return sum(op.name not in ("cast", "select", "where") for op in operations)

    terms = []
    for tensor in tensors:
        inner = reductions(tensor.body)
        each = [index.of(count(tensor.body) - count(*inner))]
        for reduction in inner:
            steps = [a.extent for a in reduction.over if not (a.extent.axes or a.extent.reads)]
            each.append(
                index.mul(count(*reduction.values) + dtypes.is_float(reduction.dtype), *steps)
            )
        terms.append(index.mul(index.add(*each), *tensor.shape))
    return index.add(*terms)


def describe(name: str, tensor: Tensor) -> TensorInfo:
    shape = tuple(
        int(size.value) if isinstance(size, Const) else repr(size) for size in tensor.shape
    )
    return TensorInfo(name, tensor.dtype, shape)


def make_artifact(
    interface: Interface,
    calls: Sequence[Call],
    output_names: Sequence[str],
    target: Target,
    progress: Progress = quietly,
) -> Artifact:
    program, weights = assemble(interface, calls)
    code, sites = native.generate(
        program, target, lambda done: progress("generating code", done, len(program.functions))
    )
    progress("packing weights", 0, 1)
    outputs = tuple(map(describe, output_names, interface.outputs))
    return Artifact(
        target=target.name,
        code=code,
        pool_code=native.pool_code(target),
        weights=weights.fill(),
        inputs=tuple(describe(item.name, item.tensor) for item in interface.inputs),
        outputs=outputs,
        static_outputs=tuple(
            tuple(size.low for size in tensor.shape)
            if all(isinstance(size, Const) for size in tensor.shape)
            else None
            for tensor in interface.outputs
        ),
        sites=sites,
        steps=tuple(Step(call.function.name, call.origins) for call in calls),
        metadata={},
    )
