"""Lets the parts of a concatenation be written in place, so that it needs no kernel.

Schedules take every tensor to be dense, and only lowering knows better. So a part must suit the
same loops: it is one block of its whole, or else a fixed number of cache lines in each row.
"""

import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from tensorkiln.ir import bounds, dtypes, index, scalar
from tensorkiln.ir.expr import SPATIAL, Axis, Const, Expr, Load, is_op
from tensorkiln.ir.rewrite import positions, reductions, substitute
from tensorkiln.ir.tensor import Compute, Tensor, is_recurrent
from tensorkiln.passes.fusion import Fused
from tensorkiln.passes.groups import SINGLE, Group
from tensorkiln.passes.layout import Layouts
from tensorkiln.passes.parts import Subtensor, Subtensors
from tensorkiln.runtime.abi import CACHE_LINE
from tensorkiln.target.costs import Costs


class _Piece(NamedTuple):
    """From `start` up to `end` along its axis, a concatenation is `value`."""

    start: Expr
    end: Expr
    value: Expr


@dataclasses.dataclass
class Placer:
    """Finds the `parts`. Those that had no stage of their own are added to `fused`.

    Nothing that is `kept` may lie in another tensor.
    """

    fused: dict[Compute, Fused]
    layouts: Layouts
    kept: Collection[Tensor]
    segments: Mapping[Tensor, int]
    costs: Costs
    parts: Subtensors = dataclasses.field(default_factory=Subtensors)
    # The axis of each tensor whose parts are in place.
    _wholes: dict[Tensor, int] = dataclasses.field(default_factory=dict)

    def place(self, groups: Sequence[Group]) -> list[Group]:
        """The groups, with one for each new stage. All are then in the order of `fused`."""
        found = []
        for group in groups:
            if group.kind == SINGLE:
                found += [Group(SINGLE, {x: ()}) for x in self._dissolve(*group.members)]
            found.append(group)
        self.fused = {x: self.fused[x] for group in found for x in group.members}
        return found

    def _dissolve(self, whole: Compute) -> list[Compute]:
        """Places a tensor's parts, if it has any and that pays. Gives those that are new."""
        stage = self.fused[whole]
        axis = _axis_of(stage.body)
        if axis is None or reductions(stage.body) or is_recurrent(stage.body):
            return []
        dimension = whole.axes.index(axis)
        pieces = list(self._pieces(whole, dimension, _Piece(index.ZERO, axis.extent, stage.body)))
        firsts = {self._source(whole, dimension, x): x for x in reversed(pieces)}
        in_place = {piece: source for source, piece in firsts.items()}
        sources = [in_place.get(x) for x in pieces]
        order = [n for n in self.layouts[whole] if whole.shape[n] is not index.ONE]
        if dimension not in order[:1] + order[-1:] or not self._pays(whole, sources):
            return []
        in_rows = dimension != order[0]
        inner = (whole.shape[n] for n in order[order.index(dimension) + 1 :])
        step = index.mul(*inner, dtypes.itemsize(whole.dtype))
        for piece in pieces:
            is_aligned = index.mod(index.mul(piece.end, step), CACHE_LINE) is index.ZERO
            if not is_aligned or (in_rows and not isinstance(piece.end, Const)):
                return []

        parts = [x or self._new_part(whole, axis, piece) for x, piece in zip(sources, pieces)]
        pitch = axis.extent.low if in_rows else None
        for part, piece in zip(parts, pieces):
            self.parts[part] = Subtensor(whole, index.mul(piece.start, step), pitch)
        body = _joined(whole, axis, parts, pieces)
        self.fused[whole], self._wholes[whole] = Fused(body, stage.origins), dimension
        return [part for part, source in zip(parts, sources) if source is None]

    def _pieces(self, whole: Compute, dimension: int, piece: _Piece) -> Iterator[_Piece]:
        """Cuts a piece only as far as that sets a stored tensor apart."""
        found = [
            inner
            for half in _halves(piece, whole.axes[dimension])
            for inner in self._pieces(whole, dimension, half)
        ]
        yield from found if any(self._source(whole, dimension, x) for x in found) else [piece]

    def _source(self, whole: Compute, dimension: int, piece: _Piece) -> Compute | None:
        """The tensor that a piece only copies, if that can be written there instead."""
        load = piece.value
        if not isinstance(load, Load) or not isinstance(source := load.source, Compute):
            return None
        is_free = source not in self.kept and source not in self.parts
        if not is_free or self._wholes.get(source, dimension) != dimension:
            return None
        axis = whole.axes[dimension]
        if source.shape != _shape(whole, axis, piece):
            return None
        long = [n for n, size in enumerate(source.shape) if size is not index.ONE]
        own, theirs = ([n for n in self.layouts[x] if n in long] for x in (whole, source))
        expected = _within(whole, axis, piece)
        is_copy = own == theirs and all(load.indices[n] is expected[n] for n in long)
        return source if is_copy and self.segments[source] == self.segments[whole] else None

    def _pays(self, whole: Compute, sources: Sequence[Compute | None]) -> bool:
        """Whether the copies that go take longer than the barriers of the kernels that come."""

        def size(tensor: Tensor) -> int:
            return bounds.estimate(index.mul(*tensor.shape, dtypes.itemsize(tensor.dtype)))

        copied = sum(size(x) for x in sources if x)
        saved = 2 * self.costs.stream(copied, copied + size(whole))
        return saved > self.costs.barrier * max(1, sources.count(None))

    def _new_part(self, whole: Compute, axis: Axis, piece: _Piece) -> Compute:
        shape, origins = _shape(whole, axis, piece), self.fused[whole].origins
        axes = tuple(Axis(x.name, size, SPATIAL) for x, size in zip(whole.axes, shape))
        moved = dict(zip(whole.axes, positions(axes)))
        moved[axis] = index.add(moved[axis], piece.start)
        body = substitute(piece.value, moved)
        part = Compute(f"{whole.name}_part", whole.dtype, shape, axes, body, origins)
        self.fused[part], self.layouts[part] = Fused(body, origins), self.layouts[whole]
        return part


def _axis_of(body: Expr) -> Axis | None:
    """The one axis by which a body chooses between two values."""
    if not is_op(body, "where") or not is_op(test := body.children[0], "nonnegative"):
        return None
    return next(iter(test.axes)) if len(test.axes) == 1 and not test.reads else None


def _halves(piece: _Piece, axis: Axis) -> list[_Piece]:
    """Those before and after a boundary, if the piece has one."""
    if _axis_of(piece.value) is not axis:
        return []
    test, before, after = piece.value.children
    boundary = index.add(test.children[0], axis, 1)
    halves = [_Piece(piece.start, boundary, before), _Piece(boundary, piece.end, after)]
    if boundary.axes or not all(index.is_nonnegative(index.sub(x.end, x.start)) for x in halves):
        return []
    return halves


def _shape(whole: Compute, axis: Axis, piece: _Piece) -> tuple[Expr, ...]:
    width = index.sub(piece.end, piece.start)
    return tuple(width if x is axis else size for x, size in zip(whole.axes, whole.shape))


def _within(whole: Compute, axis: Axis, piece: _Piece) -> tuple[Expr, ...]:
    """Where an element of the whole lies in a piece."""
    return tuple(index.sub(x, piece.start) if x is axis else x for x in positions(whole.axes))


def _joined(whole: Compute, axis: Axis, parts: Sequence[Compute], pieces: Sequence[_Piece]) -> Expr:
    """A body that only reads the parts. It is balanced, as there may be thousands."""
    if len(parts) == 1:
        return Load(parts[0], _within(whole, axis, pieces[0]))
    middle = len(parts) // 2
    halves = (
        _joined(whole, axis, parts[x], pieces[x]) for x in (slice(middle), slice(middle, None))
    )
    return scalar.where(index.less(axis, pieces[middle].start), *halves)
