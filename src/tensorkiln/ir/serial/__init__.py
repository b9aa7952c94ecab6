"""Saving, loading and comparing the nodes of every level. Users reach it as `kiln.ir`."""

import tensorkiln.ir.serial.builtin  # noqa: F401 (importing it registers the built-in types)
from tensorkiln.ir.node import Node
from tensorkiln.ir.registry import Registration
from tensorkiln.ir.serial.array import Array
from tensorkiln.ir.serial.equality import structural_equal
from tensorkiln.ir.serial.reader import load_json
from tensorkiln.ir.serial.schema import register_node, registered, registration
from tensorkiln.ir.serial.writer import save_json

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
