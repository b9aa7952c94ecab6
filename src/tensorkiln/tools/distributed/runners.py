"""The tuner's runners on a Ray cluster: one for each node that is like this machine."""

import contextlib
import threading
import time
import warnings
from collections.abc import Iterator
from typing import Any

from tensorkiln.errors import ClusterError, quoted
from tensorkiln.options.tuning_log import cpu_model
from tensorkiln.runtime.version import __version__
from tensorkiln.tools.distributed import cluster
from tensorkiln.tools.tuning.runners import LocalRunner, RunnerLost, TrialRunner
from tensorkiln.tools.tuning.trials import Trial, Verdict

# For an actor to get its node's CPUs and start, or to answer after a trial's own time is up.
_TIMEOUT_SECONDS = 60.0
_POLL_SECONDS = 0.1
# How often Ray repeats a trial whose actor has died.
_RETRIES = 2


@contextlib.contextmanager
def ray_runners(address: str | None, threads: int) -> Iterator[list[TrialRunner]]:
    """With no address, on a new local Ray. Leaving the block ends the measurements in flight."""
    with cluster.connected(address, threads), contextlib.ExitStack() as stack:
        started, refusals = [], []
        for node in cluster.live_nodes():
            if node.cpus >= threads:
                started.append(stack.enter_context(contextlib.closing(RayRunner(node))))
            else:
                refusals.append(f"node {node.name} has {node.cpus} of the {threads} CPUs needed")
        runners: list[TrialRunner] = []
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        for runner in started:
            if problem := runner.why_unfit(deadline):
                refusals.append(f"{runner.name} {problem}")
                runner.close()
            else:
                runners.append(runner)
        if not runners:
            raise ClusterError(f"no node of the Ray cluster can measure: {'; '.join(refusals)}")
        for refusal in refusals:
            warnings.warn(f"{refusal}, so it is left out", RuntimeWarning, stacklevel=3)
        yield runners


class _RunnerActor(LocalRunner):
    """Runs on a node. Its worker process ends when it does."""

    def identity(self) -> tuple[str, str]:
        return __version__, cpu_model()


class RayRunner:
    def __init__(self, node: cluster.ClusterNode) -> None:
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        self.name, self._node = f"node {node.name}", node
        self._closing, self._busy = threading.Event(), threading.Lock()
        # It takes every CPU, as other work on the node would disturb its timings.
        here = NodeAffinitySchedulingStrategy(node.id, soft=False)
        actor = ray.remote(max_restarts=-1, max_task_retries=_RETRIES)(_RunnerActor)
        self._actor = actor.options(num_cpus=node.cpus, scheduling_strategy=here).remote()

    def why_unfit(self, deadline: float) -> str | None:
        import ray

        try:
            version, cpu = self._answer(self._actor.identity.remote(), deadline)
        except RunnerLost:
            return f"has not had all its CPUs free in {_TIMEOUT_SECONDS:.0f} s"
        except ray.exceptions.RayError as error:
            return f"cannot run this version of tensorkiln ({cluster.last_line(error)})"
        if version != __version__:
            return f"has tensorkiln {version}, not {__version__}"
        return None if cpu == cpu_model() else f"has another CPU model, {quoted(cpu)}"

    def measure(self, trial: Trial) -> Verdict:
        import ray

        with self._busy:
            self._check_open()
            deadline = time.monotonic() + trial.seconds + _TIMEOUT_SECONDS
            try:
                verdict: Verdict = self._answer(self._actor.measure.remote(trial), deadline)
                return verdict
            except ray.exceptions.RayError as error:
                if self._node not in cluster.live_nodes():
                    raise RunnerLost("it has left the cluster") from None
                raise RunnerLost(f"its actor keeps failing: {cluster.last_line(error)}") from None

    def _answer(self, call: Any, deadline: float) -> Any:
        import ray

        while not ray.wait([call], timeout=_POLL_SECONDS)[0]:
            self._check_open()
            if time.monotonic() > deadline:
                raise RunnerLost("it does not answer")
        return ray.get(call)

    def _check_open(self) -> None:
        # After a shutdown, any call of Ray's would start a new one, with none of our settings.
        if self._closing.is_set():
            raise RunnerLost("it is closed")

    def close(self) -> None:
        import ray

        if not self._closing.is_set():
            self._closing.set()
            with self._busy:
                ray.kill(self._actor)
