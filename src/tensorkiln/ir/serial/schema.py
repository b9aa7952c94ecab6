"""Node types: how a value comes apart into named fields, and is made from them again."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, overload

from tensorkiln.errors import ModelError, UnsupportedError, quoted
from tensorkiln.ir import registry
from tensorkiln.ir.node import Interned
from tensorkiln.ir.registry import BY_IDENTITY, BY_KEY, NODE, Registration
from tensorkiln.ir.serial import annotations as hints

C = TypeVar("C", bound=type)
Fields = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class NodeType:
    """The parameters of `make` are the fields, and the annotations of `declaration` their types.

    Fields go by their stored names. Where `is_value`, identity means nothing, so equal ones are
    saved once.
    """

    key: str
    make: Callable[..., Any]
    split: Callable[[Any], Fields]
    declaration: Any
    is_value: bool = False

    @functools.cached_property
    def parameters(self) -> dict[str, inspect.Parameter]:
        return _parameters(self.make)

    @functools.cached_property
    def tests(self) -> dict[str, hints.Test]:
        return {name: hints.predicate(hint) for name, hint in self.annotations.items()}

    @functools.cached_property
    def annotations(self) -> dict[str, Any]:
        declared = hints.resolved(self.declaration)
        return {name: declared.get(x.name, Any) for name, x in self.parameters.items()}

    def check(self, fields: Fields) -> None:
        for name, value in fields.items():
            if name not in self.tests:
                known = ", ".join(self.tests)
                raise ModelError(f"there is no field {quoted(name)}; the fields are {known}")
            if not self.tests[name](value):
                wanted = hints.spelling(self.annotations[name])
                raise ModelError(f"field {quoted(name)} must be {wanted}, not {_sketch(value)}")

    def completed(self, fields: Fields) -> Fields:
        """All the fields in order, with defaults for those that are newer than a file."""
        for name, parameter in self.parameters.items():
            if name not in fields and parameter.default is parameter.empty:
                raise ModelError(f"field {quoted(name)} is missing")
        return {name: fields.get(name, x.default) for name, x in self.parameters.items()}

    def build(self, fields: Fields) -> Any:
        """Passes by position what it can, as interned nodes take no keywords."""
        values = [(x, fields[name]) for name, x in self.parameters.items()]
        keywords = {x.name: value for x, value in values if x.kind is x.KEYWORD_ONLY}
        return self.make(*[value for x, value in values if x.name not in keywords], **keywords)


TYPES: dict[str, NodeType] = {}
_BY_CLASS: dict[type, NodeType] = {}


def _parameters(make: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Those of a constructor, by the names under which they are stored."""
    fields = dataclasses.fields(make) if dataclasses.is_dataclass(make) else ()
    stored = {x.name: x.metadata.get("stored_as", x.name) for x in fields}
    if isinstance(make, type) and issubclass(make, Interned):
        kind = inspect.Parameter.POSITIONAL_ONLY
        return {name: inspect.Parameter(own, kind) for own, name in stored.items()}
    if isinstance(make, type) and inspect.isfunction(initializer := make.__init__):  # type: ignore[misc]
        make = functools.partial(initializer, None)
    return {stored.get(name, name): x for name, x in inspect.signature(make).parameters.items()}


def _sketch(value: Any) -> str:
    if type(value) is tuple:
        return (
            f"a tuple of {', '.join(dict.fromkeys(type(x).__name__ for x in value)) or 'nothing'}"
        )
    return type(value).__name__


def type_of(value: Any) -> NodeType:
    """The node type of anything that has an entry of its own in a table."""
    entry = BY_IDENTITY.get(id(value))
    if entry is not None and entry.kind != NODE:
        return TYPES[entry.kind]
    if type(value) not in _BY_CLASS:
        raise UnsupportedError(
            f"{type(value).__name__} is not a node type; register it with kiln.ir.register_node"
        )
    return _BY_CLASS[type(value)]


def add_type(cls: type, node_type: NodeType, place: tuple[str, int] | None = None) -> None:
    """Register a class with its own way to come apart."""
    if node_type.key in TYPES and (NODE, node_type.key) not in BY_KEY:
        raise ModelError(f"cannot register {quoted(node_type.key)}: the key is reserved")
    registry.register(NODE, node_type.key, cls, registry.summary(cls) or cls.__name__, place)
    TYPES[node_type.key] = _BY_CLASS[cls] = node_type


def add_alias(cls: type, key: str) -> None:
    """Save another class as a type that is already registered."""
    _BY_CLASS[cls] = TYPES[key]


def add_class(cls: type, key: str, place: tuple[str, int] | None = None) -> None:
    """Register a class whose constructor takes its attributes."""
    if not any({"__init__", "__new__"} & vars(base).keys() for base in cls.__mro__[:-1]):
        dataclasses.dataclass(frozen=True, eq=False)(cls)
    names = {stored: x.name for stored, x in _parameters(cls).items()}
    declared = [name for base in cls.__mro__ for name in inspect.get_annotations(base)]
    if undeclared := [name for name in names.values() if name not in declared]:
        raise ModelError(
            f"cannot register {quoted(key)}: its constructor takes {undeclared[0]}, which is not"
            " an annotated attribute"
        )

    def split(node: Any) -> Fields:
        return {stored: getattr(node, name) for stored, name in names.items()}

    add_type(cls, NodeType(key, cls, split, cls), place)


@overload
def register_node(key: C, /) -> C: ...
@overload
def register_node(key: str | None = None) -> Callable[[C], C]: ...
def register_node(key: Any = None) -> Any:
    """A class decorator that lets instances be saved, loaded and compared.

    The fields are the annotated attributes. The key is `module.Class` unless one is given.
    """
    if isinstance(key, type):
        return register_node()(key)
    if key is not None and not (isinstance(key, str) and key):
        raise ModelError(f"register_node takes a class or a key, not {key!r}")

    def decorate(cls: C) -> C:
        if not isinstance(cls, type):
            raise ModelError(f"register_node decorates a class, not {cls!r}")
        add_class(cls, key or f"{cls.__module__}.{cls.__qualname__}")
        return cls

    return decorate


def registered(kind: str | None = None) -> list[Registration]:
    """All that is registered, or all of one kind: node, operator, combiner or dtype."""
    return [BY_KEY[name] for name in sorted(BY_KEY) if kind in (None, name[0])]


def registration(thing: Any) -> Registration:
    """What is known of a key, a registered class or global object, or a node's type."""
    if isinstance(thing, str):
        found = next((entry for entry in registered() if entry.key == thing), None)
    else:
        found = BY_IDENTITY.get(id(thing)) or BY_IDENTITY.get(id(type(thing)))
    if found is None:
        name = thing if isinstance(thing, str) else getattr(thing, "__name__", type(thing).__name__)
        raise ModelError(f"{quoted(name)} is not registered")
    return found
