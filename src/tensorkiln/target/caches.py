"""What the planner of chains assumes of a CPU's caches and threads."""

import dataclasses

# Up to this size, a tensor stays in the cache from one kernel to the next.
CACHED_ELEMENTS = 2**17


@dataclasses.dataclass(frozen=True)
class ChainCosts:
    cached_elements: int = CACHED_ELEMENTS
    # What a block's buffers should take. The smallest block may take twice as much.
    block_bytes: int = 448 * 1024
    # The cost of a byte's way out of the cache and back.
    spill_cycles: float = 0.05
    # Tasks up to this long leave threads little time idle, however few they are.
    short_task_cycles: int = 60_000
