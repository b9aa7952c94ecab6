"""The schedules of the convolutions that do not suit a plain register tile."""

import numpy as np
import pytest

import tensorkiln as kiln
from tensorkiln.runtime.os import host
from tests.support.compiling import compilation_of
from tests.support.convolutions import convolving, correlate, scatter
from tests.support.networks import kinds, parse, weights

SIZES = [(1, 1, 1), (0, 4, 4), (2, 9, 19)]
WIDEST = "x86-64-v4"


def assert_close(result, expected):
    np.testing.assert_allclose(result, expected, rtol=1e-5, atol=2e-5)


def between(w, group=1):
    """A convolution that reads and writes channels-last. Gives it with the plain formula."""
    pads, channels = [n // 2 for n in w.shape[2:]] * 2, w.shape[1] * group
    thin = weights(first=(channels, 5, 1, 1), last=(3, len(w), 1, 1))
    text = f"""(float[n,5,h,w] x) => (float[] y) {{
        wide = Conv(x, first)
        inner = Conv<{pads=}, {group=}>(wide, filters)
        y = Conv(inner, last)
    }}"""

    def expect(x):
        inner = correlate(correlate(x, thin["first"], [0] * 4), w, pads, group=group)
        return correlate(inner, thin["last"], [0] * 4)

    return parse(text, filters=w, **thin), expect


def default_choices(model, name):
    [decisions] = compilation_of(model, None, WIDEST, ()).run("schedule").decisions.values()
    offered = (item for choices in decisions.values() for item in choices.offered.items())
    return [options[0] for own, options in offered if own.endswith(name)]


def check(model, expect, target=None):
    compiled = kiln.compile(model, target=target)
    for n, *sizes in SIZES:
        [x] = weights(x=(n, 5, *sizes)).values()
        assert_close(compiled(x), expect(x))


@pytest.mark.parametrize("target", host.levels()[-2:])
@pytest.mark.parametrize(
    ("shape", "group", "way"), [((2, 32), 1, "k"), ((32, 4), 8, "g"), ((32, 1), 16, "g")]
)
def test_few_filters_and_narrow_groups_fill_their_vectors(shape, group, way, target):
    model, expect = between(weights(w=(*shape, 3, 3))["w"], group)
    assert default_choices(model, "tile")[1].endswith(f"x16{way}")
    check(model, expect, target)


def test_a_large_depthwise_filter_has_its_padding_stored_and_fills_the_pipeline():
    model, expect = between(weights(w=(20, 1, 7, 7))["w"], 20)
    assert default_choices(model, "neighbours") == [8]
    [body] = compilation_of(model).run("fuse").stages.bodies()
    assert "padded" in [tensor.name for tensor in body.fused]
    check(model, expect)


def test_a_depthwise_filter_keeps_its_neighbours_in_a_chain_over_dynamic_images():
    model, expect = between(weights(w=(96, 1, 3, 3))["w"], 96)
    assert "blocks" in kinds(kiln.compile(model), weights(x=(1, 5, 4, 4)))
    assert default_choices(model, "neighbours") == [4]
    check(model, expect)


@pytest.mark.parametrize(
    ("window", "strides", "dilations", "group"),
    [
        ((3, 3), [2, 2], [1, 1], 1),
        ((2, 3), [2, 1], [1, 2], 2),
        ((1, 2), [2, 3], [1, 2], 4),
    ],
)
def test_a_transposed_convolution_multiplies_no_inserted_zero(window, strides, dilations, group):
    [w] = weights(w=(4, 3, *window)).values()
    geometry = {"pads": [0, 1, 0, 0], "strides": strides, "dilations": dilations, "group": group}
    compiled = kiln.compile(convolving("ConvTranspose", w, **geometry))
    for n, *sizes in SIZES:
        [x] = weights(x=(n, 4, *sizes)).values()
        x[1:, 1, 3:4, 7:8] = np.inf
        assert_close(compiled(x), scatter(x, w, **geometry))
