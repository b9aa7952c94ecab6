"""Compiles realistic networks, and compares them with numpy at several sizes.

Prints a line for each seed that fails, and a total. Each runs in a process of its own.
"""

import argparse
import collections
import gc
import itertools
import multiprocessing
import os
import signal
import sys
import traceback
from multiprocessing.connection import wait
from pathlib import Path

if __name__ == "__main__":  # before numpy and tensorkiln read them
    os.environ.update(TENSORKILN_CACHE="off", OPENBLAS_NUM_THREADS="1")

import onnx

import tensorkiln as kiln
from tests.support.realistic.net_families import generate
from tests.support.realistic.net_oracle import Expected
from tests.support.realistic.net_windows import Unspecified
from tests.support.saving import saved_programs


def _described(error):
    while error.__cause__:
        error = error.__cause__
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{error!r} at {Path(place.filename).name}:{place.lineno}"


def judge_call(run, graph, feed):
    """Whether the sizes are "valid", "invalid" or "unspecified", and what is wrong, or None."""
    feed = {info.name: feed[info.name] for info in graph.input}
    try:
        kind, expected = "valid", Expected(graph, feed)
    except Unspecified:
        kind = "unspecified"
    except (ValueError, IndexError) as error:
        kind, reason = "invalid", error
    try:
        results = run(feed)
    except kiln.InputError as error:
        return kind, f"refused: {error}" if kind == "valid" else None
    except Exception as error:
        return kind, _described(error)
    if kind == "invalid":
        return kind, f"accepted, although {reason}"
    return kind, expected.mismatch(results) if kind == "valid" else None


def check(seed, target=None, threads=None, saved=False):
    """The first thing that is wrong with a seed, or None; and the number of calls of each kind.

    If `saved`, the calls go to the loaded model, and all of them to its general program too.
    """
    net, calls = generate(seed)
    model, counts = net.model(), collections.Counter()
    title = f"{' '.join(net.parts)}, {net.dtype}, opset {net.opset}, dynamic {net.dynamic}"
    try:
        compiled = kiln.compile(model, target=target, threads=threads)
        programs = saved_programs(compiled) if saved else [compiled]
    except Exception as error:
        return f"does not compile: {_described(error)} ({title})", counts
    for program, sizes in itertools.product(programs, calls):
        kind, problem = judge_call(program.run, model.graph, net.feed(sizes))
        counts[kind] += 1
        if problem:
            return f"at {sizes}: {problem} ({title})", counts
    return None, counts


def _report(sender, seconds, *arguments):
    # The signal ends the process, even in generated code.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(seconds)
    sender.send(check(*arguments))


def isolated_checks(seeds, target=None, threads=None, jobs=1, seconds=120, saved=False):
    """Each seed with what `check` gives, as it ends. Forking spares each one the imports."""
    context, waiting, running = multiprocessing.get_context("fork"), list(seeds)[::-1], {}
    while waiting or running:
        while waiting and len(running) < jobs:
            (receiver, sender), seed = context.Pipe(duplex=False), waiting.pop()
            arguments = sender, seconds, seed, target, threads, saved
            child = context.Process(target=_report, args=arguments)
            child.start()
            sender.close()
            running[receiver] = seed, child
        for receiver in wait(list(running)):
            seed, child = running.pop(receiver)
            try:
                outcome = receiver.recv()
            except EOFError:
                child.join()
                is_late = child.exitcode == -signal.SIGALRM
                problem = f"no end in {seconds} s" if is_late else f"exit status {child.exitcode}"
                outcome = problem, collections.Counter()
            child.join()
            receiver.close()
            yield seed, *outcome


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("end", type=int, help="the seed after the last")
    parser.add_argument("--target", help="as for kiln.compile")
    parser.add_argument("--threads", type=int, help="as for kiln.compile")
    parser.add_argument("--jobs", type=int, default=1, help="how many seeds run at once")
    parser.add_argument("--seconds", type=int, default=120, help="after which a seed has hung")
    parser.add_argument("--save", type=Path, help="a folder for the networks that fail")
    parser.add_argument("--reload", action="store_true", help="save and load each model first")
    options = parser.parse_args()
    # Loads the compiler, for the children to inherit.
    text = '<ir_version: 9, opset_import: ["" : 20]> m (float[2] x) => (y) { y = Exp(x) }'
    kiln.compile(onnx.parser.parse_model(text), target=options.target, threads=1)
    gc.freeze()
    seeds, failed, calls = range(options.first, options.end), [], collections.Counter()
    settings = options.target, options.threads, options.jobs, options.seconds, options.reload
    for seed, problem, counts in isolated_checks(seeds, *settings):
        calls += counts
        if problem:
            failed.append(seed)
            print(f"seed {seed}:", *problem.split(), flush=True)
        if problem and options.save:
            onnx.save(generate(seed)[0].model(), options.save / f"{seed}.onnx")
    seconds = os.times().children_user + os.times().children_system
    kinds = ", ".join(f"{count} {kind}" for kind, count in calls.most_common())
    print(f"{len(failed)} of {len(seeds)} networks failed, in {seconds:.0f} CPU s; calls: {kinds}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
