"""Makes a user's expressions safe to run: every read is proved, guarded or checked.

Operators state their own conditions, so only hand-written kernels pass through here.
"""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.errors import ModelError, literal, quoted
from tensorkiln.ir import bounds, index, scalar
from tensorkiln.ir.dtypes import INDEX
from tensorkiln.ir.expr import Check, Expr, Load, by_age, is_op
from tensorkiln.ir.guard import Guard
from tensorkiln.ir.poly import terms_of
from tensorkiln.ir.rewrite import map_tensors, with_body, with_children
from tensorkiln.ir.tensor import Compute, Tensor


def make_safe(outputs: Sequence[Tensor]) -> tuple[dict[Tensor, Tensor], list[Guard]]:
    """What each tensor becomes, and the conditions on sizes that the reads need."""
    guards: list[Guard] = []

    def secure(tensor: Tensor) -> Tensor:
        for axis, size in enumerate(tensor.shape):
            message = f"axis {axis} of {literal(quoted(tensor.name))} would have size {{0}}"
            guards.append(Guard(index.nonnegative(size), message, (size,), index.FALSE))
            _Securing(tensor, guards).visit(size, None)
        if not isinstance(tensor, Compute):
            return tensor
        body = _Securing(tensor, guards).visit(tensor.body, None)
        return tensor if body is tensor.body else with_body(tensor, body)

    return map_tensors(outputs, secure), guards


def _facts(condition: Expr, holds: bool) -> list[Expr]:
    """Indices that are not negative wherever a condition holds, or wherever it does not."""
    found, pending = [], [(condition, holds)]
    while pending:
        part, holds = pending.pop()
        if is_op(part, "not"):
            pending.append((part.children[0], not holds))
        elif is_op(part, "and" if holds else "or"):
            pending += [(child, holds) for child in part.children]
        elif is_op(part, "nonnegative"):
            found.append(part.children[0] if holds else index.sub(-1, part.children[0]))
        elif is_op(part, "eq") and part.children[0].dtype == INDEX:
            gaps = [index.sub(*part.children), index.sub(*reversed(part.children))]
            found += gaps if holds else [index.sub(g, 1) for g in gaps if bounds.is_nonnegative(g)]
    return found


class _Securing:
    def __init__(self, tensor: Tensor, guards: list[Guard]) -> None:
        self.tensor, self.guards = tensor, guards
        self.done: dict[tuple[Expr, ...] | None, dict[Expr, Expr]] = {}

    def visit(self, expr: Expr, facts: tuple[Expr, ...] | None) -> Expr:
        """`facts` is None where nothing guards the expression."""
        done = self.done.setdefault(facts, {})
        pending = [expr]
        while pending:
            node = pending[-1]
            is_branch = is_op(node, "where") or isinstance(node, Check)
            certain = node.children[:1] if is_branch else node.children
            if node in done:
                pending.pop()
            elif waiting := [child for child in certain if child not in done]:
                pending += waiting
            else:
                children = [done[child] for child in certain]
                for holds, arm in zip((True, False), node.children[1:3] if is_branch else ()):
                    children.append(self.visit(arm, (*(facts or ()), *_facts(certain[0], holds))))
                children += node.children[len(children) :]
                same = all(new is old for new, old in zip(children, node.children))
                done[node] = self._secured(
                    node if same else with_children(node, children), node, facts
                )
        return done[expr]

    def _secured(self, node: Expr, original: Expr, facts: tuple[Expr, ...] | None) -> Expr:
        reader = literal(quoted(self.tensor.name))
        if is_op(original, "floordiv", "mod") and original.dtype == INDEX:
            divisor = original.children[1]
            nonzero = scalar.op("ne", divisor, index.ZERO)
            message = f"{reader} divides an integer by zero"
            if facts is None and not divisor.axes and not divisor.reads:
                self._guard(nonzero, original, message, ())
                return node
            return (
                node
                if _is_proved(index.sub(divisor, 1), facts)
                else scalar.check(nonzero, node, message)
            )
        if not isinstance(node, Load) or not isinstance(original, Load):
            return node
        assert isinstance(node.source, Tensor)
        read, source = node, literal(quoted(node.source.name))
        result: Expr = node
        for axis, size in enumerate(node.source.shape):
            position = original.indices[axis]
            message = f"{reader} reads {source} at index {{0}} on axis {axis}, which has size {{1}}"
            for slack, end in (
                (position, bounds.lower_bound),
                (index.sub(index.sub(size, 1), position), bounds.upper_bound),
            ):
                if _is_proved(slack, facts):
                    continue
                if facts is None and _reaches_its_bounds(position) and _is_box(original):
                    worst = bounds.lower_bound(slack, slack.axes)
                    self._guard(
                        index.nonnegative(worst),
                        original,
                        message,
                        (end(position, position.axes), size),
                    )
                else:
                    inside = scalar.all_of(
                        [
                            index.nonnegative(read.indices[axis]),
                            index.less(read.indices[axis], size),
                        ]
                    )
                    result = scalar.check(inside, result, message, (read.indices[axis], size))
                    break
        return result

    def _guard(self, condition: Expr, about: Expr, message: str, details: tuple[Expr, ...]) -> None:
        """Require a condition on sizes, unless the loops around an expression are empty."""
        for axis in by_age(about.axes):
            if not axis.extent.axes and not axis.extent.reads:
                condition = scalar.op("or", condition, index.less(axis.extent, 1))
        if condition is index.FALSE:
            raise ModelError(
                f"{message.format(*details)}; guard it with te.where, or fix the shapes"
            )
        self.guards.append(Guard(condition, message, details, index.FALSE))


def _is_proved(slack: Expr, facts: tuple[Expr, ...] | None) -> bool:
    if bounds.is_nonnegative(slack):
        return True
    # A condition is stored divided by its common factor, so multiples of it are tried too.
    for fact in facts or ():
        scales = {1}
        for axis in by_age(slack.axes & fact.axes):
            steps = [index.stride(expr, axis) for expr in (slack, fact)]
            a, b = (step and index.constant(step) for step in steps)
            if a and b and a % b == 0 and a // b > 0:
                scales.add(a // b)
        if any(bounds.is_nonnegative(index.sub(slack, index.mul(fact, n))) for n in scales):
            return True
    return False


def _is_box(load: Load) -> bool:
    return not any(axis.extent.axes or axis.extent.reads for axis in load.axes)


def _reaches_its_bounds(position: Expr) -> bool:
    """Whether interval arithmetic is exact for an index."""
    steps = [index.stride(position, axis) for axis in position.axes]
    return (
        not position.reads
        and all(
            step is not None and not step.axes and (step.low >= 0 or step.high <= 0)
            for step in steps
        )
        and not any(
            factor.low < 0
            for monomial in terms_of(position)
            for factor in monomial
            if len(monomial) > 1
        )
    )
