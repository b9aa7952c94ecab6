"""Sequences and optionals. Whether an optional holds anything is known by now."""

import functools
from collections.abc import Sequence

import numpy as np
import onnx

from tensorkiln.errors import ModelError
from tensorkiln.frontend.onnx import packing
from tensorkiln.frontend.onnx.branching import branch
from tensorkiln.frontend.onnx.items import Absent, Item, Listed, Packed, Part, Single, singles
from tensorkiln.frontend.onnx.registry import OnnxNode, converts
from tensorkiln.frontend.onnx.tensors import element_type
from tensorkiln.graph.builder import Builder
from tensorkiln.graph.graph import Value
from tensorkiln.graph.ops import assemble, selection, views
from tensorkiln.graph.ops.registry import require
from tensorkiln.graph.ops.reshape import squeeze, unsqueeze
from tensorkiln.graph.ops.sizes import (
    Shape,
    ceildiv,
    normalize_axis,
    proved,
    replaced,
    same,
    simplest,
    smaller,
)
from tensorkiln.graph.undecided import undecided
from tensorkiln.te.expr import Expr, Size, to_index, to_node
from tensorkiln.te.functions import select

_LONGEST = 2**12


def _position(node: OnnxNode, sequence: Listed, position: Value, past_end: bool = False) -> Size:
    """Counted from the start."""
    [given], length = node.sizes(node.scalar(position, "position"), "position"), sequence.length
    message = "position {0} is out of range for a sequence of {1} tensors"
    inside = (given >= -length) & (given < length + int(past_end))
    node.builder.requiring(lambda: require(inside, message, given, length))
    return simplest(select(given < 0, given + length, given))


@converts("SequenceEmpty")
def _empty(node: OnnxNode, *, dtype: int = onnx.TensorProto.FLOAT) -> Listed:
    return Listed((), element_type(dtype, "the sequence"))


@converts("SequenceConstruct", keeps_types=True)
def _construct(node: OnnxNode, *values: Value) -> Listed:
    return Listed(singles(node.builder, *values), values[0].dtype)


@converts("SequenceLength")
def _length(node: OnnxNode, sequence: Listed) -> Value:
    return node.builder.symbolic([Expr(to_index(sequence.length, "a length"))], (), "int64")


def _one_of(builder: Builder, parts: Sequence[Single], place: Size) -> Value:
    if len(parts) == 1:
        return parts[0].value_in(builder)
    if isinstance(place, int):
        return parts[place].value_in(builder)
    if len({len(part.shape) for part in parts}) > 1:
        raise undecided(builder, "the position (as the tensors differ in rank)", place.node)

    def size(sizes: Shape) -> Size:
        chosen = functools.reduce(
            lambda rest, n: select(place == n, sizes[n], rest), range(1, len(sizes)), sizes[0]
        )
        return simplest(chosen)

    shape = builder.named_shape([size(sizes) for sizes in zip(*(x.shape for x in parts))])
    values = [part.value_in(builder) for part in parts]
    return builder.call(selection.one_of, *values, position=place, shape=shape)


def _trailing_singles(parts: Sequence[Part]) -> list[Single]:
    found: list[Single] = []
    for part in parts:
        if isinstance(part, Single):
            found.append(part)
        else:
            found.clear()
    return found


def item_at(builder: Builder, sequence: Listed, place: Size) -> Value:
    """The tensor at a position that is known to exist. No other is copied."""
    parts, dtype = sequence.parts, sequence.element_type
    last = parts[-1]
    tail = _trailing_singles(parts)
    head = Listed(parts[: -max(len(tail), 1)], dtype)
    within = simplest(place - head.length)

    def in_head(inner: Builder) -> list[Value]:
        return [item_at(inner, head, place)]

    def in_tail(inner: Builder) -> list[Value]:
        if isinstance(last, Packed):
            return [packing.packed_item(inner, last, within, dtype)]
        return [_one_of(inner, tail, within)]

    if not head.parts or proved(within >= 0):
        return in_tail(builder)[0]
    if proved(within < 0):
        return in_head(builder)[0]
    is_in_head = Expr(to_node(within < 0))
    [item] = branch(builder, is_in_head, [in_head, in_tail], ranks_may_differ=False)
    assert isinstance(item, Value)
    return item


@converts("SequenceAt")
def _at(node: OnnxNode, sequence: Listed, position: Value) -> Value:
    place = _position(node, sequence, position)
    if not sequence.parts:
        raise ModelError("the sequence is empty")
    return item_at(node.builder, sequence, place)


def _spliced(node: OnnxNode, sequence: Listed, place: Size, removed: int, *added: Value) -> Listed:
    if len({len(part.shape) for part in sequence.parts}) > 1:
        place = node.fixed(place, "the position (as the tensors differ in rank)")
    before = packing.cut(node.builder, sequence, 0, place)
    after = packing.cut(node.builder, sequence, place + removed, sequence.length)
    return Listed((*before, *singles(node.builder, *added), *after), sequence.element_type)


@converts("SequenceInsert", keeps_types=True)
def _insert(node: OnnxNode, sequence: Listed, x: Value, position: Value | None = None) -> Listed:
    if x.dtype != sequence.element_type:
        raise ModelError(f"a sequence of {sequence.element_type} cannot hold {x.dtype}; use a Cast")
    place = _position(node, sequence, position, past_end=True) if position else sequence.length
    if not sequence.parts or same(place, sequence.length):
        return Listed((*sequence.parts, Single(node.builder, x)), x.dtype)
    return _spliced(node, sequence, place, 0, x)


@converts("SequenceErase")
def _erase(node: OnnxNode, sequence: Listed, position: Value | None = None) -> Listed:
    last = node.builder.constant(np.array(-1, np.int64))
    place = _position(node, sequence, position or last)
    if not sequence.parts:
        raise ModelError("the sequence is empty")
    return _spliced(node, sequence, place, 1)


def _chunks(node: OnnxNode, length: Size, chunk: Size) -> Shape:
    node.builder.requiring(lambda: require(chunk > 0, "split must be positive, not {0}", chunk))
    count = node.fixed(ceildiv(length, chunk), "the number of parts")
    if count > _LONGEST:
        raise ModelError(f"there would be {count} parts, but a sequence may have {_LONGEST}")
    return tuple(smaller(chunk, length - n * chunk) for n in range(count))


def _unbound(node: OnnxNode, x: Value, axis: int, keeps_axis: bool) -> Listed:
    """The slices along a dynamic axis."""
    others = [n for n in range(x.ndim) if n != axis]
    stack = node.call(views.transpose, x, order=(axis, *others))
    shape = replaced(x.shape, axis, 1) if keeps_axis else stack.shape[1:]
    return Listed((packing.pack_rows(node.builder, stack, shape),), x.dtype)


@converts("SplitToSequence", keeps_types=True)
def _split(
    node: OnnxNode, x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1
) -> Listed:
    axis = normalize_axis(axis, x.ndim)
    if split and split.ndim:
        sizes, keeps_axis = node.sizes(split, "split"), True
    else:
        chunk = node.size(split, "split") if split else 1
        # ONNX Runtime heeds keepdims beside a split of 1 too, and torch exports `unbind` so.
        keeps_axis = bool(keepdims) or not same(chunk, 1)
        if same(chunk, 1) and not isinstance(x.shape[axis], int):
            return _unbound(node, x, axis, keeps_axis)
        sizes = _chunks(node, x.shape[axis], chunk)
    parts = node.builder.call_many(views.split, x, axis=axis, sizes=sizes)
    if not keeps_axis:
        parts = tuple(node.call(squeeze, part, axes=(axis,)) for part in parts)
    return Listed(singles(node.builder, *parts), x.dtype)


@converts("ConcatFromSequence")
def _concat(node: OnnxNode, sequence: Listed, *, axis: int, new_axis: int = 0) -> Value:
    builder, message = node.builder, "the sequence is empty, so the result has no shape"
    builder.requiring(lambda: require(sequence.length > 0, message))
    values = [part.value_in(builder) for part in sequence.parts if isinstance(part, Single)]
    if len(values) < len(sequence.parts):
        join = packing.stacked if new_axis else packing.concatenated
        joined = join(builder, packing.pack(builder, sequence), axis)
        return builder.declared(joined, sequence.element_type)
    parts = (node.call(unsqueeze, x, axes=(axis,)) if new_axis else x for x in values)
    return node.call(assemble.concat, *parts, axis=axis)


@converts("Optional", keeps_types=True)
def _optional(
    node: OnnxNode, item: Item | None = None, *, type: onnx.TypeProto | None = None
) -> Item:
    return item or Absent()


@converts("OptionalHasElement", keeps_types=True)
def _has_element(node: OnnxNode, item: Item | None = None) -> Value:
    return node.builder.constant(np.array(isinstance(item, Value | Listed)))


@converts("OptionalGetElement", keeps_types=True)
def _get_element(node: OnnxNode, item: Item) -> Item:
    if isinstance(item, Absent):
        raise ModelError("the optional is empty; test it with OptionalHasElement first")
    return item
