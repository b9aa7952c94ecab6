import types

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import tensorkiln as kiln
from tensorkiln.runtime.os import host
from tests.support import networks

X86_LEVELS = ["x86-64-v2", "x86-64-v3", "x86-64-v4"]
NETWORKS = {
    "convolutional": {"image": np.random.default_rng(0).standard_normal((2, 3, 23, 30), "f")},
    "transformer": networks.tokens(2, 37),
}


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Each network, saved for every level of this machine's architecture, with an example."""
    folder, found = tmp_path_factory.mktemp("saved"), {}
    for name, feed in NETWORKS.items():
        source = getattr(networks, name)()
        model = kiln.compile(source, target="aarch64" if "aarch64" in host.levels() else X86_LEVELS)
        model.save(folder / f"{name}.kiln")
        [expected] = ReferenceEvaluator(source).run(None, feed)
        found[name] = types.SimpleNamespace(
            source=source, model=model, path=folder / f"{name}.kiln", feed=feed, expected=expected
        )
    return found


@pytest.fixture(scope="session")
def encoder(saved):
    return saved["transformer"]
