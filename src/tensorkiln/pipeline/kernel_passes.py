"""The passes that schedule and lower each distinct kernel, once for each target."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence

from tensorkiln.errors import ScheduleError
from tensorkiln.errors.internal import about_nodes, compiler_pass
from tensorkiln.ir import index
from tensorkiln.ir.opaque import Accumulation, Operation, Procedure
from tensorkiln.ir.tensor import Constant, Tensor, is_recurrent
from tensorkiln.lowering.kernel.accumulation import written_out
from tensorkiln.lowering.kernel.function import Lowered, lower_procedure, lower_schedule
from tensorkiln.lowering.program.steps import KernelCall, every_step
from tensorkiln.lowering.program.weights import PackedWeight
from tensorkiln.options.choices import Choices
from tensorkiln.passes.flops import count_flops
from tensorkiln.passes.kernels import Kernel, KernelUse
from tensorkiln.passes.opaque import FusionBarrier, Plan
from tensorkiln.pipeline.compilation import Compilation, ScheduledCall, ScheduledKernel
from tensorkiln.schedule.auto.context import SchedulerContext
from tensorkiln.schedule.auto.scheduler import schedule_group
from tensorkiln.schedule.schedule import Schedule
from tensorkiln.target.machines import Target


@contextlib.contextmanager
def _working_on(name: str, origins: Sequence[str], is_automatic: bool) -> Iterator[None]:
    """A user who wrote no schedule needs to hear which nodes a refused one is for."""
    try:
        with compiler_pass(name, origins):
            yield
    except ScheduleError as error:
        if not is_automatic:
            raise
        place = about_nodes(origins)
        raise ScheduleError(f"{place}the automatic schedule is refused: {error}") from error


def schedule(compilation: Compilation, plain_loops: bool = False) -> None:
    compilation.scheduled = {
        target: _scheduled(compilation, target, plain_loops) for target in compilation.targets
    }


leave_loops_plain = functools.partial(schedule, plain_loops=True)


def _scheduled(compilation: Compilation, target: Target, plain_loops: bool) -> Plan[ScheduledCall]:
    decisions = compilation.decisions.get(target.name)
    packing_variant = compilation.target if len(compilation.targets) > 1 else None
    kernels: dict[Kernel, ScheduledKernel] = {}
    count = len({x.kernel for x in every_step(compilation.plan) if isinstance(x, KernelUse)})

    def schedule_kernel(kernel: Kernel, choices: Choices) -> ScheduledKernel:
        compilation.progress("scheduling", len(kernels), count)
        group, own, kind = kernel.group, Schedule(kernel.group.outputs), "plain"
        # A recurrence has no plain order: it needs the one that the scheduler finds.
        if not plain_loops or any(is_recurrent(member.body) for member in group.members):
            kind = schedule_group(group, SchedulerContext(own, target, choices, packing_variant))
        return ScheduledKernel(f"{kind}{len(kernels)}", own, count_flops(group.members), True)

    def schedule_step(step: KernelUse | FusionBarrier) -> ScheduledCall | FusionBarrier:
        if not isinstance(step, KernelUse):
            return step
        kernel, choices = step.kernel, Choices()
        if decisions is not None:
            choices = decisions.about("kernel", kernel.key, step.origins, kernel.stage_keys)
        if kernel not in kernels:
            with _working_on("schedule", step.origins, is_automatic=True):
                kernels[kernel] = schedule_kernel(kernel, choices)
        given = dict(zip((*kernel.parameters, *kernel.group.outputs), step.arguments))
        return ScheduledCall(kernels[kernel], given, step.origins, step.sizes, step.condition)

    return compilation.plan.mapped(schedule_step)


def lower(compilation: Compilation) -> None:
    compilation.lowered = {target: _lowered(compilation, target) for target in compilation.targets}


def _lowered(compilation: Compilation, target: Target) -> Plan[KernelCall]:
    plan = compilation.scheduled[target]
    kernels: dict[ScheduledKernel, Lowered] = {}
    count = len({x.kernel for x in every_step(plan) if isinstance(x, ScheduledCall)})
    numbers = itertools.count(count)

    def lower_step(step: ScheduledCall | FusionBarrier) -> KernelCall | FusionBarrier:
        # No recursion: that closure would be a cycle, and keep the file's weights alive.
        match step:
            case Operation(Accumulation()):
                step = written_out(step)
        match step:
            case ScheduledCall(kernel, _, origins):
                if kernel not in kernels:
                    compilation.progress("lowering", len(kernels), count)
                    with _working_on("lower", origins, kernel.is_automatic):
                        kernels[kernel] = lower_schedule(kernel.schedule, kernel.name, target)
                return _call(step, kernels[kernel])
            case Operation(Procedure() as procedure, inputs, results, origins):
                function = lower_procedure(procedure, f"{procedure.name}{next(numbers)}", target)
                updates = tuple((inputs[old], results[new]) for old, new in procedure.updates)
                arguments = (*inputs, *results)
                return KernelCall(function, arguments, index.ZERO, origins, results, updates)
        return step

    return plan.mapped(lower_step)


def _call(call: ScheduledCall, lowered: Lowered) -> KernelCall:
    arguments: list[Tensor | PackedWeight] = []
    for tensor in lowered.tensors:
        if packing := lowered.packed.get(tensor):
            [source] = packing.definition.inputs
            constant = call.given.get(source, source)
            assert isinstance(constant, Constant)
            arguments.append(PackedWeight(constant, packing))
        else:
            arguments.append(call.given.get(tensor, tensor))
    flops = call.kernel.flops
    return KernelCall(
        lowered.function,
        tuple(arguments),
        flops,
        call.origins,
        sizes=call.sizes,
        condition=call.condition,
    )
