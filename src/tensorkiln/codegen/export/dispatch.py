"""The part of an exported library's `NAME_run` that tries the model's programs in order.

It stands inside that function, with its values, and goes on at `%succeeded` or `%failed`.
"""

from tensorkiln.codegen.export.constants import ConstantPool
from tensorkiln.codegen.export.header import TYPE_CODES
from tensorkiln.codegen.llvm.support import field
from tensorkiln.runtime import abi
from tensorkiln.runtime.artifact import Artifact
from tensorkiln.runtime.ranks import has_ranks


def try_programs(artifact: Artifact, buffers: int, constants: ConstantPool) -> str:
    """The context has `buffers` buffers for each turn. Each failure adds to the message."""
    programs = artifact.programs()
    lines = [f"%details = {field('details')}", "br label %p0.run"]
    for number, program in enumerate(programs):
        p, variants = f"p{number}", program.variants
        entries = constants.array("ptr", (f"@{x.entry_symbol}" for x in variants))
        explainers = constants.array("ptr", (f"@explain.{x.entry_symbol}" for x in variants))
        weights = "load ptr, ptr %mapping"
        if program.is_relocatable:
            weights = "getelementptr i8, ptr %addresses, i64 0"
        lines.append(f"""
{p}.run:{_blank_outputs(p, program, buffers)}
  %{p}.weights = {weights}
  store ptr %{p}.weights, ptr %weights
  %{p}.entry.at = getelementptr ptr, ptr {entries}, i64 %chosen
  %{p}.entry = load ptr, ptr %{p}.entry.at
  %{p}.site = call i64 %{p}.entry(ptr %context, ptr %given, ptr %wanted)
  %{p}.failed = icmp ne i64 %{p}.site, 0
  br i1 %{p}.failed, label %{p}.explain, label %{p}.give
{p}.give:{_results(p, program, artifact.output_order())}
  br label %succeeded
{p}.explain:
  %{p}.written = call i64 @strlen(ptr %message)
  %{p}.end = getelementptr i8, ptr %message, i64 %{p}.written
  %{p}.explainer.at = getelementptr ptr, ptr {explainers}, i64 %chosen
  %{p}.explainer = load ptr, ptr %{p}.explainer.at
  %{p}.status = call i32 %{p}.explainer(ptr %context, ptr %inputs, ptr %{p}.end)
  store i32 %{p}.status, ptr %status.at""")
        if program is programs[-1]:
            lines.append("br label %failed")
            continue
        lines.append(f"""
  %{p}.retry.at = getelementptr i64, ptr %details, i64 {abi.DETAILS - 1}
  %{p}.retry = load i64, ptr %{p}.retry.at
  %{p}.assumed = icmp ne i64 %{p}.retry, 0
  br i1 %{p}.assumed, label %{p}.pass.on, label %failed
{p}.pass.on:
  call ptr @strcat(ptr %message, ptr {constants.string(": ")})
  br label %p{number + 1}.run""")
    return "\n".join(lines)


def _blank_outputs(p: str, program: Artifact, buffers: int) -> str:
    return "".join(
        f"""
  %{p}.sizes{n} = getelementptr [{buffers} x %buffer], ptr %buffers, i64 %side, i64 {n}, i32 2
  %{p}.blank{n} = insertvalue %descriptor zeroinitializer, ptr %{p}.sizes{n}, 1
  %{p}.wanted{n} = getelementptr %descriptor, ptr %wanted, i64 {n}
  store %descriptor %{p}.blank{n}, ptr %{p}.wanted{n}"""
        for n in range(len(program.outputs))
    )


def _results(p: str, program: Artifact, order: list[int]) -> str:
    """Fills the caller's outputs. Where a rank varies, the axes of 1 in front are left out."""
    lines = []
    if has_ranks(program):
        lines.append(f"%{p}.ranks = load ptr, ptr %{p}.wanted{len(program.outputs) - 1}")
    for n, position in enumerate(order):
        tensor, x = program.outputs[position], f"%{p}.output{n}"
        if has_ranks(program):
            lines.append(f"{x}.rank.at = getelementptr i64, ptr %{p}.ranks, i64 {position}")
            lines.append(f"{x}.rank = load i64, ptr {x}.rank.at")
        else:
            lines.append(f"{x}.rank = add i64 {len(tensor.shape)}, 0")
        lines.append(f"""{x}.padding = sub i64 {len(tensor.shape)}, {x}.rank
  {x}.shape = getelementptr i64, ptr %{p}.sizes{position}, i64 {x}.padding
  {x}.narrow = trunc i64 {x}.rank to i32
  {x}.data = load ptr, ptr %{p}.wanted{position}
  {x}.0 = insertvalue %tensor zeroinitializer, ptr {x}.data, 0
  {x}.1 = insertvalue %tensor {x}.0, ptr {x}.shape, 1
  {x}.2 = insertvalue %tensor {x}.1, i32 {x}.narrow, 2
  {x}.3 = insertvalue %tensor {x}.2, i32 {TYPE_CODES[tensor.dtype]}, 3
  {x}.at = getelementptr %tensor, ptr %outputs, i64 {n}
  store %tensor {x}.3, ptr {x}.at""")
    return "".join(f"\n  {line}" for line in lines)
