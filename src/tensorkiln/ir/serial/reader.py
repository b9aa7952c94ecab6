"""From JSON to nodes. The text is not trusted."""

import collections
import json
import math
import re
import struct
import sys
from typing import Any

from tensorkiln.errors import ArtifactError, Error, ModelError, quoted
from tensorkiln.ir.serial.schema import TYPES
from tensorkiln.ir.serial.table import FORMAT, MAX_NESTING, VERSION, collector_paused
from tensorkiln.ir.serial.verifier import Verifier


class _Ambiguous(dict[str, Any]):
    """An object that has a key twice. It is refused when read, where its place is known."""

    repeated: str


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) == len(pairs):
        return found
    ambiguous = _Ambiguous(found)
    [(ambiguous.repeated, _)] = collections.Counter(key for key, _ in pairs).most_common(1)
    return ambiguous


def _members(value: Any, *keys: str) -> dict[str, Any]:
    """An object's members, which must be exactly `keys` if any are given."""
    if not isinstance(value, dict):
        raise ModelError("expected an object")
    if isinstance(value, _Ambiguous):
        raise ModelError(f"key {quoted(value.repeated)} appears twice")
    for key in (*keys, *value) if keys else ():
        if key not in value or key not in keys:
            raise ModelError(f"key {quoted(key)} is {'missing' if key in keys else 'unknown'}")
    return value


def _parse(text: str | bytes) -> Any:
    if not isinstance(text, str | bytes | bytearray):
        raise ModelError(f"expected str or bytes, not {type(text).__name__}")
    try:
        bare = text.removeprefix("\ufeff") if isinstance(text, str) else text
        return json.loads(bare, object_pairs_hook=_object)
    except ValueError as error:
        raise ModelError(f"not valid JSON: {error}") from None


@collector_paused()
def load_json(text: str | bytes) -> Any:
    """The node that `save_json` was given. Text that is at fault raises ArtifactError."""
    return _Reader(Verifier()).load(text)


def load_kernel(text: str) -> Any:
    """Tensors from within a model, whose placeholders stand for results of any size."""
    return _Reader(Verifier(has_inputs=False)).load(text)


class _Reader:
    def __init__(self, verifier: Verifier) -> None:
        self._nodes: list[Any] = []
        self._verifier = verifier
        self._place, self._field = "the text", ""
        self._referred: list[Any] = []

    def load(self, text: str | bytes) -> Any:
        # Registered constructors and operators may raise anything on fields that make no sense.
        try:
            return self._read(_parse(text))
        except Exception as error:
            if isinstance(error, RecursionError):
                problem = "it is nested too deeply"
            else:
                problem = (
                    str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
                )
            field = f", field {quoted(self._field)}" if self._field else ""
            cause = None if isinstance(error, Error | RecursionError) else error
            raise ArtifactError(f"cannot load {self._place}{field}: {problem}") from cause

    def _read(self, document: Any) -> Any:
        if _members(document).get("format") != FORMAT:
            raise ModelError(f'"format" is not "{FORMAT}", so it does not come from save_json')
        version = document.get("version")
        if type(version) is not int or version < 1:
            raise ModelError('"version" must be a positive integer')
        if version > VERSION:
            raise ModelError(
                f"it has version {version}, which is newer than {VERSION}; upgrade tensorkiln"
            )
        if not isinstance(_members(document, "format", "version", "root", "nodes")["nodes"], list):
            raise ModelError('"nodes" must be a list')
        for entry in document["nodes"]:
            self._nodes.append(self._node(entry))
        self._place, self._referred = '"root"', []
        root = self._value(document["root"], 0)
        self._verifier.check_uses(root, self._referred)
        return root

    def _node(self, entry: Any) -> Any:
        self._place, self._referred = f"nodes[{len(self._nodes)}]", []
        key = _members(entry, "type", "fields")["type"]
        if not isinstance(key, str):
            raise ModelError('"type" must be a string')
        if key not in TYPES:
            raise ModelError(
                f"node type {quoted(key)} is unknown; import the package that registers it first"
            )
        self._place += f" ({key})"
        fields = {}
        for self._field, value in _members(entry["fields"]).items():
            fields[self._field] = self._value(value, 0)
        self._field = ""
        TYPES[key].check(fields)
        node = self._verifier.build(TYPES[key], TYPES[key].completed(fields))
        self._verifier.check_uses(node, self._referred)
        return node

    def _value(self, value: Any, depth: int) -> Any:
        if isinstance(value, dict):
            return _float(value) if "float" in value else self._reference(value)
        if isinstance(value, list):
            if depth >= MAX_NESTING:
                raise ModelError("it is nested too deeply")
            return tuple([self._value(item, depth + 1) for item in value])
        if isinstance(value, float) and not math.isfinite(value):
            raise ModelError(f'{value} is not JSON; write its bits as {{"float": "7ff0..."}}')
        return sys.intern(value) if isinstance(value, str) else value

    def _reference(self, value: dict[str, Any]) -> Any:
        number = _members(value, "ref")["ref"]
        if type(number) is not int:
            raise ModelError('"ref" must be an integer')
        if not 0 <= number < len(self._nodes):
            raise ModelError(
                f"it refers to nodes[{number}], which is no earlier node: the table is cyclic,"
                " out of order or incomplete"
            )
        self._referred.append(node := self._verifier.current(self._nodes[number]))
        return node


def _float(value: dict[str, Any]) -> float:
    bits = _members(value, "float")["float"]
    if not isinstance(bits, str) or not re.fullmatch("[0-9a-fA-F]{16}", bits):
        raise ModelError('"float" must be 16 hexadecimal digits')
    number: float = struct.unpack(">d", bytes.fromhex(bits))[0]
    return number
