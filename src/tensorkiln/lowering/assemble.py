"""Puts lowered kernels together as a Program, with its arena and its weights."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

from tensorkiln.errors import ModelError, quoted
from tensorkiln.ir import dtypes, index
from tensorkiln.ir import program as ir
from tensorkiln.ir.expr import THREADS, Expr
from tensorkiln.ir.guard import Guard
from tensorkiln.ir.loops import Allocate, Function, walk
from tensorkiln.ir.rewrite import variables
from tensorkiln.ir.tensor import Compute, Constant, Tensor
from tensorkiln.lowering import signature
from tensorkiln.lowering.arena import Arena, Slot
from tensorkiln.lowering.passes import aligned_bytes
from tensorkiln.lowering.weights import Item, Packed


@dataclasses.dataclass(frozen=True)
class Call:
    """A kernel with what each of its buffers is given, for the user's nodes `origins`."""

    function: Function
    arguments: tuple[Tensor | Packed, ...]
    flops: Expr
    origins: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Interface:
    """What a program takes and gives, and what it needs of the sizes."""

    inputs: Sequence[signature.Input]
    outputs: Sequence[Tensor]
    guards: Sequence[Guard]
    labels_are_guesses: bool


def constants_of(calls: Iterable[Call]) -> list[Item]:
    return [x for call in calls for x in call.arguments if isinstance(x, Constant | Packed)]


def assemble(
    interface: Interface, calls: Sequence[Call], weights: Mapping[Item, int]
) -> ir.Program:
    """`weights` gives the offset of each constant."""
    addresses: dict[Tensor | Packed, ir.Address] = {}
    for space, tensors in (
        (ir.INPUT, [x.tensor for x in interface.inputs]),
        (ir.OUTPUT, interface.outputs),
    ):
        addresses |= {tensor: ir.Address(space, index.of(n)) for n, tensor in enumerate(tensors)}
    temporaries = []
    for argument in dict.fromkeys(argument for call in calls for argument in call.arguments):
        if isinstance(argument, Constant | Packed):
            addresses[argument] = ir.Address(ir.WEIGHTS, index.of(weights[argument]))
        elif argument not in addresses:
            if not isinstance(argument, Compute):
                raise ModelError(f"{quoted(argument.name)} is read but is not among the inputs")
            temporaries.append(argument)
    functions = tuple(dict.fromkeys(call.function for call in calls))
    stored = [*temporaries, *interface.outputs, *_scratch_tensors(functions)]
    guards = [*interface.guards, *signature.size_guards(stored)]
    offsets, scratch, reserving = _plan_arena(calls, temporaries)
    addresses |= {tensor: ir.Address(ir.ARENA, offset) for tensor, offset in offsets.items()}

    instructions = signature.bind_inputs(interface.inputs, interface.labels_are_guesses)
    _require_bound(instructions, interface, calls)
    first_guards = {guard.condition: guard for guard in reversed(guards)}
    instructions += [
        ir.Require(guard)
        for guard in guards
        if guard.condition is not index.TRUE and first_guards[guard.condition] is guard
    ]
    instructions += reserving
    for position, tensor in enumerate(interface.outputs):
        size = index.mul(*tensor.shape, dtypes.itemsize(tensor.dtype))
        instructions.append(ir.MakeOutput(position, tensor.shape, size))
    for step, call in enumerate(calls):
        buffers = tuple(addresses[argument] for argument in call.arguments)
        workspace = ir.Address(ir.ARENA, scratch[step])
        instructions.append(ir.Invoke(call.function, buffers, workspace, step, call.flops))
    return ir.Program(functions, tuple(instructions))


def _scratch_tensors(functions: Iterable[Function]) -> list[Tensor]:
    statements = (
        x
        for function in functions
        if function.scratch is not index.ZERO
        for x in walk(function.body)
    )
    buffers = [statement.buffer for statement in statements if isinstance(statement, Allocate)]
    return [Tensor(buffer.name, buffer.dtype, (buffer.size,)) for buffer in buffers]


def _require_bound(
    binding: Sequence[ir.Instruction], interface: Interface, calls: Sequence[Call]
) -> None:
    bound = {THREADS, *(item.variable for item in binding if isinstance(item, ir.Bind))}
    used = [
        *(variable for call in calls for variable in (*call.function.variables, call.flops)),
        *(size for tensor in interface.outputs for size in tensor.shape),
        *(expr for guard in interface.guards for expr in (guard.condition, *guard.details)),
    ]
    for variable in variables(*used):
        if variable not in bound:
            raise signature.unbound_error(variable)


def _plan_arena(
    calls: Sequence[Call], temporaries: Sequence[Tensor]
) -> tuple[dict[Tensor, Expr], list[Expr], list[ir.Instruction]]:
    """The offset of each temporary, that of each call's scratch, and how the arena is got."""
    planned = set(temporaries)
    last_use = {argument: step for step, call in enumerate(calls) for argument in call.arguments}
    arena = Arena()
    slots: dict[Tensor, Slot] = {}
    scratch: list[Slot | None] = []
    for step, call in enumerate(calls):
        own = [x for x in dict.fromkeys(call.arguments) if isinstance(x, Tensor) and x in planned]
        for tensor in own:
            if tensor not in slots:
                slots[tensor] = arena.take(aligned_bytes(index.mul(*tensor.shape), tensor.dtype))
        size = call.function.scratch
        scratch.append(None if size is index.ZERO else arena.take(size))
        for slot in (scratch[-1], *(slots[tensor] for tensor in own if last_use[tensor] == step)):
            if slot is not None:
                arena.release(slot)
    offsets, instructions = arena.lay_out()
    workspaces = [index.ZERO if slot is None else offsets[slot] for slot in scratch]
    return {tensor: offsets[slot] for tensor, slot in slots.items()}, workspaces, instructions
