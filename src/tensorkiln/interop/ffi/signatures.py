"""The signatures that C declares for its functions, so that no body need check its arguments."""

from __future__ import annotations

import ast
import functools
import inspect
import re
from collections.abc import Sequence
from typing import Any

from tensorkiln.errors import ExtensionError, quoted
from tensorkiln.interop.ffi import tensors
from tensorkiln.interop.ffi.abi import Kind
from tensorkiln.interop.ffi.failures import ArgumentError
from tensorkiln.interop.ffi.objects import Object
from tensorkiln.interop.ffi.values import kind_of

_Parameter = inspect.Parameter
_KINDS = {kind.name.lower(): kind for kind in Kind if kind is not Kind.ERROR}
_TYPE = r"\w+(?:\.\w+)*(?:\[[\w.]+\])?"
_PARAMETER = re.compile(rf"({_TYPE}(?:\|{_TYPE})*)(\.\.\.)?(?:\s+(\w+))?(?:\s*=\s*(.+))?")
_MISMATCH = object()


class Signature:
    """`python` is the same signature as `inspect` writes it."""

    def __init__(self, text: str) -> None:
        self.text, self._types = text, []
        parameters: list[_Parameter] = []
        by_name = False
        for part in map(str.strip, text.split(",") if text.strip() else ()):
            if part == "*":
                by_name = True
                continue
            if not (match := _PARAMETER.fullmatch(part)):
                raise ValueError(f"{quoted(part)} is not of the form TYPE, TYPE NAME or TYPE...")
            types, repeated, name, default = match.groups()
            if by_name and not name:
                raise ValueError(f"{quoted(part)} comes after the *, so it needs a name")
            self._types.append([_parse_type(one) for one in types.split("|")])
            kind = _Parameter.KEYWORD_ONLY if by_name else _Parameter.POSITIONAL_OR_KEYWORD
            parameters.append(
                _Parameter(
                    name or f"argument{len(parameters) + 1}",
                    _Parameter.VAR_POSITIONAL if repeated else kind,
                    default=ast.literal_eval(default) if default else _Parameter.empty,
                    annotation=types,
                )
            )
        self.python, self._parameters = inspect.Signature(parameters), parameters
        self._is_plain = all(p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters)

    def arguments(self, given: Sequence[Any], keywords: dict[str, Any]) -> list[Any]:
        """What the body gets: one value for each parameter, of a type that it declares."""
        if self._is_plain and not keywords and len(given) == len(self._types):
            places = list(enumerate(given))
        else:
            places = self._bound(given, keywords)
        return [self._fitted(value, at, number) for number, (at, value) in enumerate(places)]

    def _bound(self, given: Sequence[Any], keywords: dict[str, Any]) -> list[tuple[int, Any]]:
        try:
            bound = self.python.bind(*given, **keywords)
        except TypeError as error:
            count = len(given) + len(keywords)
            noun = "argument" if count == 1 else "arguments"
            raise ArgumentError(f"got {count} {noun}: {error}") from None
        bound.apply_defaults()
        return [
            (at, item)
            for at, value in enumerate(bound.arguments.values())
            for item in (
                value if self._parameters[at].kind is _Parameter.VAR_POSITIONAL else [value]
            )
        ]

    def _fitted(self, value: Any, at: int, number: int) -> Any:
        if (fitted := _fit(value, self._types[at])) is not _MISMATCH:
            return fitted
        p = self._parameters[at]
        which = quoted(p.name) if p.kind is p.KEYWORD_ONLY else number + 1
        raise ArgumentError(f"argument {which} must be {p.annotation}, not {_described(value)}")


@functools.lru_cache(1024)
def parse(text: str) -> Signature:
    try:
        return Signature(text)
    except (SyntaxError, ValueError) as error:
        raise ExtensionError(f"the signature {quoted(text)} is not valid: {error}") from None


def _parse_type(text: str) -> tuple[str, str]:
    """A type's name, and its parameter in brackets, as in `list[int]`."""
    name, _, detail = text.removesuffix("]").partition("[")
    if not (name in _KINDS or name in ("any", "out") or "." in name):
        raise ValueError(
            f"there is no type {quoted(name)}; use any, {', '.join(_KINDS)}, out, or a type key"
            " with a dot in it"
        )
    if name == "list" and detail:
        _parse_type(detail)
    elif detail and not (name in ("tensor", "out") and detail in tensors.TYPE_NAMES):
        raise ValueError(f"there is no type {quoted(text)}; write as in tensor[float32], list[int]")
    return name, detail


def _fit(value: Any, types: Sequence[tuple[str, str]]) -> Any:
    kind = kind_of(value)
    for name, detail in types:
        if kind is Kind.TENSOR and name in ("tensor", "out"):
            array = tensors.view(value)
            is_as_declared = not detail or (array.dtype.name == detail and array.flags.c_contiguous)
            if is_as_declared and (name == "tensor" or array.flags.writeable):
                return value
        elif kind is Kind.LIST and name == "list" and detail:
            items = [_fit(item, [(detail, "")]) for item in value]
            if not any(item is _MISMATCH for item in items):
                return items
        elif (
            name == "any"
            or (kind is not None and kind is _KINDS.get(name))
            or (isinstance(value, Object) and name == value.type_key and "." in name)
        ):
            return value
    is_promoted = kind is Kind.INT and ("float", "") in types and abs(int(value)) < 2**1023
    return float(value) if is_promoted else _MISMATCH


def _described(value: Any, is_item: bool = False) -> str:
    kind = kind_of(value)
    if isinstance(value, Object) and value.type_key:
        return value.type_key
    if kind is Kind.TENSOR:
        array = tensors.view(value)
        access = "" if array.flags.writeable else "read-only "
        layout = "" if array.flags.c_contiguous else "strided "
        return f"a {access}{layout}tensor[{array.dtype}]"
    if kind is Kind.LIST and not is_item and value:
        return f"list[{'|'.join(dict.fromkeys(_described(item, True) for item in value))}]"
    return type(value).__name__ if kind is None else kind.name.lower()
