"""Joins kernels into chains that run a block of rows at a time, in the cache.

A kernel can join the one that holds all its readers if each block of their rows needs only a
block of its own. That finds attention, a convolution and its pool, and expand-depthwise-project.
Where chains compete for a kernel, those that save the most cycles are taken.
"""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction

from tensorkiln.ir import bounds, dtypes, index
from tensorkiln.ir.expr import REDUCED, Axis, Const, Expr, Load, is_op
from tensorkiln.ir.rewrite import main_reduction, reductions
from tensorkiln.ir.tensor import Compute, Storage, Tensor, is_recurrent, loads, tensors_read
from tensorkiln.schedule.choices import Decisions
from tensorkiln.schedule.groups import BLOCKS, ROWS, SINGLE, Blocking, Group
from tensorkiln.schedule.patterns import Contraction, case_axis, match_contraction, points
from tensorkiln.stages.fusion import Fused
from tensorkiln.stages.kernels import group_key, structure_key
from tensorkiln.stages.layout import Layouts
from tensorkiln.stages.normalize import CACHED_ELEMENTS

_LONGEST_CHAIN = 12
# What a block's buffers may take, and the weights that every block goes through.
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

# A block of threads works alone on its rows, so wider ones are better cut both ways.
_WIDEST_GPU_ROW = 4096

_Uses = Sequence[tuple[Compute, Load]]


@dataclasses.dataclass(frozen=True)
class _Link:
    """A member's dimensions. A block of `n` steps needs `rate * n + halo` steps of the last."""

    dimensions: tuple[int, ...]
    rate: Fraction = Fraction(1)
    halo: int = 0

    def length(self, steps: int) -> int:
        return math.ceil(self.rate * steps) + self.halo


_Chain = dict[Compute, _Link]


def chain_groups(
    groups: Sequence[Group],
    fused: Mapping[Compute, Fused],
    layouts: Layouts,
    outputs: Sequence[Tensor],
    on_gpu: bool = False,
    decisions: Decisions | None = None,
) -> list[Group]:
    """The kernels, still in an order in which they can run."""
    finder = _Finder(groups, fused, set(outputs))
    plan = finder.plan_for_gpu if on_gpu else finder.plan
    best: dict[Compute, Group] = {}
    # What a chain saves beyond those that it displaces, which end in its other members.
    gains: dict[Compute, float] = defaultdict(float)
    for group in groups:
        root = group.outputs[0]
        chains = finder.chains(root, layouts[root]) if group.kind == SINGLE else ()
        for saving, chained in filter(None, map(plan, chains)):
            gain = saving - sum(gains[tensor] for tensor in chained.members if tensor is not root)
            if gain > gains[root]:
                gains[root], best[root] = gain, chained
    chosen: list[Group] = []
    taken: set[Compute] = set()
    for group in reversed(groups):
        if group.outputs[0] not in taken:
            chain = best.get(group.outputs[0])
            if chain and decisions is not None:
                key = group_key(chain, {x: fused[x].body for x in chain.members})
                choices = decisions[structure_key(("chain", key))]
                choices.origins.update(name for x in chain.members for name in fused[x].origins)
                chain = chain if choices.pick("chained", True, False) else None
            chosen.append(chain or group)
            taken.update(chosen[-1].members)
    return chosen[::-1]


def _size(tensor: Compute, without: Sequence[int] = ()) -> int:
    return points(axis for n, axis in enumerate(tensor.axes) if n not in without)


def _extent(position: Expr, axis: Axis) -> tuple[Fraction, int, int] | None:
    """How fast an index follows an axis, and the least and the most that is added to that."""
    if is_op(position, "floordiv"):
        dividend, divisor = position.children
        is_plain = dividend is axis and isinstance(divisor, Const)
        return (Fraction(1, divisor.low), 0, 0) if is_plain else None
    step = index.constant(index.stride(position, axis) or index.ZERO)
    if not step or step < 0 or position.reads:
        return None
    rest = index.sub(position, index.mul(axis, step))
    is_near = all(x.kind == REDUCED for x in rest.axes) and rest.high - rest.low < 2**10
    return (Fraction(step), rest.low, rest.high) if is_near else None


class _Finder:
    def __init__(
        self, groups: Sequence[Group], fused: Mapping[Compute, Fused], outputs: set[Tensor]
    ) -> None:
        self.fused, self.outputs = fused, outputs
        self.home = {tensor: group for group in groups for tensor in group.members}
        self.place = {tensor: number for number, tensor in enumerate(fused)}
        self.readers: dict[Storage, list[tuple[Compute, Load]]] = defaultdict(list)
        self.products: dict[Compute, Contraction] = {}
        for tensor in self.home:
            body = fused[tensor].body
            for load in loads(body):
                self.readers[load.source].append((tensor, load))
            if product := match_contraction(tensor.axes, main_reduction(body)):
                self.products[tensor] = product

    def chains(self, root: Compute, order: Sequence[int]) -> Iterator[_Chain]:
        """For each way to cut the output, ever longer chains. Readers come first in them."""
        long = [n for n in order if root.shape[n] is not index.ONE]
        for count in range(1, len(long)):
            chain = {root: _Link(tuple(long[:count]))}
            if not self._can_cut(root, chain[root]):
                continue
            refused: set[Compute] = set()
            while len(chain) < _LONGEST_CHAIN and (tensor := self._next(chain, refused)):
                if longer := self._with_group(chain, self.home[tensor]):
                    chain = longer
                    yield chain
                else:
                    refused.add(tensor)

    def _next(self, chain: _Chain, refused: set[Compute]) -> Compute | None:
        """The latest tensor that only the chain reads."""
        read = (x for member in chain for x in tensors_read(self.fused[member].body))
        found = [
            tensor
            for tensor in read
            if isinstance(tensor, Compute) and tensor not in chain and tensor not in refused
            if tensor not in self.outputs
            if all(reader in chain for reader, _ in self.readers[tensor])
        ]
        return max(found, key=self.place.__getitem__, default=None)

    def _with_group(self, chain: _Chain, group: Group) -> _Chain | None:
        if group.kind not in (SINGLE, ROWS):
            return None
        chain = dict(chain)
        for tensor in reversed(group.members):
            link = self._link(tensor, self.readers[tensor], chain)
            if link and self._can_cut(tensor, link):
                chain[tensor] = link
            elif group.kind == SINGLE and self._is_packed_arithmetic(tensor, chain):
                chain[tensor] = _Link(())
            else:
                return None
        return chain

    def _link(self, tensor: Compute, uses: _Uses, chain: _Chain) -> _Link | None:
        """The dimensions of a tensor that follow those of all its readers."""
        if not all(chain[reader].dimensions for reader, _ in uses):
            return None
        wanted = [[reader.axes[n] for n in chain[reader].dimensions] for reader, _ in uses]
        positions = [[load.indices[n] for _, load in uses] for n in range(len(tensor.shape))]
        fixed = []
        for (*axes,) in list(zip(*wanted))[:-1]:
            if axes not in positions:
                return None
            fixed.append(positions.index(axes))
        for dimension, indices in enumerate(positions):
            extents = [_extent(i, axes[-1]) for i, axes in zip(indices, wanted)]
            reads = [(x, chain[reader]) for x, (reader, _) in zip(extents, uses) if x]
            if len(reads) == len(uses) and len({x[0] * link.rate for x, link in reads}) == 1:
                low, high = min(x[1] for x, _ in reads), max(x[2] for x, _ in reads)
                beyond = max(math.floor(x[0] * (link.halo - 1)) for x, link in reads)
                rate = reads[0][0][0] * reads[0][1].rate
                return _Link((*fixed, dimension), rate, high - low + 1 + beyond)
        return None

    def _can_cut(self, tensor: Compute, link: _Link) -> bool:
        body = self.fused[tensor].body
        *fixed, cut = (tensor.axes[n] for n in link.dimensions)
        if is_recurrent(body) or case_axis(body) in (*fixed, cut):
            return False
        if (product := self.products.get(tensor)) is None:
            return True
        ways = dataclasses.replace(product, blocked=frozenset([cut])).orientations()
        return any(
            cut in rows.axes
            and not rows.is_known
            and any(product.origins[x] not in fixed for x in wide.axes)
            for wide, rows in ways
        )

    def _is_packed_arithmetic(self, tensor: Compute, chain: _Chain) -> bool:
        """Whether a tensor is element-wise work that only the packing of an operand reads."""
        body, [(reader, load), *others] = self.fused[tensor].body, self.readers[tensor]
        if others or reader not in self.products or reductions(body) or is_recurrent(body):
            return False
        is_operand = any(x.load is load for x in self.products[reader].operands)
        return is_operand and reader.axes[chain[reader].dimensions[-1]] not in load.axes

    def _cycles(self, tensor: Compute) -> float:
        """Those of one element."""
        reduction = main_reduction(self.fused[tensor].body)
        return _MULTIPLY_ADD * (points(reduction.over if reduction else ()) + 4)

    def _weight_bytes(self, chain: _Chain) -> int:
        operands = (x for t in chain if t in self.products for x in self.products[t].operands)
        known = [x.load.source for x in operands if x.is_known]
        return sum(
            bounds.estimate(index.mul(*x.shape)) * dtypes.itemsize(x.dtype)
            for x in known
            if isinstance(x, Tensor)
        )

    def _unit(self, links: _Chain) -> int:
        """The fewest steps that make whole steps of every member, and whole tiles of rows."""
        unit = math.lcm(*(link.rate.denominator for link in links.values()))
        for tensor, link in links.items():
            if product := self.products.get(tensor):
                cut = tensor.axes[link.dimensions[-1]]
                [rows] = [x.axes for x in product.operands if cut in x.axes]
                still = [tensor.axes[n] for n in link.dimensions]
                width = points(x for x in rows if product.origins[x] not in still)
                if width == 1:
                    unit = math.lcm(unit, (_TILE_ROWS / link.rate).numerator)
        return unit

    def plan_for_gpu(self, chain: _Chain) -> tuple[float, Group] | None:
        """Only chains like attention: products without weights, whose rows go one to one."""
        links = {tensor: link for tensor, link in chain.items() if link.dimensions}
        root, products = next(iter(links)), [x for x in links if x in self.products]
        is_plain = all(link.rate == 1 and not link.halo for link in links.values())
        if len(products) < 2 or root not in products or not is_plain or self._weight_bytes(chain):
            return None
        if any(_size(x, links[x].dimensions) > _WIDEST_GPU_ROW for x in links):
            return None
        members = sorted(chain, key=self.place.__getitem__)
        return sum(map(_size, members[:-1])), Group(
            BLOCKS, {x: chain[x].dimensions for x in members}
        )

    def plan(self, chain: _Chain) -> tuple[float, Group] | None:
        """The cycles that a chain saves, and its kernel; None if it is better left apart."""
        links = {tensor: link for tensor, link in chain.items() if link.dimensions}
        root, *inner = links
        has_work = any(x in self.products or case_axis(self.fused[x].body) for x in links)
        weights = self._weight_bytes(chain)
        if not inner or not has_work or weights > _WEIGHT_BYTES:
            return None
        *fixed, cut = (root.axes[n] for n in links[root].dimensions)
        unit, widths = self._unit(links), {x: _size(x, links[x].dimensions) for x in links}

        def block_bytes(steps: int) -> int:
            return sum(links[x].length(steps) * widths[x] * dtypes.itemsize(x.dtype) for x in inner)

        count = -(-points([cut]) // unit)
        overlap = any(link.halo > 0 for link in links.values())
        units = 1
        while overlap and units < count and block_bytes((units + 1) * unit) <= _BLOCK_BYTES:
            units += 1
        # Costs are for the smallest batch, where chains gain least.
        batch = math.prod(max(axis.extent.low, 1) for axis in fixed)
        sizes = {x: _size(x) * batch / points(fixed) for x in chain}
        cycles = sum(sizes[x] * self._cycles(x) for x in links)
        fits = block_bytes(min(unit * units, points([cut]))) <= 2 * _BLOCK_BYTES
        task = cycles / (batch * count)
        if isinstance(cut.extent, Const):
            is_fine = batch * count >= _FEWEST_TASKS or task <= _SHORT_TASK
        else:  # long steps are whole images, of which there may be one
            is_fine = task / unit <= _SHORT_TASK
        if weights and not (fits and is_fine):
            return None
        spilt = [x for x in chain if x is not root and sizes[x] > CACHED_ELEMENTS]
        saving = _SPILL * sum(sizes[x] * dtypes.itemsize(x.dtype) for x in spilt)
        saving *= 1 if fits else _OVERFLOWING
        if not weights and points(fixed) * count > 1:
            saving += _BARRIER * (len({self.home[x] for x in chain}) - 1)
        if self.products.keys().isdisjoint(links):
            saving -= task / 2  # the wait for the last task, which finer kernels would not have
        halo = sum(max(links[x].halo, 0) * widths[x] * self._cycles(x) for x in inner)
        repeated = halo + weights * _REREAD
        saving -= batch * (-(-count // units) - 1) * repeated
        if saving <= 0:
            return None
        units = min(units, max(math.ceil(repeated / (_NEGLIGIBLE * max(task, 1))), 1))
        typical = round(cycles * points(fixed) / batch)
        members = sorted(chain, key=self.place.__getitem__)
        lengths = tuple(chain[x].length(min(unit * units, cut.extent.high)) for x in members)
        dimensions = {tensor: chain[tensor].dimensions for tensor in members}
        return saving, Group(BLOCKS, dimensions, Blocking(unit, units, lengths, overlap, typical))
