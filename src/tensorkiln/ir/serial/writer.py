"""From nodes to JSON."""

import collections
import json
import math
import struct
from typing import Any

from tensorkiln.errors import ModelError
from tensorkiln.ir.expr import Axis, Expr
from tensorkiln.ir.node import post_order
from tensorkiln.ir.poly import atom_order
from tensorkiln.ir.serial.expressions import is_ordered_by_age
from tensorkiln.ir.serial.table import FORMAT, SCALARS, VERSION, Entry, Table, collector_paused
from tensorkiln.schedule.schedule import Schedule

_to_text = json.JSONEncoder(allow_nan=False, check_circular=False).encode


@collector_paused()
def save_json(node: Any) -> str:
    """A node, or a list of them, as text that `load_json` reads."""
    table = Table(node)
    numbers: dict[Entry, int] = {}
    values: dict[str, int] = {}
    lines: list[str] = []
    for entry in _in_order(table):
        try:
            entry.type.check(entry.fields)
        except ModelError as error:
            raise ModelError(f"cannot save a {entry.type.key}: {error}") from None
        fields = {name: _encoded(value, table, numbers) for name, value in entry.fields.items()}
        line = _to_text({"type": entry.type.key, "fields": fields})
        numbers[entry] = values.setdefault(line, len(lines)) if entry.type.is_value else len(lines)
        if numbers[entry] == len(lines):
            lines.append(line)
    root = _to_text(_encoded(node, table, numbers))
    head = f'"format": "{FORMAT}", "version": {VERSION}, "root": {root}'
    return "".join(["{", head, ', "nodes": [\n', ",\n".join(lines), "\n]}\n"])


def _encoded(value: Any, table: Table, numbers: dict[Entry, int]) -> Any:
    if type(value) is tuple:
        return [_encoded(item, table, numbers) for item in value]
    if type(value) is float and not math.isfinite(value):
        return {"float": struct.pack(">d", value).hex()}
    return value if type(value) in SCALARS else {"ref": numbers[table[value]]}


def _in_order(table: Table) -> list[Entry]:
    """Nodes are loaded in the order of the table, so those whose ages matter lead, oldest first.

    Schedules follow, since loading one renews the tensors that it made.
    """
    aged: set[Expr] = set()
    for entry in table.entries:
        if isinstance(entry.value, Axis):
            aged.add(entry.value)
        elif is_ordered_by_age(entry.value):
            aged.update(_told_apart_by_age(entry.value.children))
    first = [table[node] for node in sorted(aged, key=lambda node: node.serial)]
    first += [entry for entry in table.entries if isinstance(entry.value, Schedule)]
    return post_order([*first, *table.roots], lambda entry: entry.children)


def _told_apart_by_age(atoms: tuple[Expr, ...]) -> list[Expr]:
    alike = collections.defaultdict(list)
    for atom in set(atoms):
        alike[repr(atom_order(atom)[:-1])].append(atom)
    return [atom for group in alike.values() if len(group) > 1 for atom in group]
