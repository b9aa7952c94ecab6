"""Joins kernels into chains that run a block at a time, in the cache.

A kernel can join the one that holds all its readers if each block of theirs needs only a block of
its own. That finds attention, a convolution and its pool, and expand-depthwise-project. Where
chains compete for a kernel, those that save the most cycles are taken.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from tensorkiln.ir import index
from tensorkiln.ir.rewrite import reductions
from tensorkiln.ir.tensor import Compute, Tensor, is_recurrent
from tensorkiln.options.choices import Decisions
from tensorkiln.passes.blocking import cuts_of, plan_for_cpu, plan_for_gpu
from tensorkiln.passes.fusion import Fused
from tensorkiln.passes.groups import ROWS, SINGLE, Group
from tensorkiln.passes.kernels import group_key, structure_key
from tensorkiln.passes.layout import Layouts
from tensorkiln.passes.links import Chain, Dataflow, Link
from tensorkiln.passes.strips import find_strips

_LONGEST_CHAIN = 12


def chain_groups(
    groups: Sequence[Group],
    fused: Mapping[Compute, Fused],
    layouts: Layouts,
    outputs: Sequence[Tensor],
    on_gpu: bool = False,
    decisions: Decisions | None = None,
) -> list[Group]:
    """The kernels, still in an order in which they can run."""
    flow = Dataflow(groups, fused, outputs)
    plan = plan_for_gpu if on_gpu else plan_for_cpu
    strips = {} if on_gpu else find_strips(flow, groups, layouts)
    in_strips = {tensor: root for root, group in strips.items() for tensor in group.members}
    best: dict[Compute, Group] = {}
    # What a chain saves beyond those that it displaces, which end in its other members.
    gains: dict[Compute, float] = defaultdict(float)
    for group in groups:
        root = group.outputs[0]
        if group.kind != SINGLE or in_strips.get(root, root) is not root:
            continue
        chains = _chains(flow, root, layouts[root], in_strips)
        if root in strips:
            chains = (chain for chain in chains if _can_replace(chain, strips[root]))
        for saving, chained in filter(None, (plan(flow, chain) for chain in chains)):
            gain = saving - sum(gains[tensor] for tensor in chained.members if tensor is not root)
            if gain > gains[root]:
                gains[root], best[root] = gain, chained
    chosen: list[Group] = []
    taken: set[Compute] = set()
    for group in reversed(groups):
        if (root := group.outputs[0]) not in taken:
            chain = best.get(root)
            if chain and decisions is not None:
                key = group_key(chain, {x: fused[x].body for x in chain.members})
                choices = decisions[structure_key(("chain", key))]
                choices.origins.update(name for x in chain.members for name in fused[x].origins)
                chain = chain if choices.pick("chained", True, False) else None
            chosen.append(chain or strips.get(root, group))
            taken.update(chosen[-1].members)
    return chosen[::-1]


def _can_replace(chain: Chain, strips: Group) -> bool:
    """Strips bound memory, so all their stages must be in the chain. Parts of rows are slower."""
    return chain.keys() >= strips.members.keys() and len(cuts_of(chain)) == 1


def _chains(
    flow: Dataflow, root: Compute, order: Sequence[int], in_strips: Mapping[Compute, Compute]
) -> Iterator[Chain]:
    """For each way to cut the output, ever longer chains. They leave other outputs' strips."""
    long = [n for n in order if root.shape[n] is not index.ONE]
    for count in range(1, len(long)):
        chain: Chain = {root: tuple(map(Link, long[:count]))}
        if not _can_cut(flow, chain):
            continue
        refused: set[Compute] = set()
        while len(chain) < _LONGEST_CHAIN:
            untried = (x for x in flow.private_producers(chain) if x not in refused)
            if (tensor := next(untried, None)) is None:
                break
            is_free = in_strips.get(tensor, root) is root
            if is_free and (longer := _with_group(flow, chain, flow.home[tensor])):
                chain = longer
                yield chain
            else:
                refused.add(tensor)


def _can_cut(flow: Dataflow, chain: Chain) -> bool:
    cuts = cuts_of(chain)
    return all(flow.can_cut(tensor, links, cuts) for tensor, links in chain.items() if links)


def _with_group(flow: Dataflow, chain: Chain, group: Group) -> Chain | None:
    if group.kind not in (SINGLE, ROWS):
        return None
    for tensor in reversed(group.members):
        links = flow.follow(tensor, chain)
        if links and _can_cut(flow, chain | {tensor: links}):
            chain = chain | {tensor: links}
        elif group.kind == SINGLE and _is_packed_arithmetic(flow, tensor, chain):
            chain = chain | {tensor: ()}
        else:
            return None
    return chain


def _is_packed_arithmetic(flow: Dataflow, tensor: Compute, chain: Chain) -> bool:
    """Whether a tensor is element-wise work that only the packing of an operand reads."""
    body, [(reader, load), *others] = flow.fused[tensor].body, flow.readers[tensor]
    if others or reader not in flow.products or reductions(body) or is_recurrent(body):
        return False
    is_operand = any(x.load is load for x in flow.products[reader].operands)
    return is_operand and reader.axes[chain[reader][-1].dimension] not in load.axes
