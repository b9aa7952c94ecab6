"""Structural equality, through a digest that does not see how bound variables are named."""

import collections
import hashlib
import struct
from collections.abc import Callable
from typing import Any

from tensorkiln import te
from tensorkiln.ir.expr import Axis, Combiner, Expr, Poly, Reduce
from tensorkiln.ir.loops import Buffer, For
from tensorkiln.ir.node import post_order
from tensorkiln.ir.serial.expressions import is_ordered_by_age
from tensorkiln.ir.serial.table import SCALARS, Entry, Table, collector_paused
from tensorkiln.ir.tensor import Compute, Placeholder, Tensor
from tensorkiln.schedule.trace import IndexMap, Step

# What the binders around a node call the variables that it uses.
Scope = frozenset[tuple[Expr, tuple[int, int]]]
# The same node can mean different things under different binders.
Occurrence = tuple[Entry, Scope]

_NOTHING: frozenset[Any] = frozenset()


def structural_equal(a: Any, b: Any) -> bool:
    """Whether two nodes are the same but for the names of bound variables.

    Free symbols match by name and type, and floats by their bits.
    """
    return fingerprint(a) == fingerprint(b)


@collector_paused()
def fingerprint(node: Any) -> bytes:
    """A digest that structurally equal nodes share, and that others do not."""
    return _Fingerprinter(Table([node])).result()


def _bound_by(entry: Entry) -> tuple[Expr, ...]:
    node = entry.value
    if isinstance(node, Compute | IndexMap):
        return node.axes
    if isinstance(node, Reduce):
        return node.over
    if isinstance(node, For):
        return (node.axis,)
    return (*node.left, *node.right) if type(node) is Combiner and "left" in entry.fields else ()


def _digest(*parts: bytes) -> bytes:
    return b"@" + hashlib.blake2b(b"".join(parts), digest_size=20).digest()


class _Fingerprinter:
    """A bound variable is called by its binder's height and its place in that binder."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._binders = {entry: bound for entry in table.entries if (bound := _bound_by(entry))}
        self._free: dict[Entry, frozenset[Expr]] = {}
        self._labels: dict[Entry, dict[Expr, tuple[int, int]]] = {}
        self._find_scopes()
        self._children: dict[Occurrence, dict[int, Occurrence]] = {}
        self._root: Occurrence = (table.roots[0], _NOTHING)
        self._order = post_order([self._root], lambda item: self._enter(item).values())

    def _parts(self, entry: Entry) -> list[Entry]:
        """The children. A binder also has its axes' extents, as a bound axis hashes as a label."""
        if entry not in self._binders:
            return entry.children
        axes = [axis for axis in self._binders[entry] if isinstance(axis, Axis)]
        return [*entry.children, *(self._table[axis.extent] for axis in axes)]

    def _find_scopes(self) -> None:
        bindable = {self._table[x] for bound in self._binders.values() for x in bound}
        heights: dict[Entry, int] = {}
        for entry in self._table.entries:
            free, height = _NOTHING, 0
            if entry in bindable:
                free = frozenset([entry.value])
            for child in () if free else self._parts(entry):
                if not self._free[child] <= free:
                    free = free | self._free[child] if free else self._free[child]
                height = max(height, heights[child])
            if bound := self._binders.get(entry):
                free, height = free.difference(bound), height + 1
                self._labels[entry] = {x: (height, place) for place, x in enumerate(bound)}
            self._free[entry], heights[entry] = free, height if free else 0

    def _enter(self, occurrence: Occurrence) -> dict[int, Occurrence]:
        entry, scope = occurrence
        labels = self._labels.get(entry, {})
        if scope:
            labels = dict(scope) | labels
        children = self._children[occurrence] = {}
        for child in () if _label(occurrence) else self._parts(entry):
            free = self._free[child]
            used = frozenset([(x, labels[x]) for x in free if x in labels]) if free else None
            children[id(child.value)] = (child, used or _NOTHING)
        return children

    def result(self) -> bytes:
        digests = self._digests({})
        ranks = self._rank_namesakes(digests)
        return (self._digests(ranks) if any(ranks.values()) else digests)[self._root]

    def _rank_namesakes(self, digests: dict[Occurrence, bytes]) -> dict[Occurrence, int]:
        """Symbols that look the same, but are not one, are numbered in the order of their use."""
        is_scheduled = any(isinstance(entry.value, Step) for entry in self._table.entries)
        symbols = (Tensor if is_scheduled else Placeholder, Buffer, Axis)
        found = {x for x in self._order if isinstance(x[0].value, symbols) and not x[1]}
        if len({digests[symbol] for symbol in found}) == len(found):
            return {}

        def in_order(occurrence: Occurrence) -> list[Occurrence]:
            children, node = list(self._children[occurrence].values()), occurrence[0].value
            if isinstance(node, Poly):
                # Namesakes with different coefficients can be told apart by them.
                weights = collections.defaultdict(list)
                for factors, coefficient in node.terms:
                    for factor in factors:
                        weights[factor].append((len(factors), coefficient))
                children.sort(key=lambda child: sorted(weights[child[0].value]))
            if is_ordered_by_age(node):
                children.sort(key=digests.__getitem__)
            return children

        counts: collections.Counter[bytes] = collections.Counter()
        ranks = {}
        for occurrence in post_order([self._root], in_order):
            if occurrence in found:
                ranks[occurrence] = counts[digests[occurrence]]
                counts[digests[occurrence]] += 1
        return ranks

    def _digests(self, ranks: dict[Occurrence, int]) -> dict[Occurrence, bytes]:
        digests: dict[Occurrence, bytes] = {}
        children: dict[int, Occurrence] = {}

        def of(value: Any) -> bytes:
            if type(value) is tuple:
                return _digest(b"(", *map(of, value))
            if type(value) is float:
                return b"." + struct.pack("d", value)
            if type(value) in SCALARS:
                return b"=%a\n" % (value,)
            return digests[children[id(value)]]

        for occurrence in self._order:
            children = self._children[occurrence]
            label = _label(occurrence)
            digest = _digest(b"#", of(label)) if label else self._of_entry(occurrence[0], of)
            rank = ranks.get(occurrence)
            digests[occurrence] = _digest(b"'", digest, of(rank)) if rank else digest
        return digests

    def _of_entry(self, entry: Entry, of: Callable[[Any], bytes]) -> bytes:
        node, fields = entry.value, entry.fields
        if type(node) in (te.Expr, te.Tensor):
            return of(node.node)
        if isinstance(node, list | tuple) and "items" in fields:
            return of(fields["items"])
        if isinstance(node, Poly):
            terms = [_digest(of(scale), *sorted(map(of, factors))) for factors, scale in node.terms]
            parts = [of(node.offset), *sorted(terms)]
        elif is_ordered_by_age(node):
            parts = [of(node.name), *sorted(map(of, node.args))]
        else:
            parts = [of(value) for value in fields.values()]
        for x in self._binders.get(entry, ()):
            parts.append(of((x.kind, x.extent) if isinstance(x, Axis) else x.dtype))
        return _digest(b"{", of(entry.type.key), *parts)


def _label(occurrence: Occurrence) -> tuple[int, int] | None:
    """What an occurrence is called, if it is a bound variable."""
    entry, scope = occurrence
    if len(scope) != 1:
        return None
    [(variable, label)] = scope
    return label if variable is entry.value else None
