"""Small steps that the schedules for a GPU share. A block is some warps, side by side along y."""

from collections.abc import Sequence

from tensorkiln.ir import dtypes, index
from tensorkiln.ir.dots import WARP
from tensorkiln.ir.expr import Axis, Load
from tensorkiln.ir.relations import ancestors
from tensorkiln.ir.tensor import Tensor, loads
from tensorkiln.runtime.gpu.commands import ALIGNMENT
from tensorkiln.schedule.auto import shaping
from tensorkiln.schedule.stage import Stage
from tensorkiln.schedule.staging import unguarded_loads

WARPS = 8
# About so many blocks run at once on a large GPU.
MULTIPROCESSORS = 128


def long_loops(loops: Sequence[Axis]) -> list[Axis]:
    return [loop for loop in loops if loop.extent is not index.ONE]


def over_threads(stage: Stage, loop: Axis) -> list[Axis]:
    """Give each step of a short loop a thread."""
    if loop.extent.high <= WARP:
        stage.bind(loop, "thread.x")
        return [loop]
    warp, lane = stage.split(loop, WARP)
    stage.bind(warp, "thread.y")
    stage.bind(lane, "thread.x")
    return [warp, lane]


def vector_width(dtype: str, loop: Axis) -> int:
    """The most elements that one access can take, in whole steps of a loop."""
    most = min(ALIGNMENT // dtypes.itemsize(dtype), 8)
    return next(n for n in (8, 4, 2, 1) if n <= most and shaping.divides(n, loop))


def shared_copy(stage: Stage, load: Load, order: Sequence[Axis]) -> Stage | None:
    """A copy in shared memory of what a read takes, with an axis for each loop that it needs."""
    if load not in unguarded_loads(stage):
        return None
    assert isinstance(load.source, Tensor)
    used = [axis for axis in order if not load.axes.isdisjoint(ancestors(stage.relations, [axis]))]
    reads = [other for other in loads(stage.definition) if other.source is load.source]
    copy = stage.schedule.cache_read(
        load.source, stage, "shared", axes=used, read=reads.index(load)
    )
    return stage.schedule[copy]


def fill_tile(copy: Stage, slow: Axis, fast: Axis, threads: int) -> None:
    """Share a tile's loops among the threads. Neighbours take neighbours along the `fast` one."""
    count = slow.extent.high * fast.extent.high
    width = vector_width(copy.tensor.dtype, fast)
    while width > 1 and count // width < threads:
        width //= 2
    shaping.arrange(copy, slow, fast)
    fast, lane = copy.split(fast, width)
    turn, thread = copy.split(copy.fuse(slow, fast), min(threads, count // width))
    shaping.arrange(copy, *over_threads(copy, thread), turn, lane)
    copy.unroll(turn)
    copy.vectorize(lane)
