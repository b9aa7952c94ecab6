"""Turns "this point adds to the element that it read" into "this element sums these points".

The equations between a read's indices and an element's position are solved for as many axes as
they fix. What is left is summed over, with tests that each solved axis lies in its range.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence

from tensorkiln.ir import bounds, combiners, index, scalar
from tensorkiln.ir.dtypes import INDEX
from tensorkiln.ir.expr import MAX_SIZE, REDUCED, SPATIAL, Axis, Const, Expr, Reduce, is_box, is_op
from tensorkiln.ir.poly import from_terms, terms_of
from tensorkiln.ir.rewrite import nodes, positions, substitute, substitute_all
from tensorkiln.te.autodiff.backward import Use
from tensorkiln.te.autodiff.paths import guarded

# A shorter sum keeps its tests, since fixed ends let it run in vectors.
_SHORTEST_TRIMMED = 32


@dataclasses.dataclass(frozen=True)
class _RangeTest:
    """A test that an axis exists, and the factors that may not be evaluated without it."""

    test: Expr
    factors: frozenset[int]


@dataclasses.dataclass(frozen=True)
class Phases:
    """An axis split by a stride into `axes` for the period and the phase, indexed `at`.

    Only the phases that are `reached` by some read are stored.
    """

    axes: tuple[Axis, Axis]
    at: tuple[Expr, Expr]
    reached: Expr
    period: int


def _factors(value: Expr) -> list[Expr]:
    is_product = is_op(value, "mul") and all(child.reads for child in value.children)
    return list(value.children) if is_product else [value]


def _simple_tests(gap: Expr) -> Iterator[Expr]:
    """`gap >= 0`, as tests without a minimum or a maximum where that can be."""
    terms = terms_of(gap)
    for monomial, scale in terms.items():
        if len(monomial) == 1 and is_op(monomial[0], "min" if scale > 0 else "max"):
            rest = from_terms({m: c for m, c in terms.items() if m != monomial})
            for arm in monomial[0].children:
                yield from _simple_tests(index.add(rest, index.mul(arm, scale)))
            return
    yield index.nonnegative(gap)


class Solver:
    """Solves `indices == position` for the axes around one read; `total` sums over the rest.

    With `may_split`, an axis of the position may be replaced by two, which `splits` then gives.
    It `is_exact` unless an equation was left as a test, which makes the sum far longer.
    """

    def __init__(self, use: Use, position: Sequence[Expr], may_split: bool) -> None:
        self.is_exact, self._may_split = True, may_split
        self.splits: dict[Expr, Phases] = {}
        self._is_box = is_box(use.axes)
        self._unknowns: list[Axis] = []
        self._ragged: set[Axis] = set()
        self._ranges: list[_RangeTest] = []
        self._factors = _factors(use.flow.value)
        self._path = _without_implied(use)
        self._equations = list(zip(use.load.indices, position))
        renamed: dict[Axis, Expr] = {}
        for axis in use.axes:
            renamed[axis] = self._boxed(axis, substitute(axis.extent, renamed))
        self._replace(renamed)
        self._split_digits()
        while self._equations:
            self._equations.sort(key=lambda pair: -len(self._unknowns_in(pair[0])))
            self._solve(*self._equations.pop())

    def _unknowns_in(self, expr: Expr) -> list[Axis]:
        return [axis for axis in self._unknowns if axis in expr.axes]

    def _new(self, name: str, extent: Expr, before: Axis | None = None) -> Expr:
        axis = Axis(name, extent, REDUCED)
        if extent is not index.ONE:
            self._unknowns.insert(
                self._unknowns.index(before) if before else len(self._unknowns), axis
            )
        return positions([axis])[0]

    def _boxed(self, axis: Axis, extent: Expr) -> Expr:
        """An unknown for an axis. A ragged one gets a fixed upper bound, and a test of its end."""
        if not extent.axes and not extent.reads:
            return self._new(axis.name, extent)
        most = bounds.upper_bound(extent, extent.axes)
        is_usable = bounds.is_informative(most) and not most.reads
        new = self._new(axis.name, index.maximum(most, 0) if is_usable else index.of(MAX_SIZE))
        self._ragged.update(new.axes)
        if is_op(extent, "max") and index.ZERO in extent.children:
            [extent] = [child for child in extent.children if child is not index.ZERO]
        self._ranges.append(_RangeTest(index.less(new, extent), frozenset()))
        return new

    def _replace(self, values: Mapping[Axis, Expr]) -> None:
        self._factors = substitute_all(self._factors, values)
        self._path = substitute_all(self._path, values)
        self._ranges = [_RangeTest(substitute(x.test, values), x.factors) for x in self._ranges]
        self._equations = [
            (substitute(left, values), substitute(right, values)) for left, right in self._equations
        ]

    def _fix(self, axis: Axis, value: Expr, *more: Expr) -> None:
        """An unknown has this value, if that is in its range and some more tests hold."""
        users = frozenset(n for n, factor in enumerate(self._factors) if axis in factor.axes)
        tests = [*more, index.nonnegative(value)]
        if axis not in self._ragged:
            tests.append(index.less(value, axis.extent))
        # A test that reads at this axis comes after the tests of the axis.
        later = (n for n, x in enumerate(self._ranges) if axis in x.test.axes)
        place = next(later, len(self._ranges))
        self._ranges[place:place] = [_RangeTest(test, users) for test in tests]
        self._unknowns.remove(axis)
        self._replace({axis: value})

    def _split_digits(self) -> None:
        """An axis that indices take apart with `//` and `%` becomes two."""

        def splits_an_unknown(node: Expr) -> bool:
            if not is_op(node, "floordiv", "mod"):
                return False
            axis, base = node.children
            is_plain = not base.axes and not base.reads and base.low > 0
            return is_plain and axis in self._unknowns and axis not in self._ragged

        while found := list(filter(splits_an_unknown, nodes(*(x for x, _ in self._equations)))):
            axis, base = found[0].children
            assert isinstance(axis, Axis)
            high = self._new(axis.name, index.ceildiv(axis.extent, base), axis)
            self._fix(axis, index.add(index.mul(high, base), self._new(axis.name, base, axis)))

    def _solve(self, left: Expr, right: Expr) -> None:
        steps = {axis: index.stride(left, axis) for axis in self._unknowns_in(left)}
        plain = {a: s for a, s in steps.items() if s is not None and not s.axes and not s.reads}
        units = [axis for axis, step in plain.items() if index.constant(step) in (1, -1)]
        if ragged := [axis for axis in units if axis in self._ragged]:
            self._pivot(ragged[-1], left, right)
        elif not (steps and plain == steps and self._solve_affine(left, right, plain, units)):
            self.is_exact = self.is_exact and not steps
            self._ranges.append(_RangeTest(index.equal(left, right), frozenset()))

    def _pivot(self, axis: Axis, left: Expr, right: Expr) -> None:
        step = index.stride(left, axis)
        assert step is not None
        gap = index.sub(right, index.sub(left, index.mul(axis, step)))
        self._fix(axis, index.floordiv(gap, step), index.equal(index.mod(gap, step), 0))

    def _solve_affine(
        self, left: Expr, right: Expr, steps: dict[Axis, Expr], units: Sequence[Axis]
    ) -> bool:
        rest = substitute(left, dict.fromkeys(steps, index.ZERO))
        main = max(steps, key=lambda axis: bounds.estimate(axis.extent))
        fixed = {axis: step.low for axis, step in steps.items() if isinstance(step, Const)}
        if len(fixed) == len(steps) and fixed[main] > 1 and isinstance(rest, Const):
            right = self._by_phases(right, rest.low, fixed, main)
        for digit in (axis for axis in units if steps[axis] is index.ONE and len(steps) > 1):
            others = index.sub(left, index.add(rest, digit))
            if index.divides(digit.extent, others):
                base, number = index.maximum(digit.extent, 1), index.sub(right, rest)
                quotient = index.floordiv(others, digit.extent)
                self._equations.append((quotient, index.floordiv(number, base)))
                self._fix(digit, index.mod(number, base))
                return True
        if main not in fixed or (main not in units and len(fixed) < len(steps)):
            return False
        period = abs(fixed[main])
        taps = [axis for axis, step in fixed.items() if step % period]
        if taps:
            left = self._step_by_periods(taps[-1], fixed[taps[-1]], main, period, left, right)
        self._pivot(main, left, right)
        return True

    def _by_phases(self, right: Expr, start: int, steps: Mapping[Axis, int], main: Axis) -> Expr:
        """A position as whole strides and a phase, over only the phases that a read can have."""
        if not self._may_split or not isinstance(right, Axis) or right.kind != SPATIAL:
            return right
        if any(right in x.axes for x in self._everything()):
            return right
        period, common = steps[main], math.gcd(*steps.values())
        count, shift = period // common, -start % period
        if all(step > 0 for step in steps.values()):
            reach = sum(step * axis.high for axis, step in steps.items() if axis is not main)
            count = min(count, reach // common + 1)
        high = Axis(right.name, index.ceildiv(index.add(right.extent, shift), period), SPATIAL)
        low = Axis(f"{right.name}_phase", index.of(count), SPATIAL)
        whole, phase = index.unflatten(index.add(right, shift), [high.extent, index.of(period)])
        number = index.floordiv(phase, common)
        reached = [index.equal(index.mod(phase, common), 0), index.less(number, count)]
        self.splits[right] = Phases((high, low), (whole, number), scalar.all_of(reached), period)
        strides, rest = positions([high, low])
        return index.add(index.mul(strides, period), index.mul(rest, common), -shift)

    def _everything(self) -> list[Expr]:
        sides = (side for pair in self._equations for side in pair)
        return [*self._factors, *self._path, *(x.test for x in self._ranges), *sides]

    def _step_by_periods(
        self, tap: Axis, step: int, main: Axis, period: int, left: Expr, right: Expr
    ) -> Expr:
        """Restrict a strided window to the taps that reach the element: every n-th one."""
        common = math.gcd(step, period)
        every = period // common
        gap = index.sub(right, substitute(left, {tap: index.ZERO, main: index.ZERO}))
        first = index.mod(
            index.mul(index.floordiv(gap, common), pow(step // common, -1, every)), every
        )
        left_over = index.maximum(index.sub(tap.extent, first.low), 0)
        count = self._new(tap.name, index.ceildiv(left_over, every), tap)
        self._ragged.update(count.axes if tap in self._ragged else ())
        value = index.add(first, index.mul(count, every))
        self._fix(tap, value)
        return substitute(left, {tap: value})

    def total(self) -> Expr:
        """The sum at the position."""
        ranges = [x for x in self._ranges if x.test is not index.TRUE]
        path = [test for test in self._path if test is not index.TRUE]
        if any(x.test is index.FALSE for x in ranges) or any(
            x.extent is index.ZERO for x in self._unknowns
        ):
            return scalar.const(0, self._factors[0].dtype)
        is_product = len(self._factors) == 2 and self._is_box and not path and self._unknowns
        if is_product and all(x.factors and not x.test.reads for x in ranges):
            # Each operand is padded with zeros, so that the sum is a contraction again.
            a, b = (
                guarded([x.test for x in ranges if number in x.factors], factor)
                for number, factor in enumerate(self._factors)
            )
            return _summed(scalar.op("mul", a, b), self._unknowns)
        tests = [
            part
            for x in ranges
            for part in (
                _simple_tests(*x.test.children) if is_op(x.test, "nonnegative") else [x.test]
            )
        ]
        tests += [part for test in path if not test.reads for part in scalar.conjuncts(test)]
        product = scalar.reduce("mul", self._factors)
        return _nested_sums(guarded([x for x in path if x.reads], product), self._unknowns, tests)


def _without_implied(use: Use) -> list[Expr]:
    """The path, less the tests that only keep the read in its tensor, as a position is anyway."""
    flow, shape = use.flow, getattr(use.load.source, "shape", ())
    implied = {index.nonnegative(i) for i in use.load.indices}
    implied.update(map(index.less, use.load.indices, shape))
    if any(test.reads for test in flow.path[flow.needed :]):
        return list(flow.path)
    spare = (part for test in flow.path[flow.needed :] for part in scalar.conjuncts(test))
    return [*flow.path[: flow.needed], *(part for part in spare if part not in implied)]


def _summed(value: Expr, axes: Sequence[Axis]) -> Expr:
    return Reduce(combiners.plain("sum", value.dtype), (value,), tuple(axes), 0) if axes else value


def _nested_sums(value: Expr, axes: Sequence[Axis], tests: Sequence[Expr]) -> Expr:
    """Each test stands just inside its innermost axis, or trims that axis's ends."""
    pending: list[Axis] = []
    for axis in reversed(axes):
        own, tests = [x for x in tests if axis in x.axes], [x for x in tests if axis not in x.axes]
        low, high, kept = index.of(0), axis.extent, []
        for test in own:
            is_bound = is_op(test, "nonnegative") and axis.extent.high > _SHORTEST_TRIMMED
            step = index.stride(test.children[0], axis) if is_bound else None
            if not isinstance(step, Const) or step.dtype != INDEX:
                kept.append(test)
                continue
            rest = substitute(test.children[0], {axis: index.ZERO})
            if step.low > 0:
                low = index.maximum(low, index.ceildiv(index.mul(rest, -1), step))
            else:
                high = index.minimum(high, index.add(index.floordiv(rest, -step.low), 1))
        if own:
            value, pending = guarded(kept, _summed(value, pending)), []
        if len(kept) < len(own):
            trimmed = Axis(axis.name, index.maximum(index.sub(high, low), 0), REDUCED)
            value = _summed(substitute(value, {axis: index.add(low, trimmed)}), [trimmed])
        else:
            pending.insert(0, axis)
    return guarded(tests, _summed(value, pending))
