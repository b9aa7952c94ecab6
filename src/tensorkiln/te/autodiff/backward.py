"""Carries a cotangent back through one expression, to the reads in it."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from tensorkiln.errors import UnsupportedError, quoted
from tensorkiln.ir import combiners, dtypes, index, scalar
from tensorkiln.ir.expr import (
    Axis,
    Check,
    Expr,
    Load,
    Op,
    Reduce,
    ScalarCall,
    is_box,
    is_op,
)
from tensorkiln.ir.node import post_order
from tensorkiln.ir.rewrite import rebind, substitute, tensor_over
from tensorkiln.ir.tensor import Compute, is_recurrent, loads
from tensorkiln.te.autodiff.derivatives import cotangents
from tensorkiln.te.autodiff.paths import Path, branches, either, guarded, shared_start
from tensorkiln.te.expr import Expr as Value
from tensorkiln.te.functions import select


@dataclasses.dataclass(frozen=True)
class Flow:
    """A cotangent that is zero off its `path`. Evaluating it needs the first `needed` tests."""

    value: Expr
    path: Path = ()
    needed: int = 0


@dataclasses.dataclass(frozen=True)
class Use:
    """What flows back to a read, at every point of the axes around it."""

    load: Load
    axes: tuple[Axis, ...]
    flow: Flow


def named_tensor(axes: Sequence[Axis], body: Expr, name: str) -> Compute:
    """A tensor that is its own origin, like those that the user defines."""
    return tensor_over(axes, body, name, (name,))


def _renamed(node: Reduce) -> Reduce:
    [renamed] = rebind([node], node.over)
    assert isinstance(renamed, Reduce)
    return renamed


def _merged(flows: Sequence[Flow]) -> Flow:
    if len(flows) == 1:
        return flows[0]
    paths = [flow.path for flow in flows]
    shared, path = len(shared_start(paths)), either(paths)
    terms = (guarded(flow.path[shared:], flow.value) for flow in flows)
    return Flow(scalar.reduce("add", terms), path, len(path))


class Backward:
    """The backward pass through the body of the tensor called `name`.

    `varies` says whether a read depends on a tensor whose gradient is wanted.
    """

    def __init__(self, name: str, varies: Callable[[Load], bool]) -> None:
        self._name, self._varies_load = name, varies
        self._varying: dict[Expr, bool] = {}
        # Reductions that got tensors of their own, each after those that it reads.
        self.hoisted: list[Compute] = []

    def varies(self, expr: Expr) -> bool:
        known = self._varying
        for node in post_order([expr], lambda x: () if x in known else x.children):
            if node not in known:
                is_source = isinstance(node, Load) and (
                    self.varies(node.source.body)
                    if isinstance(node.source, Compute) and node.source in self.hoisted
                    else self._varies_load(node)
                )
                known[node] = is_source or any(known[child] for child in node.children)
        return known[expr]

    def _store(self, value: Expr, axes: Sequence[Axis], path: Path) -> Expr:
        """A read of a new tensor that holds a value, or the value itself if no tensor can."""
        body = guarded(path, value)
        used = [axis for axis in axes if axis in body.axes]
        if not is_box(used) or is_recurrent(body):
            return value
        self.hoisted.append(named_tensor(used, body, f"{self._name}_part"))
        return Load(self.hoisted[-1], tuple(used))

    def split(
        self, body: Expr, axes: tuple[Axis, ...], path: Path = (), is_top: bool = True
    ) -> Expr:
        """Give the reductions in a body tensors, so that no derivative computes one again."""
        reaching: dict[Expr, list[Path]] = defaultdict(list, {body: [path]})
        replaced: dict[Expr, Expr] = {}
        order = post_order([body], lambda x: () if isinstance(x, Reduce) else x.children)
        for node in reversed(order):
            if not node.reads or node not in reaching:
                continue
            here = either(reaching[node])
            if not isinstance(node, Reduce):
                for child, more in branches(node):
                    reaching[child].append(here + more)
                continue
            values = tuple(self.split(x, axes + node.over, here, False) for x in node.values)
            whole = Reduce(node.combiner, values, node.over, node.pick)
            replaced[node] = whole if is_top and node is body else self._store(whole, axes, here)
        return substitute(body, replaced) if replaced else body

    def uses(self, body: Expr, axes: tuple[Axis, ...], flow: Flow) -> Iterator[Use]:
        flows: dict[Expr, list[Flow]] = defaultdict(list, {body: [flow]})
        order = post_order([body], lambda x: () if isinstance(x, Reduce | Load) else x.children)
        for node in reversed(order):
            if node not in flows or not dtypes.is_float(node.dtype) or not self.varies(node):
                continue
            flow = _merged(flows[node])
            if isinstance(node, Load):
                yield Use(node, axes, flow)
            elif isinstance(node, Reduce):
                # The cotangent may hold this very reduction, whose axes must stay its own.
                own = _renamed(node)
                yield from self.uses(own.values[0], axes + own.over, self._term(own, axes, flow))
            elif is_op(node, "where", "select") or isinstance(node, Check):
                for child, more in branches(node):
                    flows[child].append(dataclasses.replace(flow, path=flow.path + more))
            else:
                for child, value in self._operands(node, flow.value):
                    needed = flow.needed if value is flow.value else len(flow.path)
                    flows[child].append(Flow(value, flow.path, needed))

    def _operands(self, node: Expr, value: Expr) -> list[tuple[Expr, Expr]]:
        if is_op(node, "cast"):
            [source] = node.children
            if dtypes.is_integer(source.dtype):
                raise self._refusal(
                    f"an integer, which it gets from {self._sources(source)}; keep the value a"
                    " float, as te.floor does"
                )
            if not dtypes.is_float(source.dtype):
                return []
            return [(source, scalar.cast(value, dtypes.computed(source.dtype)))]
        found = cotangents(node, value) if isinstance(node, Op) else None
        if found is None:
            what = (
                f"the C function {quoted(node.function)}" if isinstance(node, ScalarCall) else node
            )
            raise self._refusal(f"{what}; write that step as a tensor expression")
        return found

    def _sources(self, expr: Expr) -> str:
        names = (quoted(load.source.name) for load in loads(expr) if self.varies(load))
        return ", ".join(dict.fromkeys(names))

    def _refusal(self, reason: str) -> UnsupportedError:
        return UnsupportedError(f"{quoted(self._name)} has no gradient through {reason}")

    def _term(self, node: Reduce, axes: tuple[Axis, ...], flow: Flow) -> Flow:
        """What flows to each of the values that a reduction combines."""
        name, [value, *_], path = node.combiner.name, node.values, flow.path

        def reduced(combiner: str, *values: Expr) -> Value:
            make = combiners.locating if len(values) > 1 else combiners.plain
            whole = Reduce(make(combiner, values[0].dtype), values, node.over, len(values) - 1)
            return Value(self._store(_renamed(whole), axes, path))

        if name == "sum":
            return flow
        if name in ("max", "min"):
            # By position, as the value might be rounded another way when it is computed again.
            place = index.flatten(node.over, [axis.extent for axis in node.over])
            winner = reduced(f"arg{name}", value, scalar.cast(place, "int64"))
            return dataclasses.replace(flow, path=(*path, (winner == Value(place)).node))
        if name != "prod":
            raise self._refusal(f"a reduction by {quoted(name)}")
        x = Value(value)
        zeros = reduced("sum", (x == 0).astype("int64").node)
        rest = reduced("prod", select(x == 0, 1.0, x).node)
        others = select(zeros == 0, rest / x, select((zeros == 1) & (x == 0), rest, 0.0))
        return Flow((Value(flow.value) * others).node, path, len(path))
