"""Steps of a random graph that move data, work out shapes, or let data decide a size."""

import numpy as np
from onnx import numpy_helper

from tests.support.onnx_fuzzer.random_arithmetic import any_axis, cast_to, is_number, partner
from tests.support.onnx_fuzzer.random_builder import ONE, is_fixed, need, pair


def ranked(g, condition=lambda x: True):
    return g.pick(lambda x: x.ndim and condition(x))


def size_of(g, x, axis):
    """One size as a list, in the ways that exporters write it."""
    axis %= x.ndim
    with g.aside():
        if is_fixed(x.shape[axis]) and g.chance(0.7):
            return g.constant([x.shape[axis][0]])
        if g.chance(0.5):
            return g.add("Shape", x, start=axis, end=axis + 1)
        size = g.add("Gather", g.add("Shape", x), g.constant(axis))
        return g.add("Unsqueeze", size, g.constant([0]))


def numbers(g, values, other=None):
    """A constant list, or now and then an input, from which the run then reads sizes."""
    if g.chance(0.15):
        return g.fed(np.array(x, np.int64) for x in (values, other or values))
    return g.constant(values)


def transpose(g):
    x = ranked(g, lambda x: x.ndim > 1)
    return g.add("Transpose", x, perm=g.sample(range(x.ndim), x.ndim))


def reshape(g):
    x = ranked(g)
    axis = g.randrange(x.ndim)
    with g.aside():
        sizes = [size_of(g, x, n) for n in range(x.ndim)]
        kind = g.choice(("merge", "split", "shuffle"))
        if kind == "merge" and axis:
            sizes[axis - 1 : axis + 1] = [g.add("Mul", *sizes[axis - 1 : axis + 1])]
        elif kind == "split":
            factor = g.choice([n for n in (1, 2, 3, 4) if all(s % n == 0 for s in x.shape[axis])])
            part = g.constant([factor])
            sizes[axis : axis + 1] = g.sample((part, g.add("Div", sizes[axis], part)), 2)
        else:
            g.shuffle(sizes)
        if x.is_filled and g.chance(0.4):
            sizes[g.randrange(len(sizes))] = g.constant([-1])
        shape = g.add("Concat", *sizes, axis=0)
    return g.add("Reshape", x, shape, allowzero=int(not x.is_filled))


def change_rank(g):
    x = g.pick()
    if ONE in x.shape and g.chance(0.6):
        return g.add("Squeeze", x, g.constant([x.shape.index(ONE)]))
    if x.ndim and x.is_filled and g.chance(0.4):
        return g.add("Flatten", x, axis=g.randint(0, x.ndim))
    return g.add("Unsqueeze", x, g.constant([g.randint(-x.ndim - 1, x.ndim)]))


def slices(g):
    x = ranked(g)
    axes = g.sample(range(x.ndim), g.randint(1, min(x.ndim, 2)))
    steps = [g.choice((1, 1, 1, 2, 3, -1, -2)) for _ in axes]
    # Going backwards, numpy and the specification clamp a start before the first element apart.
    starts = [g.choice((0, 0, 1, 2, -2, -3) if n > 0 else (-1, 3, 2**62)) for n in steps]
    ends = [g.choice((2**63 - 1, -1, 3, 5, 12) if n > 0 else (-(2**63), 0, -4)) for n in steps]
    bounds = [numbers(g, starts, [abs(n) // 2 for n in starts]), numbers(g, ends)]
    if len(axes) == 1 and steps[0] > 0 and g.chance(0.3):
        with g.aside():
            bounds[g.randrange(2)] = g.add("Div", size_of(g, x, axes[0]), g.constant([2]))
    return g.add("Slice", x, *bounds, g.constant(axes), g.constant(steps))


def concat(g):
    x = ranked(g)
    axis = g.randrange(x.ndim)

    def with_size(shape, size):
        return (*shape[:axis], size, *shape[axis + 1 :])

    fitting = [y for y in g.pool if (y.dtype, y.ndim) == (x.dtype, x.ndim)]
    fitting = [y for y in fitting if with_size(y.shape, ONE) == with_size(x.shape, ONE)]
    others = [
        g.choice(fitting) if g.chance(0.6) else g.weight(with_size(x.shape, g.size()), x.dtype)
        for _ in range(g.randint(1, 3))
    ]
    return g.add("Concat", *g.sample([x, *others], len(others) + 1), axis=axis)


def split(g):
    x = ranked(g)
    axis = any_axis(g, x)
    with g.aside():
        first = g.constant([g.randint(0, min(x.shape[axis]))])
        lengths = g.add("Concat", first, g.add("Sub", size_of(g, x, axis), first), axis=0)
    return g.choice(g.add("Split", x, lengths, axis=axis, outputs=2))


def pad(g):
    x, mode = ranked(g, is_number), g.choice(("constant", "constant", "edge", "reflect", "wrap"))
    most = [2 if mode == "constant" else min(2, min(size) - 1) for size in x.shape] * 2
    need(min(most) >= 0)
    pads = numbers(g, *([g.randint(0, n) * g.randint(0, 1) for n in most] for _ in range(2)))
    fill = [g.constant(g.randint(0, 2), x.dtype)] * (mode == "constant")
    return g.add("Pad", x, pads, *fill, mode=mode)


def repeat(g):
    x = g.pick()
    if x.ndim and g.chance(0.4):
        return g.add("Tile", x, numbers(g, [g.choice((1, 1, 2, 3)) for _ in x.shape]))
    other = partner(g, x)
    need(other.ndim)
    with g.aside():
        shape = g.add("Shape", other)
    return g.add("Expand", x, shape)


def _indices(g, shape, size, is_distinct=False):
    """Valid along an axis of that size, and distinct along their own last axis if asked."""

    def draw(sizes, limit):
        need(limit >= (sizes[-1] if is_distinct else 1))
        if is_distinct:
            found = g.generator.random((*sizes[:-1], limit)).argsort()[..., : sizes[-1]]
        else:
            found = g.generator.integers(0, limit, sizes)
        return np.asarray(found - limit * (g.generator.random(sizes) < 0.2))

    if is_fixed(size, *shape) and g.chance(0.5):
        return g.constant(draw([a for a, _ in shape], size[0]))
    return g.fed([draw([sizes[n] for sizes in shape], size[n]) for n in (0, 1)])


def gather(g):
    x = ranked(g, lambda x: x.is_filled)
    axis = g.randrange(x.ndim)
    if g.chance(0.25):
        shape = [*x.shape[:-1], pair(g.randint(1, 4))]
        return g.add("GatherElements", x, _indices(g, shape, x.shape[-1]), axis=x.ndim - 1)
    indices = _indices(g, [g.size() for _ in range(g.randint(0, 2))], x.shape[axis])
    need(indices.is_filled)
    return g.add("Gather", x, indices, axis=axis)


def scatter(g):
    x = ranked(g, lambda x: x.is_filled and x.is_finite and is_number(x) and x.size < 2000)
    reduction = g.choice(("none", "none", "max", "min", *["add"] * (not x.is_float)))
    count, is_distinct = pair(g.randint(1, 3)), reduction == "none"
    if g.chance(0.5) or x.ndim > 3:
        with g.aside():
            rows = g.add(
                "Unsqueeze", _indices(g, [count], x.shape[0], is_distinct), g.constant([1])
            )
        op, places, shape, given = "ScatterND", rows, [count, *x.shape[1:]], {}
    else:
        shape, given = [*x.shape[:-1], count], {"axis": x.ndim - 1}
        op, places = "ScatterElements", _indices(g, shape, x.shape[-1], is_distinct)
    updates = g.weight(shape, x.dtype)
    need(updates.is_finite)
    return g.add(op, x, places, updates, reduction=reduction, **given)


def top_k(g):
    # The reference negates, which misorders unsigned integers and the least signed one.
    x = ranked(g, lambda x: x.is_float and x.is_exact and x.is_finite and x.is_filled)
    axis = any_axis(g, x)
    k = numbers(g, *([g.randint(1, min(x.shape[axis]))] for _ in range(2)))
    return g.add("TopK", x, k, axis=axis, largest=g.randint(0, 1), outputs=2)[0]


def select(g):
    """Data decides how many elements there are."""
    x = ranked(g, lambda x: x.size < 5000)
    if g.chance(0.3):
        axis = g.randrange(x.ndim)
        return g.add("Compress", x, g.input([x.shape[axis]], "bool"), axis=axis)
    mask = x if x.is_exact and g.chance(0.5) else g.input(x.shape[: g.randint(1, x.ndim)], "bool")
    places = g.add("Transpose", g.add("NonZero", mask), perm=[1, 0])
    return g.add("GatherND", x, places) if places.is_filled else places


def from_sizes(g):
    """Sizes become data: a count, positions, or a filled tensor."""
    x, kind = ranked(g, is_number), g.choice(("count", "range", "filled"))
    with g.aside():
        size = size_of(g, x, -1)
        if kind == "filled":
            fill = numpy_helper.from_array(np.ones(1, x.dtype))
            made = g.add("ConstantOfShape", g.add("Shape", x), value=fill)
        elif kind == "range":
            limit = g.add("Squeeze", size, g.constant([0]))
            made = cast_to(g, g.add("Range", g.constant(0), limit, g.constant(1)), x.dtype)
        else:
            op = g.choice(("Add", "Sub", "Mul", "Mod", "Div", "Min", "Max"))
            made = cast_to(g, g.add(op, size, g.constant([g.randint(2, 5)])), x.dtype)
    return g.add(g.choice(("Add", "Mul")), x, made)


def rearrange(g):
    x = ranked(g, lambda x: x.ndim > 1 and x.is_filled)
    if x.ndim == 4 and all(n % 4 == 0 for n in x.shape[1]):
        return g.add("DepthToSpace", x, blocksize=2, mode=g.choice(("DCR", "CRD")))
    return g.add("Trilu", x, g.constant(g.randint(-2, 2)), upper=g.randint(0, 1))


STEPS = {
    transpose: 6,
    reshape: 6,
    change_rank: 3,
    slices: 5,
    concat: 4,
    split: 2,
    pad: 3,
    repeat: 2,
    gather: 3,
    scatter: 2,
    top_k: 1,
    select: 2,
    from_sizes: 2,
    rearrange: 1,
}
