"""A kernel's schedule, loops, and assembly or source, as text."""

from collections.abc import Collection, Iterator, Sequence

from tensorkiln.codegen.gpu.kernels import kernel_source
from tensorkiln.codegen.gpu.program import launches_of
from tensorkiln.codegen.llvm import native
from tensorkiln.codegen.llvm.kernels import emit_kernel
from tensorkiln.codegen.llvm.text import Module
from tensorkiln.errors import InputError, quoted
from tensorkiln.errors.internal import compiler_pass
from tensorkiln.ir.loops import Function
from tensorkiln.lowering.gpu.memory import byte_count
from tensorkiln.lowering.program.steps import KernelCall, every_step
from tensorkiln.passes.kernels import Kernel, KernelUse
from tensorkiln.passes.opaque import Plan
from tensorkiln.pipeline.kernels import schedule_kernel, target_for
from tensorkiln.target.machines import Target


def distinct_kernels(
    plan: Plan[KernelUse], lowered: Plan[KernelCall], names: Collection[str]
) -> Iterator[tuple[Function, Kernel | None]]:
    """Those that are named, or else all. An opaque step has loops, but no stages."""
    found = {
        call.function.name: (call.function, use.kernel if isinstance(use, KernelUse) else None)
        for use, call in zip(every_step(plan), every_step(lowered))
        if isinstance(call, KernelCall)
    }
    for name in names:
        if name not in found:
            raise InputError(f"there is no kernel {quoted(name)}; run without --kernel to see them")
    return (found[name] for name in names or found)


def schedule_text(kernel: Kernel | None, target: Target) -> str:
    if kernel is None:
        return "# an opaque step, whose loops are written out"
    return str(schedule_kernel(kernel, target)[0])


def block_text(threads: Sequence[int], shared_bytes: int) -> str:
    sizes = " x ".join(map(str, threads))
    return f"blocks of {sizes} threads, with {shared_bytes:,} bytes of shared memory"


@compiler_pass("code generation")
def source_text(function: Function, target: Target) -> str:
    """Each launch's CUDA C or OpenCL C, without the definitions that all kernels share."""
    return "\n".join(
        f"// {block_text(launch.threads, sum(map(byte_count, launch.shared)))}\n"
        + kernel_source(launch, target, {})
        for launch in launches_of(function)
    )


@compiler_pass("code generation")
def assembly_text(function: Function, target: Target) -> str:
    target = target_for([function], target)
    source = Module(target, {})
    emit_kernel(source, function)
    machine, module = native.optimized(str(source), target)
    with module:
        return str(machine.emit_assembly(module)).expandtabs()
