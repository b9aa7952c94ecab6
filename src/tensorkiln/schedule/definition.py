"""What a stage computes, and how its current loops derive from the axes of its tensor."""

from collections.abc import Callable

from tensorkiln.errors import quoted
from tensorkiln.ir import relations
from tensorkiln.ir.expr import REDUCED, Axis, Expr, Reduce, Var
from tensorkiln.ir.rewrite import main_reduction, positions, substitute
from tensorkiln.ir.tensor import Compute, Tensor, tensors_read


class StageDefinition:
    """An element of `tensor` is `body`: the epilogue of the `reduction`, if there is one.

    In the body, the variable `result` stands for the reduction's value. `key` is the tensor by
    which a user finds the stage. It differs from `tensor` for the packed copy of a constant.
    """

    def __init__(self, tensor: Compute, key: Tensor) -> None:
        self.tensor, self.key = tensor, key
        self.loops = list(tensor.axes)
        self.relations: list[relations.Relation] = []
        self.reduction: Reduce | None = None
        self.result = Var("%result", tensor.dtype, False)
        self.body = tensor.body
        self._adopt_reduction()

    def _adopt_reduction(self) -> None:
        """Give the body's main reduction loops of its own, unless the stage has a reduction."""
        if self.reduction is None and (found := main_reduction(self.body)) is not None:
            self.reduction, self.result = found, Var("%result", found.dtype, False)
            self.body = substitute(self.body, {found: self.result})
            self.loops += found.over

    @property
    def name(self) -> str:
        return quoted(self.key.name)

    @property
    def axes(self) -> list[Axis]:
        """The current loops, outermost first."""
        return list(self.loops)

    @property
    def roots(self) -> list[Axis]:
        """The loops before any primitive: spatial, then reduced."""
        return [*self.tensor.axes, *(self.reduction.over if self.reduction else ())]

    @property
    def spatial_loops(self) -> list[Axis]:
        return [loop for loop in self.loops if loop.kind != REDUCED]

    @property
    def reduced_loops(self) -> list[Axis]:
        return [loop for loop in self.loops if loop.kind == REDUCED]

    @property
    def has_mixed_loops(self) -> bool:
        """Whether a loop is fused or skewed from both a spatial and a reduced axis."""
        return any(r.made[0].kind != axis.kind for r in self.relations for axis in r.replaced)

    @property
    def definition(self) -> Expr:
        """An element, with the reduction in its place. It may refer to derived axes."""
        return substitute(self.body, {self.result: self.reduction}) if self.reduction else self.body

    @property
    def plain_definition(self) -> Expr:
        """An element, in terms of the tensor's own axes."""
        derived = {
            axis: value for axis, value in self.coordinates().items() if axis not in self.roots
        }
        return substitute(self.definition, derived)

    @property
    def extents(self) -> dict[Axis, Expr]:
        """The extent of every axis, when the whole tensor is computed."""
        return relations.derive_extents(self.relations, {axis: axis.extent for axis in self.roots})

    def coordinates(self) -> dict[Axis, Expr]:
        """Every axis in terms of the roots."""
        roots = dict(zip(self.roots, positions(self.roots)))
        return relations.derive_coordinates(self.relations, self.extents, roots)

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

    def lineage(self, axis: Axis) -> list[relations.Relation]:
        """The relations that an axis derives by, the last first."""
        wanted, found = {axis}, []
        for relation in reversed(self.relations):
            if not wanted.isdisjoint(relation.made):
                wanted.update(relation.replaced, relation.kept)
                found.append(relation)
        return found
