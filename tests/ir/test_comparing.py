"""Structural equality, Array, and the registry."""

import dataclasses
import json
import linecache

import numpy as np
import pytest

import tensorkiln as kiln
from tensorkiln import ir, te
from tensorkiln.graph.ops.activations import relu
from tensorkiln.graph.ops.matmul import matmul
from tensorkiln.ir import Array, load_json, register_node, save_json, structural_equal
from tests.support import ir_samples as samples

A, B = te.placeholder((4, 4), name="A"), te.placeholder((4, 4), name="B")
V = te.placeholder(64, name="V")
x, y, z = (te.var(name, "float32") for name in "xyz")


def test_the_names_of_bound_axes_do_not_count():
    k, r = te.reduce_axis(4, "k"), te.reduce_axis(4, "r")
    one = te.compute((4, 4), lambda i, j: te.sum(A[i, k] * B[k, j], k))
    assert structural_equal(one, te.compute((4, 4), lambda p, q: te.sum(A[p, r] * B[r, q], r)))
    assert not structural_equal(one, te.compute((4, 4), lambda i, j: te.sum(A[j, k] * B[k, i], k)))
    assert structural_equal(te.sum(V[k], k) * te.max(V[k], k), te.sum(V[k], k) * te.max(V[r], r))
    assert not structural_equal(te.sum(V[k], k), te.sum(V[(s := te.reduce_axis(5))], s))
    assert not structural_equal(*(te.sum(te.max(A[at], r), k) for at in [(k, r), (r, k)]))


def test_free_symbols_match_by_name_and_type():
    assert structural_equal(A, te.placeholder((4, 4), name="A"))
    assert structural_equal(te.reduce_axis(4), te.reduce_axis(4))
    for a, b in [
        (A, B),
        (A, te.placeholder((4, 4), "int8", name="A")),
        (x, y),
        (x, te.var("x", "float64")),
        (te.reduce_axis(4, "k"), te.reduce_axis(4, "r")),
        (x - y, y - x),
        (x + 0.0, x + -0.0),
        (te.constant(np.ones(2)), te.constant(np.zeros(2))),
    ]:
        assert not structural_equal(a, b)


def test_two_placeholders_of_one_name_are_still_two():
    p, q, r = (te.placeholder(1) for _ in range(3))
    assert structural_equal(p[0] - q[0], r[0] - p[0])
    assert not structural_equal(p[0] - q[0], p[0] - p[0])


def test_the_ages_of_axes_do_not_count():
    def total(k, r):
        return te.sum(te.where(k == r, V[4 * k + r], V[te.minimum(k, r) + k * r]), [k, r])

    older, younger = te.reduce_axis(4), te.reduce_axis(4)
    assert structural_equal(total(older, younger), total(younger, older))


def test_sharing_costs_no_exponential_time():
    def doubled(value):
        for _ in range(200):
            value = value * value
        return value

    one = te.compute(4, lambda i: doubled(V[i]))
    assert structural_equal(one, te.compute(4, lambda j: doubled(V[j])))


def test_schedules_differ_by_their_steps():
    one, other = (samples.scheduled_product()[-1] for _ in range(2))
    assert structural_equal(one, other)
    stage = other[other.tensors[-1]]
    stage.parallel(stage.axes[0])
    assert not structural_equal(one, other)


def test_array_finds_equal_items():
    items = Array([x + 1, A, y, x + 1])
    assert te.placeholder((4, 4), name="A") in items
    assert z not in items
    assert (items.index(x + 1), items.index(x + 1, -1), items.count(x + 1)) == (0, 3, 2)
    with pytest.raises(ValueError, match="no item"):
        items.index(z)
    assert items.intersection([y, A, z]) == Array([A, y])


def test_array_changes_give_new_arrays():
    items = Array([x, y, z])
    assert items[-1] is z
    assert items[-2:] == Array([y, z])
    assert items.set(-1, x) == Array([x, y, x])
    assert items.insert(-1, A) == Array([x, y, A, z])
    assert items.insert(3, A) == items + Array([A]) == Array([x, y, z, A])
    assert items.remove_at(-1) == Array([x, y])
    assert items.reversed() == Array([z, y, x]) != items
    for attempt in (lambda: items[3], lambda: items.set(-4, x), lambda: items.insert(4, x)):
        with pytest.raises(IndexError, match="outside"):
            attempt()


def test_array_sameness():
    assert Array([x, y]).same([y, x], ordered=False)
    assert not Array([x, y]).same([y, x])
    assert not Array([x, x, y]).same([x, y, y], ordered=False)
    assert len({Array(samples.product()), Array(samples.product())}) == 1


@register_node
class Derived(ir.Node):
    """A node from another package.

    More about it.
    """

    value: te.Expr
    rest: "Derived | None" = None


@register_node("tests.Frozen")
@dataclasses.dataclass(frozen=True)
class Frozen:
    value: ir.Node
    scale: float = 1.5
    tags: list[str] = dataclasses.field(default_factory=list, kw_only=True)


@register_node()
class Annotated:
    value: te.Expr


@pytest.mark.parametrize("cls", [Derived, Frozen, Annotated])
def test_registered_types(cls):
    loaded = load_json(save_json(cls(x + 1)))
    assert type(loaded) is cls
    assert structural_equal(loaded, cls(x + 1))
    assert not structural_equal(loaded, cls(x + 2))
    with pytest.raises(kiln.ModelError, match='field "value" must be'):
        save_json(cls("text"))


def test_a_class_may_gain_fields_with_defaults():
    document = json.loads(save_json(Frozen(x, 2.0, tags=["new"])))
    fields = document["nodes"][-1]["fields"]
    del fields["scale"], fields["tags"]
    assert structural_equal(load_json(json.dumps(document)), Frozen(x))


@pytest.mark.parametrize("key", ["tests.Frozen", "Op", "operator"])
def test_a_key_is_registered_once(key):
    with pytest.raises(kiln.Error, match="cannot register"):
        register_node(key)(type("Other", (), {}))


@pytest.mark.parametrize(
    ("thing", "description", "source"),
    [
        (Derived, "A node from another package.", "register_node"),
        ("Load", "An element of a tensor", "class Load"),
        (matmul, "As in numpy", "@operator"),
        (relu, "`relu` of each element", "pointwise"),
    ],
)
def test_registered_things_know_where_they_come_from(thing, description, source):
    entry = ir.registration(thing)
    assert entry in ir.registered(entry.kind)
    assert entry.description.startswith(description)
    assert source in linecache.getline(entry.file, entry.line)


def test_what_is_no_node_is_refused():
    loop = []
    loop.append(loop)
    for value, problem in [(object(), "register_node"), (loop, "contains itself")]:
        with pytest.raises(kiln.UnsupportedError, match=problem):
            save_json(value)
