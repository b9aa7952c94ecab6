"""The decisions of the automatic scheduler that a search may take otherwise."""

from collections.abc import Mapping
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
        self._wanted = wanted or {}
        self.offered: dict[str, tuple[Choice, ...]] = {}
        self.taken: dict[str, Choice] = {}
        self.origins: set[str] = set()

    def pick(self, name: str, default: T, *others: T) -> T:
        options = tuple(dict.fromkeys((default, *others)))
        self.offered[name] = options
        for option in options[1:]:
            if option == self._wanted.get(name):
                self.taken[name] = option
                return option
        return default


class Decisions(dict[str, Choices]):
    """The choices of one compilation, by the key of what they are about."""

    def __init__(self, tuned: Tuned) -> None:
        self._tuned = dict(tuned)

    def of_kernel(self, key: str, stage_keys: Mapping[str, str]) -> Choices:
        """A kernel that is not tuned takes the choices of its stages' keys, each with a prefix."""
        if key in self._tuned or key in self:
            return self[key]
        stages = [(prefix, self._tuned.get(own, ())) for prefix, own in stage_keys.items()]
        wanted = {prefix + name: value for prefix, own in stages for name, value in own}
        return self.setdefault(key, Choices(wanted))

    def __missing__(self, key: str) -> Choices:
        return self.setdefault(key, Choices(dict(self._tuned.get(key, ()))))
