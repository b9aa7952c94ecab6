"""The Program level to LLVM IR: the entry point that a caller runs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from tensorkiln.codegen.float_mode import float_mode
from tensorkiln.codegen.text import Module, Writer, element_type
from tensorkiln.codegen.values import FAIL, Values
from tensorkiln.ir import index, scalar
from tensorkiln.ir import program as ir
from tensorkiln.ir.dtypes import INDEX
from tensorkiln.ir.expr import THREADS, Expr, Var
from tensorkiln.ir.guard import Guard
from tensorkiln.ir.rewrite import nodes
from tensorkiln.ir.tensor import loads
from tensorkiln.runtime import abi
from tensorkiln.runtime.artifact import NO_MEMORY, Site

# LLVM's time grows faster than a function's length, so a long program is cut into parts.
_PART = 32
_PARAMETERS = "ptr %context, ptr %inputs, ptr %outputs, ptr %frame"
_NO_MEMORY = Site("cannot allocate {0} bytes for these sizes; use smaller inputs", kind=NO_MEMORY)
_MONOTONIC_CLOCK = 1


def _field(name: str) -> str:
    return f"getelementptr i8, ptr %context, i64 {abi.context_offset(name)}"


_DETAIL_PARAMETERS = ", ".join(f"i64 %d{n}" for n in range(abi.DETAILS))
_DETAIL_STORES = "\n".join(
    f"%p{n} = getelementptr i64, ptr %details, i64 {n}\nstore i64 %d{n}, ptr %p{n}"
    for n in range(abi.DETAILS)
)

# Of several threads that fail, the first is reported.
_SUPPORT = f"""
define void @FAIL(ptr %context, i64 %site, {_DETAIL_PARAMETERS}) cold noinline nounwind {{
  %status = {_field("status")}
  %swap = cmpxchg ptr %status, i64 0, i64 %site monotonic monotonic
  %first = extractvalue {{i64, i1}} %swap, 1
  br i1 %first, label %record, label %done
record:
  %details = {_field("details")}
  {_DETAIL_STORES}
  br label %done
done:
  ret void
}}

declare i32 @clock_gettime(i32, ptr)

define internal i1 @failed_after(ptr %context, i64 %step, i64 %flops) noinline nounwind {{
  %time = alloca [2 x i64]
  %step.at = {_field("step")}
  store i64 %step, ptr %step.at
  %profile.at = {_field("profile")}
  %profile = load ptr, ptr %profile.at
  %off = icmp eq ptr %profile, null
  br i1 %off, label %done, label %record
record:
  call i32 @clock_gettime(i32 {_MONOTONIC_CLOCK}, ptr %time)
  %seconds = load i64, ptr %time
  %rest.at = getelementptr i64, ptr %time, i64 1
  %rest = load i64, ptr %rest.at
  %whole = mul i64 %seconds, 1000000000
  %now = add i64 %whole, %rest
  %row = add i64 %step, 1
  %now.at = getelementptr [2 x i64], ptr %profile, i64 %row, i64 0
  %flops.at = getelementptr [2 x i64], ptr %profile, i64 %row, i64 1
  store i64 %now, ptr %now.at
  store i64 %flops, ptr %flops.at
  br label %done
done:
  %status.at = {_field("status")}
  %status = load i64, ptr %status.at
  %failed = icmp ne i64 %status, 0
  ret i1 %failed
}}
"""


def emit_entry(module: Module, program: ir.Program) -> None:
    binds = [item for item in program.instructions if isinstance(item, ir.Bind)]
    slots = {bind.variable: slot for slot, bind in enumerate(binds)}
    bound_from = {bind.variable: bind.value for bind in binds}
    lines = [
        f"define i64 @{abi.entry_symbol(module.target.name)}"
        "(ptr %context, ptr %inputs, ptr %outputs) nounwind {",
        f"%frame = alloca [{len(slots)} x i64]",
        f"%status = {_field('status')}",
        "store i64 0, ptr %status",
        "%mode = call i64 @enter_float_mode()",
    ]
    for start in range(0, len(program.instructions), _PART):
        part = _Part(module, slots, bound_from)
        for instruction in program.instructions[start : start + _PART]:
            part.emit(instruction)
        part.out.finish(f"internal void @part{start}({_PARAMETERS}) noinline nounwind")
        lines += [
            f"call void @part{start}({_PARAMETERS})",
            f"%status{start} = load i64, ptr %status",
            f"%ok{start} = icmp eq i64 %status{start}, 0",
            f"br i1 %ok{start}, label %after{start}, label %done",
            f"after{start}:",
        ]
    lines += ["br label %done", "done:", "call void @set_float_mode(i64 %mode)"]
    lines += ["%result = load i64, ptr %status", "ret i64 %result", "}"]
    module.definitions.append("\n".join(lines))
    fail = module.symbol(FAIL)
    module.declare(fail, _SUPPORT.replace("@FAIL", f"@{fail}") + float_mode(module.target))


class _Part:
    """A run of instructions. Variables live in the entry point's frame, a slot for each."""

    def __init__(
        self, module: Module, slots: Mapping[Var, int], bound_from: Mapping[Var, Expr]
    ) -> None:
        self.out, self.slots, self.bound_from = Writer(module), slots, bound_from
        self.values = Values(self.out)

    def _descriptor(self, table: str, position: int, is_shape: bool) -> str:
        return self.out.offset(table, 2 * position + is_shape, "ptr")

    def _prepare(self, *exprs: Expr) -> None:
        """Fetch the variables and the arguments that some expressions use."""
        out, known = self.out, self.values.known
        for node in nodes(*exprs):
            if node is THREADS and node not in known:
                known[node] = out.context_field("threads", "i64")
            elif isinstance(node, Var) and node not in known:
                slot = out.offset("%frame", self.slots[node], "i64")
                known[node] = out.emit(f"load {element_type(node.dtype)}, ptr {slot}")
        for source in (load.source for load in loads(*exprs)):
            if isinstance(source, ir.Argument) and source not in self.values.pointers:
                at = self._descriptor("%inputs", source.position, source.is_shape)
                self.values.pointers[source] = out.emit(f"load ptr, ptr {at}")

    def _value(self, expr: Expr) -> str:
        self._prepare(expr)
        return self.values(expr)

    def emit(self, instruction: ir.Instruction) -> None:
        match instruction:
            case ir.Bind(variable, value):
                register = self.values.known[variable] = self._value(value)
                slot = self.out.offset("%frame", self.slots[variable], "i64")
                self.out.do(f"store {element_type(variable.dtype)} {register}, ptr {slot}")
            case ir.Require(guard):
                self._require(guard)
            case ir.ReserveArena(size):
                self._reserve_arena(self._value(size))
            case ir.MakeOutput(position, shape, size):
                self._make_output(position, shape, self._value(size))
            case ir.Invoke():
                self._invoke(instruction)

    def _require(self, guard: Guard) -> None:
        unused = [index.ZERO] * (abi.DETAILS - 1 - len(guard.details))
        details = [*guard.details, *unused, scalar.cast(guard.retry, INDEX)]
        self._prepare(guard.condition, *details)
        variables = [node for node in nodes(guard.condition) if isinstance(node, Var)]
        sizes = {
            (load.source.position, load.indices[0].low)
            for load in loads(*(self.bound_from[x] for x in variables if x is not THREADS))
            if isinstance(load.source, ir.Argument) and load.source.is_shape
        }
        named = () if guard.condition.reads else tuple(sorted(sizes))
        self.values.require(guard.condition, Site(guard.message, named), details)

    def _allocate(self, is_lacking: Callable[[], str], position: int, size: str) -> None:
        """Ask the caller for memory if it is lacking, and stop if it still is."""
        out = self.out
        enough = out.branch(is_lacking())
        allocate = out.context_field("allocate")
        out.do(f"call void {allocate}(ptr %context, i64 {position}, i64 {size})")
        obtained = out.branch(is_lacking())
        self.values.fail(_NO_MEMORY, [size])
        out.start(obtained)
        out.join(enough)

    def _reserve_arena(self, size: str) -> None:
        out = self.out

        def is_lacking() -> str:
            return out.emit(f"icmp slt i64 {out.context_field('arena_bytes', 'i64')}, {size}")

        self._allocate(is_lacking, abi.ARENA, size)

    def _make_output(self, position: int, shape: Sequence[Expr], size: str) -> None:
        out = self.out
        sizes = out.emit(f"load ptr, ptr {self._descriptor('%outputs', position, True)}")
        for axis, extent in enumerate(shape):
            out.do(f"store i64 {self._value(extent)}, ptr {out.offset(sizes, axis, 'i64')}")

        def is_lacking() -> str:
            data = out.emit(f"load ptr, ptr {self._descriptor('%outputs', position, False)}")
            return out.emit(f"icmp eq ptr {data}, null")

        self._allocate(is_lacking, position, size)

    def _pointer(self, address: ir.Address) -> str:
        if address.space in (ir.INPUT, ir.OUTPUT):
            at = self._descriptor(f"%{address.space}s", address.place.low, False)
            return self.out.emit(f"load ptr, ptr {at}")
        return self.out.offset(self.out.context_field(address.space), self._value(address.place))

    def _invoke(self, call: ir.Invoke) -> None:
        out = self.out
        if call.step == 0:
            out.emit("call i1 @failed_after(ptr %context, i64 -1, i64 0)")
        pointers = ["%context", *map(self._pointer, (call.scratch, *call.buffers))]
        sizes = [(element_type(v.dtype), self._value(v)) for v in call.function.variables]
        out.call(
            out.module.symbol(call.function.name),
            "void",
            *(("ptr", p) for p in pointers),
            *sizes,
            traits="nounwind",
        )
        counts = f"i64 {call.step}, i64 {self._value(call.flops)}"
        passed = out.branch(out.emit(f"call i1 @failed_after(ptr %context, {counts})"))
        out.do("ret void")
        out.start(passed)
