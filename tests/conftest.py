import os

import pytest

from tensorkiln import graph_pipeline

# Tests, and the processes that they start, neither read nor fill the user's cache.
os.environ["TENSORKILN_CACHE"] = "off"


@pytest.fixture
def compilations(monkeypatch):
    """A list that grows by one each time that a graph is compiled."""
    seen, original = [], graph_pipeline.compile_graph
    monkeypatch.setattr(graph_pipeline, "compile_graph", lambda *a: seen.append(1) or original(*a))
    return seen
