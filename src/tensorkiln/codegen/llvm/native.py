"""LLVM IR to object code, through llvmlite."""

import concurrent.futures
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import llvmlite.binding as llvm

import tensorkiln.runtime.os.loader  # noqa: F401 (it takes llvmlite's lock before a fork)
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

# The schedule and `hoisting.py` have done the rest. The first pass puts tiles in registers, and
# the last joins the branches of unrolled code that test the same condition.
_PASSES = ("sroa", "sccp", "dead_code_elimination", "simplify_cfg", "jump_threading")


@functools.cache
def _machine(triple: str, cpu: str, features: frozenset[str], is_hot: bool) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    flags = ",".join(f"+{name}" for name in FEATURES if name in features)
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu=cpu, features=flags, opt=2 if is_hot else 0, reloc="pic", codemodel="small"
    )


def optimized(source: str, target: Target, is_hot: bool = True) -> tuple[Any, Any]:
    """LLVM's target machine, and the module after its optimisation passes."""
    machine = _machine(target.triple, target.cpu, target.features, is_hot)
    module = llvm.parse_assembly(source, llvm.create_context())
    module.data_layout = str(machine.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    for name in _PASSES if is_hot else ():
        getattr(passes, f"add_{name}_pass")()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    # llvmlite's own `close` leaks the pipeline.
    llvm.ffi.lib.LLVMPY_DisposeNewModulePassManger(passes)
    passes.detach()
    return machine, module


@contextlib.contextmanager
def _ready_to_emit(source: str, target: Target, is_hot: bool) -> Iterator[tuple[Any, Any]]:
    """On x86, whose addressing modes suit ours, LLVM's strength reduction only doubles the time.

    The switch is global, so llvmlite's lock keeps its other users out until it is restored.
    """
    with llvm.ffi.lib._lock:
        machine, module = optimized(source, target, is_hot)
        try:
            llvm.set_option("", f"-disable-lsr={target.architecture == 'x86_64'}")
            with module:
                yield machine, module
        finally:
            llvm.set_option("", "-disable-lsr=False")


def object_code(source: str, target: Target, is_hot: bool = True) -> bytes:
    """Code that is not hot is compiled as fast as can be."""
    with _ready_to_emit(source, target, is_hot) as (machine, module):
        return bytes(machine.emit_object(module))


def assembly(source: str, target: Target) -> str:
    with _ready_to_emit(source, target, is_hot=True) as (machine, module):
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
        objects.append(compiler.submit(object_code, str(module), target, is_hot=False))
    return tuple(future.result() for future in objects), tuple(sites), called | module.called
