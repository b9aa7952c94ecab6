"""`te.grad`: goes through the tensors from the output back."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from tensorkiln.errors import ModelError, UnsupportedError, quoted
from tensorkiln.ir import dtypes, index, scalar
from tensorkiln.ir.expr import Expr, Load, Storage, axes_of, show_shape
from tensorkiln.ir.opaque import Accumulation, Result
from tensorkiln.ir.rewrite import positions, redirect
from tensorkiln.ir.tensor import Compute, SelfReference, Tensor, loads, producers_first, self_reads
from tensorkiln.te import tensor as te
from tensorkiln.te.autodiff.backward import Backward, Flow, Use, named_tensor
from tensorkiln.te.autodiff.solving import Solver
from tensorkiln.te.autodiff.transposing import contribution
from tensorkiln.te.expr import Expr as Value


def grad(
    output: te.Tensor, tensors: Sequence[te.Tensor], head: te.Tensor | None = None
) -> list[te.Tensor]:
    """For each of the tensors, the gradient of the sum of `output * head`, or of `output`."""
    wanted = [tensors] if isinstance(tensors, te.Tensor) else tensors
    if not isinstance(wanted, list | tuple):
        raise ModelError(f"te.grad takes a list of tensors, not {tensors!r}")
    for tensor in (output, *wanted, *([] if head is None else [head])):
        _check_float(tensor)
    dtype = dtypes.computed(output.dtype)
    if head is None:
        head = te.compute(output.shape, lambda *_: Value(scalar.const(1, dtype)), "head")
    if head.node.shape != output.node.shape:
        raise ModelError(
            f"the head has shape {show_shape(head.node.shape)}, but must have that of"
            f" {quoted(output.name)}, {show_shape(output.node.shape)}"
        )
    sweep = _Sweep(output.node, [tensor.node for tensor in wanted])
    sweep.run(_sum([head.node], output.node, dtype, head.name))
    return [te.Tensor(sweep.gradient(tensor.node)) for tensor in wanted]


def _check_float(tensor: Any) -> None:
    if not isinstance(tensor, te.Tensor):
        raise ModelError(f"te.grad takes tensors, not {tensor!r}")
    if not dtypes.is_float(tensor.dtype):
        raise UnsupportedError(
            f"{quoted(tensor.name)} has type {tensor.dtype}, and only floats have gradients"
        )


def _added(terms: Sequence[Expr], dtype: str) -> Expr:
    return scalar.cast(scalar.reduce("add", terms), dtype) if terms else scalar.const(0, dtype)


def _sum(parts: Sequence[Tensor], like: Tensor, dtype: str, name: str) -> Tensor:
    if len(parts) == 1 and (parts[0].dtype, parts[0].name) == (dtype, name):
        return parts[0]
    axes = axes_of(like.shape)
    return named_tensor(axes, _added([scalar.load(x, axes) for x in parts], dtype), name)


class _Sweep:
    def __init__(self, output: Tensor, wanted: Sequence[Tensor]) -> None:
        self._output, self._order = output, producers_first([output])
        self._parts: dict[Storage, list[Tensor]] = defaultdict(list)
        # The wanted tensors that each one depends on, and who takes an index from each of those.
        self._causes: dict[Storage, set[Tensor]] = defaultdict(set)
        self._indexed: dict[Tensor, Tensor] = {}
        for tensor in self._order:
            own = {tensor}.intersection(wanted)
            self._causes[tensor] = own.union(*(self._causes[x] for x in tensor.inputs))

    def run(self, head: Tensor) -> None:
        self._parts[self._output].append(head)
        for tensor in reversed(self._order):
            if self._parts[tensor] and any(self._causes[source] for source in tensor.inputs):
                if isinstance(tensor, Compute):
                    self._through_expression(tensor)
                elif isinstance(tensor, Result):
                    self._through_operation(tensor)

    def gradient(self, tensor: Tensor) -> Tensor:
        if not self._parts[tensor] and tensor in self._indexed:
            raise UnsupportedError(
                f"{quoted(self._indexed[tensor].name)} depends on {quoted(tensor.name)} only"
                " through an integer index, so there is no gradient"
            )
        return _sum(self._parts[tensor], tensor, tensor.dtype, f"{tensor.name}_grad")

    def _total(self, tensor: Tensor) -> Tensor:
        dtype = dtypes.computed(tensor.dtype)
        total = _sum(self._parts[tensor], tensor, dtype, f"{tensor.name}_grad")
        self._parts[tensor] = [total]
        return total

    def _through_expression(self, tensor: Compute) -> None:
        for load in loads(*(i for read in loads(tensor.body) for i in read.indices)):
            self._indexed |= dict.fromkeys(self._causes[load.source], tensor)
        backward = Backward(
            tensor.name,
            lambda x: isinstance(x.source, SelfReference) or bool(self._causes[x.source]),
        )
        total = self._total(tensor)
        body = redirect(tensor.body, {load.source: tensor for load in self_reads(tensor.body)})
        if body is not tensor.body:
            total = _adjoint_recurrence(tensor, body, total)
        self._spread(backward, backward.split(body, tensor.axes), tensor, total)
        for stored in reversed(list(backward.hoisted)):
            if self._parts[stored]:
                self._spread(backward, stored.body, stored, self._total(stored))
        self._parts[tensor] = [total]  # a recurrence's reads of itself are counted in it already

    def _spread(self, backward: Backward, body: Expr, tensor: Compute, total: Tensor) -> None:
        flow = Flow(Load(total, tuple(positions(tensor.axes))))
        for use in list(backward.uses(body, tensor.axes, flow)):
            source = use.load.source
            assert isinstance(source, Tensor)
            self._parts[source].append(contribution(use, source, f"{source.name}_grad"))

    def _through_operation(self, result: Result) -> None:
        if not isinstance(result.operation.kind, Accumulation):
            raise UnsupportedError(
                f"{quoted(result.name)} is an opaque stage, so there is no gradient through it;"
                " write it as a tensor expression"
            )
        (rows, values), total = result.inputs, self._total(result)
        axes, count = axes_of(values.shape), len(rows.shape)
        row = scalar.cast(Load(rows, axes[:count]), dtypes.INDEX)
        value = Load(total, (index.sub(row, 1), *axes[count:]))
        body = scalar.where(index.less(0, row), value, scalar.const(0, value.dtype))
        self._parts[values].append(named_tensor(axes, body, f"{values.name}_grad"))


def _adjoint_recurrence(tensor: Compute, body: Expr, head: Tensor) -> Tensor:
    """An element's gradient takes in those of the elements that read it: a recurrence again."""
    own, axes = SelfReference(head.name, head.dtype, head.shape), axes_of(head.shape)
    backward = Backward(tensor.name, lambda load: load.source is tensor)
    flow = Flow(Load(own, tuple(positions(tensor.axes))))
    uses: list[Use] = [x for x in backward.uses(body, tensor.axes, flow) if x.load.source is tensor]
    terms = [Solver(use, positions(axes), may_split=False).total() for use in uses]
    return named_tensor(axes, _added([Load(head, axes), *terms], head.dtype), head.name)
