"""Double buffering: a step fetches the next tile into registers, works, and then shares it."""

import collections
import dataclasses

from tensorkiln.errors import ScheduleError, quoted
from tensorkiln.ir import index
from tensorkiln.ir.expr import Expr
from tensorkiln.ir.loops import (
    NOTHING,
    Allocate,
    Barrier,
    Block,
    Buffer,
    Cooperate,
    For,
    If,
    Statement,
    Store,
    accesses,
    at,
    block,
    find,
    map_inner,
    walk,
    when,
)
from tensorkiln.lowering.gpu.barriers import ThreadRegion
from tensorkiln.lowering.gpu.memory import LaunchMemory, Moves, aligned_size, moved
from tensorkiln.lowering.kernel.passes import allocated_in, allocating, substituted


def double_buffered(loop: For, memory: LaunchMemory) -> Statement:
    """The loop, with its double-buffered fetches a step ahead. Its body is made of regions."""
    ahead: list[Statement] = []
    writers = collections.Counter(tile for x in find(loop.body, Cooperate) for tile in _tiles(x))

    def remaining(part: Statement) -> Statement:
        if not isinstance(part, Cooperate):
            return map_inner(part, remaining) if isinstance(part, Block | Allocate) else part
        # Unrolling may have put several turns of a tile in one step. They keep their order.
        if any(writers[tile] > 1 for tile in _tiles(part)):
            return part.body
        ahead.append(part.body)
        return NOTHING

    rest = remaining(loop.body)
    if not ahead:
        return dataclasses.replace(loop, body=rest)
    work = _as_one_region(block(ahead))
    read, tiles = accesses(work)[0], _tiles(work)
    changing = set(accesses(loop.body)[1]).difference(allocated_in(work))
    if not changing.isdisjoint(read):
        raise ScheduleError(
            f"cannot fetch {quoted(tiles[-1].name)} a step ahead in loop {loop.axis.name}: it reads"
            " what that loop computes, or what other threads do; leave out double_buffer"
        )
    moves: Moves = {
        tile: (memory.doubled(tile), index.mul(aligned_size(tile), index.mod(loop.axis, 2)))
        for tile in tiles
    }

    def at_step(statement: Statement, step: Expr) -> Statement:
        statement = substituted(moved(statement, moves), {loop.axis: step})
        return ThreadRegion(when(index.less(step, loop.extent), statement))

    following = index.add(loop.axis, 1)
    fetch, share, registers = _through_registers(work)
    steps = [at_step(fetch, following), moved(rest, moves), at_step(share, following), Barrier()]
    body = allocating(registers, block(steps))
    return block([at_step(work, loop.start), Barrier(), dataclasses.replace(loop, body=body)])


def _as_one_region(work: Statement) -> Statement:
    """Its threads need not wait for each other, so long as it reads nothing that it shares."""
    return work.body if isinstance(work, ThreadRegion) else map_inner(work, _as_one_region)


def _tiles(work: Statement) -> list[Buffer]:
    own = allocated_in(work)
    return [buffer for buffer in accesses(work)[1] if buffer not in own]


def _through_registers(work: Statement) -> tuple[Statement, Statement, list[Buffer]]:
    """The reads of some work, its writes, and the registers in between. Loops stay in one piece."""
    if not all(isinstance(inner, Block | If | Store) for inner in walk(work)):
        return work, NOTHING, []
    targets = (x for inner in find(work, Store) for x in inner.targets)
    registers = {x: Buffer("ahead", x.dtype, index.ONE, True) for x in dict.fromkeys(targets)}

    def half(statement: Statement, is_fetch: bool) -> Statement:
        if not isinstance(statement, Store):
            return map_inner(statement, lambda inner: half(inner, is_fetch))
        held = tuple(at(registers[target], index.ZERO) for target in statement.targets)
        return Store(held, statement.values) if is_fetch else Store(statement.targets, held)

    return half(work, True), half(work, False), list(registers.values())
