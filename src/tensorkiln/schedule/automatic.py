"""Chooses the schedule of one kernel, through the public primitives alone."""

from collections.abc import Mapping

from tensorkiln.ir.expr import Load
from tensorkiln.ir.tensor import Compute
from tensorkiln.schedule import shaping
from tensorkiln.schedule.contraction import schedule_contraction
from tensorkiln.schedule.general import Analysis, schedule_general, shape_inner_loops
from tensorkiln.schedule.patterns import is_window, match_contraction
from tensorkiln.schedule.schedule import Schedule
from tensorkiln.target import Target

# The tensors of a kernel, its output last, each with the dimensions that are the rows they share.
Group = Mapping[Compute, tuple[int, ...]]


def schedule_group(schedule: Schedule, group: Group, target: Target) -> str:
    """Schedule a kernel's stages, and give a word for its kind."""
    root = schedule[list(group)[-1]]
    if len(group) > 1:
        _schedule_rows(schedule, group, target)
        return "rows"
    if match_contraction(root.tensor.axes, root.reduction):
        schedule_contraction(root, target)
        return "contraction"
    kind = "copy" if isinstance(root.body, Load) else "elementwise"
    if root.reduction:
        kind = "window" if is_window(root.reduction) else "reduction"
    schedule_general(root, target)
    return kind


def _schedule_rows(schedule: Schedule, group: Group, target: Target) -> None:
    """All the stages finish one row, or one vector of rows, while it is in the cache."""
    rows = {schedule[t]: [t.axes[dimension] for dimension in dims] for t, dims in group.items()}
    *members, root = rows
    if not rows[root]:
        for stage in rows:
            schedule_general(stage, target)
        return
    analyses = [Analysis(stage, target) for stage in rows]
    cycles = sum(analysis.total_cycles() for analysis in analyses)
    leader = next((analysis for analysis in analyses if analysis.reduced), analyses[-1])
    run = leader.best_run()
    along = leader.origins[run[-1]] if run else None
    outer = sorted(rows[root], key=root.loops.index)
    if along in rows[leader.stage] and all(
        analysis.vectorizable == list(analysis.origins) for analysis in analyses
    ):
        which = rows[leader.stage].index(along)
        steps, lane = root.split(rows[root][which], leader.lanes([along]))
        outer[outer.index(rows[root][which])] = steps
        root.vectorize(lane)
        for stage in members:
            stage.vectorize(rows[stage][which])
    else:
        for stage in rows:
            shape_inner_loops(stage, target, rows[stage])
    shaping.arrange(root, *outer, *(loop for loop in root.loops if loop not in outer))
    task = shaping.fuse_all(root, outer)
    if cycles > shaping.PARALLEL_CYCLES:
        root.parallel(task)
    for stage in members:
        stage.compute_at(root, task)
