"""Saving, loading and comparing the nodes of every level. Users reach it as `kiln.ir`."""

import tensorkiln.ir.serial.builtin  # noqa: F401 (importing it registers the built-in types)
from tensorkiln.ir.node import Node as Node
from tensorkiln.ir.registry import Registration as Registration
from tensorkiln.ir.serial.array import Array as Array
from tensorkiln.ir.serial.equality import structural_equal as structural_equal
from tensorkiln.ir.serial.reader import load_json as load_json
from tensorkiln.ir.serial.schema import register_node as register_node
from tensorkiln.ir.serial.schema import registered as registered
from tensorkiln.ir.serial.schema import registration as registration
from tensorkiln.ir.serial.writer import save_json as save_json
