"""Outlining: turns a microkernel into a routine that the kernels of a program share.

The products of a model differ in their sizes, strides and epilogues, but have few register tiles
between them. With all else as parameters, each tile is unrolled and compiled once.
"""

from __future__ import annotations

import dataclasses
import hashlib
from collections import defaultdict
from collections.abc import Hashable

from tensorkiln.ir import index, scalar
from tensorkiln.ir.dtypes import INDEX
from tensorkiln.ir.expr import Axis, Const, Expr, Load, Storage, Var, is_op, may_fail
from tensorkiln.ir.loops import (
    SERIAL,
    UNROLLED,
    VECTOR,
    Allocate,
    Block,
    Buffer,
    For,
    Function,
    If,
    Prefetch,
    Statement,
    Store,
    accesses,
    at,
    block,
    expressions,
    find,
)
from tensorkiln.ir.poly import Terms, accumulate, from_terms, terms_of
from tensorkiln.ir.rewrite import nodes, substitute, variables, with_children
from tensorkiln.lowering.kernel.passes import fits_on_stack

# Only a packed operand's rows lie as close as this. A larger stride is a parameter.
_PACKED_STRIDE = 64


@dataclasses.dataclass(frozen=True)
class RoutineCall:
    """Each of the routine's buffers starts at one of the `places`. Its loops are not unrolled yet.

    The routine's name is a digest of its text.
    """

    routine: Function
    places: tuple[Load, ...]
    scalars: tuple[Expr, ...]


class _CannotOutlineError(Exception):
    pass


def outline(body: Statement) -> RoutineCall | None:
    """A call that does what some loops do, if their indices are affine in the rolled ones."""
    outliner = _Outliner(body)
    try:
        body = outliner.statement(body)
    except _CannotOutlineError:
        return None
    buffers, places = tuple(outliner.places), tuple(outliner.places.values())
    routine = Function("", buffers, tuple(outliner.scalars), index.ZERO, body)
    text = repr((routine, [node.dtype for node in nodes(*expressions(body))]))
    name = f"microkernel_{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    scalars = tuple(outliner.scalars.values())
    return RoutineCall(dataclasses.replace(routine, name=name), places, scalars)


def _require(condition: object) -> None:
    if not condition:
        raise _CannotOutlineError


class _Outliner:
    """Names go by position and equal values are never merged, so that like loops come out equal."""

    def __init__(self, body: Statement) -> None:
        self.places: dict[Buffer, Load] = {}
        self.scalars: dict[Var, Expr] = {}
        self._written = set(accesses(body)[1])
        self._local: dict[Storage, Buffer] = {}
        self._axes: dict[Axis, Axis] = {}
        self._loops: dict[Axis, For] = {}
        self._done: dict[Expr, Expr] = {}
        # By its buffer and its offset less the constant: the first read of a place, in the routine.
        self._first_reads: dict[Hashable, tuple[Load, int]] = {}

    def statement(self, statement: Statement) -> Statement:
        match statement:
            case Block(statements):
                return block(map(self.statement, statements))
            case For(axis, extent, kind, body, index.ZERO) if kind in (SERIAL, UNROLLED, VECTOR):
                _require(self._axes.keys().isdisjoint(extent.axes))
                if axis not in self._axes:
                    size = self._parameter(extent) if kind == SERIAL else axis.extent
                    self._axes[axis] = Axis(f"j{len(self._axes)}", size, axis.kind)
                    self._loops[axis] = statement
                if kind == SERIAL:
                    _require(extent is self._loops[axis].extent)
                    extent = self._axes[axis].extent
                return For(self._axes[axis], extent, kind, self.statement(body))
            case If(condition, then, otherwise):
                return If(self._value(condition), self.statement(then), self.statement(otherwise))
            case Store(targets, values) if type(statement) is Store:
                return Store(tuple(map(self._value, targets)), tuple(map(self._value, values)))
            case Prefetch(Load() as element):
                return Prefetch(self._element(element, is_hint=True))
            case Allocate(buffer, body, None) if fits_on_stack(buffer):
                own = self._local[buffer] = dataclasses.replace(buffer, name=f"t{len(self._local)}")
                return Allocate(own, self.statement(body))
        raise _CannotOutlineError

    def _parameter(self, value: Expr) -> Var:
        _require(not value.reads)
        variable = Var(f"s{len(self.scalars)}", INDEX, False)
        self.scalars[variable] = value
        return variable

    def _is_closed(self, value: Expr) -> bool:
        """Whether it needs nothing from around the loops."""
        return value.axes <= self._axes.keys() and not value.reads and not variables(value)

    def _value(self, value: Expr) -> Expr:
        if value not in self._done:
            # A routine does not know its buffers' sizes, so it could lift no guard from a read.
            _require(not may_fail(value) and not is_op(value, "where"))
            _require(value.dtype == INDEX or not isinstance(value, Var))
            if self._is_closed(value):
                new = substitute(value, self._axes)
            elif isinstance(value, Load):
                new = self._element(value, is_hint=False)
            elif value.dtype == INDEX:
                base, rest = self._split(value, is_hint=False)
                new = index.add(self._parameter(base), rest)
            else:
                new = with_children(value, list(map(self._value, value.children)))
            self._done[value] = new
        return self._done[value]

    def _element(self, load: Load, is_hint: bool) -> Load:
        source, [offset] = load.source, load.indices
        assert isinstance(source, Buffer)
        if source in self._local:
            return at(self._local[source], self._value(offset))
        terms = terms_of(offset)
        constant, key = terms.pop((), 0), (source, from_terms(terms))
        if key not in self._first_reads:
            # A buffer that is written has no alias.
            is_written = source in self._written
            _require(not is_written or all(x.source is not source for x in self.places.values()))
            own = Buffer(f"b{len(self.places)}", source.dtype, index.ZERO, is_written)
            base, rest = self._split(offset, is_hint)
            self.places[own] = at(source, base)
            self._first_reads[key] = at(own, rest), constant
        first, start = self._first_reads[key]
        return Load(first.source, (index.add(first.indices[0], constant - start),))

    def _split(self, position: Expr, is_hint: bool) -> tuple[Expr, Expr]:
        """The part of an index that is the same throughout the loops, and the routine's rest."""
        _require(not position.reads)
        base: Terms = {}
        along: dict[Axis, Terms] = defaultdict(dict)
        for monomial, coefficient in terms_of(position).items():
            inner = [axis for axis in self._axes if any(axis in x.axes for x in monomial)]
            _require(len(inner) <= 1)
            accumulate(along[inner[0]] if inner else base, {monomial: coefficient})
        parts = [self._along(x, along[x], position, is_hint) for x in self._axes if x in along]
        return from_terms(base), index.add(*parts)

    def _along(self, axis: Axis, terms: Terms, position: Expr, is_hint: bool) -> Expr:
        """The terms of an index that vary with one loop."""
        own, loop, part = self._axes[axis], self._loops[axis], from_terms(terms)
        stride = index.stride(part, axis)
        is_near = isinstance(stride, Const) and abs(stride.value) <= _PACKED_STRIDE
        if loop.kind == UNROLLED and (is_near or (stride is None and self._is_closed(part))):
            return substitute(part, self._axes)
        if loop.kind == UNROLLED and (stride is None or position.lanes == 1):
            # Each row gets an offset, as if it were clamped, so that both share a routine.
            steps = [substitute(part, {axis: index.of(n)}) for n in range(axis.extent.high)]
            chosen: Expr = self._parameter(steps[0])
            for number, step in enumerate(steps[1:], 1):
                chosen = scalar.op("select", index.less(own, number), chosen, self._parameter(step))
            return chosen
        if stride is None:
            raise _CannotOutlineError
        is_outer = any(x.kind == SERIAL for x in find(loop.body, For))
        if isinstance(stride, Const) and not (is_hint or is_outer or loop.kind == UNROLLED):
            return index.mul(own, stride)
        return index.mul(own, self._parameter(stride))
