"""Versions of a kernel for the sizes at which another schedule is far better.

The entry point calls the one whose condition holds. Versions must share their packed weights, so a
product with weights has none: its microkernel has short versions instead. A product of two run-time
operands packs one of them, which does not pay if the other has one row, or a few.
"""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence

from tensorkiln.ir import bounds, index, scalar
from tensorkiln.ir.dtypes import INDEX
from tensorkiln.ir.expr import Expr, GeneralVar, Var
from tensorkiln.ir.patterns import extent_of, match_contraction
from tensorkiln.ir.rewrite import main_reduction, substitute, variables
from tensorkiln.passes.groups import SINGLE
from tensorkiln.passes.kernels import Kernel, KernelUse, with_sizes
from tensorkiln.passes.opaque import FusionBarrier, Nested, Plan


@dataclasses.dataclass(frozen=True)
class _Version:
    """`sizes` has the value of each new variable, from those of the original kernel."""

    kernel: Kernel
    condition: Expr
    sizes: Mapping[Var, Expr]


def with_versions(plan: Plan[KernelUse], few: int) -> Plan[KernelUse]:
    """`few` is the most rows that count as few."""
    versions = functools.cache(lambda kernel: list(_versions(kernel, few)))

    def in_body(body: Plan[KernelUse]) -> Plan[KernelUse]:
        steps: list[KernelUse | FusionBarrier | Nested[KernelUse]] = []
        for step in body.steps:
            if isinstance(step, KernelUse):
                steps += _calls(step, versions(step.kernel))
            elif isinstance(step, Nested):
                steps.append(Nested(step.operation, [*map(in_body, step.plans)]))
            else:
                steps.append(step)
        return dataclasses.replace(body, steps=steps)

    return in_body(plan)


def _calls(use: KernelUse, versions: list[_Version]) -> Iterator[KernelUse]:
    """The first version that applies is called, or else the original."""
    is_left: Expr = index.TRUE
    for version in versions:
        applies = substitute(version.condition, use.sizes)
        sizes = {**use.sizes, **{x: substitute(n, use.sizes) for x, n in version.sizes.items()}}
        condition = scalar.all_of([is_left, applies])
        yield dataclasses.replace(use, kernel=version.kernel, sizes=sizes, condition=condition)
        is_left = scalar.all_of([is_left, scalar.op("not", applies)])
    yield dataclasses.replace(use, condition=is_left)


def _versions(kernel: Kernel, few: int) -> Iterator[_Version]:
    sides = _dynamic_sides(kernel)
    for side, rest in sides:
        is_one = scalar.all_of(index.equal(size, 1) for size in side)
        yield _version(kernel, is_one, dict.fromkeys(side, index.ONE), rest)
    for side, rest in sides:
        hints = [*[1] * (len(side) - 1), few // 2]
        bounded = {
            size: GeneralVar(f"%few{number}", INDEX, True, (0, few), hint, None)
            for number, (size, hint) in enumerate(zip(side, hints))
        }
        are_few = scalar.all_of(index.less_equal(x, few) for x in (*side, index.mul(*side)))
        yield _version(kernel, are_few, bounded, rest)


def _version(
    kernel: Kernel, condition: Expr, short: Mapping[Var, Expr], rest: Sequence[Var]
) -> _Version:
    """A version matters only if the `rest` of the sizes are large, so it is scheduled for that."""
    renamed = dict(short)
    for number, size in enumerate(rest):
        hint = bounds.ample_estimate(size)
        renamed[size] = GeneralVar(f"%many{number}", INDEX, True, (size.low, size.high), hint, None)
    # Its scratch is reserved whether it is called or not, so the sizes must keep their limits.
    sizes = {x: index.minimum(old, x.high) for old, x in renamed.items() if isinstance(x, Var)}
    return _Version(with_sizes(kernel, renamed), condition, sizes)


def _dynamic_sides(kernel: Kernel) -> list[tuple[list[Var], list[Var]]]:
    """For the rows and the columns of a product of run-time operands: their sizes, and the rest.

    A side counts only if it can be short while the rest of the product is large.
    """
    if kernel.group.kind != SINGLE:
        return []
    [stage] = kernel.group.members
    reduction = main_reduction(stage.body)
    product = match_contraction(stage.axes, reduction)
    if reduction is None or product is None or any(x.is_constant for x in product.operands):
        return []
    sides = []
    for own, other in (product.operands, product.operands[::-1]):
        side = [axis.extent for axis in own.axes if isinstance(axis.extent, Var)]
        rest = variables(extent_of([*other.axes, *reduction.over]))
        if len(side) == len(own.axes) and set(side).isdisjoint(rest):
            sides.append((list(dict.fromkeys(side)), rest))
    return sides
