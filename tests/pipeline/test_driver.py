"""The list of passes: stopping after one, and leaving out those that are optional."""

import numpy as np
import pytest

from tensorkiln.pipeline import driver
from tensorkiln.pipeline.printers import PRINTERS
from tensorkiln.runtime.model import Model
from tests.support.compiling import compilation_of
from tests.support.networks import convolutional, parse, weights

NAMES = [x.name for x in driver.PASSES]
OPTIONAL = tuple(x.name for x in driver.PASSES if x.instead)
IMAGE = {"image": np.random.default_rng(0).standard_normal((1, 3, 12, 12), "f")}


def classify(skipped):
    shapes = {"image": IMAGE["image"].shape}
    artifact = compilation_of(convolutional(), shapes, skipped=skipped).run().artifact
    return Model(artifact, 1).run(IMAGE)["logits"], artifact.variants[0].code


def test_names_are_distinct():
    assert len(set(NAMES)) == len(NAMES)


@pytest.mark.parametrize("skipped", [OPTIONAL, ("fuse",), ("choose_layouts",), ("schedule",)])
def test_optional_passes_change_the_code_but_not_the_result(skipped):
    (expected, whole), (got, code) = classify(()), classify(skipped)
    assert code != whole
    np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-5)


def test_a_compilation_goes_on_from_where_it_stopped():
    model = parse("(float[n, 8] x) => (y) { y = MatMul(x, w) }", **weights(w=(8, 8)))
    compilation, seen = compilation_of(model), []
    compilation.hooks.append(lambda _, done: seen.append(done.name))
    compilation.run("fuse").run("import")
    assert seen == NAMES[: NAMES.index("fuse") + 1] and not hasattr(compilation, "plan")
    compilation.run()
    assert seen == NAMES == list(compilation.seconds)


def test_printed_tensors_have_names_of_their_own():
    text = "(float[4, 8] x) => (y) { a = MatMul(x, w) y = MatMul(a, w) }"
    compilation = compilation_of(parse(text, **weights(w=(8, 8)))).run("expand_operators")
    printed = PRINTERS["Stages"](compilation)
    assert "matmul'1: float32[4, 8] = lambda i0, i1: sum(matmul[i0, k]" in printed
    assert printed.endswith("return matmul'1")
