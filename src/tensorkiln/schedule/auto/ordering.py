"""Orders for a recurrence's elements: integer matrices whose rows give its loops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.ir.expr import Axis
from tensorkiln.ir.polyhedra import Formula, Space, isl
from tensorkiln.schedule.dependences import Dependence, union
from tensorkiln.schedule.stage import Stage

Row = tuple[int, ...]

# Cycles of up to 2 to this power reads are looked for, to name one in the error.
_DOUBLINGS = 3


def unit(place: int, rank: int, sign: int = 1) -> Row:
    return tuple(sign if n == place else 0 for n in range(rank))


class Distances:
    """Dependence distance vectors: from an element to those that wait for it, at any sizes."""

    def __init__(self, vectors: Any) -> None:
        self._vectors = vectors

    @classmethod
    def of(cls, pairs: Any) -> Distances:
        vectors, kind = pairs.deltas(), isl().dim_type.param
        return cls(vectors.project_out(kind, 0, vectors.dim(kind)).coalesce())

    def where(self, row: Row, comparison: str) -> Distances:
        names = [f"d{n}" for n in range(len(row))]
        product = " + ".join(f"{scale} * {name}" for scale, name in zip(row, names)) or "0"
        half = isl().Set(f"{{ S[{', '.join(names)}] : {product} {comparison} }}")
        return Distances(self._vectors.intersect(half))

    def __bool__(self) -> bool:
        return not self._vectors.is_empty()

    def left_by(self, rows: Sequence[Row]) -> Distances:
        """The distances that none of these loops carries."""
        left = self
        for row in rows:
            left = left.where(row, "= 0")
        return left

    def is_carried_by(self, row: Row) -> bool:
        return bool(self.where(row, "!= 0"))

    def goes_forward(self, row: Row) -> bool:
        return not self.where(row, "< 0")

    def allows(self, rows: Sequence[Row]) -> bool:
        forward = (self.left_by(rows[:n]).goes_forward(row) for n, row in enumerate(rows))
        return all(forward) and not self.left_by(rows)

    def plain_order(self, rank: int) -> list[Row] | None:
        """The tensor's own order, with axes reversed as need be, if that will do."""
        rows: list[Row] = []
        for place in range(rank):
            is_forward = self.left_by(rows).goes_forward(unit(place, rank))
            rows.append(unit(place, rank, 1 if is_forward else -1))
        return rows if self.allows(rows) else None


def scheduled_order(stage: Stage, space: Space, pairs: Any) -> list[Row] | None:
    """The order that isl's scheduler finds: it keeps dependences short, and loops tileable."""
    rank, kinds = len(stage.tensor.axes), isl().dim_type
    point = Formula(space, "w", stage.tensor.axes).within(stage.tensor.axes)
    domain = isl().UnionSet.from_set(space.parse(point))
    every = isl().UnionMap.from_map(pairs)
    try:
        problem = (
            isl().ScheduleConstraints.on_domain(domain).set_validity(every).set_proximity(every)
        )
        times = isl().PwMultiAff.from_map(
            isl().Map.from_union_map(problem.compute_schedule().get_map())
        )
    except isl().Error:
        return None
    pieces: list[Any] = []
    times.foreach_piece(lambda _, piece: pieces.append(piece))
    found = [
        tuple(
            int(piece.get_at(n).get_coefficient_val(kinds.in_, c).get_num_si()) for c in range(rank)
        )
        for piece in pieces[:1]
        for n in range(piece.dim(kinds.out))
    ]
    rows: list[Row] = []
    for row in (*found, *(unit(place, rank) for place in range(rank))):
        if np.linalg.matrix_rank(np.array([*rows, row])) > len(rows):
            rows.append(row)
    rows = _unimodular(rows)
    return rows if Distances.of(pairs).allows(rows) else None


def _unimodular(rows: list[Row]) -> list[Row]:
    """Rows that give the same order and leave no gaps: U, in the Hermite form `rows = H U`."""
    if round(abs(np.linalg.det(np.array(rows)))) == 1:
        return rows
    left, right = np.array(rows, object), np.eye(len(rows), dtype=int).astype(object)
    for a in range(len(rows)):
        for b in range(a + 1, len(rows)):
            while left[a, b]:
                times = left[a, a] // left[a, b]
                left[:, a] -= times * left[:, b]
                right[b] += times * right[a]
                left[:, [a, b]], right[[a, b]] = left[:, [b, a]], right[[b, a]]
        if left[a, a] < 0:
            left[:, a], right[a] = -left[:, a], -right[a]
    return [tuple(map(int, row)) for row in right]


def find_order(stage: Stage, space: Space, flow: Sequence[Dependence]) -> list[Row]:
    """Some order that keeps a recurrence's dependences."""
    pairs, rank = union(flow), len(stage.tensor.axes)
    rows = Distances.of(pairs).plain_order(rank)
    if rows is None and rank:
        rows = scheduled_order(stage, space, pairs)
    if rows is not None:
        return rows
    reasons = " and ".join(dict.fromkeys(dependence.reason for dependence in flow))
    reach = pairs
    for _ in range(_DOUBLINGS):
        reach = reach.union(reach.apply_range(reach)).coalesce()
    if (looping := reach.intersect(reach.domain().identity())).is_empty():
        reach = pairs.transitive_closure()[0]
        looping = reach.intersect(reach.domain().identity())
    if looping.is_empty():
        raise UnsupportedError(
            f"no single nest of loops can compute {stage.name}, in which {reasons}; make each"
            " part that runs in its own direction a recurrence of its own"
        )
    values, sizes = space.example(looping.domain())
    verb = "depends" if space.is_exact else "may depend"
    raise ModelError(
        f"{stage.name} is cyclic: {reasons}, so {stage.tensor.name}{values} {verb} on"
        f" itself{sizes}; guard its reads with te.where so that they all go one way"
    )


def impose(stage: Stage, rows: Sequence[Row]) -> list[Axis]:
    """Give an untouched stage these loops, by reversing, skewing and reordering."""
    matrix = [list(row) for row in rows]
    steps: list[tuple[int, int, int]] = []

    def subtract(target: int, source: int, column: int) -> None:
        if times := matrix[target][column] // matrix[source][column]:
            matrix[target] = [a - times * b for a, b in zip(matrix[target], matrix[source])]
            steps.append((target, source, times))

    # Reduce the matrix to a signed permutation, and then take the same steps backwards.
    pivots: dict[int, int] = {}
    for column in range(len(rows)):
        while (
            len(live := [n for n, row in enumerate(matrix) if row[column] and n not in pivots]) > 1
        ):
            least, other = sorted(live, key=lambda n: abs(matrix[n][column]))[:2]
            subtract(other, least, column)
        pivots[live[0]] = column
        for other in range(len(rows)):
            if other != live[0]:
                subtract(other, live[0], column)
    loops = [stage.tensor.axes[pivots[n]] for n in range(len(rows))]
    loops = [stage.reverse(x) if matrix[n][pivots[n]] < 0 else x for n, x in enumerate(loops)]
    for target, source, times in reversed(steps):
        loops[target] = stage.skew(loops[source], loops[target], times)[1]
    if loops != stage.loops:
        stage.reorder(*loops)
    return loops
