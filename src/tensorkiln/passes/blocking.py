"""The size of a chain's blocks, and the cycles that the chain saves.

A block fits in the cache at every size that the model may be given. Where a row of an image may
be too long for that, the rows are cut too. Only attention, whose softmax needs its rows whole, may
have larger blocks.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from tensorkiln.ir import dtypes
from tensorkiln.ir.expr import Const
from tensorkiln.ir.patterns import case_axis, points
from tensorkiln.ir.relations import even_factor
from tensorkiln.ir.rewrite import main_reduction
from tensorkiln.ir.tensor import Compute
from tensorkiln.passes.groups import BLOCKS, Blocking, Group, Side
from tensorkiln.passes.links import (
    Chain,
    Dataflow,
    may_leave_the_caches,
    most_bytes,
    other_axes,
    whole_steps,
)
from tensorkiln.passes.normalize import CACHED_ELEMENTS

# What a block's buffers should take, and the weights that every block goes through. The smallest
# block may take twice as much.
_BLOCK_BYTES, _WEIGHT_BYTES = 448 * 1024, 640 * 1024
# In cycles: a byte's way out of the cache and back, a block's pass over a byte of weights,
# a multiply-add, and a barrier.
_SPILL, _REREAD, _MULTIPLY_ADD, _BARRIER = 0.05, 0.01, 1 / 20, 3000
# A block that overflows the cache, as long rows of attention do, still stays out of main memory.
_OVERFLOWING = 0.8
# A block is no longer than makes the work that each one repeats this share of it.
_NEGLIGIBLE = 0.005
# A product's block has a multiple of this many rows, which the heights of most tiles divide.
_TILE_ROWS = 24
# Apart, products with weights can be cut both ways. So a chain of them must make this many tasks,
# or tasks of fewer than this many cycles.
_FEWEST_TASKS, _SHORT_TASK = 48, 60_000
# Wide blocks make longer runs in memory, and high ones repeat less work.
_WIDTH_OVER_HEIGHT = 4
# A block of attention may take so many heads at once.
_FEW_HEADS = 32
# A block of threads works alone on its rows, so wider ones are better cut both ways.
_WIDEST_GPU_ROW = 4096


def cuts_of(chain: Chain) -> list[int]:
    """The links along which a block takes several steps: the last, and any with a halo or rate."""
    sides = list(zip(*filter(None, chain.values())))
    uneven = [n for n, side in enumerate(sides[:-1]) if not all(x.is_one_to_one for x in side)]
    return [*uneven, len(sides) - 1]


def _group(flow: Dataflow, chain: Chain, blocking: Blocking | None = None) -> Group:
    cuts, members = cuts_of(chain), {}
    for tensor in flow.in_order(chain):
        order = sorted(range(len(chain[tensor])), key=lambda n: n in cuts)
        members[tensor] = tuple(chain[tensor][n].dimension for n in order)
    return Group(BLOCKS, members, blocking)


def plan_for_gpu(flow: Dataflow, chain: Chain) -> tuple[float, Group] | None:
    """Only chains like attention: products without weights, whose rows go one to one."""
    links = {tensor: own for tensor, own in chain.items() if own}
    root, products = next(iter(links)), [x for x in links if x in flow.products]
    is_plain = all(link.is_one_to_one for own in links.values() for link in own)
    if len(products) < 2 or root not in products or not is_plain or flow.weight_bytes(chain):
        return None
    if any(points(other_axes(x, links[x])) > _WIDEST_GPU_ROW for x in links):
        return None
    return sum(points(x.axes) for x in chain if x is not root), _group(flow, chain)


def plan_for_cpu(flow: Dataflow, chain: Chain) -> tuple[float, Group] | None:
    """The cycles that a chain saves, and its kernel; None if it is better left apart."""
    blocks, weights = _Blocks(flow, chain), flow.weight_bytes(chain)
    links, root, inner = blocks.links, blocks.root, blocks.inner
    has_work = any(x in flow.products or case_axis(flow.fused[x].body) for x in links)
    if not inner or not has_work or weights > _WEIGHT_BYTES or not blocks.needs_every_cut():
        return None
    fits = blocks.most_bytes(blocks.units) <= 2 * _BLOCK_BYTES
    if not fits and not blocks.is_like_attention():
        return None
    across = blocks.inner_steps()
    (cut, *inner_cuts), unit, fixed = blocks.axes, blocks.units[0], blocks.fixed
    count, units = -(-points([cut]) // unit), 1
    # Longer blocks repeat less. A fixed size with no halo is better cut into many equal tasks.
    can_grow = blocks.overlaps(0) or (weights and not isinstance(cut.extent, Const))
    most = -(-cut.extent.high // unit) if can_grow else 1
    while units < most and blocks.most_bytes([(units + 1) * unit, *across]) <= _BLOCK_BYTES:
        units += 1

    # Costs are for the smallest batch, where chains gain least.
    batch = math.prod(max(axis.extent.low, 1) for axis in fixed)
    sizes = {x: points(x.axes) * batch / points(fixed) for x in chain}
    cycles = sum(sizes[x] * _cycles(flow, x) for x in links)
    counts = [-(-points([axis]) // steps) for axis, steps in zip(inner_cuts, across)]
    columns = batch * math.prod(counts)
    task = cycles / (columns * count)
    if isinstance(cut.extent, Const):
        is_fine = not weights or columns * count >= _FEWEST_TASKS or task <= _SHORT_TASK
    else:  # long steps are whole images, of which there may be one
        is_fine = task / unit <= _SHORT_TASK
    if not is_fine and not blocks.is_like_attention():
        return None

    spilt = [x for x in chain if x is not root and sizes[x] > CACHED_ELEMENTS]
    saving = _SPILL * sum(sizes[x] * dtypes.itemsize(x.dtype) for x in spilt)
    saving *= 1 if blocks.typical_bytes([unit, *across]) <= 2 * _BLOCK_BYTES else _OVERFLOWING
    if not weights and points(fixed) * count > 1:
        saving += _BARRIER * (len({flow.home[x] for x in chain}) - 1)
    if flow.products.keys().isdisjoint(links):
        saving -= task / 2  # the wait for the last task, which finer kernels would not have
    repeated = blocks.halo_cycles(0, sizes) / columns + weights * _REREAD
    saving -= columns * (-(-count // units) - 1) * repeated + (columns - batch) * weights * _REREAD
    saving -= sum((parts - 1) * blocks.halo_cycles(n, sizes) for n, parts in enumerate(counts, 1))
    if saving <= 0:
        return None
    units = min(units, max(math.ceil(repeated / (_NEGLIGIBLE * max(task, 1))), 1))
    sides = tuple(blocks.side(n, steps) for n, steps in enumerate([unit * units, *across]))
    return saving, _group(flow, chain, Blocking(sides, round(cycles * points(fixed) / batch)))


def _cycles(flow: Dataflow, tensor: Compute) -> float:
    """Those of one element."""
    reduction = main_reduction(flow.fused[tensor].body)
    return _MULTIPLY_ADD * (points(reduction.over if reduction else ()) + 4)


class _Blocks:
    """A chain's blocks. They take some steps of the output's `axes`, a multiple of `units`."""

    def __init__(self, flow: Dataflow, chain: Chain) -> None:
        self.flow, self.chain, cuts = flow, chain, cuts_of(chain)
        self.links = {tensor: own for tensor, own in chain.items() if own}
        self.root, *self.inner = self.links
        self.cuts = {tensor: [own[n] for n in cuts] for tensor, own in self.links.items()}
        divided = [self.root.axes[link.dimension] for link in self.links[self.root]]
        self.axes = [divided[n] for n in cuts]
        self.fixed = [axis for axis in divided if axis not in self.axes]
        self.whole = {x: other_axes(x, own) for x, own in self.links.items()}
        self.units = [whole_steps(side) for side in zip(*self.cuts.values())]
        if len(cuts) == 1:
            self.units[0] = math.lcm(self.units[0], *map(self._whole_tiles, self.links))

    def _whole_tiles(self, tensor: Compute) -> int:
        """The steps that make whole tiles of a product's rows, if a step is one row."""
        if (product := self.flow.products.get(tensor)) is None:
            return 1
        [link], whole = self.cuts[tensor], self.whole[tensor]
        cut = tensor.axes[link.dimension]
        rows = (x for operand in product.operands if cut in operand.axes for x in operand.axes)
        is_one_row = points(x for x in rows if product.origins[x] in whole) == 1
        return (_TILE_ROWS / link.rate).numerator if is_one_row else 1

    def _cells(self, tensor: Compute, steps: Sequence[int]) -> int:
        within = (min(count, axis.extent.high) for count, axis in zip(steps, self.axes))
        return math.prod(link.length(count) for link, count in zip(self.cuts[tensor], within))

    def most_bytes(self, steps: Sequence[int]) -> int:
        return sum(self._cells(x, steps) * most_bytes(x, self.whole[x]) for x in self.inner)

    def typical_bytes(self, steps: Sequence[int]) -> int:
        return sum(
            self._cells(x, steps) * points(self.whole[x]) * dtypes.itemsize(x.dtype)
            for x in self.inner
        )

    def overlaps(self, side: int) -> bool:
        return any(own[side].halo > 0 for own in self.cuts.values())

    def needs_every_cut(self) -> bool:
        """Whole rows are quicker, so they are cut only if they and their tensors may not fit."""
        *outer, _ = self.units
        return not outer or (
            self.most_bytes([*outer, self.axes[-1].extent.high]) > 2 * _BLOCK_BYTES
            and any(may_leave_the_caches([x]) for x in self.inner)
        )

    def is_like_attention(self) -> bool:
        """Whether the chain has products of run-time operands, and one dimension makes it large."""
        if self.flow.weight_bytes(self.chain) or self.flow.products.keys().isdisjoint(self.links):
            return False
        shorter = (sorted(axis.extent.high for axis in self.whole[x])[:-1] for x in self.inner)
        return len(self.axes) == 1 and all(math.prod(sizes) <= _FEW_HEADS for sizes in shorter)

    def inner_steps(self) -> list[int]:
        """The steps along all cuts but the first, of a block that grows until it fills its room."""
        steps, last = list(self.units), len(self.units) - 1

        def relative_length(side: int) -> float:
            return steps[side] / (_WIDTH_OVER_HEIGHT if side == last else 1)

        growing = [n for n in range(last + 1) if n or self.overlaps(0)] if last else []
        while growing:
            side = min(growing, key=relative_length)
            longer = [
                count + self.units[n] if n == side else count for n, count in enumerate(steps)
            ]
            if steps[side] >= self.axes[side].extent.high or self.most_bytes(longer) > _BLOCK_BYTES:
                growing.remove(side)
            else:
                steps = longer
        for side, (axis, unit) in enumerate(zip(self.axes, self.units)):
            if isinstance(axis.extent, Const):
                steps[side] = unit * even_factor(-(-points([axis]) // unit), steps[side] // unit)
        return steps[1:]

    def halo_cycles(self, side: int, sizes: Mapping[Compute, float]) -> float:
        """The work that is repeated for each cut across a side of tensors of these sizes."""
        total = 0.0
        for tensor in self.inner:
            link = self.cuts[tensor][side]
            step = sizes[tensor] / points([tensor.axes[link.dimension]])
            total += max(link.halo, 0) * step * _cycles(self.flow, tensor)
        return total

    def side(self, side: int, steps: int) -> Side:
        longest, unit = min(steps, self.axes[side].extent.high), self.units[side]
        lengths = tuple(
            self.cuts[x][side].length(longest) if x in self.cuts else longest
            for x in self.flow.in_order(self.chain)
        )
        return Side(unit, steps // unit, lengths, self.overlaps(side))
