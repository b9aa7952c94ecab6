"""LLVM IR to object code, through llvmlite."""

import concurrent.futures
import functools
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import llvmlite.binding as llvm

import tensorkiln.runtime.os.loader  # noqa: F401 (its lock is taken after ours before a fork)
from tensorkiln.codegen.llvm.entry import emit_entry
from tensorkiln.codegen.llvm.kernels import emit_kernel
from tensorkiln.codegen.llvm.pool import pool_source
from tensorkiln.codegen.llvm.text import Module
from tensorkiln.errors.internal import compiler_pass
from tensorkiln.ir.loops import Function
from tensorkiln.ir.program import Program
from tensorkiln.runtime.artifact import ErrorSite
from tensorkiln.runtime.os.features import FEATURES
from tensorkiln.target.machines import BASELINES, Target

# The user's nodes that each kernel computes.
Origins = Mapping[Function, Sequence[str]]

_KERNELS_PER_MODULE = 4

# A target machine may not be used by two threads at once.
_compiling = threading.Lock()
os.register_at_fork(
    before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_compiling.release
)


@functools.cache
def _machine(triple: str, cpu: str, features: frozenset[str]) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    flags = ",".join(f"+{name}" for name in FEATURES if name in features)
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu=cpu, features=flags, opt=2, reloc="pic", codemodel="small"
    )


def optimized(source: str, target: Target) -> tuple[Any, Any]:
    """LLVM's target machine, and the module after its optimisation passes."""
    machine = _machine(target.triple, target.cpu, target.features)
    module = llvm.parse_assembly(source, llvm.create_context())
    module.data_layout = str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    # The schedule has made these choices already.
    options.loop_vectorization = options.slp_vectorization = False
    options.loop_unrolling = options.loop_interleaving = False
    builder = llvm.create_pass_builder(machine, options)
    passes = builder.getModulePassManager()
    passes.run(module, builder)
    # llvmlite's own `close` leaks the pipeline.
    llvm.ffi.lib.LLVMPY_DisposeNewModulePassManger(passes)
    passes.detach()
    return machine, module


def object_code(source: str, target: Target) -> bytes:
    with _compiling:
        machine, module = optimized(source, target)
        with module:
            return bytes(machine.emit_object(module))


def assembly(source: str, target: Target) -> str:
    with _compiling:
        machine, module = optimized(source, target)
        with module:
            return str(machine.emit_assembly(module)).expandtabs()


@functools.cache
def pool_code(architecture: str) -> bytes:
    return object_code(pool_source(BASELINES[architecture]), BASELINES[architecture])


def _kernels_object(source: str, target: Target, nodes: Sequence[str]) -> bytes:
    with compiler_pass("LLVM", nodes):
        return object_code(source, target)


def generate(
    program: Program,
    target: Target,
    advance: Callable[[int, int], None],
    origins: Origins,
    suffix: str,
) -> tuple[tuple[bytes, ...], tuple[ErrorSite, ...], set[str]]:
    """A program's objects, its error sites and the C functions that it calls.

    `advance` is told how many kernels are done. `suffix` ends the name of each symbol.
    """
    sites: dict[ErrorSite, int] = {}
    called: set[str] = set()
    objects = []
    # LLVM works without the GIL, so it takes one module while the next is written.
    with concurrent.futures.ThreadPoolExecutor(1) as compiler:
        for start in range(0, len(program.functions), _KERNELS_PER_MODULE):
            module, nodes = Module(target, sites, suffix), list[str]()
            for function in program.functions[start : start + _KERNELS_PER_MODULE]:
                nodes += origins[function]
                with compiler_pass("generate_code", origins[function]):
                    emit_kernel(module, function)
            objects.append(compiler.submit(_kernels_object, str(module), target, nodes))
            called |= module.called
            if len(objects) > 2:
                objects[-3].result()
            advance(start, len(program.functions))
        module = Module(target, sites, suffix)
        emit_entry(module, program)
        objects.append(compiler.submit(object_code, str(module), target))
    return tuple(future.result() for future in objects), tuple(sites), called | module.called
