"""The Python side of `include/tensorkiln.h`: values, objects and functions that C shares."""

from pathlib import Path


def include_dir() -> str:
    """The folder that holds `tensorkiln.h`, for a compiler's `-I`."""
    return str(Path(__file__).resolve().parent / "include")
