"""The stages that make up one kernel, and why they belong together."""

import dataclasses

from tensorkiln.ir.tensor import Compute

# One stage; reductions over the same rows; a stencil pipeline; a recurrence and its one reader;
# and independent stages over the same data.
SINGLE, ROWS, TILES, FOLDED, ABREAST = "single", "rows", "tiles", "folded", "abreast"


@dataclasses.dataclass(eq=False)
class Group:
    """`members` come after those that they read, each with some of its dimensions.

    For ROWS these are the shared rows, and for TILES those along which stages overlap.
    """

    kind: str
    members: dict[Compute, tuple[int, ...]]

    @property
    def outputs(self) -> list[Compute]:
        return list(self.members) if self.kind == ABREAST else list(self.members)[-1:]
