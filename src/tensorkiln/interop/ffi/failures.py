"""Errors as they cross between C and Python."""

import builtins
import contextlib

from tensorkiln import errors
from tensorkiln.errors import ExtensionError


class ArgumentError(ExtensionError, TypeError):
    """A call has the wrong number or types of arguments."""


class NestingError(ExtensionError, RecursionError):
    """Calls go back and forth between C and Python too deeply."""


def exception(kind: str, message: str) -> Exception:
    """The exception that C names. A kind that Python does not know stays in the message."""
    known = getattr(errors, kind, None) or getattr(builtins, kind, None)
    if isinstance(known, type) and issubclass(known, Exception):
        with contextlib.suppress(TypeError):  # a few need more than a message
            return known(message)
    return ExtensionError(f"{kind}: {message}" if kind else message)
