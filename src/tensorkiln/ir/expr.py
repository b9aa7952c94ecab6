"""Expression nodes. Build them through `index` and `scalar`, which simplify as they go."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

from tensorkiln.ir import dtypes
from tensorkiln.ir.dtypes import INDEX
from tensorkiln.ir.node import Interning, Node, next_serial
from tensorkiln.ir.primitives import DIVISIONS

if TYPE_CHECKING:
    from tensorkiln.ir.tensor import Storage

MAX_SIZE = 2**48

SPATIAL, REDUCED, LANE = "spatial", "reduced", "lane"

_NOTHING: frozenset[Any] = frozenset()


class Expr(Node, metaclass=Interning):
    """A value. Facts that every pass needs are worked out once, from the children's."""

    if TYPE_CHECKING:

        @property
        def dtype(self) -> str: ...
        @property
        def children(self) -> tuple[Expr, ...]: ...
        @property
        def axes(self) -> frozenset[Axis]:
            """The axes that the value depends on."""

        @property
        def lanes(self) -> int:
            """The vector width, or 1."""

        @property
        def reads(self) -> bool:
            """Whether it touches memory or may fail."""

        @property
        def low(self) -> int:
            """A constant lower bound, for integers."""

        @property
        def high(self) -> int: ...
        @property
        def digest(self) -> int:
            """A hash of the structure that is the same in every process."""

        @property
        def serial(self) -> int: ...

    @classmethod
    def intern_key(cls, *fields: Any) -> Hashable:
        return (cls, *fields)

    def _derive(
        self,
        dtype: str,
        children: tuple[Expr, ...],
        label: Hashable,
        bounds: tuple[int, int] | None = None,
    ) -> None:
        axes, lanes, reads = _NOTHING, 1, False
        for child in children:
            if not child.axes <= axes:
                axes = axes | child.axes if axes else child.axes
            lanes = max(lanes, child.lanes)
            reads = reads or child.reads
        if bounds is None:
            bounds = (0, 0) if dtypes.is_float(dtype) else dtypes.integer_range(dtype)
        if isinstance(label, str):
            label = zlib.crc32(label.encode(errors="replace"))
        self.__dict__.update(
            dtype=dtype,
            children=children,
            axes=axes,
            lanes=lanes,
            reads=reads,
            low=bounds[0],
            high=bounds[1],
            digest=hash((label, *[child.digest for child in children])),
            serial=next_serial(),
        )

    def __repr__(self) -> str:
        from tensorkiln.ir.printer import show

        return show(self)


class Const(Expr):
    """A literal, interned by type and bits."""

    value: Any
    type: str

    @classmethod
    def intern_key(cls, *fields: Any) -> Hashable:
        value, dtype = fields
        return (struct.pack("d", value) if isinstance(value, float) else value, dtype)

    def __post_init__(self) -> None:
        if isinstance(self.value, float):
            self._derive(self.type, (), self.value.hex())
        else:
            self._derive(self.type, (), self.value, (int(self.value), int(self.value)))


class Var(Expr):
    """A number given at run time. It is its name. A size is known not to be negative."""

    name: str
    type: str
    is_size: bool

    def __post_init__(self) -> None:
        self._derive(self.type, (), self.name, (0, MAX_SIZE) if self.is_size else None)


# How many threads a run may use.
THREADS = Var("%threads", INDEX, True)
# What a run's random numbers follow from.
SEED = Var("%seed", "uint64", False)


def late_variable(number: int, dtype: str, is_size: bool) -> Var:
    """One that data decides, not the shapes of the inputs."""
    return Var(f"#{number}", dtype, is_size)


def is_late(variable: Var) -> bool:
    return variable.name.startswith("#") and variable.name[1:].isdecimal()


class Axis(Expr):
    """A position from 0 up to its extent. Two axes are never the same."""

    name: str
    extent: Expr
    kind: str

    @classmethod
    def intern_key(cls, *fields: Any) -> Hashable:
        return None

    def __post_init__(self) -> None:
        self._derive(INDEX, (), self.name, (0, max(self.extent.high - 1, 0)))
        self.__dict__["axes"] = frozenset([self])
        if self.kind == LANE:
            self.__dict__["lanes"] = self.extent.high


Monomial = tuple[Expr, ...]


class Poly(Expr):
    """An index: a constant plus multiples of products of other indices, in canonical order."""

    terms: tuple[tuple[Monomial, int], ...]
    offset: int

    def __post_init__(self) -> None:
        low = high = self.offset
        for factors, coefficient in self.terms:
            least = most = coefficient
            for f in factors:
                ends = (least * f.low, least * f.high, most * f.low, most * f.high)
                least, most = min(ends), max(ends)
            low, high = low + least, high + most
        children = tuple(factor for factors, _ in self.terms for factor in factors)
        label = (self.offset, *[coefficient for _, coefficient in self.terms])
        self._derive(INDEX, children, label, (low, high))


class Op(Expr):
    """A primitive operation; `primitives` lists them."""

    name: str
    args: tuple[Expr, ...]
    type: str

    def __post_init__(self) -> None:
        bounds = _index_bounds(self.name, self.args) if self.type == INDEX else None
        self._derive(self.type, self.args, self.name, bounds)
        if self.may_divide_by_zero:
            self.__dict__["reads"] = True

    @property
    def may_divide_by_zero(self) -> bool:
        """Only for data: the division of an index is total."""
        if self.name not in DIVISIONS or self.type == INDEX or dtypes.is_float(self.type):
            return False
        return self.args[1].low <= 0 <= self.args[1].high


def _index_bounds(name: str, args: tuple[Expr, ...]) -> tuple[int, int] | None:
    a, b = args[0], args[-1]
    if name == "min":
        return min(a.low, b.low), min(a.high, b.high)
    if name == "max":
        return max(a.low, b.low), max(a.high, b.high)
    if name in ("select", "where"):
        return min(args[1].low, b.low), max(args[1].high, b.high)
    if name == "floordiv" and b.low >= 0:
        ends = [x // max(y, 1) for x in (a.low, a.high) for y in (b.low, b.high)]
        return min(ends), max(ends)
    if name == "mod" and b.low >= 0:
        return 0, max(min(b.high - 1, a.high) if a.low >= 0 else b.high - 1, 0)
    if name == "cast" and a.dtype != "uint64" and not dtypes.is_float(a.dtype):
        return a.low, a.high
    return None


class Load(Expr):
    """An element of a tensor, or of a flat buffer."""

    source: Storage
    indices: tuple[Expr, ...]

    def __post_init__(self) -> None:
        self._derive(self.source.dtype, self.indices, self.source.name)
        self.__dict__["reads"] = True


class Check(Expr):
    """`value`, once `condition` is found true; otherwise the run stops with an error.

    `message` holds `{0}`, `{1}`, ... where the values of `details` go.
    """

    condition: Expr
    value: Expr
    message: str
    details: tuple[Expr, ...]

    def __post_init__(self) -> None:
        self._derive(self.value.dtype, (self.condition, self.value, *self.details), "check")
        self.__dict__["reads"] = True


class ScalarCall(Expr):
    """What a pure C function returns. Like a read, it happens only where it is wanted."""

    function: str
    args: tuple[Expr, ...]
    type: str

    def __post_init__(self) -> None:
        self._derive(self.type, self.args, self.function)
        self.__dict__["reads"] = True


class Combiner(Node):
    """How to merge two tuples of partial results. It must be associative and commutative."""

    name: str
    left: tuple[Var, ...]
    right: tuple[Var, ...]
    results: tuple[Expr, ...]
    identities: tuple[Expr, ...]


class Reduce(Expr):
    """Accumulator number `pick`, after combining `values` at every point of `over`."""

    combiner: Combiner
    values: tuple[Expr, ...]
    over: tuple[Axis, ...]
    pick: int

    def __post_init__(self) -> None:
        children = (*self.values, *[axis.extent for axis in self.over])
        self._derive(self.combiner.results[self.pick].dtype, children, self.combiner.name)
        self.__dict__.update(axes=self.axes.difference(self.over), reads=True)


def is_op(expr: Expr, *names: str) -> bool:
    return isinstance(expr, Op) and expr.name in names


def may_fail(node: Expr) -> bool:
    """Whether evaluating a node where it is not wanted could stop the run, or take long."""
    if isinstance(node, Op):
        return node.may_divide_by_zero
    return isinstance(node, Check | Reduce | ScalarCall)


def by_age(axes: frozenset[Axis] | set[Axis]) -> list[Axis]:
    """A set of axes in an order that does not depend on hashing."""
    return sorted(axes, key=lambda axis: axis.serial)
