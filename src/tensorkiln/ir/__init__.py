"""The nodes of every level below the Graph, and the algebra over them.

As `kiln.ir`, it also saves, loads and compares the nodes of all levels.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tensorkiln.ir.serial import (
        Array,
        Node,
        Registration,
        load_json,
        register_node,
        registered,
        registration,
        save_json,
        structural_equal,
    )

__all__ = [
    "Array",
    "Node",
    "Registration",
    "load_json",
    "register_node",
    "registered",
    "registration",
    "save_json",
    "structural_equal",
]


def __getattr__(name: str) -> Any:
    # These know every level, so they cannot be imported along with the lowest.
    if name not in __all__:
        raise AttributeError(f"module 'tensorkiln.ir' has no attribute {name!r}")
    import tensorkiln.ir.serial

    return getattr(tensorkiln.ir.serial, name)


def __dir__() -> list[str]:
    return list(__all__)
