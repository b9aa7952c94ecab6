"""The places where trials run."""

from typing import Protocol

from tensorkiln.errors import Error
from tensorkiln.options.tuning_log import CRASHED
from tensorkiln.tools.tuning.trials import Trial, Verdict
from tensorkiln.tools.tuning.worker import Worker, WorkerFailed


class Bench(Protocol):
    """A machine that takes one trial at a time."""

    name: str

    def measure(self, trial: Trial) -> Verdict: ...


class BenchLost(Exception):
    """The machine is gone, through no fault of the trial."""


class LocalBench:
    name = "this machine"

    def __init__(self) -> None:
        self._worker = Worker()

    def measure(self, trial: Trial) -> Verdict:
        try:
            return self._worker.ask(trial, trial.seconds)
        except WorkerFailed as failure:
            return Verdict(failure.outcome, reason=str(failure))
        except Error as error:
            return Verdict(CRASHED, reason=str(error))

    def close(self) -> None:
        self._worker.close()
