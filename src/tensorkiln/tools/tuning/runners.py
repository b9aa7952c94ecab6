"""Runs trials, each in a worker process."""

from typing import Protocol

from tensorkiln.errors import Error
from tensorkiln.options.tuning_log import CRASHED, HUNG
from tensorkiln.tools.tuning.trials import Trial, Verdict
from tensorkiln.tools.tuning.worker import WorkerFailed, WorkerHung, WorkerProcess


class TrialRunner(Protocol):
    """A machine that takes one trial at a time."""

    name: str

    def measure(self, trial: Trial) -> Verdict: ...


class RunnerLost(Exception):
    """The machine is gone, through no fault of the trial."""


def failure_verdict(error: Error | WorkerFailed) -> Verdict:
    return Verdict(HUNG if isinstance(error, WorkerHung) else CRASHED, reason=str(error))


class LocalRunner(WorkerProcess):
    name = "this machine"

    def measure(self, trial: Trial) -> Verdict:
        try:
            return self.call(trial.run, timeout=trial.seconds)
        except (Error, WorkerFailed) as error:
            return failure_verdict(error)
