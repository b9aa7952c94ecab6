"""Decides where each buffer of a launch lies: in a thread, in shared memory, or in scratch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tensorkiln.errors import ScheduleError, quoted
from tensorkiln.ir import bounds, dtypes, index
from tensorkiln.ir.expr import Axis, Const, Expr, Load, Storage
from tensorkiln.ir.loops import (
    THREAD_AXES,
    Allocate,
    AllocateShared,
    Buffer,
    Cooperate,
    For,
    Statement,
    accesses,
    at,
    find,
    inner_statements,
    map_expressions,
    map_inner,
)
from tensorkiln.ir.rewrite import rewrite_loads
from tensorkiln.lowering.kernel.passes import allocated_in
from tensorkiln.runtime.gpu.commands import ALIGNMENT
from tensorkiln.target.machines import Gpu

_PRIVATE_BYTES = 1024
# Buffers that move to shared memory by themselves leave room for reductions, on any device.
_UNASKED_BYTES = 28 * 1024

Moves = Mapping[Storage, tuple[Buffer, Expr]]


def moved(statement: Statement, moves: Moves) -> Statement:
    """The statement, with some buffers replaced by parts of others, each from an offset on."""

    def move(load: Load) -> Expr | None:
        if load.source not in moves:
            return None
        buffer, start = moves[load.source]
        return at(buffer, index.add(start, load.indices[0]))

    return map_expressions(statement, lambda x: rewrite_loads(x, move)) if moves else statement


def aligned_size(buffer: Buffer) -> Expr:
    unit = ALIGNMENT // dtypes.itemsize(buffer.dtype)
    return index.mul(index.ceildiv(buffer.size, unit), unit)


def byte_count(buffer: Buffer) -> int:
    return aligned_size(buffer).high * dtypes.itemsize(buffer.dtype)


def read_and_written(statement: Statement) -> set[Buffer]:
    """The buffers from outside a statement that it both reads and writes."""
    read, written = accesses(statement)
    return set(read).intersection(written).difference(allocated_in(statement))


def _in_other_threads(statement: Statement) -> set[Buffer]:
    """The buffers that are touched inside further loops over threads."""
    is_threaded = isinstance(statement, For) and statement.kind in THREAD_AXES
    if is_threaded or isinstance(statement, Cooperate):
        return set().union(*accesses(statement))
    return set().union(*map(_in_other_threads, inner_statements(statement)))


class LaunchMemory:
    """The buffers of a launch. The host allocates those in `scratch`, with a part per block."""

    def __init__(self, gpu: Gpu, blocks: Sequence[Axis]) -> None:
        self.gpu, self.blocks = gpu, blocks
        self.scratch: list[Buffer] = []
        self._shared: dict[Buffer, None] = {}
        self._doubled: set[Buffer] = set()
        self._moves: dict[Storage, tuple[Buffer, Expr]] = {}

    def placed(self, body: Statement) -> Statement:
        """The body, which now allocates only what one thread has to itself."""
        for buffer in (statement.buffer for statement in find(body, AllocateShared)):
            if buffer.size.high > 2**32:
                raise ScheduleError(
                    f"{quoted(buffer.name)} is in shared memory, so its size must be"
                    f" fixed, not {buffer.size}; compute it inside a loop over tiles"
                )
            self.share(buffer)
        self._spare = _UNASKED_BYTES - 2 * sum(map(byte_count, self._shared))
        return moved(self._place(body, ()), self._moves)

    def _place(self, statement: Statement, owners: tuple[Axis, ...]) -> Statement:
        """`owners` are the threads' loops around it: each of their steps needs its own buffers."""
        if isinstance(statement, Cooperate):
            owners = ()
        elif isinstance(statement, For) and statement.kind in THREAD_AXES:
            owners = (*owners, statement.axis)
        elif isinstance(statement, Allocate) and not self._is_private(statement):
            buffer = statement.buffer
            if buffer not in self._shared and buffer not in self._moves:
                together = find(statement.body, Cooperate)
                is_common = any(buffer in accesses(x)[1] for x in together)
                if owners and not is_common and any(buffer in accesses(x)[0] for x in together):
                    raise ScheduleError(
                        f"each thread has its own {quoted(buffer.name)}, so a shared tensor cannot"
                        ' read it; give it the scope "shared" too'
                    )
                self._replicate(statement, () if is_common else owners)
            return self._place(statement.body, owners)
        return map_inner(statement, lambda inner: self._place(inner, owners))

    def _is_private(self, statement: Allocate) -> bool:
        return (
            not isinstance(statement, AllocateShared)
            and statement.offset is None
            and isinstance(statement.buffer.size, Const)
            and byte_count(statement.buffer) <= _PRIVATE_BYTES
            and statement.buffer not in _in_other_threads(statement.body)
        )

    def _replicate(self, statement: Allocate, owners: Sequence[Axis]) -> None:
        """Give each of the `owners` a copy: in shared memory if there is room, else in scratch."""
        buffer, size = statement.buffer, aligned_size(statement.buffer)

        def copies(axes: Sequence[Axis]) -> tuple[Buffer, Expr]:
            extents = [axis.extent for axis in axes]
            total = index.mul(size, *extents)
            # The count of blocks may change with the host's loops, but scratch is reserved once.
            whole = Buffer(buffer.name, buffer.dtype, bounds.upper_bound(total, total.axes), True)
            return whole, index.mul(size, index.flatten(axes, extents))

        found = copies(owners)
        if statement.offset is None and byte_count(found[0]) <= self._spare:
            self._spare -= byte_count(self.share(found[0]))
        else:
            found = copies([*self.blocks, *owners])
            self.scratch.append(found[0])
        self._moves[buffer] = found

    def share(self, buffer: Buffer) -> Buffer:
        self._shared[buffer] = None
        return buffer

    def doubled(self, buffer: Buffer) -> Buffer:
        """A shared buffer with room for two of one. Whoever asks for it places its barriers."""
        twice = Buffer(buffer.name, buffer.dtype, index.mul(aligned_size(buffer), 2), True)
        self._doubled.add(self.share(twice))
        return twice

    def watched(self, body: Statement) -> set[Buffer]:
        """The buffers through which threads may communicate, so that they need barriers."""
        read, written = accesses(body)
        self._shared = {buffer: None for buffer in self._shared if buffer in (*read, *written)}
        return read_and_written(body) - self._doubled

    def shared(self) -> tuple[Buffer, ...]:
        if (total := sum(map(byte_count, self._shared))) > self.gpu.shared_bytes:
            parts = ", ".join(f"{quoted(x.name)} {byte_count(x)}" for x in self._shared)
            raise ScheduleError(
                f"a block would need {total} bytes of shared memory ({parts}), but has"
                f" {self.gpu.shared_bytes}; use smaller tiles, or compute them further in"
            )
        return tuple(self._shared)
