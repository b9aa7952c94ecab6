"""Decides which stored tensors share a kernel."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

from tensorkiln.ir import index
from tensorkiln.ir.expr import REDUCED, Axis, Load
from tensorkiln.ir.node import post_order
from tensorkiln.ir.patterns import case_axis, is_window, match_contraction, reach
from tensorkiln.ir.rewrite import main_reduction
from tensorkiln.ir.tensor import (
    Compute,
    Storage,
    Tensor,
    is_constant,
    is_recurrent,
    loads,
    tensors_read,
)
from tensorkiln.passes.fusion import Fused
from tensorkiln.passes.groups import FOLDED, HORIZONTAL, ROWS, SINGLE, TILES, Group
from tensorkiln.passes.normalize import is_large

_LARGEST_GROUP = 16

_Uses = Sequence[tuple[Compute, Load]]
_PLAIN, _REDUCTION, _WINDOW, _CONTRACTION, _RECURRENCE = range(5)


def _nature(tensor: Compute, stage: Fused) -> int:
    if (reduction := main_reduction(stage.body)) is None:
        return _RECURRENCE if is_recurrent(stage.body) else _PLAIN
    if match_contraction(tensor.axes, reduction):
        return _CONTRACTION
    return _WINDOW if is_window(reduction) else _REDUCTION


def _long_dimensions(tensor: Tensor) -> tuple[int, ...]:
    return tuple(n for n, size in enumerate(tensor.shape) if size is not index.ONE)


def group_stages(
    fused: Mapping[Compute, Fused], outputs: Sequence[Tensor], epochs: Mapping[Tensor, int]
) -> list[Group]:
    """The kernels, in an order in which they can run.

    A tensor joins the kernel that holds all of its readers, so no cycle can arise. Tensors of
    different `epochs` have an opaque stage between them.
    """
    readers: dict[Storage, list[tuple[Compute, Load]]] = defaultdict(list)
    natures = {tensor: _nature(tensor, stage) for tensor, stage in fused.items()}
    group_of: dict[Compute, Group] = {}
    groups: list[Group] = []
    kept = set(outputs)
    for tensor, stage in reversed(list(fused.items())):
        uses = readers[tensor]
        if tensor not in kept and not uses:
            continue
        group = group_of[uses[0][0]] if uses and tensor not in kept else None
        if group and (
            len(group.members) >= _LARGEST_GROUP or any(group_of[x] is not group for x, _ in uses)
        ):
            group = None
        if not (group and _join(group, tensor, uses, natures, fused)):
            group = Group(SINGLE, {tensor: ()})
            groups.append(group)
        group_of[tensor] = group
        for load in loads(stage.body):
            readers[load.source].append((tensor, load))
    for group in groups:
        group.members = dict(reversed(group.members.items()))
    return _side_by_side(groups[::-1], natures, fused, epochs)


def _join(
    group: Group,
    tensor: Compute,
    uses: _Uses,
    natures: Mapping[Compute, int],
    fused: Mapping[Compute, Fused],
) -> bool:
    own, theirs = natures[tensor], {natures[reader] for reader, _ in uses}
    if own == _RECURRENCE:
        takes_an_end = all(any(not i.axes for i in load.indices) for _, load in uses)
        kind = (
            FOLDED if group.kind == SINGLE and _RECURRENCE not in theirs and takes_an_end else None
        )
        dimensions: tuple[int, ...] | None = ()
    elif group.kind == ROWS or (group.kind == SINGLE and own == _REDUCTION):
        # Stages that are written out case by case, and their neighbours, go to a chain or a strip.
        near = [tensor, *(reader for reader, _ in uses), *tensors_read(fused[tensor].body)]
        has_cases = any(case_axis(fused[x].body) for x in near if isinstance(x, Compute))
        kind = ROWS if {own, *theirs} <= {_PLAIN, _REDUCTION} and not has_cases else None
        dimensions = _rows(group, tensor, uses) if kind else None
    else:
        is_stencil = {own, *theirs} <= {_PLAIN, _WINDOW} and group.kind in (SINGLE, TILES)
        stages = (tensor, *(reader for reader, _ in uses))
        kind = TILES if is_stencil and not any(_has_weights(fused[x]) for x in stages) else None
        dimensions = _overlaps(group, tensor, uses) if kind else None
    if kind is None or dimensions is None:
        return False
    group.kind, group.members[tensor] = kind, dimensions
    return True


def _rows(group: Group, tensor: Compute, uses: _Uses) -> tuple[int, ...] | None:
    """A tensor's rows, if each row of its readers needs just that row of it.

    The first to join decides which of the output's axes are rows.
    """
    root, is_first = next(iter(group.members)), group.kind == SINGLE
    rows = {root: _long_dimensions(root)} if is_first else group.members
    found = {
        row: dimension
        for row in range(len(rows[root]))
        for dimension in range(len(tensor.shape))
        if all(load.indices[dimension] is reader.axes[rows[reader][row]] for reader, load in uses)
    }
    if len(found) < len(_long_dimensions(tensor) if is_first else rows[root]):
        return None
    group.members[root] = tuple(rows[root][row] for row in found)
    return tuple(found.values())


def _has_weights(stage: Fused) -> bool:
    """Whether constants vary with the position. They are packed whole, which tiles would undo."""
    known = (load for load in loads(stage.body) if is_constant(load.source))
    return any(axis.kind != REDUCED for load in known for axis in load.axes)


def _overlaps(group: Group, tensor: Compute, uses: _Uses) -> tuple[int, ...] | None:
    """The dimensions along which readers take neighbours, if they take only near ones."""
    root = next(iter(group.members))
    if not is_large(root) or len(tensor.shape) != len(root.shape):
        return None
    overlapping = set(group.members[root])
    for reader, load in uses:
        for dimension, (axis, position) in enumerate(zip(reader.axes, load.indices)):
            offsets = reach(position, axis)
            if offsets is None:
                return None
            overlapping.update([dimension] if offsets != (0, 0) else [])
    group.members[root] = tuple(sorted(overlapping))
    return ()


def _side_by_side(
    groups: list[Group],
    natures: Mapping[Compute, int],
    fused: Mapping[Compute, Fused],
    epochs: Mapping[Tensor, int],
) -> list[Group]:
    """Join single stages that sweep the same large tensor. Those of one depth are independent."""
    depth: dict[Tensor, int] = defaultdict(int)
    home: dict[Tensor, Group] = {}
    sweeps: dict[Hashable, Group] = {}

    def inputs(group: Group) -> list[Tensor]:
        return [
            t for x in group.members for t in tensors_read(fused[x].body) if t not in group.members
        ]

    for group in groups:
        [output], host = group.outputs, group
        depth[output] = 1 + max((depth[tensor] for tensor in inputs(group)), default=0)
        if group.kind == SINGLE and natures[output] in (_PLAIN, _REDUCTION):
            if (sweep := _sweep(fused[output])) is not None:
                host = sweeps.setdefault((epochs.get(output), depth[output], *sweep), group)
            if len(host.members) >= _LARGEST_GROUP:
                host = group
            if host is not group:
                host.kind, host.members[output] = HORIZONTAL, ()
        home[output] = host
    return post_order(home.values(), lambda group: [home[t] for t in inputs(group) if t in home])


def _sweep(stage: Fused) -> tuple[Hashable, ...] | None:
    """The large tensor that a stage reads whole, and whether it keeps or reduces its first axis."""
    for load in loads(stage.body):
        source = load.source
        if isinstance(source, Tensor) and is_large(source) and not is_constant(source):
            long = [(load.indices[n], source.shape[n]) for n in _long_dimensions(source)]
            kinds = [i.kind for i, size in long if isinstance(i, Axis) and i.extent is size]
            if len(kinds) == len(long):
                return source, kinds[0]
    return None
