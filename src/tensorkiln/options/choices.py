"""The decisions of the automatic scheduler that a search may take otherwise."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

Choice = str | int | bool
# By the key of a kernel or a rewrite, the choices that differ from the default, each by its name.
Tuned = tuple[tuple[str, tuple[tuple[str, Choice], ...]], ...]
T = TypeVar("T", bound=Choice)


class Choices:
    """Those about one kernel or one rewrite. Nothing is taken that the scheduler does not offer.

    `offered` has the options of each, the default first, and `taken` those that differ from it.
    """

    def __init__(self, wanted: Mapping[str, Choice] | None = None) -> None:
        self.wanted = wanted or {}
        self.offered: dict[str, tuple[Choice, ...]] = {}
        self.taken: dict[str, Choice] = {}
        self.origins: set[str] = set()

    def pick(self, name: str, default: T, *others: T) -> T:
        options = tuple(dict.fromkeys((default, *others)))
        self.offered[name] = options
        for option in options[1:]:
            if option == self.wanted.get(name):
                self.taken[name] = option
                return option
        return default


class Decisions(dict[str, Choices]):
    """The choices of one compilation, by the key of what they are about.

    A general program's kernels may have other keys than those that were tuned. They follow the
    `first` program's choices for the same nodes, or else the two could not share packed weights.
    """

    def __init__(self, tuned: Tuned) -> None:
        self._tuned = dict(tuned)
        self.first: Decisions | None = None
        # By a kind and a node: the nodes and the choices of each thing of that kind that has it.
        self._by_node: dict[tuple[str, str], list[tuple[set[str], Choices]]] = defaultdict(list)

    def about(
        self,
        kind: str,
        key: str,
        origins: Iterable[str],
        stage_keys: Callable[[], Mapping[str, str]] = dict,
    ) -> Choices:
        """Those of a kernel or a rewrite of some nodes.

        A kernel that is not tuned takes the choices of its stages' keys, each with a prefix.
        """
        nodes = set(origins)
        if key not in self:
            if key in self._tuned:
                self[key] = Choices(dict(self._tuned[key]))
            elif self.first and (model := self.first._nearest(kind, nodes)):
                self[key] = Choices(model.taken)
            else:
                stages = [(x, self._tuned.get(own, ())) for x, own in stage_keys().items()]
                self[key] = Choices({x + name: value for x, own in stages for name, value in own})
        self[key].origins |= nodes
        for node in nodes:
            self._by_node[kind, node].append((nodes, self[key]))
        return self[key]

    def _nearest(self, kind: str, nodes: set[str]) -> Choices | None:
        found = [entry for node in sorted(nodes) for entry in self._by_node[kind, node]]
        return min(found, key=lambda entry: len(entry[0] ^ nodes))[1] if found else None
