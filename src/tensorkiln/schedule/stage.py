"""The loops that compute one tensor, and the primitives that reshape them."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tensorkiln.errors import ScheduleError, quoted
from tensorkiln.ir import index
from tensorkiln.ir.expr import REDUCED, Axis, Expr, Reduce, Var, is_op
from tensorkiln.ir.loops import PARALLEL, UNROLLED, VECTOR
from tensorkiln.ir.rewrite import (
    element,
    main_reduction,
    nodes,
    positions,
    rewrite_loads,
    substitute,
)
from tensorkiln.ir.tensor import Compute, Tensor, loads, tensors_read
from tensorkiln.schedule import axes as relations
from tensorkiln.schedule.patterns import offset
from tensorkiln.schedule.trace import primitive
from tensorkiln.te.expr import to_index
from tensorkiln.te.tensor import ReduceAxis

if TYPE_CHECKING:
    from tensorkiln.schedule.schedule import Schedule

TAILS = ("guard", "peel")


class Stage:
    """`body` gives an element. If the stage owns a `reduction`, `result` stands for it there."""

    def __init__(self, schedule: Schedule, tensor: Compute) -> None:
        self.schedule, self.trace, self.tensor = schedule, schedule.trace, tensor
        self.loops = list(tensor.axes)
        self.relations: list[relations.Relation] = []
        self.kinds: dict[Axis, str] = {}
        self.partitioned: list[Axis] = []
        self.prefetched: list[tuple[Tensor, Axis]] = []
        self.attachment: tuple[Stage, Axis] | None = None
        self.inlined = False
        self.reduction: Reduce | None = None
        self.result = Var("%result", tensor.dtype, False)
        self.body = tensor.body
        self._adopt_reduction()

    def _adopt_reduction(self) -> None:
        if self.reduction is None and (found := main_reduction(self.body)) is not None:
            self.reduction, self.result = found, Var("%result", found.dtype, False)
            self.body = substitute(self.body, {found: self.result})
            self.loops += found.over

    @property
    def name(self) -> str:
        return quoted(self.tensor.name)

    @property
    def axes(self) -> list[Axis]:
        """The current loops, outermost first."""
        return list(self.loops)

    @property
    def roots(self) -> tuple[Axis, ...]:
        """The loops before any primitive: spatial, then reduced."""
        return self.tensor.axes + (self.reduction.over if self.reduction else ())

    @property
    def spatial_loops(self) -> list[Axis]:
        return [loop for loop in self.loops if loop.kind != REDUCED]

    @property
    def reduced_loops(self) -> list[Axis]:
        return [loop for loop in self.loops if loop.kind == REDUCED]

    @property
    def definition(self) -> Expr:
        """An element, with the reduction in its place."""
        return substitute(self.body, {self.result: self.reduction}) if self.reduction else self.body

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        reduced = tensors_read(self.reduction) if self.reduction else ()
        return tuple(dict.fromkeys(reduced + tensors_read(self.body)))

    def change_expressions(self, change: Callable[[Expr], Expr]) -> None:
        self.body = change(self.body)
        if old := self.reduction:
            self.reduction = Reduce(
                old.combiner, tuple(map(change, old.values)), old.over, old.pick
            )
        self._adopt_reduction()

    def loop(self, axis: Any) -> Axis:
        """The current loop that a user means."""
        axis = axis.axis if isinstance(axis, ReduceAxis) else axis
        if self.inlined:
            raise ScheduleError(f"{self.name} is inlined, so it has no loops")
        if not isinstance(axis, Axis) or axis not in self.loops:
            names = ", ".join(loop.name for loop in self.loops)
            raise ScheduleError(f"{axis} is not a loop of {self.name}; its loops now are {names}")
        return axis

    def _unmarked(self, axis: Any) -> Axis:
        loop = self.loop(axis)
        attached = any(stage.attachment == (self, loop) for stage in self.schedule.stages)
        if loop in self.kinds or loop in self.partitioned or attached:
            raise ScheduleError(
                f"loop {loop.name} of {self.name} is already marked or holds another stage;"
                " split and fuse first"
            )
        return loop

    @primitive
    def split(self, axis: Any, factor: Any, tail: str = "guard") -> tuple[Axis, Axis]:
        """Make a loop two, the inner one of extent `factor`.

        Where the factor does not divide, `tail="guard"` tests or masks every step, and
        `tail="peel"` gives the full steps a copy of the body without tests.
        """
        loop, size = self._unmarked(axis), to_index(factor, "a factor")
        is_exact = size.high > 0 and index.divides(size, loop.extent)
        if size.axes or size.reads or not (size.low > 0 or is_exact):
            raise ScheduleError(f"cannot split loop {loop.name} of {self.name} by {size}")
        if tail not in TAILS:
            raise ScheduleError(f"unknown tail {tail!r}; use one of {', '.join(TAILS)}")
        relation = relations.split(loop, size)
        self.relations.append(relation)
        place = self.loops.index(loop)
        self.loops[place : place + 1] = relation.outer, relation.inner
        if is_exact:
            self._take_apart(relation)
        if tail == "peel":
            self.partition(relation.outer)
        return relation.outer, relation.inner

    def _take_apart(self, split: relations.Split) -> None:
        """Where offsets divide the axis by the factor, put its parts in, and the divisions go."""
        found = nodes(*map(offset, loads(self.definition)))
        operands = (split.whole, split.inner.extent)
        if any(is_op(node, "floordiv", "mod") and node.children == operands for node in found):
            outer, inner = positions([split.outer, split.inner])
            parts, body = index.add(index.mul(outer, split.inner.extent), inner), self.body
            self.change_expressions(lambda expr: substitute(expr, {split.whole: parts}))
            if split.whole.kind == REDUCED:
                self.body = body  # there, the axis can only be that of another reduction

    @primitive
    def fuse(self, outer: Any, inner: Any) -> Axis:
        """Make one loop of two neighbours."""
        a, b = self._unmarked(outer), self._unmarked(inner)
        place = self.loops.index(a)
        if self.loops[place + 1 : place + 2] != [b] or a.kind != b.kind:
            raise ScheduleError(
                f"cannot fuse loops {a.name} and {b.name} of {self.name}: the second must be"
                " directly inside the first, and both or neither reduced"
            )
        relation = relations.fuse(a, b)
        self.relations.append(relation)
        self.loops[place : place + 2] = [relation.whole]
        return relation.whole

    @primitive
    def reorder(self, *axes: Any) -> None:
        """Put these loops in this order, in the places that they take now."""
        wanted = [self.loop(axis) for axis in axes]
        if len(set(wanted)) < len(wanted):
            raise ScheduleError(f"the new order of {self.name} names a loop twice")
        order = iter(wanted)
        self.loops = [next(order) if loop in wanted else loop for loop in self.loops]

    @primitive
    def tile(self, a: Any, b: Any, a_factor: Any, b_factor: Any) -> tuple[Axis, Axis, Axis, Axis]:
        """Split two loops, and put both outer loops outside both inner ones."""
        self._unmarked(b)
        (a_outer, a_inner), (b_outer, b_inner) = self.split(a, a_factor), self.split(b, b_factor)
        self.reorder(a_outer, b_outer, a_inner, b_inner)
        return a_outer, b_outer, a_inner, b_inner

    @primitive
    def parallel(self, axis: Any) -> None:
        """Share a loop's steps among the threads."""
        loop = self.loop(axis)
        if loop.kind == REDUCED:
            raise ScheduleError(
                f"cannot run loop {loop.name} of {self.name} in parallel: each step adds to what"
                " the one before it left. Choose a loop that is not reduced."
            )
        self.kinds[loop] = PARALLEL

    @primitive
    def vectorize(self, axis: Any) -> None:
        """Run a loop's steps in the lanes of vectors, inside all the other loops."""
        loop = self.loop(axis)
        if any(kind == VECTOR and other is not loop for other, kind in self.kinds.items()):
            raise ScheduleError(
                f"{self.name} has a vector loop already; fuse the two, or unroll one"
            )
        self.kinds[loop] = VECTOR

    @primitive
    def unroll(self, axis: Any) -> None:
        """Repeat the body for each step. Inside a reduction, each has its own accumulators."""
        self.kinds[self.loop(axis)] = UNROLLED

    @primitive
    def partition(self, axis: Any) -> None:
        """Give the steps in which every test of an index passes a body without those tests."""
        self.partitioned.append(self.loop(axis))

    @primitive
    def prefetch(self, tensor: Any, axis: Any) -> None:
        """During each step of a loop, fetch the part of a tensor that the next step reads."""
        node = getattr(tensor, "node", tensor)
        if node not in self.inputs:
            raise ScheduleError(f"{self.name} does not read {tensor}, so cannot prefetch it")
        self.prefetched.append((node, self.loop(axis)))

    @primitive
    def compute_at(self, consumer: Any, axis: Any) -> None:
        """Compute, inside a loop of another stage, just the part that one step of it needs."""
        host = self.schedule[consumer]
        self._require_intermediate("computed inside another stage")
        if host is self:
            raise ScheduleError(f"cannot compute {self.name} inside itself")
        self.attachment = (host, host.loop(axis))

    @primitive
    def inline(self) -> None:
        """Compute each element where it is read, and store none."""
        self._require_intermediate("inlined")
        if not self.definition.axes <= set(self.tensor.axes):
            raise ScheduleError(f"cannot inline {self.name} now: its reads refer to its loops")
        definition, tensor = self.definition, self.tensor
        for stage in self.schedule.stages:
            if not stage.inlined and tensor in stage.inputs:
                stage.change_expressions(
                    lambda expr: rewrite_loads(
                        expr,
                        lambda load: (
                            element(tensor.axes, definition, load.indices)
                            if load.source is tensor
                            else None
                        ),
                    )
                )
        self.inlined = True

    def _require_intermediate(self, what: str) -> None:
        if self.tensor in self.schedule.outputs:
            raise ScheduleError(f"{self.name} is an output, so it cannot be {what}")
