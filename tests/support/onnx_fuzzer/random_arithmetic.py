"""Steps of a random graph that compute: each adds a few nodes to a `Builder`."""

import math

import numpy as np
from onnx import helper

from tests.support.onnx_fuzzer.random_builder import ONE, is_fixed, need, pair

FLOATS = ("float32",) * 5 + ("float16", "bfloat16", "float64")
INTEGERS = ("int64", "int32", "int32", "int8", "uint8", "int16", "uint32", "uint64")
_UNARY = "Relu Relu Relu Neg Abs Tanh Sigmoid Exp Erf Gelu Softplus LeakyRelu HardSwish Sin Elu"


def floats(g, least_rank=0, condition=lambda x: True):
    return g.pick(lambda x: x.is_float and x.ndim >= least_rank and condition(x))


def is_number(x):
    return x.dtype != "bool"


def is_integer(x):
    return is_number(x) and not x.is_float


def any_axis(g, x):
    return g.randrange(-x.ndim, x.ndim)


def cast_to(g, x, dtype):
    return g.add("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def _broadcasts(a, b):
    return all(m == n or ONE in (m, n) for m, n in zip(a.shape[::-1], b.shape[::-1]))


def partner(g, x, dtype=None, is_exact=False):
    """An old or new tensor that broadcasts with another."""
    dtype = dtype or x.dtype
    old = [y for y in g.pool if y.dtype == dtype and _broadcasts(x, y)]
    old = [y for y in old if (y.is_exact or not is_exact) and (y is not x or g.chance(0.2))]
    if old and g.chance(0.65):
        return g.choice(old)
    shape = [
        ONE if g.chance(0.3) else g.size() if n == ONE and g.chance(0.3) else n for n in x.shape
    ]
    return g.weight(shape[g.choice((0, g.randint(0, x.ndim))) :], dtype)


def unary(g, x=None):
    x, op = x or floats(g), g.choice(_UNARY.split())
    # The reference's own formulas make NaN of an infinity here, or call float32 functions.
    need(x.is_finite or op not in ("Gelu", "HardSwish", "Softplus", "Sigmoid"))
    need(x.dtype != "float64" or op not in ("Erf", "Gelu", "LeakyRelu", "HardSwish"))
    return g.add(op, x)


def binary(g, x=None):
    x = x or g.pick(is_number)
    op = g.choice(("Add", "Add", "Add", "Sub", "Mul", "Mul", "Max", "Min"))
    return g.add(op, *g.sample((x, partner(g, x)), 2))


def positive_functions(g):
    x = floats(g)
    positive = g.add("Add", g.add("Abs", x), g.constant(0.5, x.dtype))
    op = g.choice(("Sqrt", "Log", "Reciprocal", "Div", "Div", "Pow"))
    if op == "Pow":
        return g.add(op, positive, g.constant(g.choice((2, 3, 0.5, -1, 1.5)), x.dtype))
    return g.add(op, partner(g, x), positive) if op == "Div" else g.add(op, positive)


def clip(g):
    x = g.pick(is_number)
    return g.add("Clip", x, g.constant(g.randint(0, 1), x.dtype), g.constant(2, x.dtype))


def comparison(g):
    x = g.pick(lambda x: x.is_exact and is_number(x))
    if x.is_float and g.chance(0.3):
        return g.add(g.choice(("IsNaN", "IsInf", "Floor", "Ceil", "Round")), x)
    op = g.choice(("Less", "Greater", "Equal", "LessOrEqual", "GreaterOrEqual"))
    return g.add(op, x, partner(g, x, is_exact=True))


def logic(g):
    x = g.pick(lambda x: not x.is_float)
    op = ("Bitwise" if is_number(x) else "") + g.choice(("And", "Or", "Xor", "Not"))
    return g.add(op, x) if op.endswith("Not") else g.add(op, x, partner(g, x))


def where(g):
    x = g.pick(is_number)
    return g.add("Where", partner(g, x, "bool"), *g.sample((x, partner(g, x)), 2))


def integer_division(g):
    x = g.pick(
        lambda x: is_integer(x) and all(np.abs(a / 1).max(initial=0) < 1e6 for a in x.arrays)
    )
    divisors = (2, 3, 7, 8) if x.dtype.startswith("u") else (2, 3, 8, -2, -5)
    op, attributes = g.choice((("Div", {}), ("Mod", {}), ("Mod", {"fmod": 1})))
    return g.add(op, x, g.constant(g.choice(divisors), x.dtype), **attributes)


def cast(g):
    x, dtype = g.pick(), g.choice((*FLOATS, *INTEGERS, "bool"))
    if x.is_float and dtype not in FLOATS:
        need(x.is_exact and x.is_finite)
        # A float beyond an integer's range has no defined value there.
        x = g.add("Clip", x, *(g.constant(n, x.dtype) for n in (-99 * ("u" not in dtype), 99)))
    # The reference rounds twice on its way to bfloat16.
    need(dtype != "bfloat16" or x.dtype in ("float32", "float16", "int8", "uint8", "bool"))
    return cast_to(g, x, dtype)


def reduction(g):
    x = g.pick(lambda x: x.ndim and (x.is_float or x.dtype in ("int32", "int64")))
    kinds = ["Sum", "Sum", "Max", "Min", *["Mean", "Mean", "L2", "SumSquare", "L1"] * x.is_float]
    kind = g.choice(kinds + ["LogSumExp"] * (x.is_float and x.is_finite))
    need(x.is_filled or kind in ("Sum", "L1", "SumSquare"))
    axes = [-1] if g.chance(0.4) else g.sample(range(x.ndim), g.randint(1, x.ndim))
    result = g.add(f"Reduce{kind}", x, g.constant(axes), keepdims=(keeps := int(g.chance(0.6))))
    return g.add(g.choice(("Sub", "Mul")), x, result) if keeps and g.chance(0.5) else result


def scans(g):
    x = g.pick(lambda x: x.ndim and x.is_filled and (x.is_float or x.dtype in ("int32", "int64")))
    if x.is_exact and x.is_finite and g.chance(0.5):
        flags = {name: g.randint(0, 1) for name in ("keepdims", "select_last_index")}
        return g.add(g.choice(("ArgMax", "ArgMin")), x, axis=any_axis(g, x), **flags)
    need(x.size < 5000)
    flags = {name: g.randint(0, 1) for name in ("exclusive", "reverse")}
    return g.add("CumSum", x, g.constant(g.randrange(x.ndim)), **flags)


def normalization(g):
    x = floats(g, 1, lambda x: x.is_filled and x.dtype != "float64")
    op = g.choice(("Softmax", "Softmax", "LogSoftmax", "Layer", "Layer", "RMS", "Instance"))
    axis = -1 if g.chance(0.6) else any_axis(g, x)
    if op.endswith("Softmax"):
        # The reference takes the logarithm of a softmax, which may have underflowed.
        need(op == "Softmax" or all(np.abs(a).max() < 30 for a in x.arrays))
        return g.add(op, x, axis=axis)
    need(op != "Instance" or x.ndim > 2)
    shape = x.shape[1:2] if op == "Instance" else x.shape[axis:]
    weights = [g.weight(shape, x.dtype) for _ in range(1 if op == "RMS" else 2)]
    return g.add(f"{op}Normalization", x, *weights, **({} if op == "Instance" else {"axis": axis}))


def batch_norm(g, x=None):
    x = x or floats(g, 2)
    need(is_fixed(x.shape[1]) and x.dtype != "float64")
    arrays = [g.values([x.shape[1][0]], x.dtype) for _ in range(4)]
    arrays[3] = (np.abs(arrays[3]) + 0.5).astype(x.dtype)
    return g.add("BatchNormalization", x, *map(g.constant, arrays))


def scale_for(*sizes):
    return 1 / math.sqrt(max(math.prod(map(max, sizes)), 1))


def dense(g, x, width):
    return g.add("MatMul", x, g.weight([x.shape[-1], width], x.dtype, scale_for(x.shape[-1])))


def product(g):
    x = g.pick(lambda x: x.ndim and (x.is_float or x.dtype in ("int32", "int64")))
    width, inner = pair(g.choice((48, 100, 256))) if g.is_large else g.size(), x.shape[-1]
    kind = g.choice(("dense", "dense", "old", "batched", "left", "gemm", "einsum", "vector"))
    if kind == "old":
        y = g.pick(lambda y: y.dtype == x.dtype and y.ndim > 1 and y.shape[-1] == inner)
        order = [*range(y.ndim - 2), y.ndim - 1, y.ndim - 2]
        return g.add("MatMul", x, g.add("Transpose", y, perm=order))
    if kind in ("batched", "vector"):
        batch = [g.choice((n, ONE)) for n in x.shape[:-2]]
        shape = [inner] if kind == "vector" else [*batch, inner, width]
        return g.add("MatMul", x, g.weight(shape, x.dtype, scale_for(inner)))
    if kind == "left" and x.ndim > 1:
        return g.add("MatMul", g.weight([width, x.shape[-2]], x.dtype, scale_for(x.shape[-2])), x)
    if kind == "gemm" and x.ndim == 2 and x.is_float:
        a, b = g.randint(0, 1), g.randint(0, 1)
        w = g.weight([x.shape[1 - a], width][:: 1 - 2 * b], x.dtype, scale_for(x.shape[1 - a]))
        bias = g.weight(g.choice(([width], [x.shape[a], ONE], [])), x.dtype)
        y = g.add("Gemm", x, w, bias, transA=a, transB=b, alpha=g.choice((1.0, 0.5)), beta=2.0)
        return batch_norm(g, y) if g.chance(0.3) else y
    if kind == "einsum" and x.is_finite:
        own = "abcdef"[: x.ndim]
        shared = g.sample(range(x.ndim), g.randint(1, min(x.ndim, 2)))
        kept = [c for c in own + "z" if c != own[shared[0]]]
        terms = f"{own},{''.join(own[n] for n in shared)}z->{''.join(g.sample(kept, len(kept)))}"
        w = g.constant(g.values([*(x.shape[n][0] for n in shared), width[0]], x.dtype, 0.3))
        need(is_fixed(*(x.shape[n] for n in shared)))
        return g.add("Einsum", x, w, equation=terms)
    return dense(g, x, width)


STEPS = {
    unary: 8,
    binary: 12,
    positive_functions: 3,
    clip: 1,
    comparison: 3,
    logic: 2,
    where: 3,
    integer_division: 2,
    cast: 4,
    reduction: 7,
    scans: 2,
    normalization: 5,
    batch_norm: 1,
    product: 8,
}
