"""Selects the smallest keys of a row in generated loops: a threshold, a filter and a merge sort.

The row is dealt into stripes, and vectors find each stripe's least key. The k-th least of those
is a threshold that little more than k keys pass, all in the stripes that pass it themselves. No
step branches on the keys, so sorted and random rows take the same time.
"""

from collections.abc import Callable

from tensorkiln import te
from tensorkiln.graph.ops.elementwise import number
from tensorkiln.graph.ops.procedure import LANES, LoopArray, LoopBuilder
from tensorkiln.graph.ops.sizes import ceildiv, larger, smaller
from tensorkiln.ir import dtypes
from tensorkiln.te import Expr
from tensorkiln.te.expr import Size
from tensorkiln.te.functions import select

# The integer key at a position of the row.
Key = Callable[[Size], Expr]

# With so many stripes for each wanted key, few wanted keys share one.
_STRIPES_PER_KEY = 8
_LONGEST_STRIPE = 32


def _kth_least(loops: LoopBuilder, keys: LoopArray, k: Size) -> Expr:
    """A bound that `k` keys do not exceed, and fewer lie below, by bisection.

    It stops early at one that exactly `k` pass. The keys are a whole number of vectors.
    """
    [count] = keys.shape
    low, high = (loops.variable(number(end, keys[0])) for end in dtypes.integer_range(keys.dtype))
    counts = loops.scratch([LANES], "int32")
    with loops.repeat_while(low.value < high.value):
        middle = loops.let((low.value & high.value) + ((low.value ^ high.value) >> 1))
        for lane in loops.along(LANES):
            counts[lane] = 0
        with loops.range(count // LANES) as block:
            for lane in loops.along(LANES):
                counts[lane] += (keys[block * LANES + lane] <= middle).astype("int32")
        passed = loops.let(sum(counts[lane].astype("int64") for lane in range(LANES)))
        low.value = select(passed < k, middle + 1, select(passed == k, middle, low.value))
        high.value = select(passed < k, high.value, middle)
    return high.value


def _merge_sort(loops: LoopBuilder, keys: LoopArray, positions: LoopArray, count: Expr) -> Expr:
    """A stable sort of the first row of both arrays. Gives the row that holds the result."""
    side, run = loops.variable(0), loops.variable(1)
    with loops.repeat_while(run.value < count):
        source, length, start = loops.let(side.value), loops.let(run.value), loops.variable(0)
        with loops.repeat_while(start.value < count):
            middle, end = (loops.let(te.minimum(start.value + n * length, count)) for n in (1, 2))
            left, right = loops.variable(start.value), loops.variable(middle)
            with loops.range(end - start.value) as step:
                a, b = keys[source, left.value], keys[source, right.value]
                is_left = loops.let((right.value == end) | ((left.value < middle) & (a <= b)))
                taken = select(is_left, left.value, right.value)
                keys[1 - source, start.value + step] = select(is_left, a, b)
                positions[1 - source, start.value + step] = positions[source, taken]
                left.value += is_left.astype("int64")
                right.value += 1 - is_left.astype("int64")
            start.value = end
        side.value, run.value = 1 - source, 2 * length
    return side.value


def smallest_keys(loops: LoopBuilder, key: Key, length: Size, k: Size) -> Callable[[Expr], Expr]:
    """The position of each of the `k` least keys, by rank. Of equal keys, the first comes first."""
    dtype = key(0).dtype
    wanted = larger(_STRIPES_PER_KEY * k, length // _LONGEST_STRIPE)
    stripes = LANES * larger(ceildiv(smaller(wanted, length), LANES), 1)
    depth = ceildiv(length, stripes)
    least = loops.scratch([stripes], dtype)
    for j in loops.along(stripes):
        least[j] = dtypes.highest(dtype)
    with loops.range(depth) as layer:
        for j in loops.along(smaller(stripes, length - layer * stripes)):
            least[j] = te.minimum(least[j], key(layer * stripes + j))
    bound = _kth_least(loops, least, k)

    # Each list has room for one more, which is written and then kept or not.
    chosen, chosen_count = loops.scratch([stripes + 1], dtypes.INDEX), loops.variable(0)
    with loops.range(stripes) as j:
        chosen[chosen_count.value] = j
        chosen_count.value += (least[j] <= bound).astype("int64")
    # Keys below the bound lie in at most k stripes, and only the first k that equal it can win.
    room = smaller(k * (depth + 1), length) + 1
    keys, positions = (loops.scratch([2, room], kind) for kind in (dtype, dtypes.INDEX))
    count, ties = loops.variable(0), loops.variable(0)
    with loops.range(depth) as layer, loops.range(chosen_count.value) as n:
        position = loops.let(layer * stripes + chosen[n])
        with loops.when(position < length):
            own = loops.let(key(position))
            keys[0, count.value], positions[0, count.value] = own, position
            ties.value += (own == bound).astype("int64")
            count.value += ((own < bound) | ((own == bound) & (ties.value <= k))).astype("int64")
    side = _merge_sort(loops, keys, positions, count.value)
    return lambda rank: positions[side, rank]
