"""Tensors whose rank depends on data, such as a Squeeze of the hits that NonZero finds.

A node that reads one is converted for each rank, under an If, until the ranks agree again.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence

from tensorkiln.errors import ModelError, UnsupportedError, literal, quoted
from tensorkiln.frontend.onnx.branching import branch
from tensorkiln.frontend.onnx.values import DynamicRank, OnnxValue, by_case, rank
from tensorkiln.graph.builder import Builder
from tensorkiln.graph.control import capture
from tensorkiln.graph.graph import Value
from tensorkiln.graph.ops.registry import require
from tensorkiln.graph.ops.reshape import squeeze, unsqueeze
from tensorkiln.graph.ops.sizes import data_dependent_variables, may_assume, proved, same
from tensorkiln.runtime.ranks import RANKS
from tensorkiln.te.expr import Expr, to_node

# Nodes under an If are compiled twice and not fused. After this many, the highest rank is assumed
# where assumptions are allowed.
_DEEPEST = 12
# One node is converted for at most two to the power of this many cases.
_MOST_CONDITIONS = 6

AnyRank = Value | DynamicRank
Convert = Callable[[Builder, Sequence[Value]], Sequence[OnnxValue]]


def squeezed(builder: Builder, x: Value, kept: tuple[int, ...] = ()) -> OnnxValue:
    """`x` without its axes of size 1. The axes in `kept` have been tested, and are not 1."""
    maybe_one = [
        axis
        for axis, size in enumerate(x.shape)
        if axis not in kept
        and (data_dependent_variables(size) or not may_assume(size))
        and not same(size, 1)
        and not proved(size != 1)
    ]
    if not maybe_one or len(maybe_one) > _MOST_CONDITIONS:
        return builder.call(squeeze, x, axes=None, kept=kept)
    axis = maybe_one[-1]

    def without(inner: Builder) -> list[OnnxValue]:
        rest = inner.call(squeeze, capture(inner, builder, x), axes=(axis,))
        return [squeezed(inner, rest, tuple(later - 1 for later in kept))]

    def with_it(inner: Builder) -> list[OnnxValue]:
        return [squeezed(inner, capture(inner, builder, x), (*kept, axis))]

    is_one = Expr(to_node(x.shape[axis] == 1))
    return branch(builder, is_one, [without, with_it], ranks_may_differ=True)[0]


def _may_assume_rank(builder: Builder, values: Sequence[DynamicRank]) -> bool:
    """Whether a later program can take over: the general one, or one for the inputs' shapes."""
    conditions = [holds for value in values for holds, _ in value.cases]
    return builder.assumes or not data_dependent_variables(*conditions)


def _assumed(builder: Builder, value: DynamicRank, what: str) -> Value:
    """The first case, and a guard that it holds."""
    holds, tensor = value.cases[0]
    cause = "data" if data_dependent_variables(holds) else "the inputs' sizes"
    message = f"the rank of {literal(what)} depends on {cause}, and was assumed to be {tensor.ndim}"
    may_retry = _may_assume_rank(builder, [value])
    if not may_retry:
        message += "; reshape it to one rank first"
    builder.requiring(lambda: require(holds, message, retry=may_retry))
    return capture(builder, value.owner, tensor)


def _narrowed(
    inner: Builder, owner: Builder, value: AnyRank, condition: Expr, holds: bool
) -> AnyRank:
    """What is left of a tensor's cases in an arm where a condition holds, or does not."""
    if isinstance(value, Value):
        return capture(inner, owner, value)
    if value.cases[0][0].node is not condition.node:
        return value
    left = value.cases[:1] if holds else value.cases[1:]
    if len(left) == 1:
        return capture(inner, value.owner, left[0][1])
    return dataclasses.replace(value, cases=left)


def _for_each_case(
    builder: Builder, inputs: Sequence[AnyRank], convert: Convert, ranks_may_differ: bool
) -> Sequence[OnnxValue]:
    condition = next((x.cases[0][0] for x in inputs if isinstance(x, DynamicRank)), None)
    if condition is None:
        return convert(builder, [x for x in inputs if isinstance(x, Value)])

    def arm(holds: bool, inner: Builder) -> Sequence[OnnxValue]:
        narrowed = [_narrowed(inner, builder, x, condition, holds) for x in inputs]
        return _for_each_case(inner, narrowed, convert, ranks_may_differ)

    arms = [functools.partial(arm, holds) for holds in (True, False)]
    return branch(builder, condition, arms, ranks_may_differ=ranks_may_differ)


def by_cases(
    builder: Builder, inputs: Sequence[DynamicRank], convert: Convert
) -> Sequence[OnnxValue]:
    """The outputs of a node. `convert` makes them from one case of each input at a time."""
    depth = 1 + max(x.depth for x in inputs)
    conditions = {holds.node for x in inputs for holds, _ in x.cases[:-1]}
    is_too_deep = depth > _DEEPEST and _may_assume_rank(builder, inputs)
    if not is_too_deep and len(conditions) <= _MOST_CONDITIONS:
        # If the first cases are at fault, they raise the error again below.
        with contextlib.suppress(ModelError, UnsupportedError):
            results = _for_each_case(builder, inputs, convert, ranks_may_differ=True)
            return [
                dataclasses.replace(x, depth=depth) if isinstance(x, DynamicRank) else x
                for x in results
            ]
    return convert(builder, [_assumed(builder, x, "an input") for x in inputs])


def _at_highest_rank(builder: Builder, value: DynamicRank) -> Value:
    """Any case, with axes of size 1 in front."""
    highest = value.cases[0][1].ndim

    def padded(inner: Builder, case: Sequence[Value]) -> list[OnnxValue]:
        return [inner.call(unsqueeze, x, axes=tuple(range(highest - x.ndim))) for x in case]

    [result] = _for_each_case(builder, [value], padded, ranks_may_differ=False)
    assert isinstance(result, Value)
    return result


def has_one_rank(value: AnyRank) -> bool:
    return isinstance(value, Value) or value.cases[0][1].ndim == value.cases[-1][1].ndim


def one_tensor(builder: Builder, value: AnyRank, what: str) -> Value:
    """A tensor for a place that takes only one rank."""
    if isinstance(value, Value):
        return value
    return (
        _at_highest_rank(builder, value) if has_one_rank(value) else _assumed(builder, value, what)
    )


def as_outputs(builder: Builder, values: Mapping[str, AnyRank]) -> dict[str, Value]:
    """A model's outputs. Where no rank may be assumed, one more output gives all their ranks."""
    builder.origins = ()
    is_fixed = all(map(has_one_rank, values.values()))
    if is_fixed or builder.assumes:
        return {
            name: one_tensor(builder, x, f"output {quoted(name)}") for name, x in values.items()
        }
    outputs = {
        name: x if isinstance(x, Value) else _at_highest_rank(builder, x)
        for name, x in values.items()
    }
    ranks = [by_case(x, rank) for x in values.values()]
    return outputs | {RANKS: builder.symbolic(ranks, (len(ranks),), "int64")}
