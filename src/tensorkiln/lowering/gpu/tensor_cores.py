"""Recognises the loop that `ir/dots.py` declares a tensor core by, and gives the instruction."""

from collections.abc import Sequence, Set

from tensorkiln.errors import ScheduleError
from tensorkiln.ir import dots, index
from tensorkiln.ir.dots import TILE_GROUPS, TILE_QUAD, TILE_WORDS
from tensorkiln.ir.expr import SPATIAL, Axis, Expr, Load, Op, is_op
from tensorkiln.ir.loops import Block, Buffer, For, MultiplyTiles, Store, at, walk
from tensorkiln.ir.rewrite import substitute
from tensorkiln.ir.tensor import loads


def _term(target: Expr, value: Expr) -> tuple[dots.Dot, Sequence[Expr]] | None:
    """What a step adds to its target: a dot product of two words, or a product of two halves."""
    if not is_op(value, "add") or value.children[0] is not target:
        return None
    term = value.children[1]
    if isinstance(term, Op) and term.name in dots.TENSOR_CORES:
        return dots.DOTS[term.name], term.args
    if (
        is_op(term, "mul")
        and term.dtype == "float32"
        and all(is_op(x, "cast") for x in term.children)
    ):
        a, b = (x.children[0] for x in term.children)
        if a.dtype == b.dtype and a.dtype in dots.OF_HALVES:
            return dots.OF_HALVES[a.dtype], (a, b)
    return None


def on_tensor_cores(loop: For, lane: Axis, private: Set[Buffer]) -> MultiplyTiles:
    """A thread reads operands for the others, so they cannot lie in `private` buffers."""

    def refusal(reason: str) -> ScheduleError:
        return ScheduleError(f"cannot tensorize loop {loop.axis.name}: {reason}")

    inside = list(walk(loop.body))
    pairs = [pair for x in inside if isinstance(x, Store) for pair in zip(x.targets, x.values)]
    terms = [term for pair in pairs if (term := _term(*pair))]
    if len(pairs) != 4 or not all(isinstance(x, Block | Store) for x in inside):
        raise refusal("it must hold just two unrolled loops of 2 steps, with no tests in them")
    if len({target for target, _ in pairs if loop.axis not in target.axes}) != 4:
        raise refusal("all its steps must add to the same 2 by 2 elements")
    operands = [x for _, reads in terms for x in reads]
    is_shared = private.isdisjoint(x.source for x in loads(*operands))
    if len(terms) != 4 or not is_shared or not all(isinstance(x, Load) for x in operands):
        raise refusal(
            "it must add products of two shared tensors of float16 or bfloat16, each converted to"
            " float32"
        )
    dot, k = terms[0][0], loop.axis
    count = 1 if terms[0][1][0].dtype == dots.WORD else dot.count
    if loop.start is not index.ZERO or loop.extent is not index.of(TILE_WORDS * count):
        raise refusal(f"it must have {TILE_WORDS * count} steps, all of them inside the reduction")
    g, t = (Axis(name, index.of(n), SPATIAL) for name, n in (("g", TILE_GROUPS), ("t", TILE_QUAD)))
    parted = {lane: index.add(index.mul(g, TILE_QUAD), t)}
    a, b = ([substitute(reads[side], parted) for _, reads in terms] for side in (0, 1))
    if dot.left == dot.right and t in a[0].axes:
        a, b = b, a
    is_tile = a[0] is a[1] and a[2] is a[3] and b[0] is b[2] and b[1] is b[3]
    if not is_tile or any(t in x.axes for x in a) or any(g in x.axes for x in b):
        raise refusal(
            "the rows must go with the outer unrolled loop and with thread.x // 4, and the columns"
            " with the inner one and with thread.x % 4"
        )
    group, quad = index.floordiv(lane, TILE_QUAD), index.mod(lane, TILE_QUAD)
    # A thread supplies the column that has the number of its group, not one that it sums.
    even, odd = (substitute(x, {t: index.floordiv(group, 2)}) for x in b[:2])
    assert isinstance(even, Load) and isinstance(odd, Load) and isinstance(even.source, Buffer)
    gap = index.sub(odd.indices[0], even.indices[0])
    column = at(even.source, index.add(even.indices[0], index.mul(gap, index.mod(group, 2))))

    def word(read: Expr, half: int) -> Expr:
        first = index.mul(index.add(quad, half * TILE_QUAD), count)
        elements = [substitute(read, {g: group, k: index.add(first, n)}) for n in range(count)]
        return elements[0] if count == 1 else dots.word(elements)

    words = [word(row, half) for half in (0, 1) for row in (a[0], a[2])]
    words += [word(column, half) for half in (0, 1)]
    return MultiplyTiles(tuple(target for target, _ in pairs), tuple(words), dot.name)
