"""A delegation as JSON, for the header of a `.kiln` file."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorkiln.runtime.artifact import Array, register_dtypes
from tensorkiln.runtime.delegates.interface import (
    Delegation,
    Layer,
    Operand,
    Part,
    Placement,
    Subgraph,
)

Place = tuple[int, int]


def describe(
    delegation: Delegation, as_code: Callable[[bytes], Place], as_weights: Callable[[Array], Place]
) -> dict[str, Any]:
    """`as_code` and `as_weights` append to a section of the file, and give offset and length."""
    parts = [
        {
            **_describe_subgraph(part.subgraph, as_weights),
            "fallback": as_weights(part.fallback),
            "stored": None if part.stored is None else as_code(part.stored),
        }
        for part in delegation.parts
    ]
    return {
        "name": delegation.name,
        "options": delegation.options,
        "parts": parts,
        "placements": [dataclasses.asdict(x) for x in delegation.placements],
    }


def _describe_subgraph(subgraph: Subgraph, as_weights: Callable[[Array], Place]) -> dict[str, Any]:
    every = (x for layer in subgraph.layers for x in (*layer.inputs, layer.output))
    numbers = {operand: number for number, operand in enumerate(dict.fromkeys(every))}
    return {
        "operands": [
            vars(x) | {"array": None if x.array is None else as_weights(x.array)} for x in numbers
        ],
        "layers": [
            vars(x) | {"inputs": [numbers[y] for y in x.inputs], "output": numbers[x.output]}
            for x in subgraph.layers
        ],
        "inputs": [numbers[x] for x in subgraph.inputs],
        "outputs": [numbers[x] for x in subgraph.outputs],
    }


def restore(
    entry: dict[str, Any], code: Callable[[Place], bytes], weights: Callable[[Place], Array]
) -> Delegation:
    parts = tuple(
        Part(_subgraph(x, weights), weights(x["fallback"]), x["stored"] and code(x["stored"]))
        for x in entry["parts"]
    )
    placements = tuple(Placement(**x) for x in entry["placements"])
    return Delegation(entry["name"], entry["options"], parts, placements)


def _with_tuples(item: Any) -> Any:
    if isinstance(item, dict):
        return {key: _with_tuples(x) for key, x in item.items()}
    return tuple(map(_with_tuples, item)) if isinstance(item, list) else item


def _subgraph(entry: dict[str, Any], weights: Callable[[Place], Array]) -> Subgraph:
    register_dtypes([x["dtype"] for x in entry["operands"]])
    operands = []
    for fields in map(_with_tuples, entry["operands"]):
        if place := fields["array"]:
            fields["array"] = (
                weights(place).view(np.dtype(fields["dtype"])).reshape(fields["shape"])
            )
        operands.append(Operand(**fields))

    def picked(numbers: list[int]) -> tuple[Operand, ...]:
        return tuple(operands[number] for number in numbers)

    layers = tuple(
        Layer(**x | {"inputs": picked(x["inputs"]), "output": operands[x["output"]]})
        for x in map(_with_tuples, entry["layers"])
    )
    return Subgraph(layers, picked(entry["inputs"]), picked(entry["outputs"]))
