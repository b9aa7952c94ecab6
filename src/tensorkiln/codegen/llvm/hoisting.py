"""Value numbering, loop-invariant code motion and strength reduction, as the code is written.

The loops and their indices are known here. LLVM takes longer to find them again than to do all the
rest of its work.
"""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Collection, Hashable, Iterator

from tensorkiln.codegen.llvm.text import LoopText, Module, Writer

# The instructions that have no effect and cannot trap. No divisor is ever 0.
_is_pure = re.compile(r"(?!load |phi |call )|call (?:<.*?>|\w+) @llvm\.(?!masked\.)").match
_registers = re.compile(r"%\w+").findall


@dataclasses.dataclass(eq=False, slots=True)
class _CodeRegion:
    """Code that may not run, or else the body of a loop, which runs at least once.

    A `loop` stores only to the `written`. What is not safe to speculate may
    not leave the region at depth `floor`.
    """

    depth: int
    floor: int
    loop: LoopText | None = None
    written: Collection[Hashable] = ()
    is_innermost: bool = False
    is_open: bool = True


class HoistingWriter(Writer):
    """Each pure instruction is written once, before the outermost loop that it can leave.

    All code that may not run must lie in a `region`.
    """

    def __init__(self, module: Module) -> None:
        super().__init__(module)
        self._regions = [_CodeRegion(0, 0)]
        self._home: dict[str, _CodeRegion] = {}
        self._numbered: dict[Hashable, str] = {}

    @contextlib.contextmanager
    def region(self) -> Iterator[None]:
        with self._inside(_CodeRegion(depth := len(self._regions), depth)):
            yield

    @contextlib.contextmanager
    def loop(
        self, start: str, stop: str, written: Collection[Hashable], is_innermost: bool
    ) -> Iterator[LoopText]:
        depth, floor = len(self._regions), self._regions[-1].floor
        with (
            super().loop(start, stop, written, is_innermost) as loop,
            self._inside(_CodeRegion(depth, floor, loop, written, is_innermost)),
        ):
            self._home[loop.position] = self._regions[-1]
            yield loop

    @contextlib.contextmanager
    def _inside(self, region: _CodeRegion) -> Iterator[None]:
        self._regions.append(region)
        yield
        self._regions.pop().is_open = False

    @contextlib.contextmanager
    def returning_if(self, condition: str) -> Iterator[None]:
        with super().returning_if(condition):
            yield
        for region in self._regions:
            region.floor = region.depth

    def depth(self, value: str) -> int:
        home = self._home.get(value)
        return home.depth if home else 0

    def is_available(self, value: str) -> bool:
        home = self._home.get(value)
        return home is None or home.is_open

    def emit(self, instruction: str) -> str:
        if _is_pure(instruction):
            return self._hoisted(instruction, instruction, 0)
        return self._fixed(instruction)

    def read(self, instruction: str, source: Hashable | None, is_safe: bool) -> str:
        floor, key = 0 if is_safe else self._regions[-1].floor, instruction
        if source is None:
            return self._hoisted(key, instruction, floor)
        # It may leave only the loops that do not write its buffer, and is the same only in those.
        floor = max([floor, *(x.depth for x in self._regions if source in x.written)])
        loop = self._loop_to_leave(instruction, floor)
        return self._hoisted((key, loop), instruction, floor) if loop else self._fixed(instruction)

    def scaled(self, value: str, factor: str) -> str:
        """A multiple of an innermost loop's position is an induction variable of its own."""
        home = self._home.get(value)
        loop = home.loop if home and home.is_innermost and self.depth(factor) < home.depth else None
        if home is None or loop is None or value != loop.position:
            return super().scaled(value, factor)
        if (value, factor) not in self._numbered:
            register = self._numbered[value, factor] = f"%{self.fresh()}"
            first = "0" if loop.start == "0" else super().scaled(loop.start, factor)
            loop.count(register, first, factor)
            self._home[register] = home
        return self._numbered[value, factor]

    def _fixed(self, instruction: str) -> str:
        register = super().emit(instruction)
        self._home[register] = self._regions[-1]
        return register

    def _loop_to_leave(self, instruction: str, floor: int) -> _CodeRegion | None:
        for register in _registers(instruction):
            if (home := self._home.get(register)) and home.depth > floor:
                floor = home.depth
        for region in self._regions[floor + 1 :]:
            if region.loop:
                return region
        return None

    def _hoisted(self, key: Hashable, instruction: str, floor: int) -> str:
        register = self._numbered.get(key)
        if register is not None and self._home[register].is_open:
            return register
        left = self._loop_to_leave(instruction, floor)
        if left is None or left.loop is None:
            register = self._fixed(instruction)
        else:
            register = f"%{self.fresh()}"
            left.loop.preheader.append(f"{register} = {instruction}")
            self._home[register] = self._regions[left.depth - 1]
        self._numbered[key] = register
        return register
