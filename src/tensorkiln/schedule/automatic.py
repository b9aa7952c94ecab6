"""Chooses the schedule of one kernel, through the public primitives alone."""

from tensorkiln.ir.expr import Load
from tensorkiln.ir.tensor import is_recurrent
from tensorkiln.schedule import together
from tensorkiln.schedule.blocks import by_blocks
from tensorkiln.schedule.contraction import schedule_contraction
from tensorkiln.schedule.general import schedule_general
from tensorkiln.schedule.groups import ABREAST, FOLDED, ROWS, TILES, Group
from tensorkiln.schedule.patterns import is_window, match_contraction
from tensorkiln.schedule.recurrence import schedule_recurrence
from tensorkiln.schedule.schedule import Schedule
from tensorkiln.schedule.stage import Stage
from tensorkiln.target import Target

_TOGETHER = {ROWS: together.by_rows, TILES: together.by_tiles, ABREAST: together.side_by_side}


def schedule_group(schedule: Schedule, group: Group, target: Target) -> str:
    """Schedule a kernel's stages, and give a word for its kind."""
    stages = {schedule[t]: [t.axes[n] for n in dims] for t, dims in group.members.items()}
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


def _schedule_stage(stage: Stage, target: Target) -> str:
    if is_recurrent(stage.body):
        schedule_recurrence(stage, [], target)
        return "recurrence"
    if match_contraction(stage.tensor.axes, stage.reduction):
        schedule_contraction(stage, target)
        return "contraction"
    kind = "copy" if isinstance(stage.body, Load) else "elementwise"
    if stage.reduction:
        kind = "window" if is_window(stage.reduction) else "reduction"
    schedule_general(stage, target)
    return kind
