"""What the LLVM and C emitters share: a record of the expressions that are computed already."""

import abc
from collections.abc import Callable, Collection, Hashable

from tensorkiln.ir.expr import Expr, Load, Poly, Storage
from tensorkiln.ir.memo import memoized
from tensorkiln.ir.node import post_order
from tensorkiln.ir.poly import from_terms
from tensorkiln.runtime.artifact import ANONYMOUS, ErrorSite

DIVISION_BY_ZERO = ErrorSite("an integer is divided by zero", kind=ANONYMOUS)
_NOTHING: frozenset[Hashable] = frozenset()


def status_of(site: ErrorSite, sites: dict[ErrorSite, int]) -> int:
    """The status that a failure at a site gives. `sites` has those of the whole model."""
    return sites.setdefault(site, len(sites) + 1)


class Register(Expr):
    """Stands in an expression for a value that is computed already."""

    name: str
    type: str
    width: int

    def __post_init__(self) -> None:
        self._derive(self.type, (), self.name)
        self.__dict__["lanes"] = self.width


class Findings:
    """All that `find` gives for the nodes of an expression, memoised.

    Only nodes that read memory or may fail are looked at.
    """

    def __init__(self, find: Callable[[Expr], Hashable]) -> None:
        self._find = find
        self._found: dict[Expr, frozenset[Hashable]] = {}

    def __call__(self, expr: Expr) -> frozenset[Hashable]:
        found = self._found
        if expr.reads and expr not in found:
            is_deep = self._unvisited_children(expr)
            for node in post_order([expr], self._unvisited_children) if is_deep else [expr]:
                own = frozenset([item]) if (item := self._find(node)) else _NOTHING
                for child in node.children:
                    if more := found.get(child):
                        own = own | more if own else more
                found[node] = own
        return found.get(expr, _NOTHING)

    def _unvisited_children(self, node: Expr) -> list[Expr]:
        return [child for child in node.children if child.reads and child not in self._found]


class Values(abc.ABC):
    """Emits each shared node of an expression once, until a store may have changed its value.

    `known` must hold the name of each variable, and `pointers` that of each buffer.
    """

    def __init__(self, is_written: Callable[[Storage], bool]) -> None:
        self.known: dict[Expr, str] = {}
        self.pointers: dict[Storage, str] = {}
        self._needed: dict[Expr, list[Expr]] = {}
        self._mutable: set[Expr] = set()
        self._written_sources = Findings(
            lambda node: node.source if isinstance(node, Load) and is_written(node.source) else None
        )

    @abc.abstractmethod
    def __call__(self, expr: Expr, lanes: int = 1) -> str:
        """The name of the value, which is broadcast to `lanes` if it has fewer."""

    def _remember(self, node: Expr, name: str) -> None:
        self.known[node] = name
        if self._written_sources(node):
            self._mutable.add(node)

    def forget_written(self, buffers: Collection[Storage] | None = None) -> None:
        """Drop the values that a store to some buffers, or to any, may have changed."""
        for node in list(self._mutable):
            if buffers is None or not self._written_sources(node).isdisjoint(buffers):
                self.known.pop(node, None)
                self._mutable.remove(node)


@memoized
def split_constant(offset: Expr) -> tuple[Expr, int]:
    if isinstance(offset, Poly) and offset.offset:
        return from_terms(dict(offset.terms)), offset.offset
    return offset, 0
