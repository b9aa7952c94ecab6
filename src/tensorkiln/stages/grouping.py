"""Puts reductions over the same rows in one kernel, as in a softmax or a layer norm."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

from tensorkiln.ir import index
from tensorkiln.ir.expr import Load
from tensorkiln.ir.rewrite import main_reduction
from tensorkiln.ir.tensor import Compute, Storage, Tensor, loads
from tensorkiln.schedule.patterns import is_window, match_contraction
from tensorkiln.stages.fusion import Fused

_LARGEST_GROUP = 12

# Each tensor with the dimensions that are the shared rows; see `automatic.Group`.
Rows = dict[Compute, tuple[int, ...]]


def group_rows(fused: Mapping[Compute, Fused], outputs: Sequence[Tensor]) -> list[Rows]:
    """The kernels, in an order in which they can run.

    A tensor joins the kernel that holds all of its readers, so no cycle can arise.
    """
    readers: dict[Storage, list[tuple[Compute, Load]]] = defaultdict(list)
    group_of: dict[Compute, Rows] = {}
    groups: list[Rows] = []
    closed: set[Compute] = set()
    kept = set(outputs)
    for tensor, stage in reversed(list(fused.items())):
        uses = readers[tensor]
        if tensor not in kept and not uses:
            continue
        reduction = main_reduction(stage.body)
        if match_contraction(tensor.axes, reduction) or (reduction and is_window(reduction)):
            closed.add(tensor)
        group = group_of[uses[0][0]] if uses else {}
        may_join = (
            tensor not in kept
            and tensor not in closed
            and len(group) < _LARGEST_GROUP
            and all(group_of[reader] is group and reader not in closed for reader, _ in uses)
            and (reduction is not None or len(group) > 1)
        )
        if not (may_join and _join(group, tensor, uses)):
            group = {
                tensor: tuple(n for n, size in enumerate(tensor.shape) if size is not index.ONE)
            }
            groups.append(group)
        group_of[tensor] = group
        for load in loads(stage.body):
            readers[load.source].append((tensor, load))
    return [dict(reversed(group.items())) for group in reversed(groups)]


def _join(group: Rows, tensor: Compute, uses: Sequence[tuple[Compute, Load]]) -> bool:
    """Add a tensor if each row of its readers needs just that row of it.

    The first to join decides which of the output's axes are rows.
    """
    root, root_rows = next(iter(group.items()))
    found: dict[int, int] = {}
    for row in range(len(root_rows)):
        for dimension in range(len(tensor.shape)):
            if all(
                load.indices[dimension] is reader.axes[group[reader][row]] for reader, load in uses
            ):
                found[row] = dimension
    is_first = len(group) == 1
    if not is_first and len(found) < len(root_rows):
        return False
    others = [n for n, size in enumerate(tensor.shape) if size is not index.ONE]
    if is_first and len(others) > len(found):
        return False
    group[root] = tuple(root_rows[row] for row in found)
    group[tensor] = tuple(found.values())
    return True
