"""How the compiler says what it is doing."""

from collections.abc import Callable

# Hears the name of a phase, and how many of how many items are finished.
Progress = Callable[[str, int, int], None]


def quietly(phase: str, done: int, total: int) -> None:
    """The progress that nobody watches."""
