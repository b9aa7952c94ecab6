import functools
import gc

import pytest

from tests.support.neuron.stand_in_library import StandIn, build


@pytest.fixture(scope="session")
def stand_in_paths(tmp_path_factory):
    """A function from a variant's name to its library, which is built when first asked for."""
    directory = tmp_path_factory.mktemp("neuron")

    @functools.cache
    def path(variant="full"):
        return build(directory, variant)

    return path


@pytest.fixture
def stand_in(stand_in_paths, monkeypatch):
    """The full stand-in, reset and chosen as the Neuron library. Leaked handles fail the test."""
    library = StandIn(stand_in_paths("full"))
    library.reset()
    monkeypatch.setenv("TENSORKILN_NEURON_LIBRARY", str(library.path))
    yield library
    gc.collect()
    assert library.live_handles() == 0, "Neuron handles were not freed"
