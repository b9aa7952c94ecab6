"""Reductions and running totals."""

from tensorkiln.frontend.onnx.registry import OnnxNode, converts
from tensorkiln.graph.graph import Value
from tensorkiln.graph.ops import reduction, scan


def _register_reduce(op_type: str, kind: str, axes_as_input: int = 18) -> None:
    @converts(op_type)
    def by_attribute(
        node: OnnxNode, x: Value, *, axes: tuple[int, ...] = (), keepdims: int = 1
    ) -> Value:
        chosen = axes or tuple(range(x.ndim))
        return node.call(reduction.reduce, x, kind=kind, axes=chosen, keepdims=bool(keepdims))

    @converts(op_type, since=axes_as_input)
    def by_input(
        node: OnnxNode,
        x: Value,
        axes: Value | None = None,
        *,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Value:
        chosen = node.numbers(axes, "axes") if axes else ()
        if not chosen and not noop_with_empty_axes:
            chosen = tuple(range(x.ndim))
        return node.call(reduction.reduce, x, kind=kind, axes=chosen, keepdims=bool(keepdims))


def _register_locate(op_type: str, largest: bool) -> None:
    @converts(op_type)
    def locate(
        node: OnnxNode, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Value:
        keep, last = bool(keepdims), bool(select_last_index)
        return node.call(reduction.locate, x, largest=largest, axis=axis, keepdims=keep, last=last)


def _register_cumulative(op_type: str, product: bool) -> None:
    @converts(op_type)
    def cumulative(
        node: OnnxNode, x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0
    ) -> Value:
        return node.call(
            scan.cumulative,
            x,
            product=product,
            axis=node.number(axis, "axis"),
            exclusive=bool(exclusive),
            reverse=bool(reverse),
        )


_register_reduce("ReduceSum", "sum", axes_as_input=13)
_register_reduce("ReduceProd", "prod")
_register_reduce("ReduceMax", "max")
_register_reduce("ReduceMin", "min")
_register_reduce("ReduceMean", "mean")
_register_reduce("ReduceL1", "l1")
_register_reduce("ReduceL2", "l2")
_register_reduce("ReduceSumSquare", "sum_square")
_register_reduce("ReduceLogSum", "log_sum")
_register_reduce("ReduceLogSumExp", "log_sum_exp")
_register_locate("ArgMax", largest=True)
_register_locate("ArgMin", largest=False)
_register_cumulative("CumSum", product=False)
_register_cumulative("CumProd", product=True)
