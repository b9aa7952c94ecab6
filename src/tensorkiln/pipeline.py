"""The one path from tensor expressions to an artifact."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence

from tensorkiln.codegen import native
from tensorkiln.ir import dtypes, index
from tensorkiln.ir.expr import Const, Expr, Op, is_op
from tensorkiln.ir.node import post_order
from tensorkiln.ir.program import Program
from tensorkiln.ir.rewrite import nodes, reductions
from tensorkiln.ir.tensor import Compute, Constant, Tensor
from tensorkiln.lowering.assemble import Call, Interface, assemble, constants_of
from tensorkiln.lowering.kernel import Lowered, lower_schedule
from tensorkiln.lowering.weights import Packed, lay_out_weights
from tensorkiln.progress import Progress, quietly
from tensorkiln.runtime import host
from tensorkiln.runtime.artifact import Array, Artifact, Level, Step, TensorInfo
from tensorkiln.schedule.automatic import schedule_group
from tensorkiln.schedule.patterns import case_axis
from tensorkiln.schedule.schedule import Schedule
from tensorkiln.stages import normalize
from tensorkiln.stages.chains import chain_groups
from tensorkiln.stages.fusion import fuse
from tensorkiln.stages.grouping import group_stages
from tensorkiln.stages.kernels import KernelUse, cut_kernels
from tensorkiln.stages.layout import choose_layouts
from tensorkiln.stages.narrowing import narrow_tensors
from tensorkiln.stages.winograd import rewrite_convolutions
from tensorkiln.target import Target

_STAGE_PASSES = (
    narrow_tensors,
    normalize.hoist_reductions,
    normalize.hoist_operands,
    normalize.fold_constants,
    rewrite_convolutions,
    normalize.distinct_outputs,
)


def find_kernels(interface: Interface) -> tuple[Interface, list[KernelUse]]:
    """Fuse and lay out, for any target. The outputs come back rewritten."""
    outputs = interface.outputs
    for rewrite in _STAGE_PASSES:
        outputs = rewrite(outputs)
    fused = fuse(outputs)
    layouts = choose_layouts(fused, outputs)
    groups = chain_groups(group_stages(fused, outputs), fused, layouts, outputs)
    uses = cut_kernels(fused, groups, layouts)
    return dataclasses.replace(interface, outputs=outputs), uses


def lower_automatically(
    uses: Sequence[KernelUse], target: Target, progress: Progress = quietly
) -> list[Call]:
    kernels = list(dict.fromkeys(use.kernel for use in uses))
    lowered = {}
    for number, kernel in enumerate(kernels):
        progress("scheduling", number, len(kernels))
        schedule = Schedule(kernel.group.outputs)
        kind = schedule_group(schedule, kernel.group, target)
        lowered[kernel] = (
            lower_schedule(schedule, f"{kind}{number}", target),
            _flops(kernel.group.members),
        )
    calls = []
    for use in uses:
        given = dict(zip((*use.kernel.parameters, *use.kernel.group.outputs), use.arguments))
        calls.append(_call(*lowered[use.kernel], given, use.origins))
    return calls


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
        if packing := lowered.packed.get(tensor):
            [source] = packing.definition.inputs
            constant = given.get(source, source)
            assert isinstance(constant, Constant)
            arguments.append(Packed(constant, packing))
        else:
            arguments.append(given.get(tensor, tensor))
    return Call(lowered.function, tuple(arguments), flops, origins)


def _expected_children(node: Expr) -> Sequence[Expr]:
    """Leaves out the second arm of a choice that data makes."""
    return node.children[:2] if is_op(node, "where") and node.children[0].reads else node.children


def _flops(tensors: Iterable[Compute]) -> Expr:
    """The floating-point operations of some stages. A function such as exp counts as one."""

    def count(*exprs: Expr) -> int:
        operations = [n for n in nodes(*exprs) if isinstance(n, Op) and dtypes.is_float(n.dtype)]
        return sum(op.name not in ("cast", "select", "where") for op in operations)

    terms = []
    for tensor in tensors:
        inner, cases = reductions(tensor.body), case_axis(tensor.body)
        each = [index.of(count(tensor.body) - count(*inner))]
        for reduction in filter(post_order([tensor.body], _expected_children).__contains__, inner):
            steps = [a.extent for a in reduction.over if not (a.extent.axes or a.extent.reads)]
            each.append(
                index.mul(count(*reduction.values) + dtypes.is_float(reduction.dtype), *steps)
            )
        terms.append(
            index.mul(index.add(*each), *(a.extent for a in tensor.axes if a is not cases))
        )
    return index.add(*terms)


def _describe(name: str, tensor: Tensor) -> TensorInfo:
    shape = tuple(
        int(size.value) if isinstance(size, Const) else repr(size) for size in tensor.shape
    )
    return TensorInfo(name, tensor.dtype, shape)


def make_programs(
    interface: Interface, calls: Mapping[Target, Sequence[Call]]
) -> tuple[dict[Target, Program], Array]:
    """A program for each target, and the weights that they share."""
    weights, offsets = lay_out_weights(constants_of(itertools.chain(*calls.values())))
    return {target: assemble(interface, own, offsets) for target, own in calls.items()}, weights


def make_artifact(
    interface: Interface,
    calls: Mapping[Target, Sequence[Call]],
    output_names: Sequence[str],
    progress: Progress = quietly,
) -> Artifact:
    progress("packing weights", 0, 1)
    programs, weights = make_programs(interface, calls)
    levels = []
    for target, program in programs.items():
        advance = functools.partial(progress, "generating code")
        code, sites = native.generate(program, target, advance)
        steps = tuple(Step(call.function.name, call.origins) for call in calls[target])
        levels.append(Level(target.name, code, sites, steps))
    architecture = next(iter(calls)).architecture
    return Artifact(
        system=host.SYSTEM,
        architecture=architecture,
        levels=tuple(levels),
        pool_code=native.pool_code(architecture),
        weights=weights,
        inputs=tuple(_describe(item.name, item.tensor) for item in interface.inputs),
        outputs=tuple(map(_describe, output_names, interface.outputs)),
        metadata={},
        returns_tuple=len(output_names) != 1,
    )
