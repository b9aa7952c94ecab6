"""Spends a budget: on rewrites of the model, on its kernels, and on checking the winners in it."""

from __future__ import annotations

import concurrent.futures
import contextlib
import os
import time
import warnings
from collections.abc import Iterator, Sequence

from tensorkiln.errors import Error, ModelError
from tensorkiln.options import tuning_log
from tensorkiln.options.choices import Tuned
from tensorkiln.options.tuning_log import (
    CONFIRMED,
    CRASHED,
    LOSES,
    WINS,
    WITHDRAWN,
    WRONG,
    Record,
    Setting,
)
from tensorkiln.pipeline.progress import Progress
from tensorkiln.tools.tuning.benches import Bench, BenchLost, LocalBench
from tensorkiln.tools.tuning.examples import Compared, Comparison, Example, Subject, Survey
from tensorkiln.tools.tuning.report import Report, Timing
from tensorkiln.tools.tuning.search import Change, Search
from tensorkiln.tools.tuning.timing import MARGIN
from tensorkiln.tools.tuning.trials import Trial, Verdict
from tensorkiln.tools.tuning.worker import Worker, WorkerFailed

# The shares of the budget for rewrites, and for each comparison at the end.
_REWRITING, _COMPARING = 0.25, 0.03
# What has less of the time than this is not worth compiling the whole model for.
_SMALLEST_SHARE = 0.02
# A trial has hung after so many seconds, and so many times the model's own.
_PATIENCE, _SLOWEST = 30.0, 200


def _described(choices: Setting) -> str:
    return ", ".join(f"{name}={value}" for name, value in choices) or "the default"


class Session:
    """The first example has pinned sizes. Another may have the same inputs, with open ones."""

    def __init__(
        self, examples: Sequence[Example], log: tuning_log.Log, budget: float, progress: Progress
    ) -> None:
        self.examples, self.log, self.budget, self.progress = list(examples), log, budget, progress
        [self.target], self.threads = examples[0].recipe.targets, examples[0].threads
        self.start, self.worker = time.monotonic(), Worker()
        every = tuning_log.read(log) if os.path.exists(log) else []
        tuning_log.warn_of_other_machines(log, every, [self.target])
        own = tuning_log.for_machine(every, self.target)
        self.records = [record for record in own if record.threads == self.threads]
        self.trials, self.dropped = 0, list[str]()
        self.subjects: dict[str, Subject] = {}
        self.searches: dict[str, Search] = {}
        self.found: list[list[Subject]] = []
        self.run_seconds = self.survey_seconds = 0.0

    def run(self, benches: Sequence[Bench]) -> Report:
        with contextlib.closing(self.worker):
            self._survey()
            if self._try_rewrites():
                self._survey()
            self._search(list(benches))
            for number, example in enumerate(self.examples):
                self._confirm(example, self.found[number])
            timings = tuple(map(self._final_timing, self.examples, self.found))
        changes = tuple(
            f"{self.subjects[key].name}: {_described(x.choices)} takes {x.ratio:.0%} of the time"
            for key, x in self._standing().items()
            if key in self.subjects
        )
        return Report(timings, self.trials, self._elapsed(), changes, tuple(self.dropped))

    def _elapsed(self) -> float:
        return time.monotonic() - self.start

    def _has_time(self) -> bool:
        """Winners need some of the budget, to be confirmed."""
        reserve = 2 * (len(self.examples) * self._comparing() + self.survey_seconds)
        has_winners = any(search.best for search in self.searches.values())
        return self._elapsed() < self.budget - has_winners * min(reserve, self.budget / 3)

    def _comparing(self) -> float:
        return max(self.budget * _COMPARING / len(self.examples), 12 * self.run_seconds)

    def _show(self, phase: str) -> None:
        searches = [x for x in self.searches.values() if x.subject in self.found[0]]
        saved = sum(x.subject.share * (1 - x.ratio / x.first_ratio) for x in searches)
        text = f"{phase}, {1 / (1 - saved) - 1:.1%} gained"
        self.progress(text, min(int(self._elapsed()), int(self.budget)), int(self.budget))

    def _standing(self) -> dict[str, Record]:
        return {key: x for key, x in tuning_log.winners(self.records).items() if x.choices}

    def _tuned(self) -> Tuned:
        return tuple(sorted((key, record.choices) for key, record in self._standing().items()))

    def _write(self, key: str, choices: Setting, outcome: str, *ratio: float) -> None:
        machine = tuning_log.cpu_model(), self.target.name, self.threads
        self.records.append(Record(*machine, key, choices, outcome, *(round(x, 4) for x in ratio)))
        tuning_log.append(self.log, self.records[-1])

    def _survey(self) -> None:
        self.progress("profiling", 0, int(self.budget))
        begun, self.found = time.monotonic(), []
        for example in list(self.examples):
            try:
                subjects, seconds = self.worker.ask(Survey(example, self._tuned()), None)
            except (Error, WorkerFailed) as error:
                if example is self.examples[0]:
                    failed = ModelError(f"cannot run the model to tune it: {error}")
                    raise error if isinstance(error, Error) else failed from None
                self.examples.remove(example)  # these inputs need their sizes pinned
                continue
            self.found.append(subjects)
            self.run_seconds = max(self.run_seconds, seconds)
        self.subjects = {x.key: x for subjects in reversed(self.found) for x in subjects}
        self.survey_seconds = max(self.survey_seconds, time.monotonic() - begun)

    def _new_search(self, subject: Subject) -> Search:
        earlier = [record for record in self.records if record.key == subject.key]
        return self.searches.setdefault(subject.key, Search(subject, earlier, self.threads))

    def _note(self, search: Search, candidate: Setting, verdict: Verdict) -> None:
        ratio, subject = verdict.ratio, search.subject
        measured = (search.ratio * ratio.value, ratio.noise) if ratio else ()
        self._write(subject.key, candidate, verdict.outcome, *measured)
        search.hear(candidate, verdict)
        self.trials += 1
        if verdict.outcome not in (WINS, LOSES):
            what = f"{subject.name} with {_described(candidate)}"
            self.dropped.append(f"{what}: {verdict.outcome} ({verdict.reason})")

    def _compare(self, example: Example, old: Tuned, new: Tuned, seconds: float) -> Compared:
        patience = _PATIENCE + seconds + 10 * self.survey_seconds + _SLOWEST * self.run_seconds
        return self.worker.ask(Comparison(example, old, new, seconds), patience)

    def _try_rewrites(self) -> bool:
        """They change which kernels there are, so only the whole model can tell if one won."""
        before, deadline = self._tuned(), self._elapsed() + self.budget * _REWRITING
        homes = {x.key: example for example, found in zip(self.examples, self.found) for x in found}
        wanted = (x for x in self.subjects.values() if not x.problem and x.share >= _SMALLEST_SHARE)
        searches = list(map(self._new_search, wanted))
        cost = self.survey_seconds / len(self.examples) + 12 * self.run_seconds
        while searches and self._elapsed() + cost < deadline:
            self._show("rewriting")
            search, begun = max(searches, key=lambda x: x.urgency), time.monotonic()
            if (candidate := search.propose()) is None:
                searches.remove(search)
                continue
            key, old = search.subject.key, self._tuned()
            new = tuple(sorted((dict(old) | {key: candidate}).items()))
            try:
                found = self._compare(homes[key], old, new, 0.5)
                # A second look is free of the luck that earned it.
                if found.changed.value < 1 - MARGIN:
                    found = self._compare(homes[key], old, new, 1.5)
                outcome = WRONG if found.fault else WINS if found.changed.wins else LOSES
                verdict = Verdict(outcome, found.changed, found.fault or "")
            except (Error, WorkerFailed) as error:
                verdict = Verdict(getattr(error, "outcome", CRASHED), reason=str(error))
            self._note(search, candidate, verdict)
            search.seconds += time.monotonic() - begun
        return self._tuned() != before

    def _hints(self) -> list[Change]:
        best = sorted(self.searches.values(), key=lambda search: search.ratio)
        return list(dict.fromkeys(change for search in best for change in search.best))

    def _next_trial(self, idle: list[Search]) -> tuple[Search, Trial] | None:
        for search in sorted(idle, key=lambda search: -search.urgency):
            if not search.is_finished and (candidate := search.propose(self._hints())) is not None:
                assert search.subject.problem
                patience = _PATIENCE + _SLOWEST * self.run_seconds * search.subject.share
                return search, Trial(search.subject.problem, search.best, candidate, patience)
        return None

    def _search(self, benches: list[Bench]) -> None:
        """Each bench has one trial at a time, and so has each kernel."""
        idle = [self._new_search(x) for x in self.subjects.values() if x.problem]
        running: dict[concurrent.futures.Future[Verdict], tuple[Bench, Search, Trial, float]] = {}
        with _threads(len(benches) + 1) as pool, contextlib.closing(LocalBench()) as local:
            benches = benches or [local]
            while True:
                self._show("searching")
                while benches and self._has_time() and (found := self._next_trial(idle)):
                    idle.remove(found[0])
                    bench = benches.pop(0)
                    running[pool.submit(bench.measure, found[1])] = bench, *found, time.monotonic()
                if not running:
                    return
                for done in concurrent.futures.wait(running, 1, "FIRST_COMPLETED").done:
                    bench, search, trial, begun = running.pop(done)
                    idle.append(search)
                    try:
                        self._note(search, trial.candidate, done.result())
                        search.seconds += time.monotonic() - begun
                        benches.append(bench)
                    except BenchLost as error:
                        search.tried.remove(trial.candidate)
                        message = f"tuning goes on without {bench.name}: {error}"
                        warnings.warn(message, RuntimeWarning, stacklevel=2)
                        benches += [] if benches or running else [local]

    def _withdraw(self, key: str, keeps_confirmed: bool) -> None:
        """The winner goes, and so do the earlier ones that the model has never run with."""
        own = [record for record in self.records if record.key == key]
        kept = {x.choices for x in own if x.outcome == CONFIRMED and keeps_confirmed}
        kept.discard(tuning_log.winners(own)[key].choices)
        kept.update(x.choices for x in own if x.outcome == WITHDRAWN)
        for choices in dict.fromkeys(x.choices for x in own if x.outcome == WINS):
            if choices not in kept:
                self._write(key, choices, WITHDRAWN)

    def _confirm(self, example: Example, subjects: Sequence[Subject]) -> None:
        """A kernel that has won by itself must also be faster among its neighbours."""
        self._show("confirming")
        best = self._standing()
        confirmed = {(x.key, x.choices) for x in self.records if x.outcome == CONFIRMED}
        new = [x.key for x in subjects if x.problem and x.key in best]
        new = [key for key in new if (key, best[key].choices) not in confirmed]
        if not new:
            return
        tuned = self._tuned()
        found = self._checked(example, tuple(x for x in tuned if x[0] not in new), tuned, new)
        for key in new if found else ():
            ratio = found and found.kernels[key]
            if ratio and ratio.value * (1 + ratio.noise / 2) < 1:
                self._write(key, best[key].choices, CONFIRMED, ratio.value, ratio.noise)
            else:
                self._withdraw(key, keeps_confirmed=True)

    def _checked(
        self, example: Example, old: Tuned, new: Tuned, keys: Sequence[str]
    ) -> Compared | None:
        """None if the model fails with the new choices. Those about the `keys` are withdrawn."""
        try:
            found = self._compare(example, old, new, self._comparing())
            if not (reason := found.fault):
                return found
        except (Error, WorkerFailed) as error:
            reason = str(error)
        self.dropped.append(f"the winners of {len(keys)} kernels, in the whole model ({reason})")
        for key in keys:
            self._withdraw(key, keeps_confirmed=False)
        return None

    def _final_timing(self, example: Example, subjects: Sequence[Subject]) -> Timing:
        self._show("timing")
        best = self._standing()
        keys = [subject.key for subject in subjects if subject.key in best]
        found = self._checked(example, (), self._tuned(), keys) if keys else None
        if found and found.whole.value > 1 + found.whole.noise:
            for key in keys:
                self._withdraw(key, keeps_confirmed=False)
            found = None
        sizes = "pinned sizes" if example is self.examples[0] else "open sizes"
        if found is None:
            milliseconds = self.worker.ask(Survey(example, ()), None)[1] * 1e3
            return Timing(sizes, milliseconds, milliseconds, 0.0)
        before = found.seconds * 1e3
        return Timing(sizes, before, before * found.whole.value, found.whole.noise)


@contextlib.contextmanager
def _threads(count: int) -> Iterator[concurrent.futures.ThreadPoolExecutor]:
    """After Ctrl-C, nobody waits for the trials in flight."""
    pool = concurrent.futures.ThreadPoolExecutor(count)
    try:
        yield pool
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
