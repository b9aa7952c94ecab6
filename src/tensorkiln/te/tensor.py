"""Tensors as users hold them, and the calls that make them."""

from __future__ import annotations

import contextvars
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from tensorkiln.errors import ModelError, UnsupportedError, quoted
from tensorkiln.ir import dtypes, scalar
from tensorkiln.ir import expr as ir
from tensorkiln.ir import index as indices
from tensorkiln.ir import tensor as nodes
from tensorkiln.ir.expr import show_shape
from tensorkiln.ir.rewrite import positions
from tensorkiln.te.expr import Expr, Operand, Size, to_index, to_node, to_size

# The user's names for the graph node that is being expanded into tensors.
current_origins: contextvars.ContextVar[tuple[str, ...] | None] = contextvars.ContextVar(
    "current_origins", default=None
)


class Tensor:
    """A typed array of values. `A[i, j]` and `A(i, j)` read an element."""

    __slots__ = ("node",)
    __array_ufunc__ = None

    def __init__(self, node: nodes.Tensor) -> None:
        self.node = node

    @property
    def name(self) -> str:
        return self.node.name

    @property
    def dtype(self) -> str:
        return self.node.dtype

    @property
    def shape(self) -> tuple[Size, ...]:
        return tuple(map(to_size, self.node.shape))

    @property
    def ndim(self) -> int:
        return len(self.node.shape)

    def __getitem__(self, at: Operand | tuple[Operand, ...]) -> Expr:
        at = at if isinstance(at, tuple) else (at,)
        if len(at) != self.ndim:
            raise ModelError(f"{quoted(self.name)} has {self.ndim} axes but {len(at)} indices")
        what = f"an index of {quoted(self.name)}"
        return Expr(scalar.load(self.node, [to_index(position, what) for position in at]))

    def __call__(self, *at: Operand) -> Expr:
        return self[at]

    def __iter__(self) -> NoReturn:
        raise ModelError(f"cannot iterate over {quoted(self.name)}; index it inside te.compute")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tensor) and other.node is self.node

    def __hash__(self) -> int:
        return hash(self.node)

    def __repr__(self) -> str:
        return f"Tensor({self.name!r}, {self.dtype}{show_shape(self.node.shape)})"


def _shape(shape: Size | Sequence[Size], name: str) -> tuple[ir.Expr, ...]:
    listed = shape if isinstance(shape, (tuple, Sequence, np.ndarray)) else [shape]
    if len(listed) > nodes.MAX_RANK:
        raise UnsupportedError(
            f"{quoted(name)} has {len(listed)} axes; the limit is {nodes.MAX_RANK}"
        )
    what = f"a size of {quoted(name)}"
    sizes = tuple([to_index(size, what) for size in listed])
    for size in sizes:
        if size.high < 0:
            raise ModelError(f"{quoted(name)} has a negative size, {size}")
        if size.axes or size.reads:
            raise ModelError(f"{what} must be made of numbers and te.var: {size}")
    return sizes


def var(name: str, dtype: Any = "int64") -> Expr:
    """A number known only at run time: a size in a shape, or an input of a kernel."""
    dtype = dtypes.parse(dtype)
    return Expr(ir.Var(str(name), dtypes.INDEX if dtype == "int64" else dtype, False))


def placeholder(
    shape: Size | Sequence[Size], dtype: Any = "float32", name: str = "placeholder"
) -> Tensor:
    """A tensor that is given when the kernel is called."""
    return Tensor(nodes.Placeholder(name, dtypes.parse(dtype), _shape(shape, name)))


def constant(array: Any, name: str = "constant") -> Tensor:
    """A tensor whose values are known now. The array is copied."""
    dtype = dtypes.parse(np.asarray(array).dtype)
    return view_as_constant(np.array(array, dtype), name)


def view_as_constant(array: dtypes.Array, name: str) -> Tensor:
    """A constant over an array that nobody changes. A repeated axis is stored once."""
    repeated = [stride == 0 and size > 1 for stride, size in zip(array.strides, array.shape)]
    if array.size and any(repeated):
        core = view_as_constant(array[tuple(slice(1 if r else None) for r in repeated)], name)
        return compute(
            array.shape, lambda *at: core(*(0 if r else i for r, i in zip(repeated, at)))
        )
    return Tensor(nodes.Constant(name, dtypes.parse(array.dtype), _shape(array.shape, name), array))


def _axis_names(function: Callable[..., Any], rank: int, name: str) -> list[str]:
    code = getattr(function, "__code__", None)
    if code is None or inspect.ismethod(function):
        return [f"i{number}" for number in range(rank)]
    named = list(code.co_varnames[: code.co_argcount])
    required = len(named) - len(getattr(function, "__defaults__", None) or ())
    if rank < required or (rank > len(named) and not code.co_flags & inspect.CO_VARARGS):
        raise ModelError(f"{quoted(name)} has {rank} axes, but its function takes {len(named)}")
    return [*named, *(f"i{number}" for number in range(len(named), rank))][:rank]


def compute(
    shape: Size | Sequence[Size], function: Callable[..., Operand], name: str = "compute"
) -> Tensor:
    """The tensor whose element at each position is `function(*position)`."""
    sizes = _shape(shape, name)
    return _define(sizes, _axis_names(function, len(sizes), name), function, name, None)


def recurrence(
    shape: Size | Sequence[Size],
    function: Callable[..., Operand],
    dtype: Any = "float32",
    name: str = "recurrence",
) -> Tensor:
    """A tensor that reads its own other elements: `function(self, *position)`.

    The compiler finds an order in which each element comes after those that it reads.
    """
    sizes = _shape(shape, name)
    own = nodes.SelfReference(name, dtypes.parse(dtype), sizes)
    names = _axis_names(function, len(sizes) + 1, name)[1:]
    return _define(sizes, names, lambda *at: function(Tensor(own), *at), name, own)


def _define(
    sizes: tuple[ir.Expr, ...],
    names: Sequence[str],
    function: Callable[..., Operand],
    name: str,
    own: nodes.SelfReference | None,
) -> Tensor:
    axes = tuple(ir.Axis(label, size, ir.SPATIAL) for label, size in zip(names, sizes))
    body = to_node(function(*map(Expr, positions(axes))), own.dtype if own else None)
    if own and dtypes.is_float(body.dtype) and not dtypes.is_float(own.dtype):
        raise ModelError(
            f"{quoted(name)} is {own.dtype}, but its function gives {body.dtype}; use astype"
        )
    body = scalar.cast(body, own.dtype if own else dtypes.stored(body.dtype))
    for load in nodes.self_reads(body):
        if load.source is not own:
            raise ModelError(
                f"{quoted(name)} reads {quoted(load.source.name)} while that is being defined;"
                " a recurrence may read itself only in its own function"
            )
    if stray := ir.by_age(body.axes.difference(axes)):
        raise ModelError(
            f"{quoted(name)} uses axis {quoted(stray[0].name)}, which is not its own"
            " and which no reduction around it runs over; add it to `axis=`"
        )
    origins = current_origins.get()
    origins = (name,) if origins is None else origins
    return Tensor(nodes.Compute(name, body.dtype, sizes, axes, body, origins))


class ReduceAxis(Expr):
    """An axis for a reduction to run over. As a value, it starts at its lower end."""

    __slots__ = ("axis",)

    def __init__(self, axis: ir.Axis, start: ir.Expr) -> None:
        super().__init__(indices.add(start, *positions([axis])))
        self.axis = axis


def reduce_axis(extent: Size | tuple[Size, Size], name: str = "k") -> ReduceAxis:
    """An axis over `range(extent)`, or over `range(low, high)` for a pair."""
    ends = extent if isinstance(extent, tuple | list) else (0, extent)
    if len(ends) != 2:
        raise ModelError(f"axis {quoted(name)} needs an extent, or a pair (low, high)")
    low, high = (to_index(end, f"an end of axis {quoted(name)}") for end in ends)
    length = indices.maximum(indices.sub(high, low), 0)
    return ReduceAxis(ir.Axis(name, length, ir.REDUCED), low)
