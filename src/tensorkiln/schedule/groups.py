"""The stages that make up one kernel, and why they belong together."""

import dataclasses

from tensorkiln.ir.tensor import Compute

# One stage; reductions over the same rows; a stencil pipeline; a recurrence and its one reader;
# independent stages over the same data; and a chain of products, a block of rows at a time.
SINGLE, ROWS, TILES, FOLDED = "single", "rows", "tiles", "folded"
ABREAST, BLOCKS = "abreast", "blocks"


@dataclasses.dataclass(frozen=True)
class Blocking:
    """A block is a multiple of `unit` steps of the output's axis, and at most `units` of them.

    `lengths` says how many steps of each member the longest block needs. Blocks that `overlap`
    repeat each other's work. All of them together take about so many `cycles`.
    """

    unit: int
    units: int
    lengths: tuple[int, ...]
    overlap: bool
    cycles: int


@dataclasses.dataclass(eq=False)
class Group:
    """`members` come after those that they read, each with some of its dimensions.

    For ROWS these are the shared rows, and for TILES those along which stages overlap. For BLOCKS
    they stand still in a block, except the last, which is cut into blocks; a member with none is
    arithmetic on a packed operand.
    """

    kind: str
    members: dict[Compute, tuple[int, ...]]
    blocking: Blocking | None = None

    @property
    def outputs(self) -> list[Compute]:
        return list(self.members) if self.kind == ABREAST else list(self.members)[-1:]
