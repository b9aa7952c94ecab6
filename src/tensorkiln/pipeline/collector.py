"""Keeps Python's garbage collector out of the compiler's way."""

import contextlib
import functools
import gc
from collections.abc import Iterator

# The compiler makes many objects that last, and few cycles. At Python's 700, it would spend a
# fifth of its time on walks through the whole heap, which find nothing.
_OBJECTS_BETWEEN_COLLECTIONS = 500_000


@contextlib.contextmanager
def rare_collections() -> Iterator[None]:
    """Of several that overlap, the first to start restores the program's own setting."""
    young, *older = gc.get_threshold()
    is_raised = 0 < young < _OBJECTS_BETWEEN_COLLECTIONS
    if is_raised:
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS, *older)
    try:
        yield
    finally:
        if is_raised:
            gc.set_threshold(young, *older)


@functools.cache
def skip_first_collection() -> None:
    """Counts all objects as old, without a walk. Those of a first compilation are mostly modules.

    Its garbage then waits for a full collection, so none of that may be large.
    """
    if not gc.get_freeze_count():
        gc.freeze()
        gc.unfreeze()
