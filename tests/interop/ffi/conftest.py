from pathlib import Path

import pytest

import tensorkiln as kiln
from tests.support.native import build

HERE = Path(__file__).parent


class Globals:
    """`probe.echo` is the global function "probe.echo"."""

    def __init__(self, library):
        self.library = library

    def __getattr__(self, name):
        return kiln.get_global_func(f"{self.library.name}.{name}")


def _loaded(source, tmp_path_factory):
    library = tmp_path_factory.mktemp("library") / f"lib{source.stem}.so"
    return Globals(kiln.load_library(build(source, library)))


@pytest.fixture(scope="session")
def probe(tmp_path_factory):
    return _loaded(HERE / "probe.c", tmp_path_factory)


@pytest.fixture(scope="session")
def plus(tmp_path_factory):
    return _loaded(HERE / "plus.cpp", tmp_path_factory)
