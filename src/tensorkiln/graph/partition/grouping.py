"""Joins neighbours in a DAG into the largest groups that leave it without cycles."""

from collections import defaultdict, deque
from collections.abc import Container, Hashable, Mapping, Sequence
from typing import TypeVar

T = TypeVar("T", bound=Hashable)


def join_neighbours(sources: Mapping[T, Sequence[T]], chosen: Container[T]) -> list[list[T]]:
    """`sources` lists each node after those that it reads. Only `chosen` nodes are joined."""
    group = {node: node for node in sources}
    members = {node: [node] for node in sources}
    position = {node: number for number, node in enumerate(sources)}
    # By group, the nodes outside it that read it.
    readers: dict[T, set[T]] = {node: set() for node in sources}
    for node, read in sources.items():
        for source in read:
            readers[source].add(node)
    # No node beyond this position is joined yet, so no path comes back from there.
    horizon = 0

    def has_detour(start: T, end: T) -> bool:
        """Whether a path leaves the first group, and reaches the second through a third."""
        seen, pending = {start, end}, deque([start])
        while pending:
            here = pending.popleft()
            found = {group[x] for x in readers[here] if position[x] <= horizon}
            if end in found and here != start:
                return True
            pending += found - seen
            seen |= found
        return False

    def join(first: T, second: T) -> None:
        small, large = sorted((first, second), key=lambda x: len(members[x]))
        group.update(dict.fromkeys(members[small], large))
        members[large] += members.pop(small)
        readers[large] = {x for x in readers[large] | readers.pop(small) if group[x] != large}

    edges = [(a, b) for b in sources for a in sources[b] if a in chosen and b in chosen]
    # A join may remove the detour that blocked an earlier one.
    while True:
        blocked = []
        for edge in edges:
            first, second = (group[node] for node in edge)
            if first == second:
                continue
            horizon = max(horizon, position[edge[1]])
            if has_detour(first, second):
                blocked.append(edge)
            else:
                join(first, second)
        if len(blocked) == len(edges):
            break
        edges = blocked
    joined = defaultdict(list)
    for node in sources:
        if node in chosen:
            joined[group[node]].append(node)
    return list(joined.values())
