"""Reads a description, and checks its form. An error gives the path to what is wrong."""

from __future__ import annotations

import dataclasses
import json
import math
import os
from collections.abc import Mapping
from typing import Any, TypeVar

from tensorkiln.errors import InputError, ModelError, UnsupportedError, quoted
from tensorkiln.frontend.onnx.formats import DESCRIPTION_BYTES
from tensorkiln.ir import dtypes
from tensorkiln.ir.tensor import MAX_ELEMENTS, MAX_RANK
from tensorkiln.runtime.os import files

T = TypeVar("T")

COMPLEX = "complex64"
_ROW_MAJOR = ("DefaultFormat", "NCHW", "NHWC", "ND", "NCDHW", "NDHWC", "HWCN")
_KINDS: dict[type, str] = {list: "a list", dict: "an object", str: "a string"}


@dataclasses.dataclass(frozen=True)
class TensorEntry:
    """A tensor, found at `place`. One with a `value` is a constant."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    value: Any
    place: str


@dataclasses.dataclass(frozen=True)
class OperatorEntry:
    name: str
    operands: tuple[TensorEntry, ...]
    result: TensorEntry
    attributes: dict[str, Any]
    place: str


@dataclasses.dataclass(frozen=True)
class Description:
    inputs: tuple[TensorEntry, ...]
    outputs: tuple[TensorEntry, ...]
    steps: tuple[OperatorEntry, ...]


def load(source: object) -> Mapping[str, Any]:
    if isinstance(source, Mapping):
        return source
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"a description is a dict or a path, not a {type(source).__name__}")
    name = quoted(os.fsdecode(source)[:200])
    try:
        with open(source, "rb") as file:
            content = file.read(DESCRIPTION_BYTES + 1)
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {name}: {files.reason(error)}") from None
    if len(content) > DESCRIPTION_BYTES:
        raise UnsupportedError(
            f"{name} is over {DESCRIPTION_BYTES} bytes, the limit for a description"
        )
    try:
        return _typed(json.loads(content), dict, name)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{name} is not valid JSON: {error}") from None


def _typed(value: Any, kind: type[T], place: str) -> T:
    if not isinstance(value, kind):
        raise ModelError(f"{place} must be {_KINDS[kind]}, not {_sketch(value)}")
    return value


def _sketch(value: Any) -> str:
    return _KINDS.get(type(value)) or ("null" if value is None else repr(value)[:40])


def _field(owner: Mapping[str, Any], key: str, kind: type[T], place: str) -> T:
    if key not in owner:
        raise ModelError(f"{place or 'the description'} has no {quoted(key)}")
    return _typed(owner[key], kind, f"{place}.{key}".lstrip("."))


def _items(
    owner: Mapping[str, Any], key: str, place: str, may_lack: bool = False
) -> list[tuple[Any, str]]:
    """The objects in a list, or in a list of lists, each with its place."""
    if may_lack and owner.get(key) in (None, {}):
        return []
    found = []
    for number, item in enumerate(_field(owner, key, list, place)):
        here = f"{place}.{key}[{number}]".lstrip(".")
        if isinstance(item, list):
            found += [(x, f"{here}[{n}]") for n, x in enumerate(item)]
        else:
            found.append((item, here))
    return [(_typed(item, dict, here), here) for item, here in found]


def _tensor(item: Mapping[str, Any], place: str) -> TensorEntry:
    shape, dtype = _field(item, "shape", list, place), _field(item, "data_type", str, place)
    if not all(type(size) is int and size >= 0 for size in shape):
        raise ModelError(f"{place}.shape must hold fixed sizes, but is {repr(shape)[:80]}")
    if len(shape) >= MAX_RANK or math.prod(filter(None, shape)) > MAX_ELEMENTS:
        raise UnsupportedError(f"{place}.shape has too many axes or elements")
    if dtype not in (*dtypes.STORABLE, COMPLEX):
        raise UnsupportedError(f"{place}.data_type is {quoted(dtype)}, which is not supported")
    if (layout := item.get("format") or "ND") not in _ROW_MAJOR:
        raise UnsupportedError(f"{place}.format is {quoted(layout)}; only row-major ones work")
    name = _field(item, "tensor_name", str, place)
    return TensorEntry(name, tuple(shape), dtype, item.get("value"), place)


def _step(item: Mapping[str, Any], place: str) -> OperatorEntry:
    name, attributes = _field(item, "name", str, place), {}
    for attribute, here in _items(item, "attr", place, may_lack=True):
        attributes[_field(attribute, "name", str, here)] = attribute.get("value")
    results = _items(item, "output_desc", place)
    if len(results) != 1:
        raise ModelError(f"{place}.output_desc must list one tensor, not {len(results)}")
    operands = tuple(_tensor(*x) for x in _items(item, "input_desc", place))
    return OperatorEntry(name, operands, _tensor(*results[0]), attributes, place)


def parse(description: Mapping[str, Any]) -> Description:
    steps = tuple(_step(*x) for x in _items(description, "op_desc", ""))
    outputs = tuple(_tensor(*x) for x in _items(description, "output_desc", ""))
    if not outputs:
        raise ModelError("output_desc lists no tensor")
    inputs = tuple(_tensor(*x) for x in _items(description, "input_desc", "", may_lack=True))
    return Description(inputs, outputs, steps)
