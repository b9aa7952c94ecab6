"""Values that a model declares as 16-bit floats, but that stay float32 until they must round."""

from tensorkiln import te
from tensorkiln.graph.graph import Value
from tensorkiln.graph.ops.elementwise import cast
from tensorkiln.graph.ops.registry import operator


@operator
def declared(x: te.Tensor, *, dtype: str) -> te.Tensor:
    """A float32 result in its declared type. The builder gives other operators `x` instead."""
    return cast(x, dtype=dtype)


def unrounded(value: Value) -> Value | None:
    """The float32 value behind one that is only declared to be narrower."""
    call = value.folded or value.call
    return call.inputs[0] if call and call.op is declared else None
