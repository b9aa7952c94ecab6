"""Einstein summation, as a chain of contractions of two operands."""

import collections
import re
from collections.abc import Sequence

from tensorkiln import te
from tensorkiln.errors import ModelError, quoted
from tensorkiln.graph.ops.registry import operator
from tensorkiln.graph.ops.sizes import agree, broadcast_read, broadcast_shapes
from tensorkiln.te import Expr, Tensor
from tensorkiln.te.expr import Size

# A letter, or for an axis under "..." its negative position among them.
Label = str | int
Operand = tuple[Tensor, list[Label]]

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


def _labels(term: str, unnamed: int) -> list[Label]:
    match = _TERM.fullmatch(term)
    if match is None:
        raise ModelError(f'{quoted(term)} in the equation must be letters with at most one "..."')
    return [*match[1], *range(-unnamed if match[2] else 0, 0), *match[3]]


def _parse(equation: str, tensors: Sequence[Tensor]) -> tuple[list[Operand], list[Label]]:
    left, arrow, right = "".join(equation.split()).partition("->")
    terms = left.split(",")
    if len(terms) != len(tensors):
        raise ModelError(f"the equation has {len(terms)} operands, but there are {len(tensors)}")
    operands = [(x, _labels(t, x.ndim - len(t.replace(".", "")))) for x, t in zip(tensors, terms)]
    for term, (x, labels) in zip(terms, operands):
        if len(labels) != x.ndim:
            raise ModelError(f"{quoted(term)} in the equation does not fit {x.ndim} axes")
    counts = collections.Counter(label for _, labels in operands for label in labels)
    if not arrow:
        right = "..." + "".join(sorted(c for c in counts if isinstance(c, str) and counts[c] == 1))
    result = _labels(right, sum(isinstance(label, int) for label in counts))
    if len(set(result)) < len(result) or not all(label in counts for label in result):
        raise ModelError(f"the result {quoted(right)} must use letters of the operands, once each")
    return operands, result


def _sizes(operands: Sequence[Operand]) -> dict[Label, Size]:
    """A label's axes broadcast across operands, but must be equal within one."""
    sizes: dict[Label, Size] = {}
    for x, labels in operands:
        own: dict[Label, Size] = {}
        for label, size in zip(labels, x.shape):
            own[label] = agree(own.get(label, size), size, f"the sizes of {label}")
        for label, size in own.items():
            [sizes[label]] = broadcast_shapes([sizes.get(label, 1)], [size])
    return sizes


def _contract(operands: Sequence[Operand], result: list[Label]) -> Operand:
    if len(operands) == 1 and operands[0][1] == result:
        return operands[0]
    sizes = _sizes(operands)

    def element(*at: Expr) -> Expr:
        summed = {label: te.reduce_axis(n) for label, n in sizes.items() if label not in result}
        place = dict(zip(result, at)) | summed
        first, *others = (
            broadcast_read(x, [place[label] for label in own], [sizes[label] for label in own])
            for x, own in operands
        )
        return te.sum(first * others[0] if others else first, axis=list(summed.values()))

    return te.compute([sizes[label] for label in result], element, "einsum"), result


@operator
def einsum(*tensors: Tensor, equation: str) -> Tensor:
    operands, result = _parse(equation, tensors)

    def still_needed(chosen: Sequence[Operand], others: Sequence[Operand]) -> list[Label]:
        needed = {*result, *(label for _, labels in others for label in labels)}
        own = dict.fromkeys(label for _, labels in chosen for label in labels)
        return [label for label in own if label in needed] if others else result

    # What only one operand has is summed before any product.
    operands = [
        _contract([operand], still_needed([operand], operands[:n] + operands[n + 1 :]))
        for n, operand in enumerate(operands)
    ]
    while len(operands) > 1:
        pair, rest = operands[:2], operands[2:]
        operands = [_contract(pair, still_needed(pair, rest)), *rest]
    return operands[0][0]
