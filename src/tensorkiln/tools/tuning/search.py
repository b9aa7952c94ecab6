"""Hill climbing over one kernel's choices: single changes first, and then random combinations."""

from __future__ import annotations

import itertools
import random
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from tensorkiln.options.choices import Choice
from tensorkiln.options.tuning_log import WINS, Record, Setting, is_about_threads, setting, winners
from tensorkiln.tools.tuning.examples import TuningTask
from tensorkiln.tools.tuning.trials import Verdict

Change = tuple[str, Choice]

# A choice lists its most promising options first. This many of each are tried before the rest.
_FIRST_OPTIONS, _FIRST_HINTS = 8, 6
_RANDOM_DRAWS = 200
# A kernel whose trials keep failing cannot be measured by itself.
_MOST_FAILURES = 4


class Search:
    """One task's search. `best` takes `ratio` of the default's time; the trials took `seconds`."""

    def __init__(self, task: TuningTask, earlier: Sequence[Record], threads: int) -> None:
        self.task, self.offered, self._threads = task, task.offered, threads
        winner = winners(earlier).get(task.key)
        self.best: Setting = winner.choices if winner else ()
        self.ratio = self.first_ratio = winner.ratio if winner and winner.ratio else 1.0
        self.tried = {self.best, *(record.choices for record in earlier)}
        self.seconds, self.is_finished, self._failures = 0.0, False, 0
        self._is_exploring, self._random = False, random.Random(f"{task.key}{len(earlier)}")

    @property
    def priority(self) -> float:
        """Proportional to the task's share of the run time, and lower once it is exploring."""
        return self.task.share * (0.1 if self._is_exploring else 1) / (self.seconds + 0.3)

    def varied_options(self) -> dict[str, Sequence[Choice]]:
        """The options of each choice that can matter, in the order in which they are tried."""
        return {
            name: options
            for name, options in self.offered.items()
            if len(options) > 1 and (self._threads > 1 or not is_about_threads(name))
        }

    def _with(self, changes: Iterable[Change]) -> Setting:
        choices = dict(self.best) | dict(changes)
        return setting({x: y for x, y in choices.items() if y != self.offered.get(x, [None])[0]})

    def _changes(self, hints: Sequence[Change]) -> Iterator[Sequence[Change]]:
        """Changes to try, in order. Those tried less come first, as a loser likely loses again."""
        options = self.varied_options()
        ranks = itertools.zip_longest(*([(name, x) for x in own] for name, own in options.items()))
        singles = [change for rank in ranks for change in rank if change]
        near = [x for x in hints if x in singles][:_FIRST_HINTS]
        near += [x for x in singles if x[1] in options[x[0]][:_FIRST_OPTIONS]]
        tries = Counter(change for candidate in self.tried for change in candidate)
        self._is_exploring = all(tries[x] or x[1] == options[x[0]][0] for x in near)
        yield from ([change] for change in sorted(near, key=tries.__getitem__))
        if len(self.tried) % 2:
            yield from ([change] for change in sorted(singles, key=tries.__getitem__))
        for _ in range(_RANDOM_DRAWS):
            count = min(len(options), self._random.randint(2, 3))
            names = self._random.sample(list(options), count)
            yield [(x, self._random.choice(options[x][:_FIRST_OPTIONS])) for x in names]
        yield from ([change] for change in singles)

    def propose(self, hints: Sequence[Change] = ()) -> Setting | None:
        """The next candidate. `hints` are the changes that have won elsewhere."""
        for candidate in map(self._with, self._changes(hints)):
            if candidate not in self.tried:
                self.tried.add(candidate)
                return candidate
        self.is_finished = True
        return None

    def update(self, candidate: Setting, verdict: Verdict) -> None:
        self._failures = 0 if verdict.ratio else self._failures + 1
        self.is_finished = self.is_finished or self._failures >= _MOST_FAILURES
        if verdict.outcome == WINS and verdict.ratio:
            self.best, self.offered = candidate, verdict.offered or self.offered
            self.ratio *= verdict.ratio.value
