"""The LLVM IR with which an exported library describes its tensors and explains a failure."""

import string
from collections.abc import Sequence

from tensorkiln.codegen.export.constants import ConstantPool
from tensorkiln.codegen.export.header import STATUSES, TYPE_CODES, status
from tensorkiln.codegen.llvm.support import field
from tensorkiln.runtime import abi
from tensorkiln.runtime.artifact import (
    ANONYMOUS,
    EXTERNAL,
    NO_MEMORY,
    Artifact,
    IsaVariant,
    TensorInfo,
)

MESSAGE_BYTES = 1024


def _lookup(function: str, table: str, element: str, count: int, missing: str) -> str:
    """Defines a function from an index to the entry of a table of pointers, or to its address."""
    value = "load ptr, ptr %entry" if element == "ptr" else "getelementptr i8, ptr %entry, i64 0"
    return f"""
define ptr @{function}(i32 %position) {{
  %inside = icmp ult i32 %position, {count}
  br i1 %inside, label %found, label %missing
found:
  %entry = getelementptr {element}, ptr {table}, i32 %position
  %value = {value}
  ret ptr %value
missing:
  ret ptr {missing}
}}"""


def tensor_table(tensors: Sequence[TensorInfo], constants: ConstantPool) -> str:
    def entry(tensor: TensorInfo) -> str:
        shape = constants.array("i64", (n if isinstance(n, int) else -1 for n in tensor.shape))
        labels = (constants.string(n) if isinstance(n, str) else "null" for n in tensor.shape)
        return (
            f"{{ptr {constants.string(tensor.name)}, ptr {shape},"
            f" ptr {constants.array('ptr', labels)},"
            f" i32 {len(tensor.shape)}, i32 {TYPE_CODES[tensor.dtype]}}}"
        )

    return constants.array("%info", map(entry, tensors))


def descriptions(artifact: Artifact, name: str, constants: ConstantPool) -> str:
    texts = constants.array("ptr", map(constants.string, STATUSES.values()))
    unknown = constants.string("unknown status")
    parts = [_lookup(f"{name}_status_text", texts, "ptr", len(STATUSES), unknown)]
    for kind, tensors in (("input", artifact.inputs), ("output", artifact.listed_outputs())):
        parts.append(f"define i32 @{name}_{kind}_count() {{ ret i32 {len(tensors)} }}")
        table = tensor_table(tensors, constants)
        parts.append(_lookup(f"{name}_{kind}", table, "%info", len(tensors), "null"))
    return "\n".join(parts)


def explainer(artifact: Artifact, variant: IsaVariant, constants: ConstantPool) -> str:
    """Defines `i32 @explain.ENTRY(context, inputs, message)`, which also gives the status."""
    places = constants.array("ptr", (constants.string(step.where()) for step in variant.steps))
    cases = " ".join(f"i64 {n}, label %site{n}" for n in range(1, len(variant.sites) + 1))
    lines = [
        f"define internal i32 @explain.{variant.entry_symbol}"
        "(ptr %context, ptr %inputs, ptr %message) {",
        f"%details = {field('details')}",
        f"%step.at = {field('step')}",
        "%step = load i64, ptr %step.at",
        f"%place.at = getelementptr ptr, ptr {places}, i64 %step",
        f"%site.at = {field('status')}",
        "%site = load i64, ptr %site.at",
        f"switch i64 %site, label %unknown [{cases}]",
        f"unknown:\nret i32 {status('BAD_INPUT')}",
    ]
    for number, site in enumerate(variant.sites, 1):
        lines.append(f"site{number}:")
        pattern, arguments = "", []
        if site.kind in (ANONYMOUS, EXTERNAL):
            lines.append(f"%place{number} = load ptr, ptr %place.at")
            pattern, arguments = "%s", [f"ptr %place{number}"]
        for text, detail, _, _ in string.Formatter().parse(site.template(artifact.inputs)):
            pattern += text.replace("%", "%%") + ("%lld" if detail else "")
            if detail:
                value = f"%value{number}.{len(arguments)}"
                table, place = "%details", int(detail)
                if place >= abi.DETAILS:
                    position, place = site.sizes[place - abi.DETAILS]
                    table = f"{value}.shape"
                    lines += [
                        f"{table}.at = getelementptr %tensor, ptr %inputs, i64 {position}, i32 1",
                        f"{table} = load ptr, ptr {table}.at",
                    ]
                lines += [
                    f"{value}.at = getelementptr i64, ptr {table}, i64 {place}",
                    f"{value} = load i64, ptr {value}.at",
                ]
                arguments.append(f"i64 {value}")
        if site.kind == EXTERNAL:
            lines.append(f"%text{number} = load ptr, ptr %details")
            pattern, arguments = f"{pattern}%s", [*arguments, f"ptr %text{number}"]
        lines += [
            write_message(constants.string(pattern), *arguments),
            f"ret i32 {status('NO_MEMORY' if site.kind == NO_MEMORY else 'BAD_INPUT')}",
        ]
    return "\n".join([*lines, "}"])


def write_message(pattern: str, *arguments: str) -> str:
    """The instruction that prints into `%message`."""
    every = ["ptr %message", f"i64 {MESSAGE_BYTES}", f"ptr {pattern}", *arguments]
    return f"call i32 (ptr, i64, ptr, ...) @snprintf({', '.join(every)})"
