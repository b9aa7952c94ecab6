"""Cuts the stages into kernels, finding the equal ones before any is scheduled."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import json
from collections.abc import Hashable, Mapping, Sequence

from tensorkiln.ir import index
from tensorkiln.ir.expr import (
    SPATIAL,
    Axis,
    Check,
    Combiner,
    Expr,
    Load,
    Op,
    Poly,
    Reduce,
    ScalarCall,
    Var,
)
from tensorkiln.ir.rewrite import nodes, rewrite_all, substitute, variables
from tensorkiln.ir.tensor import (
    Compute,
    Placeholder,
    SelfReference,
    Storage,
    Tensor,
    Weight,
    is_constant,
    tensors_read,
)
from tensorkiln.passes.fusion import Fused
from tensorkiln.passes.groups import Group
from tensorkiln.passes.layout import Layouts


@dataclasses.dataclass(frozen=True, eq=False)
class Kernel:
    """Stages over parameters of their own, all row-major."""

    parameters: tuple[Tensor, ...]
    group: Group

    @functools.cached_property
    def key(self) -> str:
        """The same in any process and any model, for a tuning log."""
        return group_key(self.group, {tensor: tensor.body for tensor in self.group.members})


@dataclasses.dataclass(frozen=True, eq=False)
class KernelUse:
    """A kernel, applied to the model's tensors: one for each parameter, and then the outputs."""

    kernel: Kernel
    arguments: tuple[Tensor, ...]
    origins: tuple[str, ...]


def cut_kernels(
    fused: Mapping[Compute, Fused],
    groups: Sequence[Group],
    layouts: Layouts,
    kernels: dict[Hashable, Kernel],
) -> list[KernelUse]:
    """`kernels` holds those that were found before, and gets the new ones."""
    uses = []
    for group in groups:
        if all(index.mul(*output.shape) is index.ZERO for output in group.outputs):
            continue
        bodies = {tensor: fused[tensor].body for tensor in group.members}
        inputs = _inputs(bodies)
        plan = group.kind, tuple(group.members.values()), group.blocking
        key = _fingerprint(inputs, bodies, layouts), plan
        if key not in kernels:
            kernels[key] = _kernel(inputs, bodies, group, layouts)
        origins = dict.fromkeys(name for tensor in bodies for name in fused[tensor].origins)
        uses.append(KernelUse(kernels[key], (*inputs, *group.outputs), tuple(origins)))
    return uses


def _inputs(bodies: Mapping[Compute, Expr]) -> list[Tensor]:
    read = dict.fromkeys(tensor for body in bodies.values() for tensor in tensors_read(body))
    return [tensor for tensor in read if tensor not in bodies]


def structure_key(structure: object) -> str:
    """A digest of numbers, text and sizes in tuples. The names of variables play no part."""
    names: dict[Var, Expr] = {}

    def plain(item: object) -> str:
        if not isinstance(item, Expr):
            return item.name if isinstance(item, Combiner) else repr(item)
        for x in variables(item):
            names.setdefault(x, Var(f"%{len(names)}", x.dtype, x.is_size))
        return f"{substitute(item, names)!r} {item.dtype}"

    return hashlib.sha256(json.dumps(structure, default=plain).encode()).hexdigest()[:32]


def group_key(group: Group, bodies: Mapping[Compute, Expr]) -> str:
    dimensions = tuple(group.members.values())
    return structure_key((_fingerprint(_inputs(bodies), bodies, Layouts()), group.kind, dimensions))


def _fingerprint(
    inputs: Sequence[Tensor], bodies: Mapping[Compute, Expr], layouts: Layouts
) -> Hashable:
    """Equal for kernels that differ only in names and in the tensors that they are given."""
    numbers: dict[Expr | Storage, int] = {}

    def number(item: Expr | Storage) -> int:
        return numbers.setdefault(item, len(numbers))

    rows: list[Hashable] = [
        (number(tensor), tensor.dtype, tensor.shape, layouts[tensor], is_constant(tensor))
        for tensor in (*inputs, *bodies)
    ]
    for tensor, body in bodies.items():
        rows.append(tuple(map(number, tensor.axes)))
        for node in nodes(body):
            label: Hashable = node
            match node:
                case Axis(_, extent, kind):
                    label = (kind, None if extent.axes or extent.reads else extent)
                case Poly(terms, offset):
                    label = (offset, *((len(factors), scale) for factors, scale in terms))
                case Op(name, _, dtype):
                    label = (name, dtype)
                case Load(source):
                    label = number(source)
                case ScalarCall(function, _, dtype):
                    label = (function, dtype)
                case Check(message=message):
                    label = message
                case Reduce(combiner, _, over, pick):
                    label = (combiner, tuple(map(number, over)), pick)
            rows.append((number(node), type(node).__name__, label, *map(number, node.children)))
        rows.append(number(body))
    return tuple(rows)


def _kernel(
    inputs: Sequence[Tensor], bodies: Mapping[Compute, Expr], group: Group, layouts: Layouts
) -> Kernel:
    own: dict[Storage, Tensor] = {}
    for source in inputs:
        shape = tuple(source.shape[n] for n in layouts[source])
        own[source] = (Weight if is_constant(source) else Placeholder)(
            source.name, source.dtype, shape
        )

    def relocate(node: Expr) -> Expr | None:
        if not isinstance(node, Load) or isinstance(node.source, SelfReference):
            return None
        return Load(own[node.source], tuple(node.indices[n] for n in layouts[node.source]))

    members = {}
    for tensor, body in bodies.items():
        order = layouts[tensor]
        old = [tensor.axes[n] for n in order]
        axes = tuple(Axis(axis.name, axis.extent, SPATIAL) for axis in old)
        [body] = rewrite_all([body], relocate, dict(zip(old, axes)))
        shape = tuple(axis.extent for axis in axes)
        stage = own[tensor] = Compute(tensor.name, tensor.dtype, shape, axes, body, (tensor.name,))
        members[stage] = tuple(order.index(n) for n in group.members[tensor])
    parameters = tuple(own[source] for source in inputs)
    return Kernel(parameters, dataclasses.replace(group, members=members))
