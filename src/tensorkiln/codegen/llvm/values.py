"""Expressions to registers, each shared node once."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterator, Sequence

from tensorkiln.codegen.llvm import expansions, external
from tensorkiln.codegen.llvm.dots import add_dot, has_instructions
from tensorkiln.codegen.llvm.instructions import instruction
from tensorkiln.codegen.llvm.memory import Memory, along_lanes, is_in_bounds
from tensorkiln.codegen.llvm.text import Writer, element_type, integers, literal, value_type
from tensorkiln.ir import index, scalar
from tensorkiln.ir.combiners import combine
from tensorkiln.ir.dots import DOTS, Dot
from tensorkiln.ir.dtypes import BOOL, INDEX
from tensorkiln.ir.expr import (
    LANE,
    Axis,
    Check,
    Const,
    Expr,
    Load,
    Op,
    Poly,
    Reduce,
    ScalarCall,
    is_op,
    may_fail,
)
from tensorkiln.ir.loops import Buffer
from tensorkiln.ir.node import post_order
from tensorkiln.ir.rewrite import needed_children
from tensorkiln.ir.tensor import Storage
from tensorkiln.runtime import abi
from tensorkiln.runtime.artifact import ANONYMOUS, ErrorSite

FAIL = "kiln.fail"
DIVISION_BY_ZERO = ErrorSite("an integer is divided by zero", kind=ANONYMOUS)


@dataclasses.dataclass(frozen=True)
class Mask:
    """The lanes that are running. It `is_filled` if one of them is known to be."""

    register: str
    lanes: int
    is_filled: bool


def _is_risky(node: Expr) -> bool:
    """Whether evaluating it when it is not wanted could fault, fail or take long."""
    if isinstance(node, Load):
        return not is_in_bounds(node)
    return may_fail(node)


def _is_written(node: Expr) -> bool:
    return isinstance(node, Load) and isinstance(node.source, Buffer) and node.source.written


class Contains:
    """Remembers which expressions hold a node that passes a test. Only those that read can."""

    def __init__(self, test: Callable[[Expr], bool]) -> None:
        self._test = test
        self._known: dict[Expr, bool] = {}

    def __call__(self, expr: Expr) -> bool:
        known = self._known
        if expr.reads and expr not in known:
            for node in post_order([expr], self._unknown_children):
                known[node] = self._test(node) or any(map(known.get, node.children))
        return known.get(expr, False)

    def _unknown_children(self, node: Expr) -> list[Expr]:
        return [child for child in node.children if child.reads and child not in self._known]


class Values:
    """Call it on an expression. `known` and `pointers` must hold its variables and buffers."""

    def __init__(self, out: Writer) -> None:
        self.out = out
        self.known: dict[Expr, str] = {}
        self.pointers: dict[Storage, str] = {}
        self.mask: Mask | None = None
        self.memory = Memory(self)
        self._shared: dict[Expr, list[Expr]] = {}
        self._perishable: set[Expr] = set()
        self._sources: dict[Expr, frozenset[Storage]] = {}
        self._is_risky, self._may_change = Contains(_is_risky), Contains(_is_written)
        self._is_long = Contains(lambda node: isinstance(node, Reduce))

    def __call__(self, expr: Expr, lanes: int = 1) -> str:
        """The register with the value, repeated across `lanes` if it has fewer."""
        if isinstance(expr, Const):
            return literal(expr.value, expr.dtype, lanes)
        if expr not in self.known:
            for node in post_order([expr], self._operands):
                if node not in self.known:
                    self.known[node] = self._compute(node)
                    if self._may_change(node):
                        self._perishable.add(node)
        return self.repeat(self.known[expr], expr.dtype, lanes if expr.lanes < lanes else 1)

    def repeat(self, register: str, dtype: str, lanes: int) -> str:
        if lanes == 1:
            return register
        kind = value_type(dtype, lanes)
        first = self.out.emit(
            f"insertelement {kind} poison, {element_type(dtype)} {register}, i32 0"
        )
        return self.out.emit(
            f"shufflevector {kind} {first}, {kind} poison, <{lanes} x i32> zeroinitializer"
        )

    def forget_written(self, buffers: Collection[Storage] | None = None) -> None:
        """Drop the values that a store to some buffers, or to any, may have changed."""
        for node in list(self._perishable):
            if buffers is None or not self._written_sources(node).isdisjoint(buffers):
                self.known.pop(node, None)
                self._perishable.remove(node)

    def _written_sources(self, expr: Expr) -> frozenset[Storage]:
        known = self._sources
        for node in post_order([expr], lambda x: () if x in known else x.children):
            if node not in known:
                own = [node.source] if isinstance(node, Load) and _is_written(node) else []
                known[node] = frozenset(own).union(*(known[child] for child in node.children))
        return known[expr]

    @contextlib.contextmanager
    def scope(self, mask: Mask | None = None) -> Iterator[None]:
        """For code that may not run, or runs only in some lanes: its values do not outlive it."""
        outer_known, outer_mask = dict(self.known), self.mask
        self.mask = mask or outer_mask
        yield
        self.known, self.mask = outer_known, outer_mask

    def narrowed(self, condition: str, lanes: int, is_filled: bool = False) -> Mask:
        if self.mask is not None:
            kind = value_type(BOOL, lanes)
            condition = self.out.emit(f"and {kind} {self.mask.register}, {condition}")
        return Mask(condition, lanes, is_filled)

    def _lane_bits(self, flags: str, lanes: int) -> str:
        return self.out.emit(f"bitcast {value_type(BOOL, lanes)} {flags} to i{lanes}")

    def any_lane(self, flags: str, lanes: int) -> str:
        return (
            flags
            if lanes == 1
            else self.out.emit(f"icmp ne i{lanes} {self._lane_bits(flags, lanes)}, 0")
        )

    def _needs_guard(self, node: Expr) -> bool:
        return is_op(node, "where") and any(map(self._is_risky, node.children[1:]))

    def _operands(self, node: Expr) -> Sequence[Expr]:
        if node in self.known or isinstance(node, Load):
            # A read's offset is taken apart first; only other reads in it are needed as they are.
            return (
                () if node in self.known else [c for c in node.children if c.reads and c.lanes == 1]
            )
        if is_op(node, "nonnegative") and node.lanes > 1:
            return ()
        if found := self._added_dot(node):
            return found[1]
        if is_op(node, "where") and not self._needs_guard(node):
            return node.children
        return needed_children(node, self._shared)

    def _added_dot(self, node: Expr) -> tuple[Dot, Sequence[Expr]] | None:
        """The dot product and its three operands, if a node adds one that has instructions."""
        if is_op(node, "add") and isinstance(term := node.children[1], Op) and term.name in DOTS:
            dot = DOTS[term.name]
            if has_instructions(dot, node.lanes, self.out.module.target):
                return dot, (node.children[0], *term.args)
        return None

    def _compute(self, node: Expr) -> str:
        match node:
            case Const(value):
                return literal(value, node.dtype)
            case Axis(kind=kind) if kind == LANE:
                return integers(range(node.lanes), "i64")
            case Register(name):
                return name
            case Poly():
                return self._polynomial(node)
            case Load():
                return self.memory.load(node)
            case Check(condition, value, message, details):
                self.require(condition, ErrorSite(message), details)
                return self(value, node.lanes)
            case Reduce():
                return self._reduce(node)
            case ScalarCall():
                return external.call_on_scalars(self, node)
        assert isinstance(node, Op), f"{node} is not bound"
        if self._needs_guard(node):
            return self._guarded(node)
        if found := self._added_dot(node):
            return add_dot(self.out, found[0], node.lanes, *(self(x, node.lanes) for x in found[1]))
        if node.may_divide_by_zero:
            divisor = node.args[1]
            self.require(scalar.op("ne", divisor, scalar.const(0, divisor.dtype)), DIVISION_BY_ZERO)
        if (simpler := expansions.expand(node, self.out.module.target)) is not None:
            return self(simpler, node.lanes)
        if mostly := expansions.expand_mostly(node):
            return self._unless_rarely(node, *mostly)
        if (
            node.name == "nonnegative"
            and node.lanes > 1
            and (mask := self._lane_test(node.args[0]))
        ):
            return mask
        return instruction(self.out, node, [self(arg, node.lanes) for arg in node.args])

    def _unless_rarely(self, node: Op, usual: Expr, is_rare: Expr) -> str:
        out, kind = self.out, value_type(node.dtype, node.lanes)
        fast, flags = self(usual, node.lanes), self(is_rare, node.lanes)
        args, before = [self(arg, node.lanes) for arg in node.args], out.block
        end = out.branch(self.any_lane(flags, node.lanes))
        slow, mask = instruction(out, node, args), value_type(BOOL, node.lanes)
        mixed = out.emit(f"select {mask} {flags}, {kind} {slow}, {kind} {fast}")
        incoming = f"[{mixed}, %{out.block}], [{fast}, %{before}]"
        out.join(end)
        return out.emit(f"phi {kind} {incoming}")

    def _polynomial(self, node: Poly) -> str:
        """Terms are in the order of their loops, so the sums of the outer ones can be hoisted."""
        total, lanes = None, 1
        terms = sorted(node.terms, key=lambda term: max(factor.lanes for factor in term[0]))
        for factors, coefficient in terms:
            width = max(factor.lanes for factor in factors)
            kind = value_type(INDEX, width)
            product = self(factors[0], width)
            for factor in (*factors[1:], *([index.of(coefficient)] if coefficient != 1 else [])):
                product = self.out.emit(f"mul {kind} {product}, {self(factor, width)}")
            if total is not None:
                total = self.repeat(total, INDEX, width if lanes < width else 1)
                product = self.out.emit(f"add {kind} {total}, {product}")
            total, lanes = product, width
        assert total is not None
        if not node.offset:
            return total
        return self.out.emit(
            f"add {value_type(INDEX, lanes)} {total}, {literal(node.offset, INDEX, lanes)}"
        )

    def _lane_test(self, value: Expr) -> str | None:
        """`value >= 0` as one comparison of 32-bit lanes, where the lanes step evenly."""
        even = along_lanes(value)
        step = None if even is None else index.constant(even[1])
        if even is None or step is None or abs(step) > 2**20:
            return None
        reach, lanes = abs(step) * value.lanes, value.lanes
        first = self.out.call("llvm.smin.i64", "i64", ("i64", self(even[0])), ("i64", str(reach)))
        first = self.out.call("llvm.smax.i64", "i64", ("i64", first), ("i64", str(-reach)))
        short = self.repeat(self.out.emit(f"trunc i64 {first} to i32"), "int32", lanes)
        ends = integers([-step * lane for lane in range(lanes)])
        return self.out.emit(f"icmp sge <{lanes} x i32> {short}, {ends}")

    def _guarded(self, node: Op) -> str:
        condition, *arms = node.args
        test, out = self(condition), self.out
        if condition.lanes > 1:
            results = []
            for arm, taken in zip(arms, (test, self(scalar.op("not", condition), node.lanes))):
                results.append(self._masked(arm, self.narrowed(taken, node.lanes)))
            return instruction(out, node, [test, *results])
        starts, end, incoming = (None, out.branch(test)), out.fresh(), []
        for arm, start in zip(arms, starts):
            if start:
                out.start(start)
            with self.scope():
                incoming.append(f"[{self(arm, node.lanes)}, %{out.block}]")
            out.jump(end)
        out.start(end)
        return out.emit(f"phi {value_type(node.dtype, node.lanes)} {', '.join(incoming)}")

    def _masked(self, arm: Expr, mask: Mask) -> str:
        """An arm's value in some lanes. One that loops is skipped if no lane wants it."""
        out = self.out
        if not self._is_long(arm):
            with self.scope(mask):
                return self(arm, mask.lanes)
        is_wanted, before = self.any_lane(mask.register, mask.lanes), out.block
        end = out.branch(is_wanted)
        with self.scope(dataclasses.replace(mask, is_filled=True)):
            incoming = f"[{self(arm, mask.lanes)}, %{out.block}], [zeroinitializer, %{before}]"
        out.join(end)
        return out.emit(f"phi {value_type(arm.dtype, mask.lanes)} {incoming}")

    def loop(self, axis: Axis, start: str, stop: str, body: Callable[[], None]) -> None:
        out = self.out
        end = out.branch(out.emit(f"icmp slt i64 {start}, {stop}"))
        before, head, latch, following = out.block, out.fresh(), out.fresh(), f"%{out.fresh()}"
        out.join(head)
        position = out.emit(f"phi i64 [{start}, %{before}], [{following}, %{latch}]")
        with self.scope():
            self.known[axis] = position
            body()
        out.join(latch)
        out.do(f"{following} = add nuw nsw i64 {position}, 1")
        out.do(
            f"br i1 {out.emit(f'icmp slt i64 {following}, {stop}')}, label %{head}, label %{end}"
        )
        out.start(end)

    def _reduce(self, node: Reduce) -> str:
        """A reduction that no stage owns is a plain loop, where its value is needed."""
        out, lanes, combiner = self.out, node.lanes, node.combiner
        kinds = [value_type(identity.dtype, lanes) for identity in combiner.identities]
        slots = [out.stack(kind, 64) for kind in kinds]
        for kind, slot, identity in zip(kinds, slots, combiner.identities):
            out.do(f"store {kind} {self(identity, lanes)}, ptr {slot}")

        def run(axes: Sequence[Axis]) -> None:
            if axes:
                self.loop(axes[0], "0", self(axes[0].extent), lambda: run(axes[1:]))
                return
            loaded = [out.emit(f"load {kind}, ptr {slot}") for kind, slot in zip(kinds, slots)]
            totals = [Register(name, v.dtype, lanes) for name, v in zip(loaded, combiner.left)]
            merged = [self(value, lanes) for value in combine(combiner, totals, node.values)]
            for kind, slot, value in zip(kinds, slots, merged):
                out.do(f"store {kind} {value}, ptr {slot}")

        run(node.over)
        return out.emit(f"load {kinds[node.pick]}, ptr {slots[node.pick]}")

    def require(self, condition: Expr, site: ErrorSite, details: Sequence[Expr] = ()) -> None:
        """Unless the condition holds in every running lane, record the failure and return."""
        lanes = self.mask.lanes if self.mask else condition.lanes
        failing = self.narrowed(self(scalar.op("not", condition), lanes), lanes).register
        passed = self.out.branch(self.any_lane(failing, lanes))
        with self.scope():
            found = []
            for detail in details:
                value = self(detail)
                if detail.lanes > 1:
                    lane = "0" if lanes == 1 else self._first_lane(failing, lanes)
                    kind = value_type(INDEX, detail.lanes)
                    value = self.out.emit(f"extractelement {kind} {value}, i{max(lanes, 2)} {lane}")
                found.append(value)
            self.fail(site, found)
        self.out.start(passed)

    def _first_lane(self, flags: str, lanes: int) -> str:
        bits = (f"i{lanes}", self._lane_bits(flags, lanes))
        return self.out.call(f"llvm.cttz.i{lanes}", f"i{lanes}", bits, ("i1", "false"))

    def fail(self, site: ErrorSite, details: Sequence[str], returns: bool = True) -> None:
        padded = [("i64", detail) for detail in [*details, *["0"] * abi.DETAILS][: abi.DETAILS]]
        status = ("i64", str(self.out.module.site(site)))
        fail = self.out.module.symbol(FAIL)
        self.out.call(fail, "void", ("ptr", "%context"), status, *padded, traits="cold nounwind")
        if returns:
            self.out.do("ret void")


class Register(Expr):
    """Stands in an expression for a value that is computed already."""

    name: str
    type: str
    width: int

    def __post_init__(self) -> None:
        self._derive(self.type, (), self.name)
        self.__dict__["lanes"] = self.width
