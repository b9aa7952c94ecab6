"""Writes LLVM IR as text. No name from a model ever enters it."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorkiln.ir import dtypes
from tensorkiln.runtime import abi
from tensorkiln.runtime.artifact import ErrorSite
from tensorkiln.target.machines import Target

_FLOAT_TYPES = {"float32": "float", "float64": "double"}


def element_type(dtype: str) -> str:
    """The type in a register."""
    return "i1" if dtype == dtypes.BOOL else memory_type(dtype)


def memory_type(dtype: str) -> str:
    return _FLOAT_TYPES.get(dtype) or f"i{dtypes.bits(dtype)}"


def vector_type(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def value_type(dtype: str, lanes: int) -> str:
    return vector_type(element_type(dtype), lanes)


def suffix(element: str, lanes: int) -> str:
    """How an intrinsic's name spells a type."""
    name = {"float": "f32", "double": "f64"}.get(element, element)
    return name if lanes == 1 else f"v{lanes}{name}"


def literal(value: Any, dtype: str, lanes: int = 1) -> str:
    if dtype in dtypes.HALVES:
        text = str(np.array(value, dtype).view("int16").item())
    elif dtypes.is_float(dtype):
        text = "0x" + struct.pack(">d", value).hex()
    elif dtype == dtypes.BOOL:
        text = "true" if value else "false"
    else:
        half = 1 << (dtypes.bits(dtype) - 1)
        text = str((value + half) % (2 * half) - half)
    return text if lanes == 1 else f"splat ({element_type(dtype)} {text})"


def integers(values: Sequence[int], element: str = "i32") -> str:
    return f"<{', '.join(f'{element} {value}' for value in values)}>"


class Module:
    """Functions that are compiled together. Modules of one model share their `sites`."""

    def __init__(self, target: Target, sites: dict[ErrorSite, int]) -> None:
        self.target, self.sites = target, sites
        self.definitions: list[str] = []
        self.called: set[str] = set()
        self._declarations: dict[str, str] = {}

    def declare(self, name: str, text: str) -> None:
        self._declarations[name] = text

    def symbol(self, name: str) -> str:
        """A name that the code for another target in the same library does not have."""
        return f"{name}.{self.target.name}"

    def site(self, site: ErrorSite) -> int:
        """The status that a failure at this site gives."""
        return self.sites.setdefault(site, len(self.sites) + 1)

    def __str__(self) -> str:
        head = f'target triple = "{self.target.triple}"'
        return "\n".join([head, *self._declarations.values(), *self.definitions])


class Writer:
    """The body of one function, which has the context in `%context`."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self.block = "entry"
        self._allocations: list[str] = []
        self._lines: list[str] = []
        self._count = 0

    def fresh(self) -> str:
        self._count += 1
        return f"v{self._count}"

    def emit(self, instruction: str) -> str:
        """Add an instruction, and give the register with its result."""
        register = f"%{self.fresh()}"
        self._lines.append(f"{register} = {instruction}")
        return register

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def start(self, block: str) -> None:
        self._lines.append(f"{block}:")
        self.block = block

    def jump(self, block: str) -> None:
        self.do(f"br label %{block}")

    def branch(self, condition: str) -> str:
        """Go on where the condition holds, and give the label for where it does not."""
        yes, no = self.fresh(), self.fresh()
        self.do(f"br i1 {condition}, label %{yes}, label %{no}")
        self.start(yes)
        return no

    def join(self, block: str) -> None:
        self.jump(block)
        self.start(block)

    def stack(self, llvm_type: str, alignment: int = 8) -> str:
        register = f"%{self.fresh()}"
        self._allocations.append(f"{register} = alloca {llvm_type}, align {alignment}")
        return register

    def offset(self, pointer: str, count: int | str, element: str = "i8") -> str:
        if str(count) == "0":
            return pointer
        return self.emit(f"getelementptr {element}, ptr {pointer}, i64 {count}")

    def context_field(self, field: str, llvm_type: str = "ptr") -> str:
        return self.emit(
            f"load {llvm_type}, ptr {self.offset('%context', abi.context_offset(field))}"
        )

    def call(self, name: str, result: str, *arguments: tuple[str, str], traits: str = "") -> str:
        """Call a function that is defined elsewhere, on (type, value) pairs."""
        types = ", ".join(llvm_type for llvm_type, _ in arguments)
        self.module.declare(name, f"declare {result} @{name}({types}) {traits}")
        text = f"call {result} @{name}({', '.join(' '.join(pair) for pair in arguments)})"
        if result == "void":
            self.do(text)
            return ""
        return self.emit(text)

    def finish(self, header: str) -> None:
        """Add the function to the module. It returns nothing."""
        lines = [f"define {header} {{", "entry:", *self._allocations, *self._lines, "ret void", "}"]
        self.module.definitions.append("\n".join(lines))
