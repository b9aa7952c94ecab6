"""Calls of C functions. Each goes through a pointer that is filled in when the code is loaded."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tensorkiln.codegen.llvm.text import Writer, element_type, value_type
from tensorkiln.errors import literal, quoted
from tensorkiln.ir import dtypes
from tensorkiln.ir.dtypes import BOOL
from tensorkiln.ir.expr import ScalarCall
from tensorkiln.ir.opaque import check_function_name
from tensorkiln.runtime import abi
from tensorkiln.runtime.artifact import EXTERNAL, ErrorSite

if TYPE_CHECKING:
    from tensorkiln.codegen.llvm.values import Values

# DLPack's DLTensor: data, device and its number, rank, type, shape, strides and an offset.
_TENSOR = "{ptr, i32, i32, i32, i8, i8, i16, ptr, ptr, i64}"
_CPU = 1


def _address(out: Writer, function: str) -> str:
    symbol = abi.extern_symbol(check_function_name(function))
    out.module.called.add(function)
    out.module.declare(symbol, f"@{symbol} = external constant ptr")
    return out.emit(f"load ptr, ptr @{symbol}")


def _type_code(dtype: str) -> int:
    if dtypes.is_integer(dtype):
        return 0 if dtypes.is_signed(dtype) else 1
    return {BOOL: 6, "bfloat16": 4}.get(dtype, 2)


def call_on_tensors(
    values: Values, function: str, tensors: Sequence[tuple[str, str, Sequence[str]]]
) -> None:
    """Each tensor is a pointer, a type and the sizes. A message that comes back is a failure."""
    out = values.out
    table = out.stack(f"[{len(tensors)} x {_TENSOR}]")
    for position, (pointer, dtype, sizes) in enumerate(tensors):
        shape = out.stack(f"[{len(sizes)} x i64]")
        for axis, size in enumerate(sizes):
            out.do(f"store i64 {size}, ptr {out.offset(shape, axis, 'i64')}")
        tensor = (
            f"{{ptr null, i32 {_CPU}, i32 0, i32 {len(sizes)}, i8 {_type_code(dtype)},"
            f" i8 {dtypes.bits(dtype)}, i16 1, ptr null, ptr null, i64 0}}"
        )
        for field, value in ((0, pointer), (7, shape)):
            tensor = out.emit(f"insertvalue {_TENSOR} {tensor}, ptr {value}, {field}")
        out.do(f"store {_TENSOR} {tensor}, ptr {out.offset(table, position, _TENSOR)}")
    message = out.emit(f"call ptr {_address(out, function)}(ptr {table}, i64 {len(tensors)})")
    passed = out.branch(out.emit(f"icmp ne ptr {message}, null"))
    site = ErrorSite(f"{literal(quoted(function))} failed: ", kind=EXTERNAL)
    values.fail(site, [out.emit(f"ptrtoint ptr {message} to i64")], returns=False)
    out.join(passed)


def _passed_as(dtype: str) -> str:
    """C widens small integers for a call."""
    if dtypes.is_float(dtype) or dtypes.bits(dtype) >= 32:
        return element_type(dtype)
    return f"{element_type(dtype)} {'signext' if dtypes.is_signed(dtype) else 'zeroext'}"


def call_on_scalars(values: Values, node: ScalarCall) -> str:
    """One call for each lane that is running."""
    out, mask, lanes = values.out, values.mask, node.lanes
    callee, element = _address(out, node.function), element_type(node.dtype)
    registers = [values(arg) for arg in node.args]

    def call(lane: int, is_running: str | None) -> str:
        before, end = out.block, is_running and out.branch(is_running)
        arguments = []
        for arg, register in zip(node.args, registers):
            if arg.lanes > 1:
                kind = value_type(arg.dtype, arg.lanes)
                register = out.emit(f"extractelement {kind} {register}, i32 {lane}")
            arguments.append(f"{_passed_as(arg.dtype)} {register}")
        result = out.emit(f"call {element} {callee}({', '.join(arguments)}) nounwind")
        if not end:
            return result
        incoming = f"[{result}, %{out.block}], [zeroinitializer, %{before}]"
        out.join(end)
        return out.emit(f"phi {element} {incoming}")

    if lanes == 1:
        return call(0, values.any_lane(mask.register, mask.lanes) if mask else None)
    kind, flags, vector = value_type(node.dtype, lanes), value_type(BOOL, lanes), "poison"
    for lane in range(lanes):
        value = call(
            lane, out.emit(f"extractelement {flags} {mask.register}, i32 {lane}") if mask else None
        )
        vector = out.emit(f"insertelement {kind} {vector}, {element} {value}, i32 {lane}")
    return vector
