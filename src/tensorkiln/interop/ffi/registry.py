"""Global functions: one registry for C and Python."""

import difflib
from collections.abc import Callable
from typing import Any, TypeVar, overload

from tensorkiln.errors import ExtensionError, quoted
from tensorkiln.runtime import extensions
from tensorkiln.runtime.extensions import FUNCTION

F = TypeVar("F", bound=Callable[..., Any])

_BUILT_IN = "te."


def get_global_func(name: str) -> Callable[..., Any]:
    """The function that C or Python has registered under a name."""
    if not isinstance(name, str):
        raise ExtensionError(f"a global function's name is a str, not a {type(name).__name__}")
    if name.startswith(_BUILT_IN):
        from tensorkiln.interop.ffi.language import functions

        found, names = functions().get(name), list(functions())
    else:
        found, names = extensions.find(FUNCTION, (name,)), []
    if found is None:
        close = difflib.get_close_matches(name, names or extensions.names(FUNCTION), 1, 0.8)
        advice = f"did you mean {quoted(close[0])}?" if close else "load the extension that has it"
        raise ExtensionError(f"there is no global function {quoted(name)}; {advice}")
    return found


@overload
def register_func(name: str) -> Callable[[F], F]: ...
@overload
def register_func(name: str, function: F) -> F: ...
def register_func(name: str, function: Any = ...) -> Any:
    """Give a function a global name. Without the function, this is a decorator."""
    if not isinstance(name, str):
        raise ExtensionError('register_func takes a name, as in @register_func("pkg.function")')
    if function is ...:
        return lambda decorated: register_func(name, decorated)
    check_function(name, function)
    extensions.register(FUNCTION, (name,), function)
    return function


def check_function(name: str, function: object) -> None:
    if name.startswith(_BUILT_IN):
        raise ExtensionError(
            f'cannot register {quoted(name)}: the names that start with "te." are built in'
        )
    if not callable(function):
        raise ExtensionError(
            f"cannot register {quoted(name)}: a {type(function).__name__} is not a function"
        )
