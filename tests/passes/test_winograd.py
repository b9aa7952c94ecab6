"""Convolutions with fewer multiplications."""

import dataclasses
import itertools

import numpy as np
import pytest

import tensorkiln as kiln
from tensorkiln import te
from tensorkiln.passes import outliers
from tensorkiln.passes.toom_cook import Algorithm
from tensorkiln.runtime.os import host
from tests.support.compiling import compilation_of
from tests.support.convolutions import convolving, correlate
from tests.support.networks import parse, weights


def direct(x, w, pads=(1, 1, 1, 1)):
    return correlate(x, w, pads=pads)


def convolution(w, pads=(1, 1, 1, 1), strides=1):
    text = f"""(float[n,{w.shape[1]},h,w] x) => (float[] y) {{
        y = Conv<pads={list(pads)}, strides=[{strides},{strides}]>(x, filters)
    }}"""
    return parse(text, filters=w)


@dataclasses.dataclass
class Layer:
    """A convolution of 16 channels that keeps the size, but for its stride."""

    window: tuple[int, ...]
    stride: int = 1
    dilation: int = 1
    groups: int = 1

    @property
    def filters(self):
        return weights(w=(32, 16 // self.groups, *self.window))["w"]

    @property
    def attributes(self):
        rank = len(self.window)
        pads = [n // 2 * self.dilation for n in self.window] * 2
        steps = {"strides": [self.stride] * rank, "dilations": [self.dilation] * rank}
        return {"pads": pads, "group": self.groups, **steps}

    def model(self):
        return convolving("Conv", self.filters, **self.attributes)

    def __call__(self, x):
        return correlate(x, self.filters, **self.attributes)


def with_tile(side, model, **options):
    """Compiled with the tuner's choice of a tile."""
    [decisions] = compilation_of(model, tuned=(), **options).run("winograd").decisions.values()
    [(key, choices)] = decisions.items()
    assert side in choices.offered["winograd"]
    tuned = ((key, (("winograd", side),)),)
    return kiln.Model(compilation_of(model, tuned=tuned, **options).run().artifact, 2)


def share_of_direct_work(compiled, x, w):
    y = compiled(x)
    return sum(step.flops for step in compiled.profile({"x": x})) / (2 * y.size * w[0].size)


def assert_close(result, expected):
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(result[~finite], expected[~finite])
    error = np.abs(result[finite] - expected[finite]).max(initial=0)
    assert error <= 1e-5 * np.abs(expected[finite]).max(initial=0)


@pytest.mark.parametrize(
    ("side", "pads", "target"),
    [(2, (0, 0, 0, 0), host.levels()[0]), (3, (2, 0, 1, 3), None), (4, (1, 1, 1, 1), None)],
)
def test_every_tile_at_any_size(side, pads, target):
    [w] = weights(w=(37, 21, 3, 3)).values()
    compiled = with_tile(side, convolution(w, pads), target=target)
    for n, rows, columns in [(1, 3, 3), (2, 7, 12), (1, 30, 5), (0, 4, 4)]:
        [x] = weights(x=(n, 21, rows, columns)).values()
        assert_close(compiled(x), direct(x, w, pads))


@pytest.mark.parametrize(
    ("layer", "tile"),
    [
        (Layer((11,), dilation=3), 4),
        (Layer((3,), stride=2), 7),
        (Layer((1, 7), groups=2), 2),
        (Layer((3, 3), dilation=2), 4),
        (Layer((5, 5)), "1x4"),
        (Layer((3, 3, 3)), "1x4x4"),
    ],
    ids=str,
)
def test_any_window_at_any_size_and_with_any_values(layer, tile):
    compiled, rank = with_tile(tile, layer.model()), len(layer.window)
    for batch, *sizes in [(1, 1, 1, 1), (0, 4, 4, 4), (2, 3, 2, 9), (1, 3, 14, 61)]:
        [x] = weights(x=(batch, 16, *sizes[-rank:])).values()
        assert_close(compiled(x), layer(x))
    for place, fill in itertools.product(range(26, 34), (1e6, np.inf, np.nan)):
        spoilt = x.copy()
        spoilt[(0, 3, *(n // 2 for n in x.shape[2:-1]), place)] = fill
        result, expected = compiled(spoilt), layer(spoilt)
        is_clean = expected == layer(x)
        assert_close(result, expected)
        assert_close(result[is_clean], expected[is_clean])


def test_a_spike_of_any_height_leaves_a_signal_within_the_stated_error():
    layer = Layer((3,), stride=2)
    [x] = weights(x=(12, 16, 300)).values()
    clean = layer(x)
    x[:, :, 20::45] *= 2 ** np.arange(1, 13, dtype="f")[:, None, None]
    expected = layer(x)
    errors = np.abs(with_tile(7, layer.model())(x) - expected)[expected == clean]
    assert errors.max() < 1e-4 * clean.std()


def test_a_strip_of_a_volume_is_deeper_than_its_halo():
    [body] = compilation_of(Layer((3, 3, 3)).model(), tuned=()).run("chain_groups").stages.bodies()
    [strips] = [group.blocking for group in body.groups if group.kind == "strips"]
    assert strips.units[1] == 8


@pytest.mark.parametrize("count", range(4, 9))
def test_no_pattern_of_one_value_hides_from_the_probes(count):
    algorithm = Algorithm(count - 1, 2)
    probes = algorithm.to_points[np.ravel(outliers.probes([algorithm])), 1:-1]
    patterns = np.array(list(itertools.product((0, 1), repeat=count - 2))[1:])
    assert np.abs(patterns @ probes.T).max(1).min() > 0.1


def test_it_is_chosen_by_cost():
    def share(channels, size, strides=1):
        x, w = weights(x=(1, channels, size, size), w=(channels, channels, 3, 3)).values()
        compiled = kiln.compile(convolution(w, strides=strides), shapes={"x": x.shape})
        return share_of_direct_work(compiled, x, w)

    assert share(64, 28) < 0.4
    assert min(share(4, 28), share(64, 2), share(64, 28, strides=2)) >= 1


def test_large_float16_weights_are_not_transformed():
    [w] = weights(w=(256, 256, 3, 3)).values()
    text = "(float16[1,256,14,14] x) => (float16[] y) { y = Conv<pads=[1,1,1,1]>(x, w) }"
    compiled = kiln.compile(parse(text, w=w.astype("float16")), target="x86-64-v3")
    assert compiled._artifact.weights.size < 0.6 * w.nbytes


def test_infinity_and_nan_reach_only_their_own_windows():
    x, w = weights(x=(2, 64, 20, 20), w=(64, 64, 3, 3)).values()
    compiled = kiln.compile(convolution(w), shapes={"x": x.shape})
    assert share_of_direct_work(compiled, x, w) < 0.4
    x[0, 3, 0, 0], x[0, 9, 10, 6], x[1, 5, 19, 7], x[1, 0, 5, 5] = np.nan, np.inf, -np.inf, np.nan
    assert_close(compiled(x), direct(x, w))


@pytest.mark.parametrize("side", [2, 3, 4])
def test_missing_data_reaches_only_its_own_windows(side):
    x, w = weights(x=(1, 32, 45, 42), w=(32, 32, 3, 3)).values()
    # A channel in other units must not hide what happens in the rest.
    x[:, 0], w[:, 0] = 1e4 * x[:, 0], w[:, 0] / 1e4
    compiled = with_tile(side, convolution(w), shapes={"x": x.shape})
    missing = np.random.default_rng(side).random(x.shape[2:]) < 0.02
    missing[20:33, 9:30] = missing[-1, 4] = missing[7, -1] = True
    is_clean = direct(missing[None, None], np.ones((1, 1, 3, 3)))[0, 0] == 0
    for fill, channels, scale in [
        (-9999, slice(1, None), 1),
        (1e37, 5, 1),
        (-9999, 5, 0),
        (1, 5, 1e-6),
    ]:
        spoilt = x * np.float32(scale)
        spoilt[0, channels, missing] = fill
        assert_close(compiled(spoilt)[..., is_clean], direct(spoilt, w)[..., is_clean])


def test_ordinary_data_is_not_computed_again():
    """The direct sum of small integers is exact, and the transforms are not."""
    numbers = np.random.default_rng(0)
    x, w = (numbers.integers(-9, 9, s).astype("f") for s in [(1, 64, 29, 29), (64, 64, 3, 3)])
    compiled = kiln.compile(convolution(w), shapes={"x": x.shape})
    sparse = x * (numbers.random(x.shape[2:]) < 0.5)
    for image in (x, 1024 * np.maximum(x, 0), sparse):
        assert (compiled(image) != direct(image, w)).any(1).all()


def test_values_that_overflow_only_in_the_transform():
    x, w = weights(x=(1, 64, 20, 20), w=(64, 64, 3, 3)).values()
    x, w = np.sign(x) * np.float32(2e38), w / 1000
    assert_close(kiln.compile(convolution(w), shapes={"x": x.shape})(x), direct(x, w))


def test_a_users_own_convolution_in_another_layout():
    x, w = weights(x=(1, 48, 18, 22), w=(80, 48, 3, 3)).values()
    image, filters = te.placeholder((18, 22, 48), name="x"), te.constant(w.transpose(2, 3, 1, 0))
    r, s, c = te.reduce_axis(3), te.reduce_axis(3), te.reduce_axis(48)

    def element(i, j, k):
        is_inside = (i + r >= 1) & (i + r < 19) & (j + s >= 1) & (j + s < 23)
        pixel = te.where(is_inside, image[i + r - 1, j + s - 1, c], 0)
        return te.maximum(te.sum(filters[r, s, c, k] * pixel, axis=[c, r, s]), 0)

    kernel, last = kiln.build([image], te.compute((18, 22, 80), element)), x[0].transpose(1, 2, 0)
    assert_close(kernel(last), direct(x, w)[0].transpose(1, 2, 0).clip(0))
    assert share_of_direct_work(kernel, last, w) < 0.5
