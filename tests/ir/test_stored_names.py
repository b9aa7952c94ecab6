"""The names in saved files outlast those in the source.

Each line of `version1_names.txt` has a kind, a key, and its fields or attributes, as they were
first stored. Never edit a line: rename a class or a field with `stored_as`.
"""

import dataclasses
import inspect
import json
from pathlib import Path

from tensorkiln import ir
from tensorkiln.ir.node import stored_as
from tensorkiln.ir.serial.schema import TYPES

RELEASED = (Path(__file__).parent / "version1_names.txt").read_text().splitlines()


def parameters_of(kind):
    """For each key, the parameters that a file gives, by their stored names."""
    if kind == "node":
        return {key: node_type.parameters for key, node_type in TYPES.items()}
    if kind != "operator":
        return {entry.key: {} for entry in ir.registered(kind)}
    return {
        entry.key: {
            name: x
            for name, x in inspect.signature(entry.value).parameters.items()
            if x.kind is x.KEYWORD_ONLY
        }
        for entry in ir.registered(kind)
    }


def test_every_released_name_is_still_read():
    today = {kind: parameters_of(kind) for kind in ("node", "operator", "combiner", "dtype")}
    for kind, key, *names in map(str.split, RELEASED):
        assert key in today[kind], f"{kind} {key} is gone"
        parameters = today[kind][key]
        assert set(names) <= set(parameters), f"{kind} {key} has lost a field"
        required = {name for name, x in parameters.items() if x.default is x.empty}
        assert required <= set(names), f"a new field of {kind} {key} needs a default"


def descendants(cls):
    return [x for child in cls.__subclasses__() for x in (child, *descendants(child))]


def test_every_built_in_node_has_a_key():
    registered = {entry.value for entry in ir.registered("node")}
    built_in = [x for x in descendants(ir.Node) if x.__module__.startswith("tensorkiln.")]
    # A node that the back end defines lives within one of its passes, where nobody can save it.
    private = ("tensorkiln.lowering.", "tensorkiln.codegen.")
    concrete = {x for x in built_in if not (x.__subclasses__() or x.__module__.startswith(private))}
    assert len(concrete) > 50
    assert concrete - registered == set(), "list their module in ir/serial/builtin.py"


def test_a_renamed_field_keeps_its_stored_name():
    @ir.register_node("test.Renamed")
    class Renamed(ir.Node):
        size: int = stored_as("cell")
        notes: list[str] = stored_as("remarks", default_factory=list)
        is_new: bool = dataclasses.field(default=False, kw_only=True)

    document = json.loads(ir.save_json(Renamed(3, ["a"], is_new=True)))
    fields = document["nodes"][-1]["fields"]
    assert list(fields) == ["cell", "remarks", "is_new"]
    del fields["remarks"]
    assert vars(ir.load_json(json.dumps(document))) == {"size": 3, "notes": [], "is_new": True}
