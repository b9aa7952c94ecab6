"""Control flow as instructions. What a body gives is kept in cells, as its size may vary."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tensorkiln.errors import literal, quoted
from tensorkiln.ir import dtypes, index, scalar
from tensorkiln.ir import program as ir
from tensorkiln.ir.dtypes import BOOL
from tensorkiln.ir.expr import Expr, Var
from tensorkiln.ir.guard import Guard
from tensorkiln.ir.opaque import Control, IfOp, WhileOp
from tensorkiln.ir.tensor import Tensor
from tensorkiln.lowering.program.steps import KernelCall
from tensorkiln.passes.opaque import Nested

if TYPE_CHECKING:
    from tensorkiln.lowering.program.assemble import Assembler


@dataclasses.dataclass(frozen=True)
class Destination:
    """Where a body writes an output, and the instructions that get the memory."""

    address: ir.Address
    making: Sequence[ir.Instruction]


def byte_count(tensor: Tensor) -> Expr:
    return index.mul(*tensor.shape, dtypes.itemsize(tensor.dtype))


def _in_cell(cell: ir.Address, tensor: Tensor) -> Destination:
    return Destination(cell, [ir.ReserveCell(cell.cell, byte_count(tensor), index.ZERO)])


def _sizes(work: Control, declared: Sequence[Tensor], actual: Sequence[Tensor]) -> dict[Var, Expr]:
    """The values that some tensors give to the sizes that vary."""
    pairs = (pair for a, b in zip(declared, actual) for pair in zip(a.shape, b.shape))
    return {size: value for size, value in pairs if isinstance(size, Var) and size in work.sizes}


def _binds(values: dict[Var, Expr]) -> list[ir.Instruction]:
    return [ir.Bind(variable, value) for variable, value in values.items()]


def instructions(
    assembler: Assembler,
    step: Nested[KernelCall],
    inputs: Sequence[ir.Address],
    results: Sequence[ir.Address],
) -> list[ir.Instruction]:
    work = step.operation.work
    if isinstance(work, WhileOp):
        return _repetition(assembler, step, work, inputs, results)
    assert isinstance(work, IfOp)
    then, otherwise = (
        (
            *assembler.body(plan, inputs, list(map(_in_cell, results, plan.outputs))),
            *_binds(_sizes(work, step.operation.results, plan.outputs)),
        )
        for plan in step.plans
    )
    return [ir.Branch(work.condition, then, otherwise)]


def _repetition(
    assembler: Assembler,
    step: Nested[KernelCall],
    work: WhileOp,
    inputs: Sequence[ir.Address],
    results: Sequence[ir.Address],
) -> list[ir.Instruction]:
    operation, [plan], carried = step.operation, step.plans, work.carried
    states, initial = plan.parameters[:carried], operation.inputs[:carried]
    going = Var(f"%again{work.step.name}", BOOL, False)
    start = _binds(dict.fromkeys(work.sizes, index.ZERO) | _sizes(work, states, initial))
    start += _binds({work.step: index.ZERO, going: index.TRUE})
    for tensor, source, cell in zip(initial, inputs, results):
        size = byte_count(tensor)
        start += [*_in_cell(cell, tensor).making, ir.Copy(source, cell, index.ONE, size, size)]
    spares = [assembler.new_cell() for _ in states]
    outputs = list(map(_in_cell, spares, plan.outputs))
    start += [ir.ReserveCell(cell.cell, index.ZERO, index.ZERO) for cell in results[carried:]]
    first_appended = len(plan.outputs) - len(work.appends)
    rows = plan.outputs[carried:first_appended]
    for stack, row, cell in zip(operation.results[carried:], rows, results[carried:]):
        outputs.append(_next_row(work, stack, row, cell, operation.origins))
    logs = list(zip(plan.parameters[len(inputs) :], results[first_appended:]))
    appended = [(x, assembler.new_cell()) for x in plan.outputs[first_appended:]]
    outputs += [_in_cell(cell, tensor) for tensor, cell in appended]
    parameters = [*results[:carried], *inputs[carried:], *results[first_appended:]]
    body = assembler.body(plan, parameters, outputs)
    # The new sizes may be written in terms of the old ones, so all are worked out first.
    following = _sizes(work, states, plan.outputs)
    for number, (log, cell) in enumerate(logs):
        own = [item for item, target in zip(appended, work.appends) if target == number]
        copies, lengths = _append(log, cell, own)
        body += copies
        following |= lengths
    held = {size: assembler.new_size() for size in following}
    body += _binds({going: work.again} | {held[size]: x for size, x in following.items()})
    body += _binds({**held, work.step: index.add(work.step, 1)})
    body += [ir.SwapCells(cell.cell, spare.cell) for cell, spare in zip(results, spares)]
    condition = scalar.all_of([going, index.less(work.step, work.limit)])
    return [*start, ir.Repeat(condition, tuple(body))]


def _append(
    log: Tensor, cell: ir.Address, tensors: Sequence[tuple[Tensor, ir.Address]]
) -> tuple[list[ir.Instruction], dict[Var, Expr]]:
    """Copies to a log's end, and its length after them. Its cell doubles when it must grow."""
    copies: list[ir.Instruction] = []
    length, row = log.shape[0], index.mul(*log.shape[1:])
    used = byte_count(log)
    for tensor, source in tensors:
        size = byte_count(tensor)
        copies.append(ir.ReserveCell(cell.cell, index.add(used, size), used))
        copies.append(ir.Copy(source, dataclasses.replace(cell, place=used), index.ONE, size, size))
        used = index.add(used, size)
    added = index.add(0, *(index.mul(*tensor.shape) for tensor, _ in tensors))
    assert isinstance(length, Var)
    return copies, {length: index.add(length, index.floordiv(added, row))}


def _next_row(
    work: WhileOp, stack: Tensor, row: Tensor, cell: ir.Address, origins: Sequence[str]
) -> Destination:
    making: list[ir.Instruction] = []
    place = "".join(f"node {literal(quoted(name))}: " for name in origins[:1])
    message = f"{place}an output that is stacked changes a size from {{0}} to {{1}}"
    for size, actual in zip(stack.shape[1:], row.shape):
        if size is not actual and isinstance(size, Var):
            stays = scalar.op("or", index.less(work.step, 1), index.equal(size, actual))
            making.append(ir.Require(Guard(stays, message, (size, actual), index.FALSE)))
            making.append(ir.Bind(size, actual))
    used = index.mul(work.step, byte_count(row))
    making.append(ir.ReserveCell(cell.cell, index.add(used, byte_count(row)), used))
    return Destination(dataclasses.replace(cell, place=used), making)
