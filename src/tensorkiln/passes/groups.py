"""The stages that make up one kernel, and why they belong together."""

import dataclasses

from tensorkiln.ir.tensor import Compute

# One stage; reductions over the same rows; a stencil pipeline; a recurrence and its one reader;
# independent stages over the same data; a chain of products, a block at a time on each thread; and
# a node with large temporaries, a strip at a time on all threads.
SINGLE, ROWS, TILES, FOLDED = "single", "rows", "tiles", "folded"
HORIZONTAL, BLOCKS, STRIPS = "abreast", "blocks", "strips"


@dataclasses.dataclass(frozen=True)
class Side:
    """A block is a multiple of `unit` steps of an axis of the output, and at most `units` of them.

    `lengths` says how many steps of each member the longest block needs. Blocks that `overlap`
    repeat each other's work.
    """

    unit: int
    units: int
    lengths: tuple[int, ...]
    overlap: bool


@dataclasses.dataclass(frozen=True)
class Blocking:
    """A side for each axis that is cut into blocks. All blocks take about so many `cycles`."""

    sides: tuple[Side, ...]
    cycles: int


@dataclasses.dataclass(frozen=True)
class Strips:
    """A strip is made of cells: `units` steps along each axis, with temporaries of some bytes."""

    units: tuple[int, ...]
    cell_bytes: int
    weight_bytes: int


@dataclasses.dataclass(eq=False)
class Group:
    """`members` come after those that they read, each with some of its dimensions.

    For ROWS these are the shared rows, and for TILES those along which stages overlap. For BLOCKS
    they stand still in a block, except the last few, which are its sides; a member with none is
    arithmetic on a packed operand. For STRIPS they are all cut.
    """

    kind: str
    members: dict[Compute, tuple[int, ...]]
    blocking: Blocking | Strips | None = None

    @property
    def outputs(self) -> list[Compute]:
        return list(self.members) if self.kind == HORIZONTAL else list(self.members)[-1:]
