"""The Program level: what the entry point does, in order, around the kernels."""

from tensorkiln.ir.expr import Expr, Var
from tensorkiln.ir.guard import Guard
from tensorkiln.ir.loops import Buffer, Function
from tensorkiln.ir.node import Node
from tensorkiln.ir.printer import show, show_shape

INPUT, OUTPUT, WEIGHTS, ARENA = "input", "output", "weights", "arena"


class Argument(Buffer):
    """The elements of input number `position`, or its sizes."""

    position: int
    is_shape: bool


class Address(Node):
    """The input or output of number `place`, or that many bytes into the weights or the arena."""

    space: str
    place: Expr

    def __repr__(self) -> str:
        return f"{self.space}[{show(self.place)}]"


class Instruction(Node):
    pass


class Bind(Instruction):
    variable: Var
    value: Expr

    def __repr__(self) -> str:
        return f"{self.variable.name} = {show(self.value)}"


class Require(Instruction):
    guard: Guard

    def __repr__(self) -> str:
        return f"require {show(self.guard.condition)}"


class ReserveArena(Instruction):
    size: Expr

    def __repr__(self) -> str:
        return f"arena = reserve({show(self.size)})"


class MakeOutput(Instruction):
    """Tells the caller an output's shape, and asks for its memory if none was given."""

    position: int
    shape: tuple[Expr, ...]
    size: Expr

    def __repr__(self) -> str:
        return f"output[{self.position}] = allocate({show_shape(self.shape)})"


class Invoke(Instruction):
    """Calls a kernel. `step` counts the calls, and `flops` the arithmetic of this one."""

    function: Function
    buffers: tuple[Address, ...]
    scratch: Address
    step: int
    flops: Expr

    def __repr__(self) -> str:
        return f"{self.function.name}({', '.join(map(repr, self.buffers))})"


class Program(Node):
    functions: tuple[Function, ...]
    instructions: tuple[Instruction, ...]

    def __repr__(self) -> str:
        entry = "\n  ".join(["def run(input, output):", *map(repr, self.instructions)])
        return "\n\n".join([*map(repr, self.functions), entry])
