"""The Graph that a model would run for some inputs, for commands that take the compiler apart."""

import contextlib
import contextvars
from collections.abc import Callable, Mapping
from typing import TypeVar

from tensorkiln.api.models import Shapes
from tensorkiln.errors import InputError
from tensorkiln.frontend.onnx.importer import import_onnx
from tensorkiln.frontend.onnx.source import Source
from tensorkiln.graph.graph import Graph
from tensorkiln.graph.ops.sizes import guessing_about_data
from tensorkiln.graph.pinning import NeedsSpecialization
from tensorkiln.runtime.artifact import Array
from tensorkiln.tools.cli.job import exact_shapes

T = TypeVar("T")


def with_graph(
    source: Source,
    shapes: Shapes,
    constants: Mapping[str, Array],
    feed: Mapping[str, Array],
    work: Callable[[Callable[[], Graph]], T],
) -> T:
    """What `work` gives. If a guess breaks as it runs the graph, it gets one with fewer."""

    def attempt(sizes: Shapes, guesses: bool) -> T:
        guessing_about_data.set(guesses)
        return work(lambda: _specialized(source, sizes, constants, feed))

    exact = exact_shapes(feed)
    for sizes in [shapes] if shapes == exact else [shapes, exact]:
        with contextlib.suppress(InputError):
            return contextvars.copy_context().run(attempt, sizes, True)
    return contextvars.copy_context().run(attempt, exact, False)


def _specialized(
    source: Source, shapes: Shapes, constants: Mapping[str, Array], feed: Mapping[str, Array]
) -> Graph:
    while True:
        try:
            return import_onnx(source, shapes, constants)
        except NeedsSpecialization as need:
            values = {name: feed[name] for name in need.pins.values if name not in constants}
            sizes = {name: feed[name].shape for name, _ in need.pins.axes}
            if not values and all(shapes.get(name) == shape for name, shape in sizes.items()):
                raise
            shapes, constants = {**shapes, **sizes}, {**constants, **values}
