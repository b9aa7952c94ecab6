"""Runs a graph with ever more of the compiler, to find the first pass that changes its results."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from tensorkiln.graph.expand import expand_graph
from tensorkiln.graph.graph import Graph
from tensorkiln.ir import interpret
from tensorkiln.ir.tensor import Compute, Constant, producers_first
from tensorkiln.pipeline import driver
from tensorkiln.runtime.artifact import Array
from tensorkiln.runtime.model import Model
from tensorkiln.specialize.recipe import Recipe

Results = dict[str, Array]
_MOST_INTERPRETED_POINTS = 2**31


def prefixes() -> Iterator[tuple[str | None, tuple[str, ...]]]:
    """The optional passes, turned on one by one: the newest, and those that are still skipped."""
    names = tuple(x.name for x in driver.PASSES if x.instead)
    yield None, names
    for done, name in enumerate(names, 1):
        yield name, names[done:]


def build(recipe: Recipe, threads: int) -> Model:
    if delegate := recipe.options.delegate:
        # A node that is cut out of its model would be too small to go over.
        delegate = dataclasses.replace(delegate, min_flops_per_byte=0)
    compilation = recipe.with_options(delegate=delegate).compilation()
    return Model(compilation.run().artifact.using(delegate), threads)


def interpreted(graph: Graph, feed: Mapping[str, Array]) -> Results | None:
    """What the operators' expressions give without generated code, if numpy can evaluate them."""
    body = expand_graph(graph)
    arrays: dict[Any, Array] = {x: feed[name] for x, name in zip(body.parameters, graph.inputs)}
    for tensor in producers_first(body.outputs):
        if isinstance(tensor, Constant):
            arrays[tensor] = tensor.array
        elif isinstance(tensor, Compute):
            points = interpret.count_points(tensor)
            if points is None or points > _MOST_INTERPRETED_POINTS:
                return None
            arrays[tensor] = interpret.evaluate(tensor, arrays)
        elif tensor not in arrays:
            return None
    return {name: arrays[tensor] for name, tensor in zip(graph.outputs, body.outputs)}
