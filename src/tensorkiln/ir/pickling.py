"""Nodes as bytes, for another process of the same compiler. Equal structures give equal bytes.

IR JSON is the format that lasts. This one is for speed, and keeps the order of the axes' ages.
"""

import io
import pickle
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tensorkiln.ir import combiners
from tensorkiln.ir.dtypes import INDEX
from tensorkiln.ir.expr import Axis, Combiner, Expr, by_age
from tensorkiln.ir.node import Node, post_order
from tensorkiln.ir.tensor import Placeholder
from tensorkiln.ir.tensor import loads as loads_in


def _nodes_in(values: Iterable[Any]) -> list[Node]:
    found = []
    for value in values:
        if isinstance(value, Node):
            found.append(value)
        elif isinstance(value, tuple | list):
            found += _nodes_in(value)
        elif isinstance(value, dict):
            found += _nodes_in(value.items())
        elif hasattr(value, "__dataclass_fields__"):
            found += _nodes_in(_fields(value))
    return found


def _fields(item: Any) -> list[Any]:
    return [getattr(item, name) for name in item.__dataclass_fields__]


def _recipe(node: Node) -> tuple[Callable[..., Node], list[Any]]:
    """A function that gives the node, and its arguments."""
    if isinstance(node, Combiner) and node.name in combiners.MAKERS:
        make, dtype = combiners.MAKERS[node.name], node.left[0].dtype
        if node is make(node.name, dtype):
            return make, [node.name, dtype]
    return type(node), _fields(node)


def dumps(value: object, shared: Sequence[Node] = ()) -> bytes:
    """Nodes may lie in tuples, lists, dictionaries and dataclasses. The reader has the `shared`.

    Placeholders lose their names, except those that decide the order of an index's terms.
    """
    numbers = {node: number for number, node in enumerate(shared)}
    recipes: dict[Node, tuple[Callable[..., Node], list[Any]]] = {}
    inside: dict[Node, list[Node]] = {node: [] for node in shared}

    def children(node: Node) -> list[Node]:
        if node not in inside:
            recipes[node] = _recipe(node)
            inside[node] = _nodes_in(recipes[node][1])
        return inside[node]

    found = post_order(_nodes_in([value]), children)
    axes = by_age({node for node in found if isinstance(node, Axis)})
    order = [node for node in post_order([*axes, *found], children) if node in recipes]
    indices = [x for x in order if isinstance(x, Expr) and x.dtype == INDEX and x.reads]
    named = {load.source for load in loads_in(*indices)}

    pickler = pickle.Pickler(file := io.BytesIO())
    pickler.fast = True  # else the bytes depend on which equal strings are one object
    pickler.persistent_id = lambda x: numbers[x] if isinstance(x, Node) else None  # type: ignore[method-assign]
    pickler.dump(len(order))
    for number, node in enumerate(order, len(shared)):
        make, fields = recipes[node]
        is_anonymous = isinstance(node, Placeholder) and node not in named
        pickler.dump((make, ["operand", *fields[1:]] if is_anonymous else fields))
        numbers[node] = number
    pickler.dump(value)
    return file.getvalue()


def loads(data: bytes, shared: Sequence[Node] = ()) -> Any:
    """`shared` has a node to stand for each that `dumps` was given."""
    nodes, unpickler = list(shared), pickle.Unpickler(io.BytesIO(data))
    unpickler.persistent_load = nodes.__getitem__  # type: ignore[method-assign]
    for _ in range(unpickler.load()):
        make, fields = unpickler.load()
        nodes.append(make(*fields))
    return unpickler.load()
