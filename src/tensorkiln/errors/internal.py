"""Turns a crash of the compiler into an error that names the pass and the user's nodes."""

import contextlib
import textwrap
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from types import FrameType
from typing import Any, TypeVar

from tensorkiln.errors import Error, InternalError, quoted

T = TypeVar("T")

_PACKAGE = Path(__file__).parents[1]
_SHOWN_NODES, _SHOWN_CHARACTERS = 8, 300
# These mean the same wherever they arise. A warning is raised only if the user asked for that.
_PASSED_ON = (Error, MemoryError, OSError, Warning)


@contextlib.contextmanager
def compiler_pass(name: str, nodes: Iterable[str] = ()) -> Iterator[None]:
    """Work on some of the user's `nodes`, which are read only after a crash.

    Passes may nest, and then the innermost is named.
    """
    try:
        yield
    except _PASSED_ON:
        raise
    except Exception as error:
        stack = list(traceback.walk_tb(error.__traceback__))
        frames = [frame for frame, _ in stack]
        if any(frame.f_code is call_user_code.__code__ for frame in frames):
            raise
        cause = "".join(traceback.format_exception_only(error))
        raise InternalError(
            f"{about_nodes(_at_fault(frames, nodes))}the pass {quoted(name)} failed at"
            f" {_place(stack)} with {textwrap.shorten(cause, _SHOWN_CHARACTERS)}; this is a fault"
            " of tensorkiln, not of the model, so please report it"
        ) from error


def call_user_code(function: Callable[..., T], *arguments: Any) -> T:
    """What the function raises is the user's own, so it goes through every pass unchanged."""
    return function(*arguments)


def about_nodes(nodes: Sequence[str]) -> str:
    """The start of a message."""
    if not nodes:
        return ""
    names = ", ".join(map(quoted, nodes[:_SHOWN_NODES]))
    if len(nodes) > _SHOWN_NODES:
        names += f" and {len(nodes) - _SHOWN_NODES} more"
    return f"node {names}: " if len(nodes) == 1 else f"nodes {names}: "


def _at_fault(frames: Sequence[FrameType], nodes: Iterable[str]) -> list[str]:
    """Those of the nodes that the pass had in hand, or else all.

    Tensors, calls and steps know their `origins`. Finding one on the stack spares each loop of
    each pass from saying where it is.
    """
    names = dict.fromkeys(nodes)
    for frame in reversed(frames):
        held = [getattr(value, "origins", None) for value in frame.f_locals.values()]
        in_hand = {name for origins in held if isinstance(origins, tuple) for name in origins}
        if found := [name for name in names if name in in_hand]:
            return found
    return list(names)


def _place(stack: Sequence[tuple[FrameType, int]]) -> str:
    """The innermost line of our own source."""
    places = [(Path(frame.f_code.co_filename), line) for frame, line in stack]
    path, line = next(x for x in reversed(places) if x[0].is_relative_to(_PACKAGE))
    return f"{path.relative_to(_PACKAGE).as_posix()}:{line}"
