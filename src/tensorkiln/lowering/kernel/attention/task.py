"""What the parts of attention's loop nest share: a task, a tile, and the form of the products."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tensorkiln.graph.ops.procedure import LoopArray
from tensorkiln.graph.ops.sizes import ceildiv, larger, smaller
from tensorkiln.ir import expr as ir
from tensorkiln.ir import softmax
from tensorkiln.ir.rewrite import may_stop, substitute
from tensorkiln.lowering.kernel.vector_loops import Peak, VectorLoops, rounded_up
from tensorkiln.schedule.stage import KeyBlocks
from tensorkiln.te import Expr
from tensorkiln.te.expr import Operand, Size, to_node


@dataclasses.dataclass(frozen=True)
class AttentionTask:
    """`count` queries with the same keys. `row` and `column` are the axes of their results."""

    attention: softmax.Attention
    row: ir.Axis
    column: ir.Axis
    count: Expr
    loops: VectorLoops

    @property
    def dtype(self) -> str:
        return self.attention.score.dtype

    @property
    def depth(self) -> int:
        return self.attention.depth.extent.high

    @property
    def width(self) -> int:
        return self.column.extent.high

    @property
    def padded_width(self) -> int:
        return rounded_up(self.width, self.loops.lanes)

    @property
    def most_rows(self) -> int:
        return max(self.count.node.high, 1)

    def array(self, name: str, *shape: Size) -> LoopArray:
        return self.loops.array(name, shape, self.dtype)

    def number(self, value: float) -> Expr:
        return Expr(to_node(value, self.dtype))

    def block_length(self, wanted: int, unit: int) -> int:
        """A number of keys in whole units, with no unit to spare."""
        return rounded_up(max(min(wanted, self.attention.keys.extent.high), 1), unit)

    def may_skip(self, unit: int) -> bool:
        """Whether to look for hidden keys. That does not pay for just one `unit` of them."""
        attention = self.attention
        return (
            attention.is_masked
            and attention.keys.extent.high > unit
            and softmax.is_monotonic(attention.score, attention.product)
            # A skipped key would not report its bad index.
            and not (may_stop(attention.score) or may_stop(attention.gate))
        )

    def peak(self, is_wanted: bool) -> Peak | None:
        return Peak(self.loops, self.dtype) if is_wanted else None

    def key(self, key: Operand, feature: Operand) -> Expr:
        return self._for_all_rows(self.attention.key, key, {self.attention.depth: feature})

    def value(self, key: Operand, column: Operand) -> Expr:
        return self._for_all_rows(self.attention.value, key, {self.column: column})

    def _for_all_rows(self, expr: ir.Expr, key: Operand, place: Mapping[ir.Axis, Operand]) -> Expr:
        """A lone query's `row` is split off the batch, so it may be in an index, as 0."""
        return at(expr, {self.attention.keys: key, self.row: 0, **place})

    def score(self, row: Operand, key: Operand, product: Expr) -> Expr:
        score = substitute(self.attention.score, {self.attention.product: product.node})
        return at(score, {self.row: row, self.attention.keys: key})

    def gate(self, row: Operand, key: Operand) -> Expr:
        return at(self.attention.gate, {self.row: row, self.attention.keys: key})


def at(expr: ir.Expr, places: Mapping[ir.Axis, Operand]) -> Expr:
    return Expr(substitute(expr, {axis: to_node(x) for axis, x in places.items()}))


def key_parts(count: Expr, blocks: KeyBlocks, shortest: int) -> tuple[Size, Size]:
    """The length and number of the parts. They follow from the keys alone, as the bits must."""
    most, unit = blocks.parts, blocks.keys
    length = larger(ceildiv(count, most * unit), -(-shortest // unit)) * unit
    return length, smaller(larger(ceildiv(count, length), 1), most)


@dataclasses.dataclass(frozen=True)
class ScoreTile:
    """So many `rows` of queries from `top` on, and `count` keys from `first` on."""

    top: Expr
    rows: Expr
    first: Expr
    count: Expr


class BlockBounds(NamedTuple):
    """What is known of a block of keys, if it `is_known`. Its values are then all finite.

    `reach` bounds the magnitudes of its products, and of those of the key at `witness`. It is NaN
    if there is no bound.
    """

    is_known: Expr
    reach: Expr
    witness: Operand


class AttentionProducts(abc.ABC):
    """One way to run both products, for tiles of up to `height` queries and `block` keys.

    Making one packs the queries. Each element of its operands holds `per_word` numbers.
    """

    height: int
    block: int
    scores: LoopArray
    per_word = 1

    @abc.abstractmethod
    def padded(self, rows: Expr) -> Size:
        """How many rows its microkernels go through, for so many queries."""

    @abc.abstractmethod
    def open_block(self, first: Expr, count: Expr) -> BlockBounds | None:
        """Get ready for some keys. Gives their bounds, if keys may be skipped."""

    @abc.abstractmethod
    def multiply_keys(self, tile: ScoreTile) -> None:
        """Put a tile's products in `scores`."""

    def put_weights(self, row: Expr, place: Expr, weights: Sequence[Expr]) -> None:
        """Keep the weights that share an element: those of neighbouring vectors of keys."""
        [self.scores[row, place]] = weights

    @abc.abstractmethod
    def add_values(self, tile: ScoreTile, sums: LoopArray, rescalings: LoopArray) -> None:
        """Multiply each row of sums by its rescaling, and add the weighted values."""
