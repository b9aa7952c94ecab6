"""What a search gains, measured apart from the search, and how it recovers from a poor start.

For each model, it tunes, and then races the default against the result. With --poor it starts the
model's longest kernels from the last option of every choice, and gives the default's time over that
of what the search finds. --blind also shuffles the options, so that the cost model is of no help.
"""

import argparse
import contextlib
import functools
import random
import statistics
import time
from pathlib import Path

import peers
from models import read_feed

import tensorkiln as kiln
from tensorkiln.frontend.onnx.source import Source
from tensorkiln.options.tuning_log import setting
from tensorkiln.specialize.recipe import Recipe
from tensorkiln.target.machines import resolve
from tensorkiln.tools.tuning.examples import Example, extract_tasks
from tensorkiln.tools.tuning.runners import LocalRunner
from tensorkiln.tools.tuning.search import Search
from tensorkiln.tools.tuning.trials import Trial
from tensorkiln.tools.tuning.worker import WorkerProcess

PATIENCE = 600
# Where a model lies in memory moves its time by a few percent, so several of each take turns.
COPIES = 3


def gain(path, arguments):
    feed, log = read_feed(path), arguments.logs / f"{path.stem}.jsonl"
    shapes, threads = {name: x.shape for name, x in feed.items()}, arguments.threads
    if arguments.budget:
        print(kiln.tune(path, log, arguments.budget, inputs=feed, threads=threads))
    models = [kiln.compile(path, shapes, threads=threads, tuning=x) for x in (None, log) * COPIES]
    error = peers.relative_error(*([*x.run(feed).values()] for x in models[:2]))
    calls = {str(n): functools.partial(model.run, feed) for n, model in enumerate(models)}
    times = list(peers.race(calls, 24, 0.05).values())
    before, after = statistics.mean(times[::2]), statistics.mean(times[1::2])
    print(
        f"{path.stem}: default {before * 1e3:.2f} ms, tuned {after * 1e3:.2f} ms,"
        f" speed-up {before / after:.3f}, difference {error:.1e};"
        f" the default's copies differ by {max(times[::2]) / min(times[::2]) - 1:.1%}\n",
        flush=True,
    )


class BlindSearch(Search):
    def varied_options(self):
        options = super().varied_options()
        return {x: random.Random(x).sample(list(y), len(y)) for x, y in options.items()}


def recovery(path, arguments):
    feed = read_feed(path)
    shapes = {name: x.shape for name, x in feed.items()}
    recipe = Recipe(Source(path), None, [resolve(None)], shapes=shapes)
    example = Example(recipe, feed, arguments.threads)
    with contextlib.closing(WorkerProcess()) as worker:
        found, _ = worker.call(extract_tasks, example, ())
    tasks = sorted((x for x in found if x.workload), key=lambda x: -x.share)
    with contextlib.closing(LocalRunner()) as runner:
        for task in tasks[: arguments.poor]:

            def trial(old, new, workload=task.workload):
                return runner.measure(Trial(workload, old, new, PATIENCE))

            kind = BlindSearch if arguments.blind else Search
            search, count = kind(task, [], arguments.threads), 0
            search.best = setting({x: y[-1] for x, y in task.offered.items() if len(y) > 1})
            search.tried = {(), search.best}  # the default itself is never proposed
            poor, deadline = trial((), search.best), time.monotonic() + arguments.budget
            search.offered = poor.offered
            while time.monotonic() < deadline and (candidate := search.propose()) is not None:
                search.update(candidate, trial(search.best, candidate))
                count += 1
            found = sorted(trial((), search.best).ratio.value for _ in range(5))[2]
            print(
                f"{path.stem} {task.name.rpartition(' ')[2]}: from {1 / poor.ratio.value:.0%} of"
                f" the default's speed to {1 / found:.0%}, in {count} trials",
                flush=True,
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--budget", type=float, default=300, help="seconds; 0 only uses the logs")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--logs", type=Path, default=Path(), help="the folder for the logs")
    parser.add_argument("--poor", type=int, metavar="KERNELS", help="recover this many kernels")
    parser.add_argument("--blind", action="store_true")
    arguments = parser.parse_args()
    for path in arguments.models:
        (recovery if arguments.poor else gain)(path, arguments)


if __name__ == "__main__":
    main()
