"""Joins neighbours in a DAG into the largest groups that leave it without cycles."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import TypeVar

T = TypeVar("T", bound=Hashable)


def join_neighbours(sources: Mapping[T, Sequence[T]], teams: Mapping[T, int]) -> list[list[T]]:
    """`sources` lists each node after those that it reads. Only nodes of one team are joined."""
    group = {node: node for node in sources}
    members = {node: [node] for node in sources}
    readers: dict[T, list[T]] = defaultdict(list)
    for node, read in sources.items():
        for source in read:
            readers[source].append(node)

    def has_detour(start: T, end: T) -> bool:
        """Whether a path leaves the first group, and reaches the second through a third."""
        seen, pending = {start}, [start]
        while pending:
            here = pending.pop()
            for there in (group[x] for member in members[here] for x in readers[member]):
                if there == end and here not in (start, end):
                    return True
                if there not in seen and there != end:
                    seen.add(there)
                    pending.append(there)
        return False

    edges = [(a, b) for b in sources for a in sources[b] if b in teams and teams.get(a) == teams[b]]
    # A join may remove the detour that barred an earlier one.
    while True:
        barred = []
        for edge in edges:
            first, second = (group[node] for node in edge)
            if first == second:
                continue
            if has_detour(first, second):
                barred.append(edge)
            else:
                group |= dict.fromkeys(members[second], first)
                members[first] += members.pop(second)
        if len(barred) == len(edges):
            break
        edges = barred
    joined = defaultdict(list)
    for node in sources:
        if node in teams:
            joined[group[node]].append(node)
    return list(joined.values())
