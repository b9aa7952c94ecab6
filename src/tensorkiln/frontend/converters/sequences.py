"""Sequences and optionals. Their lengths, and whether they hold anything, are known by now."""

import functools

import numpy as np
import onnx

from tensorkiln.errors import ModelError
from tensorkiln.frontend.items import Absent, Item, Listed
from tensorkiln.frontend.registry import Node, converts
from tensorkiln.frontend.tensors import element_type
from tensorkiln.graph.graph import Value
from tensorkiln.ops import assemble, selection, views
from tensorkiln.ops.registry import require
from tensorkiln.ops.reshape import squeeze, unsqueeze
from tensorkiln.ops.sizes import Shape, ceildiv, normalize_axis, simplest, smaller
from tensorkiln.te.expr import Size
from tensorkiln.te.functions import select

_LONGEST = 2**12


def _position(node: Node, sequence: Listed, position: Value, past_end: bool = False) -> Size:
    """Counted from the start."""
    [given], length = (
        node.sizes(node.scalar(position, "position"), "position"),
        len(sequence.values),
    )
    message = f"position {{0}} is out of range for a sequence of {length} tensors"
    inside = (given >= -length) & (given < length + past_end)
    node.builder.requiring(lambda: require(inside, message, given))
    return simplest(select(given < 0, given + length, given))


@converts("SequenceEmpty")
def _empty(node: Node, *, dtype: int = onnx.TensorProto.FLOAT) -> Listed:
    return Listed((), element_type(dtype, "the sequence"))


@converts("SequenceConstruct", keeps_types=True)
def _construct(node: Node, *values: Value) -> Listed:
    return Listed(values, values[0].dtype)


@converts("SequenceLength")
def _length(node: Node, sequence: Listed) -> Value:
    return node.builder.constant(np.array(len(sequence.values), np.int64))


@converts("SequenceAt")
def _at(node: Node, sequence: Listed, position: Value) -> Value:
    values, place = sequence.values, _position(node, sequence, position)
    if not values:
        raise ModelError("the sequence is empty")
    if isinstance(place, int) or len({x.ndim for x in values}) > 1:
        return values[node.fixed(place, "the position (as the tensors differ in rank)")]

    def size(sizes: Shape) -> Size:
        chosen = functools.reduce(
            lambda rest, n: select(place == n, sizes[n], rest), range(1, len(sizes)), sizes[0]
        )
        return simplest(chosen)

    shape = node.builder.named_shape([size(sizes) for sizes in zip(*(x.shape for x in values))])
    return node.call(selection.one_of, *values, position=place, shape=shape)


@converts("SequenceInsert", keeps_types=True)
def _insert(node: Node, sequence: Listed, x: Value, position: Value | None = None) -> Listed:
    values = sequence.values
    if x.dtype != sequence.element_type:
        raise ModelError(f"a sequence of {sequence.element_type} cannot hold {x.dtype}; use a Cast")
    place = _position(node, sequence, position, past_end=True) if position else len(values)
    place = node.fixed(place, "the position")
    return Listed((*values[:place], x, *values[place:]), x.dtype)


@converts("SequenceErase")
def _erase(node: Node, sequence: Listed, position: Value | None = None) -> Listed:
    last = node.builder.constant(np.array(-1, np.int64))
    place = node.fixed(_position(node, sequence, position or last), "the position")
    return Listed(sequence.values[:place] + sequence.values[place + 1 :], sequence.element_type)


def _chunks(node: Node, length: Size, chunk: Size) -> Shape:
    node.builder.requiring(lambda: require(chunk > 0, "split must be positive, not {0}", chunk))
    count = node.fixed(ceildiv(length, chunk), "the number of parts")
    if count > _LONGEST:
        raise ModelError(f"there would be {count} parts, but a sequence may have {_LONGEST}")
    return tuple(smaller(chunk, length - n * chunk) for n in range(count))


@converts("SplitToSequence", keeps_types=True)
def _split(
    node: Node, x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1
) -> Listed:
    axis = normalize_axis(axis, x.ndim)
    if split and split.ndim:
        sizes = node.sizes(split, "split")
    else:
        sizes = _chunks(node, x.shape[axis], node.size(split, "split") if split else 1)
    parts = node.builder.call_many(views.split, x, axis=axis, sizes=sizes)
    if not (split or keepdims):
        parts = tuple(node.call(squeeze, part, axes=(axis,)) for part in parts)
    return Listed(parts, x.dtype)


@converts("ConcatFromSequence")
def _concat(node: Node, sequence: Listed, *, axis: int, new_axis: int = 0) -> Value:
    if not sequence.values:
        raise ModelError("the sequence is empty, so the result has no shape")
    parts = (node.call(unsqueeze, x, axes=(axis,)) if new_axis else x for x in sequence.values)
    return node.call(assemble.concat, *parts, axis=axis)


@converts("Optional", keeps_types=True)
def _optional(node: Node, item: Item | None = None, *, type: onnx.TypeProto | None = None) -> Item:
    return item or Absent()


@converts("OptionalHasElement", keeps_types=True)
def _has_element(node: Node, item: Item | None = None) -> Value:
    return node.builder.constant(np.array(isinstance(item, Value | Listed)))


@converts("OptionalGetElement", keeps_types=True)
def _get_element(node: Node, item: Item) -> Item:
    if isinstance(item, Absent):
        raise ModelError("the optional is empty; test it with OptionalHasElement first")
    return item
