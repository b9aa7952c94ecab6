"""Finds parallel regions: runs of kernels that need no barrier between them.

The threads cut a region into slices, and a slice is the same share of each kernel's parallel loop.
That is right for kernels that share no memory which one of them writes, such as Q, K and V. It is
also right if they split that memory alike, as a product and its norm do by rows: whatever a slice
of one touches, only that slice of the other does.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from tensorkiln.ir import index
from tensorkiln.ir import program as ir
from tensorkiln.ir.loops import Function
from tensorkiln.lowering.kernel.paces import Pace, ParallelLoop

# Slices of several steps are used only if each thread gets so many. Fewer would not come out even.
SLICES_PER_THREAD = 8
# A run cannot be stopped inside a region.
_LONGEST = 16

Loops = Mapping[Function, ParallelLoop]


class _Use(NamedTuple):
    """Some memory that a call uses."""

    address: Hashable
    is_written: bool
    pace: Pace | None


def drop_barriers(program: ir.Program, loops: Loops) -> ir.Program:
    """Only the kernels that have `loops` can be in a region."""
    return dataclasses.replace(program, instructions=_with_regions(program.instructions, loops))


def _with_regions(given: Sequence[ir.Instruction], loops: Loops) -> tuple[ir.Instruction, ...]:
    found: list[ir.Instruction] = []
    for instruction in given:
        match instruction:
            case ir.Branch(condition, then, otherwise):
                arms = (_with_regions(arm, loops) for arm in (then, otherwise))
                found.append(ir.Branch(condition, *arms))
            case ir.Repeat(condition, body):
                found.append(ir.Repeat(condition, _with_regions(body, loops)))
            case ir.Invoke() if found and (region := _joined(found[-1], instruction, loops)):
                found[-1] = region
            case _:
                found.append(instruction)
    return tuple(found)


def _joined(before: ir.Instruction, call: ir.Invoke, loops: Loops) -> ir.Region | None:
    region = ir.Region((before,), (0,)) if isinstance(before, ir.Invoke) else before
    if not isinstance(region, ir.Region) or len(region.calls) == _LONGEST:
        return None
    calls = (*region.calls, call)
    if not all(x.function in loops for x in calls):
        return None
    if (grains := _grains(region.grains, [_uses(x, loops[x.function]) for x in calls])) is None:
        return None
    # All are cut at the same places only if they are equally long.
    lengths = {index.ceildiv(loops[x.function].extent, n) for x, n in zip(calls, grains) if n}
    if len(lengths) > 1 or any(x.high < 2 * SLICES_PER_THREAD for x in lengths):
        return None
    return ir.Region(calls, grains)


def _uses(call: ir.Invoke, loop: ParallelLoop) -> list[_Use]:
    found = [*zip(call.buffers, (x.written for x in call.function.buffers), loop.paces)]
    if call.function.scratch is not index.ZERO:
        found.append((call.scratch, True, None))
    # A part is the same memory as its whole, but its pace counts from its own start.
    return [
        _Use((x.space, x.number, x.place), written, pace if x.offset is index.ZERO else None)
        for x, written, pace in found
    ]


def _grains(before: Sequence[int], uses: Sequence[Sequence[_Use]]) -> tuple[int, ...] | None:
    """With one more call: grains that cover the same bytes of any memory that two calls share."""
    grains, groups = [*map(Fraction, before), Fraction(0)], []
    for number, others in enumerate(uses[:-1]):
        for theirs, own in itertools.product(others, uses[-1]):
            if theirs.address != own.address or not (theirs.is_written or own.is_written):
                continue
            if theirs.pace is None or own.pace is None:
                return None
            pair = (number, theirs.pace), (-1, own.pace)
            sizes = {grains[call] * pace.size / pace.steps for call, pace in pair if grains[call]}
            if len(sizes) > 1:
                return None
            size = sizes.pop() if sizes else Fraction(own.pace.size)
            for call, pace in pair:
                groups.append(size / pace.size)
                grains[call] = groups[-1] * pace.steps
    # A grain is a whole number of each of its loop's groups.
    scale = math.lcm(*(count.denominator for count in groups))
    return tuple(int(grain * scale) for grain in grains)
