"""Tests of values against type annotations."""

import inspect
import types
import typing
from collections.abc import Callable, Collection, Mapping
from typing import Any

from tensorkiln.errors import UnsupportedError
from tensorkiln.ir.node import Node
from tensorkiln.ir.registry import BY_IDENTITY, BY_KEY

Test = Callable[[Any], bool]


def resolved(definition: Any) -> dict[str, Any]:
    """The annotations of a class or function. A name that its module lacks is a node type's."""
    names: dict[str, Any] = {}
    while True:
        try:
            return typing.get_type_hints(definition, localns=names)
        except NameError as error:
            classes = [entry.value for entry in BY_KEY.values() if isinstance(entry.value, type)]
            found = [base for cls in classes for base in cls.__mro__ if base.__name__ == error.name]
            if not found or error.name in names:
                raise UnsupportedError(
                    f"cannot read the annotations of {definition.__name__}: {error}"
                ) from None
            names[found[-1].__name__] = found[-1]


def spelling(annotation: Any) -> str:
    return annotation.__name__ if isinstance(annotation, type) else str(annotation)


def predicate(annotation: Any) -> Test:
    """A function that says whether a value has the annotated type."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        choices = [predicate(choice) for choice in arguments]
        return lambda value: any(test(value) for test in choices)
    if origin is typing.Literal:
        return lambda value: any(type(value) is type(x) and value == x for x in arguments)
    if origin is not None:
        is_container, items_fit = predicate(origin), _items_predicate(origin, arguments)
        return lambda value: is_container(value) and items_fit(value)
    if isinstance(annotation, typing.NewType):
        return predicate(annotation.__supertype__)
    if annotation in (int, float):
        return lambda value: isinstance(value, int | annotation) and not isinstance(value, bool)
    if annotation is Node:  # wrappers and lists are nodes too
        return lambda value: isinstance(value, Node | tuple) or id(type(value)) in BY_IDENTITY
    if annotation is Any or not inspect.isclass(annotation):
        return lambda value: True
    return lambda value: isinstance(value, annotation)


def _items_predicate(origin: Any, arguments: tuple[Any, ...]) -> Test:
    if not arguments or not inspect.isclass(origin) or not issubclass(origin, Collection):
        return lambda value: True
    if hasattr(origin, "__array_interface__"):  # its arguments are a shape and a dtype
        return lambda value: True
    tests = [predicate(argument) for argument in arguments]
    if issubclass(origin, Mapping):
        return lambda value: all(map(tests[0], value)) and all(map(tests[-1], value.values()))
    if origin is tuple and arguments[-1] is not Ellipsis:
        return lambda value: len(value) == len(tests) and all(t(x) for t, x in zip(tests, value))
    return lambda value: all(map(tests[0], value))
