"""Small steps that the automatic schedules share."""

import functools
from collections.abc import Sequence

from tensorkiln.ir import dtypes, index, scalar
from tensorkiln.ir import tensor as tensors
from tensorkiln.ir.expr import THREADS, Axis, Const, Expr, Load, Var
from tensorkiln.ir.patterns import offset, points, refine
from tensorkiln.ir.relations import ancestors
from tensorkiln.ir.rewrite import nodes
from tensorkiln.options.choices import T
from tensorkiln.passes.keys import choice_prefix
from tensorkiln.schedule.stage import Stage
from tensorkiln.schedule.staging import unguarded_loads
from tensorkiln.te import Tensor
from tensorkiln.te import expr as wrapped

# Work of fewer cycles than this is done before a second thread could have joined in.
PARALLEL_CYCLES = 4000
ENOUGH_TASKS = 128
_FEWEST_TASKS = 8
# Neighbouring strided reads in groups of this many are loaded as rows and transposed.
TRANSPOSED_READS = 4
# Padding and repeats may make a packed constant this many times larger.
_MOST_GROWTH = 4


def choose(stage: Stage, name: str, default: T, *others: T) -> T:
    """The default, unless a search has found one of the others to be faster."""
    prefix = choice_prefix([x.tensor for x in stage.schedule.stages], stage.tensor)
    return stage.schedule._choices.pick(prefix + name, default, *others)


def either(stage: Stage, name: str, default: bool) -> bool:
    return choose(stage, name, default, not default)


def is_parallel(stage: Stage, cycles: float) -> bool:
    is_worthwhile = cycles > PARALLEL_CYCLES
    is_close = PARALLEL_CYCLES / 8 < cycles < PARALLEL_CYCLES * 32
    return either(stage, "parallel", is_worthwhile) if is_close else is_worthwhile


def refine_loops(stage: Stage, whole: Sequence[Axis] = ()) -> None:
    """Split the loops that reads take apart, except the `whole` ones. Do this first."""
    reads = tensors.loads(stage.definition)
    free = [loop for loop in stage.loops if loop not in whole and loop.extent is not index.ONE]
    refine(free, [*map(offset, reads)], functools.partial(split, stage))


def arrange(stage: Stage, *axes: Axis) -> None:
    """Put these loops innermost, in this order."""
    order = [*(axis for axis in stage.loops if axis not in axes), *axes]
    if order != stage.loops:
        stage.reorder(*order)


def fuse_all(stage: Stage, axes: Sequence[Axis]) -> Axis:
    """One loop for several, in the place of the first."""
    others = [axis for axis in stage.loops if axis not in axes[1:]]
    place = others.index(axes[0]) + 1
    arrange(stage, *others[:place], *axes[1:], *others[place:])
    return functools.reduce(stage.fuse, axes)


def pack(stage: Stage, load: Load, order: Sequence[Axis]) -> Tensor | None:
    """A copy of what a read takes, which loops in this order go through from front to back."""
    assert isinstance(load.source, tensors.Tensor)
    used = [axis for axis in order if not load.axes.isdisjoint(ancestors(stage.relations, [axis]))]
    if load not in unguarded_loads(stage):
        return None
    if tensors.is_constant(load.source):
        is_static = all(isinstance(axis.extent, Const) for axis in used)
        if not is_static or points(used) > _MOST_GROWTH * index.mul(*load.source.shape).high + 4096:
            return None
    reads = [other for other in tensors.loads(stage.definition) if other.source is load.source]
    return stage.schedule.cache_read(load.source, stage, axes=used, read=reads.index(load))


def widest_type(*exprs: Expr) -> str:
    """The type that decides how many lanes fit in a register."""
    types = [n.dtype for n in nodes(*exprs) if n.reads or isinstance(n, Var)]
    data = [dtype for dtype in types if dtype != dtypes.INDEX]
    floats = [dtype for dtype in data if dtypes.is_float(dtype)]
    return max(floats or data or ["float32"], key=dtypes.itemsize)


def divides(factor: int, axis: Axis) -> bool:
    return index.divides(index.of(factor), axis.extent)


def even_length(count: Expr, most: index.Index) -> Expr:
    """`even_factor`, for sizes that are known at run time."""
    parts = index.maximum(index.ceildiv(count, most), 1)
    whole, part = (
        index.maximum(index.minimum(length, most), 1)
        for length in (count, index.ceildiv(count, parts))
    )
    # Proofs do not look into a choice. They would spend seconds on the divisions, to no end.
    return scalar.where(index.less_equal(count, most), whole, part)


def task_size(steps: Expr, others: Sequence[Axis], most: int, least: int = 1) -> Expr:
    """How many steps of a loop make a task, where the `others` make tasks too.

    Long tasks reuse more, so they are shortened only for the threads that a run really has.
    """
    count = index.maximum(index.mul(*(axis.extent for axis in others)), 1)
    parts = index.maximum(index.ceildiv(steps, most), 1)
    if count.low * parts.low < ENOUGH_TASKS and min(steps.high, most) > least:
        parts = index.maximum(parts, index.ceildiv(_FEWEST_TASKS, count))
        parts = index.maximum(parts, index.floordiv(index.mul(THREADS, 2), count))
    return index.maximum(index.minimum(index.ceildiv(steps, parts), most), min(least, most))


def split(stage: Stage, axis: Axis, factor: Expr) -> tuple[Axis, Axis]:
    return stage.split(axis, wrapped.to_size(factor))
