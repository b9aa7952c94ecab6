"""Chooses the schedule of one kernel, through the public primitives alone."""

from tensorkiln.ir.expr import Load
from tensorkiln.ir.patterns import is_window, match_contraction
from tensorkiln.ir.tensor import is_recurrent
from tensorkiln.passes.groups import FOLDED, HORIZONTAL, ROWS, SINGLE, TILES, Group, Strips
from tensorkiln.schedule.auto.cpu import together
from tensorkiln.schedule.auto.cpu.blocks import by_blocks
from tensorkiln.schedule.auto.cpu.contraction import schedule_contraction
from tensorkiln.schedule.auto.cpu.general import schedule_general
from tensorkiln.schedule.auto.cpu.matching import match_stage
from tensorkiln.schedule.auto.cpu.recurrence import schedule_recurrence
from tensorkiln.schedule.auto.cpu.strips import by_strips
from tensorkiln.schedule.auto.gpu.groups import schedule_on_gpu
from tensorkiln.schedule.schedule import Schedule
from tensorkiln.schedule.stage import Stage
from tensorkiln.target.machines import Target

_TOGETHER = {ROWS: together.by_rows, TILES: together.by_tiles, HORIZONTAL: together.side_by_side}


def schedule_group(schedule: Schedule, group: Group, target: Target) -> str:
    """Schedule a kernel's stages, and give a word for its kind."""
    stages = {schedule[t]: [t.axes[n] for n in dims] for t, dims in group.members.items()}
    if target.gpu:
        *_, last = stages
        kind = _kind_of(last) if group.kind == SINGLE else group.kind
        schedule_on_gpu(stages, group, target)
        return kind
    if isinstance(group.blocking, Strips):
        by_strips(stages, group.blocking, target)
        return group.kind
    if group.blocking:
        by_blocks(stages, group.blocking, target)
        return group.kind
    if group.kind in _TOGETHER:
        _TOGETHER[group.kind](stages, target)
        return group.kind
    *others, last = stages
    if group.kind == FOLDED:
        schedule_recurrence(others[0], [last], target)
    kind = _schedule_stage(last, target)
    return "recurrence" if others else kind


def _kind_of(stage: Stage) -> str:
    """A word for the name of a kernel."""
    if is_recurrent(stage.body):
        return "recurrence"
    if match_contraction(stage.tensor.axes, stage.reduction):
        return "contraction"
    if stage.reduction:
        return "window" if is_window(stage.reduction) else "reduction"
    return "copy" if isinstance(stage.body, Load) else "elementwise"


def _schedule_stage(stage: Stage, target: Target) -> str:
    kind = _kind_of(stage)
    if kind == "recurrence":
        schedule_recurrence(stage, [], target)
    elif match := match_stage(stage):
        schedule_contraction(stage, target, match)
    else:
        schedule_general(stage, target)
    return kind
