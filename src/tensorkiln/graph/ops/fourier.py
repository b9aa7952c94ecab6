"""Fourier transforms, as contractions where their length allows.

Signals come and go as (..., sample, part), where the parts are the real one and perhaps the
imaginary one. In between they are (..., part, sample), so that vectors run along the samples.
A long transform is a chain of short ones. A length that does not factor, or is symbolic, takes
passes of butterflies, by way of a convolution unless it is a power of two (Bluestein's algorithm).
"""

import math
from collections.abc import Callable

from tensorkiln import te
from tensorkiln.errors import ModelError
from tensorkiln.graph.ops.elementwise import size_as
from tensorkiln.graph.ops.procedure import LoopBuilder, share_of_a_task
from tensorkiln.graph.ops.registry import operator, require
from tensorkiln.graph.ops.reshape import regroup
from tensorkiln.graph.ops.sizes import (
    Shape,
    ceildiv,
    larger,
    product,
    proved,
    require_rank,
    require_shape,
    same,
    simplest,
    smaller,
)
from tensorkiln.graph.ops.views import transpose
from tensorkiln.ir import interpret
from tensorkiln.te import Expr, Tensor
from tensorkiln.te.expr import Size
from tensorkiln.te.functions import select
from tensorkiln.te.tensor import view_as_constant

_WIDE = "float64"
# Up to this length, one contraction beats a chain of them.
_DIRECT = 256
# Up to this length, float32 rounds the tiny bins of a smooth signal to exactly zero too often.
_SHORT = 64
_LONGEST = 2**30
# The most of one pass that a task takes.
_BUTTERFLIES = 2048


def _root(power: Size, order: Size, part: Expr, sign: int) -> Expr:
    """One part of `exp(sign * 2 pi i * power / order)`. It is exact on the axes."""
    turn = simplest(power % order)
    angle = size_as(turn, _WIDE) / size_as(order, _WIDE) * (2 * math.pi)
    value = select(part == 0, te.cos(angle), te.sin(angle) * sign)
    return select(4 * turn % order == 0, te.rint(value), value)


def _table(shape: Shape, entry: Callable[..., Expr], name: str) -> Tensor:
    """A tensor that reads nothing. If its shape is fixed it is a constant, which can be packed."""
    table = te.compute(shape, entry, name)
    array = interpret.fold(table.node)
    return table if array is None else view_as_constant(array, name)


def _times(a: Callable[[Size], Expr], parts: Size, b: Callable[[Size], Expr], part: Expr) -> Expr:
    """The real or imaginary `part` of a complex product. `a` is real if it has only one part."""
    straight = a(0) * b(part)
    if same(parts, 1):
        return straight
    crossed = a(1) * b(1 - part)
    return select(part == 0, straight - crossed, straight + crossed)


def _direct(x: Tensor, count: Size, sign: int) -> Tensor:
    *rows, parts, n = x.shape

    def entry(p: Expr, j: Expr, q: Expr, k: Expr) -> Expr:
        value = _root(j * k, n, (p + q) % 2, sign)
        return select(p > q, -value, value).astype(x.dtype)

    matrix = _table((parts, n, 2, count), entry, "twiddles")

    def transform(*at: Expr) -> Expr:
        p, j = te.reduce_axis(parts, "p"), te.reduce_axis(n, "j")
        return te.sum(x(*at[:-2], p, j) * matrix(p, j, *at[-2:]), [p, j])

    return te.compute((*rows, 2, count), transform, "dft")


def _factored(x: Tensor, factors: Shape, sign: int) -> Tensor:
    """A transform down the columns of the samples as a matrix, twiddles, and one along the rows."""
    if len(factors) == 1:
        return _direct(x, factors[0], sign)
    *rows, parts, n = x.shape
    a, b = factors[0], product(factors[1:])
    columns = te.compute(
        (*rows, b, parts, a), lambda *at: x(*at[:-3], at[-2], at[-1] * b + at[-3]), "columns"
    )
    first = _direct(columns, a, sign)
    turns = _table((a, 2, b), lambda k, q, j: _root(k * j, n, q, sign).astype(x.dtype), "turns")

    def turned(*at: Expr) -> Expr:
        *row, k, q, j = at
        return _times(lambda p: first(*row, j, p, k), 2, lambda p: turns[k, p, j], q)

    second = _factored(te.compute((*rows, a, 2, b), turned, "turned"), factors[1:], sign)
    return te.compute(
        (*rows, 2, n), lambda *at: second(*at[:-2], at[-1] % a, at[-2], at[-1] // a), "spectrum"
    )


def _factors(n: int) -> Shape | None:
    """Few short factors that are about equal, if there are any."""
    if n <= _DIRECT:
        return (n,)
    stages = math.ceil(math.log(n, _DIRECT // 2))
    divisors = (d for d in range(2, _DIRECT + 1) if n % d == 0)
    best = min(divisors, key=lambda d: abs(math.log(d) - math.log(n) / stages), default=None)
    if best is None or (rest := _factors(n // best)) is None:
        return None
    return best, *rest


def _by_halving(x: Tensor, passes: Size, roots: Tensor, sign: int) -> Callable[..., Expr]:
    """Stockham's transform of (1, part, sample, row), with `2**passes` samples or none.

    Each pass reads one buffer and writes the other, in runs that double in length.
    """
    _, _, samples, rows = x.shape
    loops = LoopBuilder("fft", [x, roots], [((2, *x.shape[1:]), x.dtype)], updates=[(0, 0)])
    data, turns = loops.results[0].viewed((2, 2, samples * rows)), loops.inputs[1]
    half, share = samples // 2 * rows, share_of_a_task(_BUTTERFLIES)
    with loops.range(passes) as step, loops.rows(ceildiv(half, share), 8 * share) as task:
        scale, old, new = _power_of_two(step), step % 2, 1 - step % 2
        run, start = larger(rows, 1) * scale, task * share
        end = smaller(start + share, half)
        with loops.range(ceildiv(end, run) - start // run) as number:
            p = start // run + number
            cos, sin = turns[0, p * scale], turns[1, p * scale] * sign
            first = larger(start, p * run)
            for offset in loops.along(smaller(end, (p + 1) * run) - first):
                i = first + offset
                a, b = ([data[old, part, j] for part in (0, 1)] for j in (i, i + half))
                real, imaginary = a[0] - b[0], a[1] - b[1]
                turned = real * cos - imaginary * sin, real * sin + imaginary * cos
                places = [data[new, part, i + n * run] for n in (p, p + 1) for part in (0, 1)]
                loops.assign(places, [a[0] + b[0], a[1] + b[1], *turned])
    [both] = loops.finish()
    return lambda *at: both(passes % 2, *at)


def _power_of_two(exponent: Size) -> Size:
    power = simplest(size_as(1, "int64") << size_as(exponent, "int64"))
    return smaller(larger(power, 1), 2 * _LONGEST)


def _bits(count: Size) -> Size:
    """The least exponent whose power of two is at least `count`."""
    if isinstance(count, int):
        return (count - 1).bit_length()
    exact = te.ceil(te.log(size_as(count, _WIDE) - 0.5) / math.log(2))
    return smaller(larger(simplest(exact.astype("int64")), 0), _LONGEST.bit_length())


def _of_any_length(x: Tensor, count: Size, sign: int) -> Tensor:
    """`j * k` is `(j**2 + k**2 - (k - j)**2) / 2`, so chirps turn the sum into a convolution.

    A length that is a power of two needs none of that: its convolution is empty.
    """
    rows, parts, n = x.shape
    convolves = _power_of_two(_bits(n)) != n
    passes = _bits(simplest(select(convolves, n + count - 1, n)))
    m, extra = _power_of_two(passes), simplest(select(convolves, 1, 0))
    roots = _table((2, m // 2), lambda q, j: _root(j, m, q, 1), "roots")
    chirp = _table((2, n * extra), lambda q, j: _root(j * j, 2 * n, q, sign), "chirp")

    def signal(_: Expr, q: Expr, j: Expr, r: Expr) -> Expr:
        """The chirped rows, and after them the response to convolve them with."""
        plain = x[r, q, j] if same(parts, 2) else select(q == 0, x[r, 0, j], 0)
        chirped = _times(lambda p: x[r, p, j], parts, lambda p: chirp[p, j], q)
        distance = select(j < count, j, m - j)
        response = te.where(distance < n, chirp[q, distance] * (1 - 2 * q), 0)
        return te.where(r < rows, te.where(j < n, te.where(convolves, chirped, plain), 0), response)

    a = _by_halving(te.compute((1, 2, m, rows + extra), signal, "chirped"), passes, roots, sign)
    both = te.compute(
        (1, 2, m, rows * extra),
        lambda _, q, k, r: _times(lambda p: a(p, k, r), 2, lambda p: a(p, k, rows), q),
        "product",
    )
    back = _by_halving(both, passes, roots, -sign)

    def spectrum(r: Expr, q: Expr, k: Expr) -> Expr:
        convolved = _times(lambda p: back(p, k, r), 2, lambda p: chirp[p, k], q) / m
        return te.where(convolves, convolved, a(q, k, r))

    return te.compute((rows, 2, count), spectrum, "spectrum")


def _transform(x: Tensor, count: Size, sign: int) -> Tensor:
    """At least the first `count` frequencies of (..., part, sample)."""
    *rows, parts, n = x.shape
    factors = _factors(n) if isinstance(n, int) else None
    if factors and len(factors) == 1 and parts == 2 and same(count, n) and proved(n % 2 == 0):
        factors = (2, n // 2)  # half the work; a real signal would lose that by turning complex
    if factors and len(factors) == 1:
        return _direct(x, count, sign)
    flat = regroup(x, (product(rows), parts, n))
    y = _factored(flat, factors, sign) if factors else _of_any_length(flat, count, sign)
    return regroup(y, (*rows, *y.shape[1:]))


def _working_type(x: Tensor, length: Size, inverse: bool, onesided: bool) -> str:
    # A real signal's spectrum has exact zeros and symmetries, and chirps magnify rounding errors.
    is_complex = same(x.shape[-1], 2) and not onesided
    if not (is_complex and isinstance(length, int) and _factors(length)):
        return _WIDE
    return x.dtype if inverse or length > _SHORT else _WIDE


@operator
def dft(x: Tensor, *, axis: int, length: Size, inverse: bool, onesided: bool) -> Tensor:
    """The signal is cut or padded to `length`. One side of a spectrum stands for a real signal."""
    message = f"the length of a transform must be from 1 to {_LONGEST}, but is {{0}}"
    require((length >= 1) & (length <= _LONGEST), message, length)
    parts, length, to_real = x.node.shape[-1].low, larger(length, 1), onesided and inverse
    allowed = (2,) if to_real else (1,) if onesided else (1, 2)
    if parts not in allowed:
        wanted = " or ".join({1: "1 (real)", 2: "2 (complex)"}[count] for count in allowed)
        raise ModelError(f"the last axis of the signal must have size {wanted}, but has {parts}")
    dtype = _working_type(x, length, inverse, onesided)
    others = [a for a in range(x.ndim - 1) if a != axis]
    rows = transpose(x, order=(*others, x.ndim - 1, axis))

    def sample(*at: Expr) -> Expr:
        j = te.minimum(at[-1], length - at[-1]) if to_real else at[-1]
        value = te.where(j < x.shape[axis], rows(*at[:-1], j), 0).astype(dtype)
        return select((at[-2] == 1) & (j < at[-1]), -value, value) if to_real else value

    count = simplest(length // 2 + 1) if onesided and not inverse else length
    signal = te.compute((*rows.shape[:-1], length), sample, "signal")
    spectrum = _transform(signal, count, 1 if inverse else -1)

    def finish(*at: Expr) -> Expr:
        value = spectrum(*(at[a] for a in others), at[-1], at[axis])
        return (value / length if inverse else value).astype(x.dtype)

    shape = (*x.shape[:axis], count, *x.shape[axis + 1 : -1], 1 if to_real else 2)
    return te.compute(shape, finish, "dft")


@operator
def frames(
    signal: Tensor, window: Tensor | None, *, length: Size, step: Size, widens: bool = False
) -> Tensor:
    """From (batch, sample, part) to (batch, frame, sample, part), times the window.

    If it `widens`, the products have the type that the transform sums in. Rounded to a narrower
    one, they cancel to exactly zero in bins that are only tiny, and the phase of such a bin is NaN.
    """
    require_rank(signal, "the signal", 3, 3)
    batch, samples, parts = signal.shape
    require(step > 0, "the step between frames must be positive, but is {0}", step)
    require(length <= samples, "a frame of {0} does not fit in a signal of {1}", length, samples)
    if window is not None:
        require_shape(window, [length], "the window")
    dtype = _working_type(signal, length, inverse=False, onesided=False) if widens else signal.dtype

    def sample(n: Expr, frame: Expr, j: Expr, part: Expr) -> Expr:
        value = signal[n, frame * step + j, part].astype(dtype)
        return value if window is None else value * window[j].astype(dtype)

    count = (samples - length) // larger(step, 1) + 1
    return te.compute((batch, count, length, parts), sample, "frames")


@operator
def mel_weights(
    rate: Tensor, low: Tensor, high: Tensor, *, bands: Size, length: Size, dtype: str
) -> Tensor:
    """Triangles whose corners are whole bins, evenly spaced in mels as in ONNX's tests."""

    def corner(i: Expr) -> Expr:
        first, last = (te.log1p(end().astype(_WIDE) / 700) for end in (low, high))
        hertz = 700 * te.expm1(first + (last - first) / (bands + 2) * i)
        return te.floor(hertz * (length + 1) / rate())

    corners = te.compute([bands + 2], corner, "corners")

    def weight(j: Expr, band: Expr) -> Expr:
        left, peak, right = (corners[band + n] for n in range(3))
        slope = select(j < peak, (j - left) / (peak - left), (right - j) / (right - peak))
        return select(j == peak, 1, select((j > left) & (j < right), slope, 0)).astype(dtype)

    return te.compute((length // 2 + 1, bands), weight, "mel_weights")
