"""The loops of a scatter-add, which sums rows into data-dependent places."""

from tensorkiln import te
from tensorkiln.graph.ops.procedure import LoopBuilder
from tensorkiln.graph.ops.sizes import simplest
from tensorkiln.ir.opaque import Operation, Result


def written_out(operation: Operation) -> Operation:
    """An accumulation as a procedure. It goes in order, so its sums are the same in every run."""
    [result] = map(te.Tensor, operation.results)
    loops = LoopBuilder(
        "accumulate", list(map(te.Tensor, operation.inputs)), [(result.shape, result.dtype)]
    )
    (rows, values), [sums] = loops.inputs, loops.results
    with loops.each(sums.shape) as at:
        sums[at] = 0
    with loops.each(rows.shape) as outer:
        number = loops.let(rows[outer])
        with loops.when((number > 0) & (number <= sums.shape[0])), loops.each(sums.shape[1:]) as at:
            place = (simplest(number) - 1, *at)
            sums[place] = sums[place] + values[(*outer, *at)]
    [made] = (tensor.node for tensor in loops.finish())
    assert isinstance(made, Result)
    return Operation(made.operation.kind, operation.inputs, operation.results, operation.origins)
