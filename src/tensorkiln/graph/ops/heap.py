"""A binary heap in generated loops, and the integer keys that it orders."""

from collections.abc import Callable

from tensorkiln import te
from tensorkiln.graph.ops.procedure import LoopBuilder
from tensorkiln.ir import dtypes, scalar
from tensorkiln.te import Expr
from tensorkiln.te.expr import Size
from tensorkiln.te.functions import select

# A key, and the position that it came from.
Entry = tuple[Expr, Expr]
# Whether the first entry comes after the second. It may write loops to find out.
Order = Callable[[Entry, Entry], Expr]


def sort_key(x: Expr, descending: bool = False) -> Expr:
    """An integer in the order of numpy's sort: the zeros are equal, and NaN is the largest."""
    if x.dtype == dtypes.BOOL:
        x = x.astype("uint8")
    elif dtypes.is_float(x.dtype):
        x = x.astype(dtypes.computed(x.dtype))
        whole = f"int{dtypes.bits(x.dtype)}"
        size = Expr(scalar.op("bitcast", abs(x).node, dtype=whole))
        x = select(te.isnan(x), dtypes.highest(whole), select(x < 0, -size, size))
    return ~x if descending else x


def comes_after(a: Entry, b: Entry) -> Expr:
    """By key, and then by position."""
    return (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] > b[1]))


class Heap:
    """A max-heap in scratch memory. After `heapify`, the entry that comes last is at place 0."""

    def __init__(
        self, loops: LoopBuilder, room: Size, dtype: str, order: Order = comes_after
    ) -> None:
        self._loops, self._order = loops, order
        self.keys = loops.scratch([room], dtype)
        self.positions = loops.scratch([room], dtypes.INDEX)

    def __getitem__(self, place: Size) -> Entry:
        return self._loops.let(self.keys[place]), self._loops.let(self.positions[place])

    def __setitem__(self, place: Size, entry: Entry) -> None:
        self.keys[place], self.positions[place] = entry

    def sift_down(self, entry: Entry, start: Size, count: Size) -> None:
        """Replace the entry at `start`, and restore the heap order of the first `count`."""
        loops = self._loops
        hole, child = loops.variable(start), loops.variable(2 * start + 1)
        with loops.repeat_while(child.value < count):
            sibling = loops.let(te.minimum(child.value + 1, count - 1))
            is_later = self._order(self[sibling], self[child.value])
            child.value = select(is_later, sibling, child.value)
            later = self[child.value]
            rises = loops.let(self._order(later, entry))
            with loops.when(rises):
                self[hole.value] = later
                hole.value = child.value
            child.value = select(rises, 2 * child.value + 1, count)
        self[hole.value] = entry

    def heapify(self, count: Size) -> None:
        with self._loops.range(count // 2) as step:
            parent = count // 2 - 1 - step
            self.sift_down(self[parent], parent, count)

    def pop(self, count: Size) -> Entry:
        """Take the top from a heap of `count` entries. Their last place becomes free."""
        top = self[0]
        self.sift_down(self[count - 1], 0, count - 1)
        return top

    def sort(self, count: Size) -> None:
        """Sort a heap of `count` entries in place."""
        with self._loops.range(count) as step:
            self[count - 1 - step] = self.pop(count - step)
