"""Plans one arena for all intermediate tensors.

Tensors whose lives do not overlap share a slot. A slot is as large as its largest tenant, which
for symbolic sizes is worked out when the model runs.
"""

from __future__ import annotations

import dataclasses

from tensorkiln.ir import bounds, index
from tensorkiln.ir.dtypes import INDEX
from tensorkiln.ir.expr import Const, Expr, Var
from tensorkiln.ir.program import Bind, Instruction, ReserveArena


@dataclasses.dataclass(eq=False)
class Slot:
    sizes: dict[Expr, None] = dataclasses.field(default_factory=dict)
    estimate: int = 0


class Arena:
    def __init__(self) -> None:
        self._slots: list[Slot] = []
        self._free: list[Slot] = []

    def take(self, size: Expr) -> Slot:
        """The free slot that fits best. Of equals, the last one used is likeliest to be cached."""
        need = bounds.estimate(size)
        if self._free:
            slot = min(
                reversed(self._free), key=lambda s: (s.estimate < need, abs(s.estimate - need))
            )
            self._free.remove(slot)
        else:
            slot = Slot()
            self._slots.append(slot)
        slot.sizes[size], slot.estimate = None, max(slot.estimate, need)
        return slot

    def release(self, slot: Slot) -> None:
        self._free.append(slot)

    def lay_out(self) -> tuple[dict[Slot, Expr], list[Instruction]]:
        """Each slot's offset, and the instructions that work them out and get the memory."""
        instructions: list[Instruction] = []

        def named(value: Expr) -> Expr:
            if isinstance(value, Const | Var):
                return value
            variable = Var(f"%bytes{len(instructions)}", INDEX, True)
            instructions.append(Bind(variable, value))
            return variable

        offsets: dict[Slot, Expr] = {}
        end: Expr = index.ZERO
        for slot in self._slots:
            largest = index.of(max((size.low for size in slot.sizes), default=0))
            for size in slot.sizes:
                if not isinstance(size, Const):
                    largest = named(index.maximum(named(size), largest))
            offsets[slot], end = end, named(index.add(end, largest))
        return offsets, [*instructions, ReserveArena(end)]
