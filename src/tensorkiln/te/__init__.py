"""Tensor expressions: say what each element is, and the compiler finds the loops."""

from typing import TYPE_CHECKING, Any

from tensorkiln.te.expr import Expr, power
from tensorkiln.te.external import call_extern, extern
from tensorkiln.te.functions import (
    absolute,
    arccos,
    arccosh,
    arcsin,
    arcsinh,
    arctan,
    arctan2,
    arctanh,
    ceil,
    clip,
    cos,
    cosh,
    erf,
    exp,
    exp2,
    expm1,
    floor,
    fmod,
    isfinite,
    isinf,
    isnan,
    log,
    log1p,
    log2,
    log10,
    maximum,
    minimum,
    rint,
    sign,
    sin,
    sinh,
    sqrt,
    square,
    tan,
    tanh,
    trunc,
    where,
)
from tensorkiln.te.reductions import argmax, argmin, max, min, prod, sum
from tensorkiln.te.tensor import (
    Tensor,
    compute,
    constant,
    placeholder,
    recurrence,
    reduce_axis,
    var,
)

if TYPE_CHECKING:
    from tensorkiln.schedule.schedule import Schedule
    from tensorkiln.te.autodiff.reverse import grad

abs = absolute
round = rint

__all__ = [
    "Expr",
    "Schedule",
    "Tensor",
    "abs",
    "absolute",
    "arccos",
    "arccosh",
    "arcsin",
    "arcsinh",
    "arctan",
    "arctan2",
    "arctanh",
    "argmax",
    "argmin",
    "call_extern",
    "ceil",
    "clip",
    "compute",
    "constant",
    "cos",
    "cosh",
    "erf",
    "exp",
    "exp2",
    "expm1",
    "extern",
    "floor",
    "fmod",
    "grad",
    "isfinite",
    "isinf",
    "isnan",
    "log",
    "log1p",
    "log2",
    "log10",
    "max",
    "maximum",
    "min",
    "minimum",
    "placeholder",
    "power",
    "prod",
    "recurrence",
    "reduce_axis",
    "rint",
    "round",
    "sign",
    "sin",
    "sinh",
    "sqrt",
    "square",
    "sum",
    "tan",
    "tanh",
    "trunc",
    "var",
    "where",
]


def __getattr__(name: str) -> Any:
    # These are built on this package, so they cannot be imported along with it.
    if name == "grad":
        from tensorkiln.te.autodiff.reverse import grad

        return grad
    if name != "Schedule":
        raise AttributeError(f"module 'tensorkiln.te' has no attribute {name!r}")
    from tensorkiln.schedule.schedule import Schedule

    return Schedule
