"""What must hold at each level after any pass. `verify` is a hook for a `Compilation`.

The rules for single nodes are those that loaded IR must keep. The rules here span nodes.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from tensorkiln.errors import ModelError
from tensorkiln.graph.graph import Graph
from tensorkiln.ir import index, loops, program
from tensorkiln.ir.expr import SEED, THREADS, Expr, Var
from tensorkiln.ir.node import post_order
from tensorkiln.ir.opaque import Binding, Operation
from tensorkiln.ir.rewrite import substitute, variables
from tensorkiln.ir.serial.expressions import insist
from tensorkiln.ir.serial.verifier import Verifier
from tensorkiln.ir.tensor import (
    Compute,
    Constant,
    Tensor,
    is_constant,
    producers_first,
    tensors_read,
)
from tensorkiln.lowering.program.steps import functions_of
from tensorkiln.passes.kernels import KernelUse
from tensorkiln.passes.opaque import Nested, Plan, inputs_of
from tensorkiln.passes.parts import Subtensors
from tensorkiln.passes.pitches import row_length
from tensorkiln.passes.stages import Stages
from tensorkiln.pipeline import compilation as levels
from tensorkiln.pipeline.compilation import (
    Compilation,
    Pass,
    ScheduledCall,
    ScheduledKernel,
    kernels_of,
)
from tensorkiln.schedule.schedule import Schedule

# Nodes never change, and most outlive a pass, so each is checked once.
_sound: weakref.WeakSet[object] = weakref.WeakSet()


def verify(compilation: Compilation, done: Pass) -> None:
    compilation.check_kernel = check_kernel
    with _at(done.level):
        _VERIFIERS[done.level](compilation)


@contextlib.contextmanager
def _at(level: str) -> Iterator[None]:
    """A broken rule is the pass's fault, not the model's."""
    try:
        yield
    except ModelError as error:
        raise AssertionError(f"the {level} verifier says that {error}") from error


def _check_expressions(exprs: Iterable[Expr]) -> None:
    new = post_order(exprs, lambda node: [x for x in node.children if x not in _sound])
    _check_nodes(new)


def _check_nodes(nodes: Iterable[object]) -> None:
    verifier = Verifier(has_inputs=False)
    for node in nodes:
        if node not in _sound:
            verifier.check(node)
            _sound.add(node)


def _check_tensors(tensors: Sequence[Tensor]) -> None:
    _check_expressions(x.body for x in tensors if isinstance(x, Compute))
    _check_nodes(tensors)


def check_graph(graph: Graph) -> None:
    """Each value is defined, and has the type and shape that its operator gives."""
    if graph in _sound:
        return
    verifier, calls = Verifier(has_inputs=False), graph.calls()
    values = dict.fromkeys([*graph.ends(), *(x for call in calls for x in call.inputs if x)])
    for node in (*calls, *(x for x in values if x.call), graph):
        verifier.check(node)
    _sound.add(graph)


def check_stages(body: Stages) -> None:
    """Of one body: its tensors, and then whatever fusion, layouts and groups it has so far."""
    tensors = producers_first(body.partition.stored)
    _check_tensors(tensors)
    given = {*body.parameters, *body.partition.results}
    for position, bodies in body.nested.items():
        operation = body.partition.barriers[position]
        assert isinstance(operation, Operation)
        for inner in bodies:
            for outer, own in zip(operation.inputs, inner.parameters):
                insist(outer.dtype == own.dtype, f"{outer.name} enters a body as another type")
    if not body.fused:
        return
    _check_expressions(x.body for x in body.fused.values())
    ready = given | {x for x in tensors if not isinstance(x, Compute)}
    for tensor, stage in body.fused.items():
        insist(stage.body.dtype == tensor.dtype, f"fusion changed the type of {tensor.name}")
        insist(stage.body.axes <= set(tensor.axes), f"{tensor.name} uses an axis of another tensor")
        _check_reads(tensor.name, tensors_read(stage.body), ready)
        ready.add(tensor)
        order = sorted(body.layouts[tensor])
        insist(order == list(range(len(tensor.shape))), f"{tensor.name}'s layout is no permutation")
    _check_reads("the body", body.partition.stored, ready)
    for stored in body.partition.stored:
        order = list(body.layouts[stored])
        insist(order == sorted(order), f"{stored.name} leaves the body, but is not row-major")
        insist(stored not in body.parts, f"{stored.name} leaves the body, but lies in another")
    if body.groups:
        _check_groups(body, ready - set(body.fused))


def _check_groups(body: Stages, ready: set[Tensor]) -> None:
    """Groups run in order, and only their outputs are seen outside them."""
    members = [tensor for group in body.groups for tensor in group.members]
    insist(len(members) == len(set(members)), "a tensor is in two groups")
    for group in body.groups:
        for tensor in group.members:
            reads = tensors_read(body.fused[tensor].body)
            _check_reads(tensor.name, [x for x in reads if x not in group.members], ready)
        ready.update(group.outputs)
    _check_reads("the body", body.kept, ready)


def _check_reads(reader: str, sources: Iterable[Tensor], ready: set[Tensor]) -> None:
    for source in sources:
        is_ready = source in ready or isinstance(source, Constant)
        insist(is_ready, f"{reader} reads {source.name}, which is not computed before it")


def check_plan(plan: Plan[KernelUse]) -> None:
    """A kernel is given what it takes. An unwritten tensor is empty, or is the user's mistake."""
    ready = set(plan.parameters)

    def read(reader: str, tensors: Iterable[Tensor]) -> None:
        written = (x for tensor in tensors for x in plan.parts.written_for(tensor))
        computed = (x for x in written if isinstance(x, Compute) and all(n.high for n in x.shape))
        _check_reads(reader, computed, ready)

    for step in plan.steps:
        if isinstance(step, KernelUse):
            parameters, group = step.kernel.parameters, step.kernel.group
            _check_tensors([*parameters, *group.members])
            inputs, outputs = step.arguments[: len(parameters)], step.arguments[len(parameters) :]
            insist(len(outputs) == len(group.outputs), "a kernel has the wrong number of arguments")
            for own, given in zip(parameters, inputs):
                insist(is_constant(own) == is_constant(given), f"{given.name} is misdeclared")
            _check_pitches(step, plan.parts)
            read("a kernel", inputs)
            ready.update(outputs)
            continue
        barrier = step.operation if isinstance(step, Nested) else step
        read("a barrier", inputs_of(barrier))
        ready.update(() if isinstance(barrier, Binding) else barrier.results)
        for inner in step.plans if isinstance(step, Nested) else ():
            check_plan(inner)
    read("the body", plan.outputs)


def _check_pitches(use: KernelUse, parts: Subtensors) -> None:
    for own, given in zip(use.kernel.tensors, use.arguments):
        taken, actual = use.kernel.pitches.get(own), parts.outermost(given).pitch
        if taken is not None or actual is not None:
            dense = row_length(own)
            value = dense if taken is None else index.constant(substitute(taken, use.sizes))
            insist(value == (actual or dense), f"a kernel has the wrong pitch for {given.name}")


def check_schedules(plan: Plan[ScheduledCall]) -> None:
    for kernel in kernels_of(plan):
        if isinstance(kernel, ScheduledKernel):
            _check_schedule(kernel.schedule, kernel.name)


def _check_schedule(schedule: Schedule, name: str) -> None:
    """A schedule is all in its trace: replaying that gives the same loops."""

    def loops_of(schedule: Schedule) -> list[list[tuple[str, str]]]:
        return [[(x.name, repr(x.extent)) for x in stage.loops] for stage in schedule.stages]

    replayed = Schedule.from_trace(schedule.outputs, schedule.trace)
    insist(loops_of(replayed) == loops_of(schedule), f"the trace of {name} gives other loops")


def check_kernel(schedule: Schedule, function: loops.Function) -> None:
    with _at(levels.SCHEDULES):
        _check_schedule(schedule, function.name)
    with _at(levels.LOOPS):
        check_function(function)


def check_function(function: loops.Function) -> None:
    """Lowering itself always checks scopes. This adds the types, and the variables."""
    if function in _sound:
        return
    _check_expressions(loops.expressions(function.body))
    _check_nodes([*loops.walk(function.body), function])
    unbound = set(variables(*loops.expressions(function.body))) - set(function.variables)
    insist(unbound <= {loops.THREAD, THREADS}, f"{function.name} does not take all its variables")


def check_program(entry: program.Program) -> None:
    """Variables are bound, and memory is reserved, before they are used."""
    _check_nodes([*program.every_instruction(entry.instructions), entry])
    bound: set[Var] = {THREADS, SEED}
    has_arena, outputs = False, set[int]()
    for instruction in program.every_instruction(entry.instructions):
        for variable in variables(*program.expressions(instruction)):
            insist(variable in bound, f"{variable.name} is used before it is bound")
        match instruction:
            case program.Bind(variable):
                bound.add(variable)
            case program.ReserveArena():
                has_arena = True
            case program.MakeOutput(position):
                outputs.add(position)
            case program.Invoke(function, buffers):
                in_arena = any(x.space == program.ARENA for x in buffers)
                insist(has_arena or not in_arena, f"{function.name} uses the arena too early")
                written = {x.place.low for x in buffers if x.space == program.OUTPUT}
                insist(written <= outputs, f"{function.name} writes an output that has no memory")


def _each(check: Callable[[Any], None], items: Iterable[Any]) -> None:
    for item in items:
        check(item)


_VERIFIERS: dict[str, Callable[[Compilation], None]] = {
    levels.GRAPH: lambda x: check_graph(x.graph),
    levels.STAGES: lambda x: _each(check_stages, x.stages.bodies()),
    levels.KERNELS: lambda x: check_plan(x.plan),
    levels.SCHEDULES: lambda x: _each(check_schedules, x.scheduled.values()),
    levels.LOOPS: lambda x: _each(check_function, functions_of(x.lowered[x.target])),
    levels.PROGRAM: lambda x: _each(check_program, x.programs.values()),
    # LLVM's verifier and NVRTC see all code in every compilation.
    levels.CODE: lambda x: None,
}
