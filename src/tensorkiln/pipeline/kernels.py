"""The one path from a plan of kernels to an artifact."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tensorkiln.codegen.gpu import program as gpu
from tensorkiln.codegen.llvm import native
from tensorkiln.errors import ScheduleError, UnsupportedError, quoted
from tensorkiln.errors.internal import about_nodes, compiler_pass
from tensorkiln.ir import index, loops
from tensorkiln.ir.dots import DOTS
from tensorkiln.ir.expr import Const, Expr, ScalarCall, is_op
from tensorkiln.ir.node import post_order
from tensorkiln.ir.opaque import Accumulation, CFunction, Operation, Procedure
from tensorkiln.ir.program import Program
from tensorkiln.ir.rewrite import nodes
from tensorkiln.ir.tensor import Constant, Tensor
from tensorkiln.lowering.kernel.accumulation import written_out
from tensorkiln.lowering.kernel.function import Lowered, lower_procedure, lower_schedule
from tensorkiln.lowering.program import steps
from tensorkiln.lowering.program.assemble import Interface, assemble
from tensorkiln.lowering.program.steps import KernelCall
from tensorkiln.lowering.program.weights import PackedWeight, lay_out_weights
from tensorkiln.options.choices import Decisions, decisions_for
from tensorkiln.passes.flops import count_flops
from tensorkiln.passes.kernels import Kernel, KernelUse
from tensorkiln.passes.opaque import FusionBarrier, Nested, Plan
from tensorkiln.pipeline.progress import Progress, quietly
from tensorkiln.runtime.artifact import Array, Artifact, IsaVariant, StepInfo, TensorInfo
from tensorkiln.runtime.externs import describe_extern
from tensorkiln.runtime.os import host
from tensorkiln.schedule.auto.scheduler import schedule_group
from tensorkiln.schedule.schedule import Schedule
from tensorkiln.target.machines import Target


def schedule_kernel(
    kernel: Kernel, target: Target, decisions: Decisions | None = None
) -> tuple[Schedule, str]:
    """Its automatic schedule, with the choices that are tuned, and a word for its kind."""
    schedule = Schedule(kernel.group.outputs)
    if (decisions := decisions_for(target, decisions)) is not None:
        schedule._choices = decisions[kernel.key]
    return schedule, schedule_group(schedule, kernel.group, target)


def lower_automatically(
    plan: Plan[KernelUse],
    target: Target,
    progress: Progress = quietly,
    decisions: Decisions | None = None,
) -> Plan[KernelCall]:
    uses = [step for step in steps.every_step(plan) if isinstance(step, KernelUse)]
    kernels: dict[Kernel, tuple[str, ...]] = {}
    for use in uses:
        kernels.setdefault(use.kernel, use.origins)
    lowered, numbers = {}, itertools.count(len(kernels))
    for number, (kernel, origins) in enumerate(kernels.items()):
        progress("scheduling", number, len(kernels))
        try:
            with compiler_pass("scheduling", origins):
                schedule, kind = schedule_kernel(kernel, target, decisions)
            with compiler_pass("lowering", origins):
                function = lower_schedule(schedule, f"{kind}{number}", target)
                lowered[kernel] = function, count_flops(kernel.group.members)
        except ScheduleError as error:
            place = about_nodes(origins)
            raise ScheduleError(f"{place}the automatic schedule is refused: {error}") from error

    def lower_step(step: KernelUse | FusionBarrier | Nested[KernelUse]) -> steps.Step:
        match step:
            case KernelUse(kernel, arguments, origins):
                given = dict(zip((*kernel.parameters, *kernel.group.outputs), arguments))
                return _call(*lowered[kernel], given, origins)
            case Nested(operation, plans):
                return Nested(operation, list(map(lower_plan, plans)))
            case Operation(Accumulation()):
                return lower_step(written_out(step))
            case Operation(Procedure() as work, inputs, results, origins):
                function = lower_procedure(work, f"{work.name}{next(numbers)}", target)
                updates = tuple((inputs[old], results[new]) for old, new in work.updates)
                return KernelCall(
                    function, (*inputs, *results), index.ZERO, origins, results, updates
                )
        return step

    def lower_plan(own: Plan[KernelUse]) -> Plan[KernelCall]:
        return Plan(own.parameters, own.outputs, own.guards, list(map(lower_step, own.steps)))

    with compiler_pass("lowering", _nodes(plan)):
        return lower_plan(plan)


def _nodes(plan: Plan[Any]) -> Iterator[str]:
    return (name for step in steps.every_step(plan) for name in steps.origins_of(step))


def lower_as_scheduled(schedule: Schedule, target: Target) -> KernelCall:
    """All the stages of a schedule, as one kernel."""
    computed = [stage.tensor for stage in schedule.stages if stage.tensor.origins]
    origins = tuple(dict.fromkeys(name for tensor in computed for name in tensor.origins))
    with compiler_pass("lowering", origins):
        return _call(lower_schedule(schedule, "kernel", target), count_flops(computed), {}, origins)


def _call(
    lowered: Lowered, flops: Expr, given: dict[Tensor, Tensor], origins: tuple[str, ...]
) -> KernelCall:
    arguments: list[Tensor | PackedWeight] = []
    for tensor in lowered.tensors:
        if packing := lowered.packed.get(tensor):
            [source] = packing.definition.inputs
            constant = given.get(source, source)
            assert isinstance(constant, Constant)
            arguments.append(PackedWeight(constant, packing))
        else:
            arguments.append(given.get(tensor, tensor))
    return KernelCall(lowered.function, tuple(arguments), flops, origins)


def _describe(name: str, tensor: Tensor) -> TensorInfo:
    shape = tuple(
        int(size.value) if isinstance(size, Const) else repr(size) for size in tensor.shape
    )
    return TensorInfo(name, tensor.dtype, shape)


def make_programs(
    interface: Interface, plans: Mapping[Target, Plan[KernelCall]]
) -> tuple[dict[Target, Program], Array]:
    """A program for each target, and the weights that they share."""
    with compiler_pass("assembly", _nodes(next(iter(plans.values())))):
        constants = dict(x for plan in plans.values() for x in steps.constants_of(plan).items())
        weights, offsets = lay_out_weights(constants)
        return {target: assemble(interface, own, offsets) for target, own in plans.items()}, weights


def target_for(functions: Sequence[loops.Function], target: Target) -> Target:
    """Code for this machine asks for an extension of its level only if it gains by that."""
    if target.extension is None:
        return target
    exprs = (expr for function in functions for expr in loops.expressions(function.body))
    every = post_order(exprs, lambda node: [child for child in node.children if child.reads])
    return target.extended() if any(is_op(node, *DOTS) for node in every) else target


def _summary(step: KernelCall | Operation) -> StepInfo:
    if isinstance(step, KernelCall):
        return StepInfo(step.function.name, step.origins)
    assert isinstance(step.work, CFunction)
    return StepInfo(step.work.name, step.origins)


def refuse_host_functions(timed: Sequence[KernelCall | Operation], target: Target) -> None:
    calls: dict[loops.Function, list[str]] = {}
    for step in timed:
        if isinstance(step, KernelCall) and step.function not in calls:
            found = nodes(*loops.expressions(step.function.body))
            calls[step.function] = [x.function for x in found if isinstance(x, ScalarCall)]
        for name in (
            calls[step.function] if isinstance(step, KernelCall) else [_summary(step).kernel]
        ):
            raise UnsupportedError(
                f"{_summary(step).where()}the C function {quoted(name)} has no schedule for target"
                f" {quoted(target.name)}, and nothing falls back to the CPU; write it as a tensor"
                " expression, or compile for the CPU"
            )


def _generate(
    program: Program, plan: Plan[KernelCall], target: Target, progress: Progress
) -> tuple[IsaVariant, set[str]]:
    """The code for one target, and the C functions that it calls."""
    advance, timed = functools.partial(progress, "generating code"), steps.timed_steps(plan)
    summaries = tuple(map(_summary, timed))
    origins = {
        step.function: step.origins for step in reversed(timed) if isinstance(step, KernelCall)
    }
    if target.gpu:
        refuse_host_functions(timed, target)
        code, sites, device = gpu.generate(program, target, advance, origins)
        return IsaVariant(target.name, code, sites, summaries, program.cells, device), set()
    fitted = target_for(program.functions, target)
    code, sites, called = native.generate(program, fitted, advance, origins)
    return IsaVariant(fitted.name, code, sites, summaries, program.cells), called


def make_artifact(
    interface: Interface,
    plans: Mapping[Target, Plan[KernelCall]],
    output_names: Sequence[str],
    progress: Progress = quietly,
) -> Artifact:
    progress("packing weights", 0, 1)
    programs, weights = make_programs(interface, plans)
    levels, needs = [], set[str]()
    for target, program in programs.items():
        with compiler_pass("code generation", _nodes(plans[target])):
            level, called = _generate(program, plans[target], target, progress)
        levels.append(level)
        needs |= called
    target, plan = next(iter(plans.items()))
    return Artifact(
        system=host.SYSTEM,
        architecture=target.architecture,
        variants=tuple(levels),
        pool_code=b"" if target.gpu else native.pool_code(target.architecture),
        weights=weights,
        inputs=tuple(_describe(item.name, item.tensor) for item in interface.inputs),
        outputs=tuple(map(_describe, output_names, plan.outputs)),
        metadata={},
        returns_tuple=len(output_names) != 1,
        externs=tuple(map(describe_extern, sorted(needs))),
        in_place=steps.updated_in_place(plan),
    )
