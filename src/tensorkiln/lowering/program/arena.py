"""Memory planning: gives each intermediate tensor a slot of the arena.

Tensors whose live ranges do not overlap share a slot. A slot is as large as its largest tensor,
which for symbolic sizes is computed at run time. Slots whose sizes become known at the same
program point form a region, which is one allocation.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable

from tensorkiln.ir import index
from tensorkiln.ir.expr import THREADS, Const, Expr, Var
from tensorkiln.ir.program import Bind, Instruction
from tensorkiln.ir.rewrite import substitute, variables
from tensorkiln.ir.scalar import const

_LARGE_SIZE, _MANY_THREADS = 1024, 8
# A small tensor in a large slot would force the next large tensor into a new one.
_MOST_WASTE = 8


@dataclasses.dataclass(eq=False)
class Slot:
    point: int
    sizes: dict[Expr, None] = dataclasses.field(default_factory=dict)
    estimate: int = 0


def _when_large(size: Expr) -> int:
    """A size's value for large inputs. Only there does a poor choice of slot cost much."""
    values = {
        variable: const(_MANY_THREADS if variable is THREADS else _LARGE_SIZE, variable.dtype)
        for variable in variables(size)
    }
    return substitute(size, values).high


class Arena:
    def __init__(self) -> None:
        self.regions: dict[int, list[Slot]] = defaultdict(list)
        self._free: list[Slot] = []

    def take(self, size: Expr, point: int) -> Slot:
        """The best-fitting free slot, or a new one. Ties go to the last used, which is in cache."""
        need = _when_large(size)
        free = [slot for slot in reversed(self._free) if slot.point >= point]
        if usable := [slot for slot in free if slot.estimate <= _MOST_WASTE * need]:
            slot = min(usable, key=lambda s: (s.estimate < need, abs(s.estimate - need)))
            self._free.remove(slot)
        else:
            slot = Slot(point)
            self.regions[point].append(slot)
        slot.sizes[size], slot.estimate = None, max(slot.estimate, need)
        return slot

    def release(self, slot: Slot) -> None:
        self._free.append(slot)


def lay_out(
    slots: list[Slot], new_variable: Callable[[], Var]
) -> tuple[dict[Slot, Expr], Expr, list[Instruction]]:
    """Each slot's offset, the size of them all, and the instructions that compute these."""
    instructions: list[Instruction] = []

    def named(value: Expr) -> Expr:
        if isinstance(value, Const | Var):
            return value
        variable = new_variable()
        instructions.append(Bind(variable, value))
        return variable

    offsets: dict[Slot, Expr] = {}
    end: Expr = index.ZERO
    for slot in slots:
        largest = index.of(max(0, *(size.low for size in slot.sizes)))
        for size in slot.sizes:
            if not isinstance(size, Const):
                largest = named(index.maximum(named(index.maximum(size, 0)), largest))
        offsets[slot], end = end, named(index.add(end, largest))
    return offsets, end, instructions
