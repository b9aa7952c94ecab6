"""`tensorkiln bench`."""

import dataclasses
import json
from collections.abc import Sequence

from tensorkiln.cli.job import Job, show_compiled
from tensorkiln.cli.terminal import abridged, say, show_table
from tensorkiln.cli.timing import measure_kernels, measure_latency
from tensorkiln.codegen.peak import measure_peak
from tensorkiln.runtime.model import KernelTime
from tensorkiln.target import resolve

_NAMES_WIDTH = 70


def bench_job(job: Job, runs: int | None, as_json: bool) -> None:
    model, seconds = job.compile()
    latency = measure_latency(model, job.feed, runs, job.seed)
    calls = measure_kernels(model, job.feed, runs)
    peak = measure_peak(resolve(model.target), model.threads) / 1e9
    total = sum(call.seconds for call in calls)
    if not as_json:
        job.show_inputs()
        _show_kernels(calls, total, peak)
        say()
        show_compiled(model, seconds)
        say(f"Measured peak: {peak:.1f} GFLOP/s in float32.")
        say(f"Latency: {latency}.")
        return
    report = {
        "target": model.target,
        "threads": model.threads,
        "inputs": [
            {"name": name, "dtype": a.dtype.name, "shape": a.shape, "values": job.origins[name]}
            for name, a in job.feed.items()
        ],
        "default_sizes": job.chosen_sizes,
        "compile_seconds": seconds,
        "latency_ms": dataclasses.asdict(latency),
        "peak_gflops": peak,
        "kernels": [
            {"kernel": call.kernel, "nodes": call.nodes, **_figures([call], total, peak)}
            for call in calls
        ],
    }
    if model.placements:
        report["placements"] = [dataclasses.asdict(x) for x in model.placements]
    print(json.dumps(report, indent=2))


def _figures(calls: Sequence[KernelTime], total: float, peak: float) -> dict[str, float]:
    seconds, flops = sum(call.seconds for call in calls), sum(call.flops for call in calls)
    rate = flops / seconds / 1e9 if seconds else 0.0
    return {
        "ms": seconds * 1e3,
        "share_of_time": seconds / total if total else 0.0,
        "flops": flops,
        "gflops": rate,
        "share_of_peak": rate / peak,
    }


def _show_kernels(calls: Sequence[KernelTime], total: float, peak: float) -> None:
    def row(name: str, group: Sequence[KernelTime], nodes: str) -> list[str]:
        cells = "{ms:.3f} {share_of_time:.1%} {gflops:.1f} {share_of_peak:.0%}"
        figures = cells.format(**_figures(group, total, peak)).split()
        has_run = any(call.seconds for call in group)
        return [name, str(len(group)), *(figures if has_run else ["not run", "", "", ""]), nodes]

    groups: dict[str, list[KernelTime]] = {}
    for call in calls:
        groups.setdefault(call.kernel, []).append(call)
    slowest_first = sorted(groups.values(), key=lambda group: -sum(c.seconds for c in group))
    rows = [row(group[0].kernel, group, _node_names(group)) for group in slowest_first]
    header = ("kernel", "steps", "ms", "of time", "GFLOP/s", "of peak", "nodes")
    show_table(header, [*rows, row("total", calls, "")], "<>>>>><")


def _node_names(calls: Sequence[KernelTime]) -> str:
    return abridged((name for call in calls for name in call.nodes), _NAMES_WIDTH)
